"""Measure the detection of small lesions, by pasting a patch from another patient into each out-of-fold negative."""

import argparse
import math
from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from ecam.array_types import Float64Array, Pixels
from ecam.imaging.resize import resize_image
from harness.measuring import create_argument_parser, print_table, run_benchmark, write_results
from harness.studies import LabeledFrame, add_study_arguments, iterate_folds

# The `lobe_amplitude` and `seam_width` of `create_patch_alpha`. Training sees only straight, hard seams.
_PATCH_SHAPES = {"five lobes, feathered": (0.2, 12), "a disc, hard": (0, 1)}


def create_patch_alpha(area: float, lobe_amplitude: float, seam_width: float) -> Float64Array:
    """Create the blending weights of a patch with five lobes.

    Args:
        area: The approximate sum of the weights, in pixels.
        lobe_amplitude: The variation of the radius, as a fraction of its mean. 0 gives a disc.
        seam_width: The width of the transition from 1 to 0, in pixels.

    Returns:
        A square of shape (side, side, 1), from 0 to 1.
    """
    radius = math.sqrt(area / math.pi / (1 + lobe_amplitude**2 / 2))
    half_side = math.ceil(radius * (1 + lobe_amplitude) + seam_width / 2)
    y, x = np.ogrid[-half_side:half_side, -half_side:half_side]
    edge_radius = radius * (1 + lobe_amplitude * np.cos(5 * np.arctan2(y, x)))
    return np.asarray(((edge_radius - np.hypot(y, x)) / seam_width + 0.5).clip(0, 1))[..., None]


def paste_patch(frame: Pixels, source: Pixels, alpha: Float64Array, rng: np.random.Generator) -> Pixels:
    """Blend a random patch of one image into another, at a random position.

    Args:
        frame: The (H, W, 3) target, which is not modified.
        source: The image to take the patch from, after it is resized to the height of `frame`.
        alpha: The result of `create_patch_alpha`.
        rng: The source of both positions.

    Returns:
        A copy of `frame` with the patch.
    """
    source = resize_image(source, round(source.shape[1] * len(frame) / len(source)), len(frame))
    target_window = _sample_window(frame, len(alpha), rng)
    source_window = _sample_window(source, len(alpha), rng)
    patched_frame = frame.copy()
    patched_frame[target_window] = np.rint(alpha * source[source_window] + (1 - alpha) * frame[target_window])
    return patched_frame


def _sample_window(image: Pixels, side_length: int, rng: np.random.Generator) -> tuple[slice, slice]:
    top, left = rng.integers(np.subtract(image.shape[:2], side_length) + 1)
    return np.s_[top : top + side_length, left : left + side_length]


def _create_variants(
    frame: LabeledFrame,
    fold_frames: Sequence[LabeledFrame],
    positive_classes: Collection[str],
    area_fraction: float,
    rng: np.random.Generator,
) -> dict[str, Pixels]:
    """Return `frame` unchanged, and with a positive and a negative patch of each shape from other patients."""
    area = area_fraction * math.prod(frame.pixels.shape[:2])
    variants = {"no patch": frame.pixels}
    for source_name, is_positive in (("positive", True), ("negative", False)):
        sources = [
            candidate.pixels
            for candidate in fold_frames
            if candidate.patient != frame.patient and (candidate.label in positive_classes) == is_positive
        ]
        if not sources:
            continue
        for shape_name, shape_parameters in _PATCH_SHAPES.items():
            source, alpha = sources[rng.integers(len(sources))], create_patch_alpha(area, *shape_parameters)
            variants[f"{source_name}: {shape_name}"] = paste_patch(frame.pixels, source, alpha, rng)
    return variants


def main(options: argparse.Namespace) -> None:
    """Run the benchmark with the parsed `options`."""
    rng, outcomes = np.random.default_rng(0), defaultdict(list)
    for classifier, frames in iterate_folds(options):
        card = classifier.card
        for frame in frames:
            if frame.label in card.positive:
                continue
            for name, pixels in _create_variants(frame, frames, card.positive, options.area_fraction, rng).items():
                prediction = classifier.predict(pixels, heatmap=False)
                is_rejected = prediction.score is None
                is_detected_by_mean = not is_rejected and float(card.score(prediction.logits)) >= classifier.threshold
                outcomes[name].append((prediction.label in card.positive, is_detected_by_mean, is_rejected))
    results = {name: (len(rows), *np.mean(rows, 0).tolist()) for name, rows in outcomes.items()}
    print_table(
        ("patch", "frames", "detected", "by the mean alone", "rejected"),
        [(name, *row) for name, row in results.items()],
    )
    write_results(options.json, results)


if __name__ == "__main__":
    parser = create_argument_parser(__doc__, "lesions", model=False)
    add_study_arguments(parser)
    parser.add_argument(
        "--share",
        dest="area_fraction",
        type=float,
        default=0.2,
        help="fraction of the frame's area that a patch covers (default: 0.2)",
    )
    run_benchmark(parser, main)
