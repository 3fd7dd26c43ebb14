"""Comparison of an exported graph with the unoptimized PyTorch network, at sizes other than the traced one."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import onnx
import torch

from ecam.array_types import Pixels
from ecam.errors import ModelError, summarize_error
from ecam.imaging.synthetic import vessel_frame
from ecam.model.model_card import ModelCard
from ecam.model.parity import TOLERANCES, ModelOutput, compare_outputs, compute_max_error
from ecam.model.tensor_names import DIRECT_LOGITS, ECAMS, HEATMAP, LOGITS, MAPS, TEXTURE, prepend_zero_logit
from ecam_export.onnx.runner import convert_to_model_input, create_all_runners, create_runner
from ecam_training.model.network import EcamNetwork, compute_texture_features
from ecam_training.model.weights import compute_reference_output

_TEST_SIZES = (458, 308), (225, 131), (64, 33)


class ParityCheck(NamedTuple):
    """The error of one output at one input size.

    Attributes:
        size: The input size, as "WxH".
        output: "score", "logit", or the name of an output tensor.
        error: The largest absolute difference from PyTorch.
        tolerance: The largest error that is allowed.
    """

    size: str
    output: str
    error: float
    tolerance: float


def verify_export(model: onnx.ModelProto, network: EcamNetwork, card: ModelCard) -> list[ParityCheck]:
    """Run an exported graph on synthetic frames, and compare every output with PyTorch's.

    Args:
        model: The exported graph.
        network: The unoptimized network that it was exported from.
        card: The exported graph's card. If it has a fixed size, only that size is tested.

    Returns:
        The checks, ordered by runtime and then by size.

    Raises:
        ModelError: If the graph fails to run, or an error exceeds its tolerance.
    """
    onnx.checker.check_model(model)
    # Each runtime rewrites an INT8 graph differently, so all of them are verified.
    runners = list(create_all_runners(model)) if card.int8 else [create_runner(model)]
    checks_by_runner: list[list[ParityCheck]] = [[] for _ in runners]
    fixed_size = card.export.size
    for seed, (width, height) in enumerate([fixed_size] if fixed_size else _TEST_SIZES):
        size_text = f"{width}x{height}"
        lesion_flags = [True] if fixed_size else [True, False]  # a fixed size implies a batch size of 1
        frames = np.stack([vessel_frame(seed, width, height, lesion=has_lesion)[0] for has_lesion in lesion_flags])
        try:
            outputs_by_runner = [run_model(convert_to_model_input(frames, card)) for run_model in runners]
        except Exception as error:  # ONNX Runtime's exceptions have no common base class
            raise ModelError(f"the exported graph fails at {size_text}: {summarize_error(error)}") from error
        expected = _compute_expected_outputs(network, card, frames, outputs_by_runner[0].keys())
        for runner_checks, actual in zip(checks_by_runner, outputs_by_runner, strict=True):
            runner_checks += _compare_with_expected(actual, expected, card, size_text)

    checks = [check for runner_checks in checks_by_runner for check in runner_checks]
    for check in checks:
        if check.error > check.tolerance:
            raise ModelError(
                f"the exported {check.output} differs from PyTorch's by {check.error:.2g} at {check.size}, "
                f"which exceeds the tolerance of {check.tolerance}; nothing was written"
            )
    return checks


@torch.inference_mode()
def _compute_expected_outputs(
    network: EcamNetwork, card: ModelCard, frames: Pixels, output_names: Collection[str]
) -> dict[str, np.ndarray]:
    """Compute PyTorch's logits, for all K classes, its heatmap, and the optional outputs among `output_names`."""
    logits, heatmap = compute_reference_output(network, card, frames)
    expected = {LOGITS: logits, HEATMAP: heatmap}
    if ECAMS in output_names:
        expected[ECAMS] = network.compute_logit_maps(torch.from_numpy(frames)).numpy()
    if TEXTURE in output_names:
        feature_maps = network.extract_features(torch.from_numpy(frames))
        expected[TEXTURE] = compute_texture_features(feature_maps, *frames.shape[1:3]).numpy()
    return expected


def _compare_with_expected(
    actual: dict[str, np.ndarray], expected: dict[str, np.ndarray], card: ModelCard, size_text: str
) -> list[ParityCheck]:
    tolerances = TOLERANCES[card.precision]
    errors = compare_outputs(
        card,
        ModelOutput(prepend_zero_logit(actual[LOGITS]), actual[HEATMAP]),
        ModelOutput(expected[LOGITS], expected[HEATMAP]),
    )
    checks = [ParityCheck(size_text, *row) for row in zip(errors._fields, errors, tolerances, strict=True)]

    def add_check(name: str, actual_values: np.ndarray, expected_values: np.ndarray, tolerance: float) -> None:
        checks.append(ParityCheck(size_text, name, compute_max_error(actual_values, expected_values), tolerance))

    add_check(MAPS, prepend_zero_logit(actual[MAPS].mean((2, 3))), expected[LOGITS], tolerances.logit)
    if DIRECT_LOGITS in actual:
        add_check(DIRECT_LOGITS, prepend_zero_logit(actual[DIRECT_LOGITS]), expected[LOGITS], tolerances.logit)
    if ECAMS in actual:
        add_check(ECAMS, actual[ECAMS], expected[ECAMS], 10 * tolerances.logit)
    if TEXTURE in actual:
        magnitude = max(1.0, float(expected[TEXTURE].max()))
        add_check(TEXTURE, actual[TEXTURE], expected[TEXTURE], tolerances.logit * magnitude)
    return checks
