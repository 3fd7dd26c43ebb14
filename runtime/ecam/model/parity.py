"""Comparison of a model's outputs between backends or precisions, and the tolerances for it."""

from typing import NamedTuple

import numpy as np

from ecam.array_types import Pixels
from ecam.model.model_card import ModelCard, ReferenceOutput

_REFERENCE_FRAME_HEIGHT = 308
_HEATMAP_SAMPLES_PER_AXIS = 8


class ModelOutput(NamedTuple):
    """A model's output for one frame, or for a batch along an additional first axis.

    Attributes:
        logits: Shape (K,): raw logits, relative to the first class.
        heatmap: Shape (h, w): each pixel's score.
    """

    logits: np.ndarray
    heatmap: np.ndarray


class ParityErrors(NamedTuple):
    """Maximum absolute errors between two `ModelOutput`s. NaN or a shape mismatch counts as infinite.

    Attributes:
        score: The error of the calibrated score.
        logit: The error of the raw logits.
        heatmap: The error of the heatmap.
    """

    score: float = 0.0
    logit: float = 0.0
    heatmap: float = 0.0

    def merge_max(self, other: "ParityErrors") -> "ParityErrors":
        """Return the element-wise maximum of these errors and `other`."""
        return ParityErrors(*map(max, self, other))

    def find_exceeded_tolerances(self, precision: str) -> list[str]:
        """Return the names of the errors that exceed `TOLERANCES[precision]`."""
        tolerances = TOLERANCES[precision]._asdict()
        return [name for name, error in self._asdict().items() if error > tolerances[name]]


TOLERANCES = {
    "fp32": ParityErrors(score=1e-4, logit=1e-3, heatmap=5e-4),
    "fp16": ParityErrors(score=0.005, logit=0.05, heatmap=0.05),
    "bf16": ParityErrors(score=0.02, logit=0.3, heatmap=0.25),
    "int8": ParityErrors(score=0.02, logit=0.3, heatmap=0.25),
}
"""By precision, relative to the unfused PyTorch network in FP32. For an INT8 model, that simulates the quantization."""


def compare_outputs(card: ModelCard, actual: ModelOutput, expected: ModelOutput) -> ParityErrors:
    """Return the errors of `actual` relative to `expected`, with scores calibrated by `card`."""
    return ParityErrors(
        score=compute_max_error(card.score(actual.logits), card.score(expected.logits)),
        logit=compute_max_error(actual.logits, expected.logits),
        heatmap=compute_max_error(actual.heatmap, expected.heatmap),
    )


def compute_max_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the maximum of `abs(actual - expected)`, or infinity if that is NaN or the shapes differ."""
    if actual.shape != expected.shape:
        return np.inf
    error = float(np.abs(actual - expected).max())
    return np.inf if np.isnan(error) else error


def create_reference_frame(working_height: int | None) -> Pixels:
    """Create the synthetic frame of wavy vessels whose outputs a model card stores.

    It is computed from a formula, so that it does not depend on the version of a drawing library.

    Args:
        working_height: The card's working height. None selects 308.

    Returns:
        RGB pixels of shape (height, height * 3 // 2, 3).
    """
    height = working_height or _REFERENCE_FRAME_HEIGHT
    y, x = np.mgrid[:height, : height * 3 // 2] * (_REFERENCE_FRAME_HEIGHT / height)
    waves = np.sin(x / 13 + 2 * np.sin(y / 17)) * np.sin(y / 11 + 3 * np.cos(x / 29))
    vessels = np.exp(-((waves - 0.6) ** 2) * 30)[..., None]
    return np.asarray(np.rint((190, 135, 120) - vessels * (55, 65, 55)), np.uint8)


def summarize_output(output: ModelOutput) -> ReferenceOutput:
    """Reduce the `output` for the reference frame to what a card stores: the logits and 8x8 heatmap samples."""
    rows, columns = (
        np.linspace(0, side_length - 1, _HEATMAP_SAMPLES_PER_AXIS).astype(int) for side_length in output.heatmap.shape
    )
    heatmap_samples = output.heatmap[np.ix_(rows, columns)]
    return ReferenceOutput(tuple(output.logits.tolist()), tuple(heatmap_samples.ravel().tolist()))
