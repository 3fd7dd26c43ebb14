"""Stress tests: frames are scored again after perturbations that a hospital's video chain may introduce."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ecam.array_types import Pixels
from ecam.imaging.geometry import Field
from ecam.inference.classifier import Classifier
from ecam_training.data.dataset import Sample
from ecam_training.data.degradations import (
    add_gaussian_noise,
    add_speckle_noise,
    apply_blur,
    apply_image_codec,
    apply_video_codec,
    reduce_resolution,
)
from ecam_training.evaluation.schema import TableRow

# The perturbations' names are the stored values of the `change` column.
_UNPERTURBED = "as they came"
ROUND_FIELD = "a round field"
"""The perturbation that restricts the field of view to the inscribed circle."""
PIXEL_PERTURBATIONS: dict[str, Callable[[Pixels, np.random.Generator], Pixels]] = {
    "H.264 CRF 23": lambda pixels, _: apply_video_codec(pixels, "libx264", 23),
    "H.264 CRF 30": lambda pixels, _: apply_video_codec(pixels, "libx264", 30),
    "JPEG 50": lambda pixels, _: apply_image_codec(pixels, "JPEG", 50),
    "blur 1.5": lambda pixels, _: apply_blur(pixels, 1.5),
    "half the lines": lambda pixels, _: reduce_resolution(pixels, 0.5),
    "grain 8": lambda pixels, rng: add_gaussian_noise(pixels, 8, rng),
    "HEVC CRF 28": lambda pixels, _: apply_video_codec(pixels, "libx265", 28),
    "speckle 4%": lambda pixels, rng: add_speckle_noise(pixels, 0.04, rng),
}
"""The pixel perturbations. The last two are held out: no recipe trains on them or was selected with them."""


@dataclass(frozen=True, slots=True)
class StressResult:
    """The result of one perturbation of one frame that was assessed without it.

    Attributes:
        perturbation: The perturbation's name.
        is_positive: The ground truth.
        was_predicted_positive: Whether the unperturbed frame was predicted positive.
        is_predicted_positive: Whether the perturbed frame was predicted positive, or None if it was rejected.
        is_label_unchanged: Whether both have the same predicted label.
    """

    perturbation: str
    is_positive: bool
    was_predicted_positive: bool
    is_predicted_positive: bool | None
    is_label_unchanged: bool


def run_stress_tests(
    classifier: Classifier, sample: Sample, original_label: str, *, is_positive: bool
) -> Iterator[StressResult]:
    """Score one frame after each perturbation.

    Args:
        classifier: The model.
        sample: The frame.
        original_label: The label that `classifier` predicted for the unperturbed frame.
        is_positive: The ground truth.

    Yields:
        A result per pixel perturbation, and then one for the round field.
    """
    card = classifier.card
    for name, pixels, field in _generate_perturbed_frames(sample, card.working_height):
        label = classifier.predict(pixels, field=field, heatmap=False).label
        is_predicted_positive = None if label is None else label in card.positive
        yield StressResult(
            name, is_positive, original_label in card.positive, is_predicted_positive, label == original_label
        )


def compute_stress_rows(results: Sequence[StressResult], *, has_negative_class: bool = True) -> list[TableRow]:
    """Compute the rows of `stress.csv`. A rejection counts as a changed label and as a misclassification.

    Args:
        results: From `run_stress_tests`, for any number of frames.
        has_negative_class: If False, the sensitivity is None.

    Returns:
        A row for the unperturbed frames and one per perturbation; empty without `results`.
    """
    results_by_perturbation: dict[str, list[StressResult]] = defaultdict(list)
    for result in results:
        results_by_perturbation[result.perturbation].append(result)
    if not results_by_perturbation:
        return []
    unperturbed_results = [
        replace(result, is_predicted_positive=result.was_predicted_positive, is_label_unchanged=True)
        for result in results_by_perturbation[ROUND_FIELD]
    ]
    return [
        {
            "change": name,
            "frames": len(group),
            "labels_changed": _compute_fraction(not result.is_label_unchanged for result in group),
            "refused": _compute_fraction(result.is_predicted_positive is None for result in group),
            "sensitivity": _compute_fraction(
                result.is_predicted_positive is True for result in group if result.is_positive and has_negative_class
            ),
            "specificity": _compute_fraction(
                result.is_predicted_positive is False for result in group if not result.is_positive
            ),
        }
        for name, group in {_UNPERTURBED: unperturbed_results, **results_by_perturbation}.items()
    ]


def _compute_fraction(conditions: Iterable[bool]) -> float | None:
    """Return the fraction of `conditions` that are True, or None if there are none."""
    values = list(conditions)
    return statistics.fmean(values) if values else None


def _generate_perturbed_frames(sample: Sample, working_height: int | None) -> Iterator[tuple[str, Pixels, Field]]:
    """Yield each perturbation's name, image and field, at the working size so that no later resize attenuates it."""
    frame = sample.preprocess(working_height)
    geometry = frame.geometry
    field = (sample.field or Field.rectangle(0, 0, *sample.size)).rescale(geometry.region, geometry.size)
    for name, perturb in PIXEL_PERTURBATIONS.items():
        yield name, perturb(frame.pixels, np.random.default_rng(list(sample.digest))), field
    width, height = geometry.size
    diameter = min(width, height)
    circle = Field.round((width - diameter) // 2, (height - diameter) // 2, diameter, diameter)
    yield ROUND_FIELD, frame.pixels, Field(circle.outline, field.excluded)
