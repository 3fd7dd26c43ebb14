"""The argument parser of the `ecam` command and its subcommands."""

import re
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import ecam
from ecam.options import parse_box, parse_field, parse_size
from ecam_cli import commands

_ValueT = TypeVar("_ValueT")


def _create_argument_type(parse_value: Callable[[str], _ValueT]) -> Callable[[str], _ValueT]:
    """Wrap `parse_value` for argparse's `type`, so that an `EcamError` is reported as a usage error."""

    def parse_argument(text: str) -> _ValueT:
        try:
            return parse_value(text)
        except ecam.EcamError as error:
            raise ArgumentTypeError(str(error)) from error

    return parse_argument


parse_size_argument = _create_argument_type(parse_size)
"""An argparse `type` that converts `WIDTHxHEIGHT` to (width, height)."""
_parse_box_argument = _create_argument_type(parse_box)
_parse_field_argument = _create_argument_type(parse_field)


def _parse_duration_argument(text: str) -> float:
    if not re.fullmatch(r"\d+(\.\d*)?|inf", text):
        raise ArgumentTypeError(f"duration must be a non-negative number of seconds or inf, got {text!r}")
    return float(text)


def build_parser() -> ArgumentParser:
    """Return the parser. In the namespace that it produces, `handler` is the function that runs the subcommand."""
    parser = ArgumentParser(prog="ecam", description=ecam.__doc__)
    parser.add_argument("--version", action="version", version=f"ecam {ecam.__version__}", help="print ecam's version")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND", help="the subcommand to run")
    for name, summary, handler, add_arguments in (
        ("train", "train a model, optionally with cross-validation", commands.run_train, _add_train_arguments),
        (
            "evaluate",
            "evaluate a model on labeled data and write a report",
            commands.run_evaluate,
            _add_evaluate_arguments,
        ),
        (
            "set-threshold",
            "write a copy of a model with a different decision threshold",
            commands.run_set_threshold,
            _add_set_threshold_arguments,
        ),
        ("export", "export trained weights to an ONNX file", commands.run_export, _add_export_arguments),
        ("build-engine", "build an FP16 TensorRT engine", commands.run_build_engine, _add_build_engine_arguments),
        (
            "predict",
            "score images, videos, directories, a camera or a stream",
            commands.run_predict,
            _add_predict_arguments,
        ),
        (
            "review",
            "write an offline HTML page on which a clinician can review a scored video",
            commands.run_review,
            _add_review_arguments,
        ),
        (
            "check",
            "check the installation, and verify a model's outputs on this machine",
            commands.run_check,
            _add_model_arguments,
        ),
    ):
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(handler=handler)
        add_arguments(subparser)
        subparser.add_argument(
            "--verbose", action="store_true", help="also log diagnostics, such as why a backend was skipped"
        )
    return parser


def _add_model_arguments(parser: ArgumentParser) -> None:
    """Add the model and the options that select its backend."""
    parser.add_argument("model", type=Path, help="model file: .onnx, .engine or .safetensors")
    group = parser.add_argument_group("backend options")
    group.add_argument(
        "--backend", default="auto", help="inference backend: auto (default), tensorrt, onnxruntime, openvino or torch"
    )
    group.add_argument("--device", help="device to run on: cpu, cuda or cuda:N (default: the fastest available)")
    group.add_argument(
        "--precision", default="auto", help="numeric precision: auto (default), fp32, fp16, bf16 or int8"
    )
    group.add_argument("--threads", type=int, help="number of CPU threads (default: chosen automatically)")


def _add_exclude_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--exclude",
        type=_parse_box_argument,
        action="append",
        default=[],
        metavar="X,Y,W,H",
        help="box in pixels to exclude from the field of view, such as text or an inset; may be repeated",
    )


def _add_scoring_arguments(parser: ArgumentParser) -> None:
    """Add the model and the options that affect a single frame's result."""
    _add_model_arguments(parser)
    _add_exclude_argument(parser)
    parser.add_argument(
        "--threshold",
        type=float,
        help="score at or above which a frame is positive, between 0 and 1 (default: from the model card)",
    )
    parser.add_argument(
        "--no-quality-check",
        action="store_true",
        help="also score frames that would be rejected, such as dark, blurred or unfamiliar ones",
    )
    parser.add_argument(
        "--distance-limit",
        type=float,
        help="distance from the training frames above which a frame is rejected as unfamiliar; inf disables this check "
        "(default: from the model card)",
    )


