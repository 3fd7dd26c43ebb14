"""Measure how often a study's models reject unseen patients' frames, synthetic noise and out-of-domain images."""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np

from ecam import read_image
from ecam.array_types import Pixels
from ecam.media.directory_scan import scan_directory
from ecam.rejection import UNFAMILIAR
from ecam_training.data.degradations import add_gaussian_noise, apply_image_codec, apply_video_codec
from harness.measuring import create_argument_parser, print_table, run_benchmark, write_results
from harness.studies import add_study_arguments, iterate_folds


def create_noise_frames() -> dict[str, list[Pixels]]:
    """Return sets of frames with a tissue color, a vignette and noise of sigma 2 to 24, raw and compressed, by name."""
    rng = np.random.default_rng(0)
    y, x = np.ogrid[-1:1:308j, -1:1:392j]
    frames = []
    for index, sigma in enumerate(np.geomspace(2, 24, 12)):
        vignette = 1 - rng.uniform(0, 0.25) * (y**2 + x**2)
        background = vignette[..., None] * rng.uniform((110, 60, 50), (200, 140, 120))
        frames.append(add_gaussian_noise(background.astype(np.uint8), sigma, rng, colored=index % 2 == 0))
    return {
        "noise": frames,
        "noise, JPEG 50": [apply_image_codec(frame, "JPEG", 50) for frame in frames],
        "noise, H.264 CRF 23": [apply_video_codec(frame, "libx264", 23) for frame in frames],
    }


def main(options: argparse.Namespace) -> None:
    """Run the benchmark with the parsed `options`."""
    out_of_domain_sets = create_noise_frames()
    for path in options.others:
        out_of_domain_sets[str(path)] = list(map(read_image, scan_directory(path).files if path.is_dir() else [path]))
    out_of_domain_images = [(name, pixels) for name, images in out_of_domain_sets.items() for pixels in images]

    reasons_by_set = defaultdict(list)
    for classifier, frames in iterate_folds(options):
        patient_images = [(f"unseen patients, {frame.label}", frame.pixels) for frame in frames]
        for name, pixels in patient_images + out_of_domain_images:
            reasons_by_set[name].append(classifier.predict(pixels, heatmap=False).reason)
    results = {
        name: (len(reasons), 1 - reasons.count(None) / len(reasons), reasons.count(UNFAMILIAR) / len(reasons))
        for name, reasons in sorted(reasons_by_set.items())
    }
    print_table(("images", "predictions", "rejected", "as unfamiliar"), [(name, *row) for name, row in results.items()])
    write_results(options.json, results)


if __name__ == "__main__":
    parser = create_argument_parser(__doc__, "rejections", model=False)
    add_study_arguments(parser)
    parser.add_argument(
        "--others", type=Path, nargs="+", default=[], help="images or directories that should be rejected"
    )
    run_benchmark(parser, main)
