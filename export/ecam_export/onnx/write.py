"""Export of trained weights to one self-contained ONNX file, verified against the unoptimized network."""

import contextlib
import copy
import io
import logging
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import onnx
import torch
from msgspec import structs
from torch import nn

from ecam import limits
from ecam.array_types import Size
from ecam.errors import EcamError, ModelError, summarize_error
from ecam.file_io import validate_output_paths, write_bytes
from ecam.model.model_card import CARD_METADATA_KEY, ExportInfo, ModelCard
from ecam.model.onnx_io import extract_subgraph
from ecam.model.tensor_names import DIRECT_LOGITS, FRAMES, TEXTURE
from ecam_export.fusion.network import fuse_network
from ecam_export.fusion.same_padding import replace_same_convolutions
from ecam_export.onnx.precision import convert_to_fp16
from ecam_export.onnx.quantization import convert_to_int8
from ecam_export.onnx.runner import convert_to_model_input
from ecam_export.onnx.screen import FixedScreen
from ecam_export.onnx.vectors import build_verified_screen_model, write_vectors
from ecam_export.onnx.verify import ParityCheck, verify_export
from ecam_training.model import weights
from ecam_training.model.network import EcamNetwork

_OPSET_VERSION = 18  # at opset 20, older versions of ONNX Runtime, such as Holoscan's, run Pad on the CPU
_TRACE_SIZE = 160, 96


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """The options of `ecam export`.

    Attributes:
        fp16: Whether the convolutions are FP16.
        all_scales: Whether to add the `ecams` output.
        size: A fixed input size, with a batch size of 1. None for dynamic shapes.
        float_input: Whether the input is (N, 3, H, W) float32, instead of (N, H, W, 3) uint8.
        screen: The layout for a file that takes a raw screen. None to export only the network.
    """

    fp16: bool = False
    all_scales: bool = False
    size: Size | None = None
    float_input: bool = False
    screen: FixedScreen | None = None

    @property
    def precision(self) -> Literal["fp32", "fp16"]:
        """The value of the card's `export.precision`."""
        return "fp16" if self.fp16 else "fp32"


class ExportedModel(NamedTuple):
    """The result of `build_onnx` and `write_onnx`.

    Attributes:
        model: The verified graph.
        card: The card in its metadata.
        parity_checks: The network's errors relative to PyTorch.
    """

    model: onnx.ModelProto
    card: ModelCard
    parity_checks: list[ParityCheck]


def write_onnx(weights_path: Path, output_path: Path, options: ExportOptions = ExportOptions()) -> ExportedModel:
    """Export weights to an ONNX file. Nothing is written if the export or its verification fails.

    Args:
        weights_path: A safetensors file.
        output_path: The `.onnx` file to write. With `options.screen`, test vectors are written beside it.
        options: The export options.

    Returns:
        The model that was written.

    Raises:
        EcamError: If `output_path` or `options` is invalid.
        ModelError: If the weights cannot be loaded or exported, or the verification fails.
    """
    validate_output_paths([output_path], [weights_path])
    if output_path.suffix.lower() != ".onnx":
        raise EcamError(f"--out must end in .onnx, which selects the backend, got {output_path}")
    _validate_options(options)
    network, card = weights.load_model(weights_path)
    if options.fp16 and card.int8:
        raise EcamError(f"{weights_path} is an INT8 model, which cannot be converted to FP16; omit --fp16")
    exported = build_onnx(network, card, options)
    write_bytes(output_path, exported.model.SerializeToString())
    if options.screen:
        write_vectors(exported.model, exported.card, output_path)
    return exported


def _validate_options(options: ExportOptions) -> None:
    size, min_side_length = options.size, limits.MIN_SIDE_LENGTH
    if size and (min(size) < min_side_length or math.prod(size) > limits.MAX_WORKING_PIXELS):
        raise EcamError(
            f"--size must be at least {min_side_length}x{min_side_length} and at most "
            f"{limits.MAX_WORKING_PIXELS:,} pixels, got {size[0]}x{size[1]}"
        )
    if options.screen and (size or options.float_input or options.all_scales):
        raise EcamError("--screen determines the file's input and outputs; omit --size, --float-input and --all-scales")


def build_onnx(network: EcamNetwork, card: ModelCard, options: ExportOptions) -> ExportedModel:
    """Optimize, trace, convert and verify a network in memory.

    Args:
        network: The trained network, from `weights.load_model`.
        card: Its card.
        options: Valid export options. `fp16` must be False for an INT8 model.

    Returns:
        The verified model.

    Raises:
        EcamError: If the field of `options.screen` has no tissue on the screen.
        ModelError: If the network cannot be exported, or the verification fails.
    """
    if options.screen:
        options.screen.get_geometry(card)  # raises for an invalid field now, instead of after the slow trace
    card = structs.replace(card, export=ExportInfo(options.precision, options.size, options.float_input))
    fused_network = fuse_network(network, card, all_scales=options.all_scales)

    dynamic_axes: tuple[int, ...]
    if options.size:
        (width, height), batch_size, dynamic_axes = options.size, 1, ()
    else:
        (width, height), batch_size = _TRACE_SIZE, 2
        dynamic_axes = (0, 2, 3) if options.float_input else (0, 1, 2)
    example_input = torch.from_numpy(convert_to_model_input(np.zeros((batch_size, height, width, 3), np.uint8), card))
    model = trace_module(fused_network, example_input, fused_network.outputs, dynamic_axes)

    if card.int8:
        model = convert_to_int8(model, fused_network.quantization)
    if card.export.is_standalone:  # other hosts compute every output, so remove those that only ecam uses
        output_names = tuple(name for name in fused_network.outputs if name not in (DIRECT_LOGITS, TEXTURE))
        model = extract_subgraph(model, output_names)
    if options.fp16:
        model = convert_to_fp16(model)
    onnx.helper.set_model_props(model, {CARD_METADATA_KEY: card.to_json()})
    parity_checks = verify_export(model, network, card)
    if options.screen:
        model, card = build_verified_screen_model(model, card, options.screen)
    return ExportedModel(model, card, parity_checks)


def trace_module(
    module: nn.Module, example_input: torch.Tensor, output_names: tuple[str, ...], dynamic_axes: tuple[int, ...]
) -> onnx.ModelProto:
    """Trace a module to an ONNX graph whose input is named `frames`.

    Args:
        module: A module with one input. It is not modified.
        example_input: The input to trace with.
        output_names: A name for each of the module's outputs.
        dynamic_axes: The indices of the input's batch, height and width axes, or () for a static shape.

    Returns:
        The graph.

    Raises:
        ModelError: If PyTorch cannot export the module.
    """
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    module = copy.deepcopy(module)
    replace_same_convolutions(module)
    axis_names = dict(zip(dynamic_axes, ("batch", "height", "width"), strict=False))
    with _translate_exporter_errors(), warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            module,
            (example_input,),
            input_names=[FRAMES],
            output_names=list(output_names),
            dynamic_shapes=(axis_names,) if dynamic_axes else None,
            opset_version=_OPSET_VERSION,
            dynamo=True,
        )
    assert program is not None
    model: onnx.ModelProto = program.model_proto
    graph = model.graph
    for proto in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        proto.ClearField("metadata_props")  # it holds stack traces, with local file paths
    return model


@contextlib.contextmanager
def _translate_exporter_errors() -> Iterator[None]:
    """Reraise the errors of PyTorch's exporter as `ModelError`."""
    try:
        yield
    except torch.onnx.OnnxExporterError as error:
        raise ModelError(f"PyTorch cannot export the network: {summarize_error(error.__cause__ or error)}") from error