def _add_video_scoring_arguments(parser: ArgumentParser) -> None:
    """Add the scoring options, the field of view and the alert smoothing."""
    _add_scoring_arguments(parser)
    parser.add_argument(
        "--field",
        type=_parse_field_argument,
        default="auto",
        help="field of view: auto to detect it (default), full for the whole frame, "
        "or [rectangle|round|octagon:]X,Y,W,H in pixels",
    )
    parser.add_argument(
        "--smoothing",
        type=float,
        default=0.5,
        metavar="SECONDS",
        help="time constant of the smoothed score that raises alerts (default: 0.5)",
    )


def _add_encoding_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--encoding",
        metavar="NAME",
        help="text encoding of CSV manifests, such as cp1250 (default: detected, and reported if it is a guess)",
    )


def _add_manifest_arguments(parser: ArgumentParser) -> None:
    _add_encoding_argument(parser)
    parser.add_argument(
        "--map",
        action="append",
        metavar="LABEL=CLASS",
        help="treat the data's LABEL as CLASS, or drop its rows if CLASS is empty; may be repeated",
    )


def _add_dataset_arguments(parser: ArgumentParser) -> None:
    """Add the labeled data and the options of its report."""
    parser.add_argument(
        "data",
        type=Path,
        nargs="+",
        help="labeled data: manifests (CSV or xlsx with path, label and patient columns), review marks, "
        "or directories laid out as class/patient/image",
    )
    _add_manifest_arguments(parser)
    parser.add_argument(
        "--by",
        action="append",
        metavar="COLUMN",
        help="also report metrics for each value of this manifest column; may be repeated",
    )
    parser.add_argument(
        "--compare",
        type=Path,
        action="append",
        metavar="RUN",
        help="directory of another report on the same frames, to report paired differences from; may be repeated",
    )


def _add_train_arguments(parser: ArgumentParser) -> None:
    _add_dataset_arguments(parser)
    _add_exclude_argument(parser)
    add_argument = parser.add_argument
    add_argument("--out", type=Path, metavar="RUN", help="output directory of the run (default: runs/model)")
    add_argument(
        "--positive", action="append", metavar="CLASS", help="class that counts toward the score; may be repeated"
    )
    add_argument("--seed", type=int, help="random seed (default: 0)")
    add_argument(
        "--folds",
        type=int,
        help="number of cross-validation folds, assigned by the manifest's fold column if it has one "
        "(default: no cross-validation)",
    )
    add_argument("--arch", choices=("ecam", "cam"), help="architecture; cam is the paper's baseline (default: ecam)")
    add_argument(
        "--recipe",
        choices=("default", "paper"),
        help="training hyperparameters: ecam's defaults, or those of the paper",
    )
    add_argument(
        "--backbone",
        help="backbone network: a timm model name, hf-hub:OWNER/NAME, a timm model's directory, "
        "or [NAME:]FILE.safetensors (default: MobileNetV4-conv-small)",
    )
    add_argument(
        "--init", type=Path, metavar="MODEL", help="ecam weights to fine-tune; their classes may differ from the data's"
    )
    add_argument("--no-pretrained", action="store_true", help="initialize the backbone randomly, and download nothing")
    add_argument(
        "--height",
        help="working height in pixels, or native to keep each image's scale (default: 308; native for patches)",
    )
    add_argument(
        "--steps",
        type=int,
        help="number of training steps; 0 with --init only recalibrates (default: based on the data set's size)",
    )
    add_argument(
        "--int8",
        action="store_true",
        help="quantize the network to INT8 before calibration and testing; it then runs faster on a CPU",
    )
    add_argument(
        "--sensitivity",
        type=float,
        help="set the threshold to reach this sensitivity, from 0 to 1, on the validation frames",
    )
    add_argument("--notes", help="text to store in the model card, such as the training data and its attribution")
    add_argument("--device", choices=("cpu", "cuda"), help="device to train on (default: cuda if there is a GPU)")


def _add_evaluate_arguments(parser: ArgumentParser) -> None:
    _add_scoring_arguments(parser)
    _add_dataset_arguments(parser)
    parser.add_argument(
        "--split", help="split to evaluate on: train, val, test or all (default: test, if the data has splits)"
    )
    parser.add_argument("--out", type=Path, help="output directory of the report (default: a new one under runs/)")


