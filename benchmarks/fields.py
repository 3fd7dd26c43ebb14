"""Measure the effect of a screen border, YUV, the field's shape and the quality check on out-of-fold predictions."""

import argparse
from collections import defaultdict

import numpy as np

from ecam import Box, Classifier, Field
from ecam.array_types import Pixels
from ecam.imaging.pixel_formats import YUV_LAYOUTS
from ecam.imaging.synthetic import compose_screen
from ecam_training.data.degradations import apply_blur
from harness.measuring import create_argument_parser, print_table, run_benchmark, write_results
from harness.studies import add_study_arguments, iterate_folds
from harness.yuv import convert_to_yuv


def create_degraded_copies(frame: Pixels) -> dict[str, Pixels]:
    """Return copies of the (H, W, 3) `frame` that the quality check should reject, by description."""
    return {
        "darkened (x 0.1)": frame // 10,
        "brightened (x 0.1 + 230)": frame // 10 + 230,
        "overexposed (x 5)": (frame * 5.0).clip(0, 255).astype(np.uint8),
        **{f"blurred (sigma {sigma})": apply_blur(frame, sigma) for sigma in (6, 10)},
    }


def measure_frame(classifier: Classifier, frame: Pixels, label: str) -> dict[str, float]:
    """Score one frame in each variation.

    Args:
        classifier: The model of the frame's fold.
        frame: Shape (H, W, 3), without a border.
        label: The frame's true class.

    Returns:
        The measurements that apply to this frame, by name. Each is a boolean or a fraction, to be averaged over frames.
    """
    positive_classes = classifier.card.positive
    is_positive = label in positive_classes
    screen = compose_screen(frame)
    baseline = classifier.predict(frame, heatmap=False)
    screen_score = classifier.predict(screen, heatmap=False).score

    measurements: dict[str, float] = {f"rejected, {label}": baseline.score is None}
    if baseline.score is not None:
        measurements["on a 1080p screen, within 0.05"] = _is_score_close(screen_score, baseline.score, 0.05)
    if screen_score is not None:
        for layout in YUV_LAYOUTS:
            yuv_score = classifier.predict(convert_to_yuv(screen, layout), layout, heatmap=False).score
            measurements[f"that screen as {layout}, within 0.02"] = _is_score_close(yuv_score, screen_score, 0.02)
    for name, degraded_frame in create_degraded_copies(frame).items():
        measurements[f"rejected, {name}"] = classifier.predict(degraded_frame, heatmap=False).score is None
    if is_positive:
        measurements["sensitivity, unmasked"] = baseline.label in positive_classes

    height, width = frame.shape[:2]
    frame_box = Box(0, 0, width, height)
    fields = {"round": Field.round((width - height) // 2, 0, height, height), "octagonal": Field.octagon(*frame_box)}
    for shape_name, field in fields.items():
        tissue_mask = field.render_mask(frame_box, width, height)
        prediction = classifier.predict(frame * tissue_mask[..., None], heatmap=False)
        measurements[f"tissue scored, {shape_name}"] = (
            prediction.field.render_mask(frame_box, width, height)[tissue_mask].mean() if prediction.field else 0
        )
        if is_positive:
            measurements[f"sensitivity, {shape_name}"] = prediction.label in positive_classes
    return measurements


def _is_score_close(actual: float | None, expected: float, tolerance: float) -> bool:
    return actual is not None and abs(actual - expected) <= tolerance


def main(options: argparse.Namespace) -> None:
    """Run the benchmark with the parsed `options`."""
    measurements = defaultdict(list)
    for classifier, frames in iterate_folds(options):
        for frame in frames:
            for name, value in measure_frame(classifier, frame.pixels, frame.label).items():
                measurements[name].append(value)
    results = {name: (len(values), float(np.mean(values))) for name, values in sorted(measurements.items())}
    print_table(("measurement", "frames", "fraction"), [(name, *row) for name, row in results.items()])
    write_results(options.json, results)


if __name__ == "__main__":
    parser = create_argument_parser(__doc__, "fields", model=False)
    add_study_arguments(parser)
    run_benchmark(parser, main)
