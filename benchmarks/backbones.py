"""Train each verified backbone for a few steps on synthetic frames, export it, build an engine and check parity."""

import argparse
import sys
import tempfile
from pathlib import Path

import torch
from msgspec import structs

import parity
from ecam.imaging.synthetic import write_synthetic_dataset
from ecam_training.fitting.quantization import requantize_weights
from ecam_training.model.weights import load_model, save_model
from ecam_training.workflows.preflight import VERIFIED_BACKBONES, randomize_heads
from harness.deployments import Deployments
from harness.measuring import DEFAULT_SIZES, create_argument_parser, print_table, run_benchmark, write_results
from harness.processes import measure_python_process

_MAX_EXPORT_DURATION_S = 120


def measure_backbone(backbone: str, manifest_path: Path, run_directory: Path, *, int8: bool) -> dict[str, float | bool]:
    """Take one backbone from training to an engine.

    Args:
        backbone: A timm model name.
        manifest_path: The training data.
        run_directory: Where to write the weights, the ONNX file and the engine.
        int8: Whether to train for INT8.

    Returns:
        A table row with each command's duration, the largest parity errors, and `passed`.
    """
    weights_path, onnx_path = run_directory / "model.safetensors", run_directory / "model.onnx"
    arguments = "--backbone", backbone, "--no-pretrained", "--steps", 4, "--height", 308, *(["--int8"] if int8 else [])
    durations_s = {"train, s": _time_command("train", manifest_path, "--out", run_directory, *arguments)}

    network, card = load_model(weights_path)
    torch.manual_seed(0)
    randomize_heads(network)
    requantize_weights(network)
    save_model(network, structs.replace(card, logit_scale=1.0), weights_path)

    durations_s["export, s"] = _time_command("export", weights_path, "--out", onnx_path)
    durations_s["engine, s"] = _time_command("build-engine", onnx_path, "--out", run_directory / "model.engine")
    rows = parity.compare_backends(Deployments(onnx_path), [DEFAULT_SIZES[0], DEFAULT_SIZES[-1]], [], "cpu")
    errors = {f"{name} error": max(row[name] for row in rows) for name in ("logit", "heatmap")}
    has_passed = all(row["passed"] for row in rows) and durations_s["export, s"] < _MAX_EXPORT_DURATION_S
    return durations_s | errors | {"passed": has_passed}


def _time_command(*arguments: object) -> float:
    return measure_python_process("-m", "ecam", *arguments).duration_s


def main(options: argparse.Namespace) -> int:
    """Run the benchmark with the parsed `options`, and return 1 if a backbone fails."""
    results = {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = Path(temporary_directory)
        manifest_path = write_synthetic_dataset(work_directory / "data", 6, 1)
        for backbone in options.only:
            print(backbone, file=sys.stderr)
            results[backbone] = measure_backbone(backbone, manifest_path, work_directory / backbone, int8=options.int8)
    print_table(("backbone", *results[options.only[0]]), [(name, *row.values()) for name, row in results.items()])
    write_results(options.json, results)
    return int(not all(row["passed"] for row in results.values()))


if __name__ == "__main__":
    parser = create_argument_parser(__doc__, "backbones", model=False)
    parser.add_argument(
        "--only", nargs="+", default=VERIFIED_BACKBONES, metavar="NAME", help="timm names (default: all verified)"
    )
    parser.add_argument("--int8", action="store_true", help="train each backbone for INT8")
    run_benchmark(parser, main)