def _add_set_threshold_arguments(parser: ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument("model", type=Path, help="model file: .safetensors or .onnx")
    add_argument("--out", type=Path, required=True, help="model file to write, with the same suffix")
    add_argument("--threshold", type=float, help="score at or above which a frame is positive, between 0 and 1")
    add_argument(
        "--sensitivity",
        type=float,
        help="instead of --threshold, use the highest threshold that reaches this frame-level sensitivity on --data",
    )
    add_argument(
        "--specificity",
        type=float,
        help="instead of --threshold, use the lowest threshold that reaches this frame-level specificity on --data",
    )
    add_argument(
        "--data",
        type=Path,
        nargs="+",
        help="labeled data to choose the threshold on, in the formats of `ecam evaluate`; do not use the test data",
    )
    add_argument("--split", help="split of --data: train, val, test or all (default: val, if the data has splits)")
    _add_manifest_arguments(parser)
    _add_exclude_argument(parser)


def _add_screen_arguments(parser: ArgumentParser) -> None:
    """Add the options that embed preprocessing and postprocessing in an exported model."""
    parser.add_argument(
        "--screen",
        type=parse_size_argument,
        metavar="WxH",
        help="embed preprocessing and postprocessing for raw video frames of this size, for hosts that do not use ecam",
    )
    parser.add_argument(
        "--field",
        type=_parse_field_argument,
        help="with --screen, the fixed field of view: full, or [rectangle|round|octagon:]X,Y,W,H in pixels",
    )
    _add_exclude_argument(parser)


def _add_export_arguments(parser: ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument("weights", type=Path, nargs="?", help=".safetensors file to export (default: the reference model)")
    add_argument("--out", type=Path, help="ONNX file to write (default: build/model.onnx)")
    add_argument("--fp16", action="store_true", help="compute convolutions in FP16, for GPUs")
    add_argument("--all-scales", action="store_true", help="also output each class's eCAM at every scale")
    add_argument(
        "--size", type=parse_size_argument, metavar="WxH", help="fix the input size, for hosts that need static shapes"
    )
    add_argument(
        "--float-input",
        action="store_true",
        help="take float32 NCHW input from 0 to 255, for hosts that cannot pass uint8",
    )
    _add_screen_arguments(parser)


def _add_build_engine_arguments(parser: ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument("model", type=Path, nargs="?", help=".safetensors or .onnx file (default: the reference model)")
    add_argument("--out", type=Path, help="engine file to write (default: build/model.engine)")
    for option, help_text in (
        ("--min", "minimum input size, after scaling to the working height (default: 224x308)"),
        ("--opt", "input size to optimize for (default: the maximum)"),
        ("--max", "maximum input size, after scaling to the working height (default: 696x308)"),
    ):
        add_argument(option, type=parse_size_argument, metavar="WxH", help=help_text)
    add_argument("--batch", type=int, default=1, help="maximum batch size (default: 1)")
    add_argument(
        "--builder",
        choices=("auto", "tensorrt", "tensorrt_rtx"),
        default="auto",
        help="library that builds the engine (default: auto, which selects an installed one)",
    )
    _add_screen_arguments(parser)


def _add_predict_arguments(parser: ArgumentParser) -> None:
    _add_video_scoring_arguments(parser)
    add_argument = parser.add_argument
    add_argument(
        "inputs",
        nargs="+",
        metavar="INPUT",
        help="images, videos, DICOM files, directories and manifests; or one live feed: a URL, "
        "or camera:DEVICE[?size=WxH&rate=N&format=NAME]",
    )
    add_argument(
        "--csv",
        type=Path,
        metavar="FILE",
        help="table with one row per frame; a rerun skips the files that it already holds (default: standard output)",
    )
    add_argument(
        "--events",
        type=Path,
        metavar="FILE",
        help="table with one row per event (default: NAME.events.csv beside --csv, if there is a video)",
    )
    add_argument(
        "--patients",
        type=Path,
        metavar="FILE",
        help="table with one row per patient; requires a manifest with a patient column",
    )
    _add_encoding_argument(parser)
    add_argument(
        "--overlay", type=Path, metavar="DIR", help="directory to write images and videos with heatmap overlays to"
    )
    add_argument(
        "--keep-border",
        action="store_true",
        help="do not black out the pixels that are not scored in overlays; they may show the patient's name",
    )
    add_argument("--show", action="store_true", help="play the input in real time in a window, with its overlay")
    add_argument(
        "--reconnect",
        type=_parse_duration_argument,
        default=60.0,
        metavar="SECONDS",
        help="how long to retry a live feed that disconnects; inf for no limit (default: 60)",
    )
    add_argument("--scheduler", metavar="ADDRESS", help="address of a Dask scheduler to distribute the files with")


def _add_review_arguments(parser: ArgumentParser) -> None:
    _add_video_scoring_arguments(parser)
    parser.add_argument("video", type=Path, help="video file to review")
    parser.add_argument(
        "--out", type=Path, required=True, help="HTML file to write; a copy of the video is written beside it"
    )
    parser.add_argument(
        "--keep-unassessed",
        action="store_true",
        help="show the field of view of rejected frames unmodified; it may show a form, a room or a face",
    )
