"""Measure the duration and peak memory of each feature through each interface, at a typical input size and at 10x."""

import argparse
import math
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from ecam import Classifier
from ecam.csv_io import write_csv
from ecam.imaging.synthetic import vessel_frame, write_synthetic_dataset
from ecam_training.data.dataset import open_dataset
from ecam_training.fitting.batches import BatchDataset
from ecam_training.fitting.objective import compute_deep_supervision_loss
from ecam_training.fitting.options import TrainingOptions
from ecam_training.fitting.recipes import RECIPES
from ecam_training.model import weights
from harness.measuring import (
    CACHE_DIRECTORY,
    create_argument_parser,
    measure_duration_ms,
    print_table,
    run_benchmark,
    time_interleaved_calls,
    write_results,
)
from harness.processes import NO_DISTANCE_LIMIT_ARGUMENTS, get_or_create_recording, measure_python_process

_REPOSITORY_ROOT = Path(__file__).parents[1]
_PATIENT_COUNT = 20
_PREDICT_DIRECTORY_SCRIPT = """import sys, pathlib, ecam
classifier = ecam.Classifier(sys.argv[1], distance_limit=float("inf"))
for path in pathlib.Path(sys.argv[2]).iterdir(): classifier.predict(ecam.read_image(path))"""
_PREDICT_VIDEO_SCRIPT = """import sys, ecam
stream = ecam.Stream(ecam.Classifier(sys.argv[1], distance_limit=float("inf")))
for frame in ecam.read_frames(sys.argv[2]): stream.push(frame.pixels, frame.time_s)"""


class Measurement(NamedTuple):
    """One row of the results.

    Attributes:
        feature: What was measured.
        interface: "command", "script" or "Python".
        duration_s: The wall-clock time.
        peak_mb: The peak resident memory of a new process. None for a call in this process.
    """

    feature: str
    interface: str
    duration_s: float
    peak_mb: float | None = None


