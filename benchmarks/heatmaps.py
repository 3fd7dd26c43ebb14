"""Measure how well heatmaps localize polyps in CVC-ClinicDB, after training on crops labeled only `polyp` or `none`."""

import argparse
import csv
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from ecam import Classifier, read_image
from ecam.array_types import Mask, Pixels
from ecam.csv_io import write_csv
from ecam_training import train
from ecam_training.evaluation.scoring import get_full_frame_heatmap
from ecam_training.model import weights
from ecam_training.stats.metrics import compute_localization_metrics
from harness.measuring import create_argument_parser, print_table, run_benchmark, write_results
from harness.peers import create_grad_cam

_CROP_SIDE_PIXELS = 128
_MAX_CROPS_PER_LABEL = 4  # from one frame


def write_crops(data_directory: Path, rows: list[dict[str, str]], output_directory: Path) -> Path:
    """Write a training set of crops whose center is on a polyp, and crops without any polyp.

    The masks only determine the labels, and are not part of the training set.

    Args:
        data_directory: The directory that the paths in `rows` are relative to.
        rows: Manifest rows with `path`, `mask` and `sequence`.
        output_directory: Where to write the crops and their manifest.

    Returns:
        The manifest's path.
    """
    rng, manifest_rows = np.random.default_rng(0), []
    output_directory.mkdir(parents=True, exist_ok=True)
    for frame_index, row in enumerate(rows):
        frame, polyp_mask = _read_frame_and_mask(data_directory, row)
        crop_counts = {"polyp": 0, "none": 0}
        corners = np.unique(rng.integers(np.subtract(polyp_mask.shape, _CROP_SIDE_PIXELS), size=(300, 2)), axis=0)
        for top, left in corners[rng.permutation(280)]:
            window = np.s_[top : top + _CROP_SIDE_PIXELS, left : left + _CROP_SIDE_PIXELS]
            label = _get_crop_label(polyp_mask[window])
            if label and crop_counts[label] < _MAX_CROPS_PER_LABEL:
                crop_counts[label] += 1
                file_name = f"{frame_index}-{top}-{left}.png"
                manifest_rows.append((file_name, label, row["sequence"]))
                Image.fromarray(frame[window]).save(output_directory / file_name, compress_level=1)
    manifest_path = output_directory / "manifest.csv"
    write_csv(manifest_path, ("path", "label", "patient"), manifest_rows)
    return manifest_path


def _read_frame_and_mask(data_directory: Path, row: dict[str, str]) -> tuple[Pixels, Mask]:
    return read_image(data_directory / row["path"]), read_image(data_directory / row["mask"])[..., 0] > 127


def _get_crop_label(crop_mask: Mask) -> str | None:
    """Return the crop's label, or None if it shows a polyp but not at its center."""
    if crop_mask[_CROP_SIDE_PIXELS // 2, _CROP_SIDE_PIXELS // 2]:
        return "polyp"
    return None if crop_mask.any() else "none"


def create_center_blob(frame: Pixels) -> np.ndarray:
    """Return an (H, W) Gaussian at the center of `frame`: a baseline heatmap that ignores the pixels."""
    y, x = np.meshgrid(*(np.linspace(-1, 1, side_length) for side_length in frame.shape[:2]), indexing="ij")
    return np.asarray(np.exp(-(y**2) - x**2))


def main(options: argparse.Namespace) -> None:
    """Run the benchmark with the parsed `options`."""
    with (options.data / "manifest.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    # The sequence number modulo 4 is 0 for the test set and 1 for the validation set.
    evaluation_remainder = 1 if options.validate else 0
    evaluation_rows = [row for row in rows if int(row["sequence"]) % 4 == evaluation_remainder]
    training_rows = [row for row in rows if int(row["sequence"]) % 4 > evaluation_remainder]
    manifest_path = write_crops(options.data, training_rows, options.out / "crops")
    ecam_path, cam_path = (
        train(manifest_path, options.out / architecture, positive="polyp", arch=architecture, seed=options.seed).path
        for architecture in ("ecam", "cam")
    )
    with (
        Classifier(ecam_path, check_quality=False) as ecam_classifier,
        Classifier(cam_path, check_quality=False) as cam_classifier,
    ):
        polyp_index = cam_classifier.card.classes.index("polyp")
        methods: dict[str, Callable[[Pixels], np.ndarray]] = {
            "fused eCAM": lambda frame: get_full_frame_heatmap(ecam_classifier.predict(frame)),
            "CAM baseline": lambda frame: get_full_frame_heatmap(cam_classifier.predict(frame)),
            "Grad-CAM on the baseline": create_grad_cam(weights.load_model(cam_path)[0], polyp_index),
            "center blob": create_center_blob,
        }
        examples = [_read_frame_and_mask(options.data, row) for row in evaluation_rows]
        results = {}
        for name, compute_heatmap in methods.items():
            metrics = [compute_localization_metrics(compute_heatmap(frame), mask) for frame, mask in examples]
            results[name] = np.mean(metrics, 0).tolist()
    print_table(
        (f"{len(evaluation_rows)} frames", "pointing game", "pixel average precision"),
        [(name, *means) for name, means in results.items()],
    )
    write_results(options.json, results)


if __name__ == "__main__":
    parser = create_argument_parser(__doc__, "heatmaps", model=False)
    parser.add_argument("data", type=Path, help="directory whose manifest.csv has the columns path, mask and sequence")
    parser.add_argument(
        "--out", type=Path, default=Path("runs/heatmaps"), help="directory for crops and runs (default: runs/heatmaps)"
    )
    parser.add_argument("--seed", type=int, default=0, help="training seed (default: 0)")
    parser.add_argument(
        "--validate",
        action="store_true",
        help="evaluate on the validation sequences, and do not use the test sequences",
    )
    run_benchmark(parser, main)