def write_dataset(directory: Path, frame_count: int, class_count: int) -> Path:
    """Write synthetic frames unless they exist, and a manifest that assigns the classes to the patients in turn.

    Args:
        directory: The dataset's directory.
        frame_count: A multiple of 20, the number of patients.
        class_count: The number of classes, which are named "c0", "c1" and so on.

    Returns:
        The manifest's path.
    """
    if not (directory / "manifest.csv").exists():
        write_synthetic_dataset(directory, _PATIENT_COUNT, frame_count // _PATIENT_COUNT)
    patients = [index * _PATIENT_COUNT // frame_count for index in range(frame_count)]
    rows = [(f"frames/{index:05}.png", f"c{patient % class_count}", patient) for index, patient in enumerate(patients)]
    manifest_path = directory / f"{class_count}.csv"
    write_csv(manifest_path, ("path", "label", "patient"), rows)
    return manifest_path


def measure_inference_calls(onnx_path: Path) -> Iterator[Measurement]:
    """Yield the durations of loading the model at `onnx_path` and of predicting with it, in this process."""
    frame, narrower_frame = (vessel_frame(0, width)[0] for width in (696, 523))
    load_ms = min(measure_duration_ms(lambda: Classifier(onnx_path).close()) for _ in range(2))
    yield Measurement("load, libraries imported", "Python", load_ms / 1000)
    with Classifier(onnx_path, distance_limit=math.inf) as classifier:
        for feature, pixels in (("first frame", frame), ("a change of size", narrower_frame)):
            yield Measurement(feature, "Python", measure_duration_ms(partial(classifier.predict, pixels)) / 1000)
        calls: dict[str, Callable[[], object]] = {
            "16 frames one by one": lambda: [classifier.predict(frame) for _ in range(16)],
            "16 frames as a batch": lambda: classifier.predict_batch([frame] * 16),
            "16 scores without heatmaps": lambda: [classifier.predict(frame, heatmap=False) for _ in range(16)],
        }
        yield from _measure_medians(calls, 3)


def measure_training_step(weights_path: Path, manifest_path: Path) -> Iterator[Measurement]:
    """Yield the durations of a training step's parts, for the model at `weights_path` on `manifest_path`'s data."""
    network, card = weights.load_model(weights_path)
    network.to(memory_format=torch.channels_last).train()
    with open_dataset(manifest_path) as samples:
        batches = BatchDataset(samples, card, RECIPES["default"], 0, 0, 1)
        frames, _, labels = batches[0]
        calls: dict[str, Callable[[], object]] = {
            "loading a batch": lambda: batches[1],
            "forward and backward": lambda: compute_deep_supervision_loss(network(frames), labels).backward(),
            "the same, with full-size maps": lambda: compute_deep_supervision_loss(
                network.compute_logit_maps(frames).mean((3, 4)), labels
            ).backward(),
        }
        yield from _measure_medians(calls, 5)


def _measure_medians(calls: dict[str, Callable[[], object]], run_count: int) -> Iterator[Measurement]:
    for feature, timing in time_interleaved_calls(calls, run_count).items():
        yield Measurement(feature, "Python", timing["p50"] / 1000)


def _measure_command(feature: str, *arguments: object) -> Measurement:
    return Measurement(feature, "command", *measure_python_process("-m", "ecam", *arguments))


def _measure_script(feature: str, script: str, *arguments: object) -> Measurement:
    return Measurement(feature, "script", *measure_python_process(_REPOSITORY_ROOT / script, *arguments))


def _measure_python_code(feature: str, code: str, *arguments: object) -> Measurement:
    return Measurement(feature, "Python", *measure_python_process("-c", code, *arguments))


def measure_features(
    work_directory: Path, backbone: str, class_count: int, *, include_10x: bool
) -> Iterator[Measurement]:
    """Train, export and run one model.

    Args:
        work_directory: An empty directory for the outputs.
        backbone: A timm model name.
        class_count: The number of classes.
        include_10x: Whether to add ten times the input, and the Python API on a directory and a video.

    Yields:
        One measurement for each feature and interface.
    """
    onnx_path, weights_path = work_directory / "model.onnx", work_directory / "1/model.safetensors"
    for scale in (1, 10) if include_10x else (1,):
        frame_count, step_count, video_duration_s = 60 * scale, 10 * scale, 8 * scale
        manifest_path = write_dataset(CACHE_DIRECTORY / f"frames-{scale}", frame_count, class_count)
        frames_directory = manifest_path.with_name("frames")
        video_path = get_or_create_recording(CACHE_DIRECTORY, video_duration_s)

        yield _measure_script(
            f"train {step_count} steps on {frame_count} frames",
            "training/train.py",
            manifest_path,
            *("--out", work_directory / str(scale), "--positive", "c1", "--backbone", backbone, "--steps", step_count),
        )
        if scale == 1:
            yield _measure_script("export", "export/to_onnx.py", weights_path, "--out", onnx_path)
            yield _measure_script("engine build", "export/to_trt.py", onnx_path, "--out", work_directory / "m.engine")
            yield _measure_python_code("import ecam", "import ecam")
            yield _measure_command("--help", "--help")
            yield _measure_command("one image", "predict", onnx_path, frames_directory / "00000.png")
            yield from measure_inference_calls(onnx_path)
            yield from measure_training_step(weights_path, manifest_path)

        directory_feature = f"a directory of {frame_count} frames"
        video_feature = f"predict {video_duration_s} s of 1080p30"
        csv_path, report_directory = work_directory / f"{scale}.csv", work_directory / f"report-{scale}"
        yield _measure_command(directory_feature, "predict", onnx_path, frames_directory, "--csv", csv_path)
        yield _measure_command(
            f"evaluate {frame_count} frames", "evaluate", onnx_path, manifest_path, "--out", report_directory
        )
        yield _measure_command(video_feature, "predict", onnx_path, video_path, *NO_DISTANCE_LIMIT_ARGUMENTS)
        if include_10x:
            yield _measure_python_code(directory_feature, _PREDICT_DIRECTORY_SCRIPT, onnx_path, frames_directory)
            yield _measure_python_code(video_feature, _PREDICT_VIDEO_SCRIPT, onnx_path, video_path)


def main(options: argparse.Namespace) -> None:
    """Run the benchmark with the parsed `options`."""
    cases = [(backbone, class_count) for backbone in (TrainingOptions.backbone, "resnet18") for class_count in (2, 4)]
    results = {}
    for index, (backbone, class_count) in enumerate(cases[:1] if options.default_only else cases):
        include_10x = index == 0 or options.all_sizes
        with tempfile.TemporaryDirectory() as work_directory:
            rows = list(measure_features(Path(work_directory), backbone, class_count, include_10x=include_10x))
        case_name = f"{backbone}, {class_count} classes"
        results[case_name] = rows
        print_table((case_name, "interface", "seconds", "peak MB"), rows)
    write_results(options.json, results)


if __name__ == "__main__":
    parser = create_argument_parser(__doc__, "interfaces", model=False)
    parser.add_argument(
        "--default-only", action="store_true", help="measure only the default backbone with two classes"
    )
    parser.add_argument(
        "--all-sizes", action="store_true", help="measure ten times the input for every model, not only the default"
    )
    run_benchmark(parser, main)
