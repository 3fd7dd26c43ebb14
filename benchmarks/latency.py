"""Measure the latency from a host frame to a score and a full-size heatmap, for each backend and unoptimized export."""

import argparse
import io
import math
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TypedDict

from matplotlib.figure import Figure

from ecam import BackendError, Classifier, EcamError, Field
from ecam.array_types import Pixels, Size
from ecam.backends.base import HeatmapMode
from ecam.file_io import write_bytes
from ecam.imaging.synthetic import compose_screen, vessel_frame
from ecam.optional_imports import import_optional
from harness.deployments import Deployments
from harness.measuring import (
    Timing,
    add_sizes_argument,
    create_argument_parser,
    print_table,
    run_benchmark,
    time_interleaved_calls,
    write_results,
)
from harness.peers import InferenceCall, Peers

SPEED_UP_KEY = "speed-up over the fastest unoptimized export"
_NO_CHECKS_SUFFIX = ", no field or quality check"


class LatencyResults(TypedDict):
    """The result of `measure_latency`.

    Attributes:
        default: The name of the deployment that ecam selects by default.
        ms: The timings, by frame size as "WxH" and then by deployment.
        ratios: Ratios of medians, by frame size and then by description. None if one of the deployments did not run.
        skipped: Maps each deployment that could not run to the reason.
    """

    default: str
    ms: dict[str, dict[str, Timing]]
    ratios: dict[str, dict[str, float | None]]
    skipped: dict[str, str]


def measure_latency(
    deployments: Deployments,
    sizes: Sequence[Size],
    run_count: int,
    device_type: str | None = None,
    *,
    include_slow_peers: bool = False,
) -> LatencyResults:
    """Time every backend and peer on one synthetic frame of each size.

    Args:
        deployments: The model to measure. Peers are skipped if its weights are unknown.
        sizes: At least one frame size.
        run_count: The number of timed calls for each deployment and size.
        device_type: "cpu", "cuda", or None for both.
        include_slow_peers: Whether to add `torch.compile` and pytorch-grad-cam on the CPU.

    Returns:
        The timings and their ratios.

    Raises:
        EcamError: If no backend can run the model, or the frame is rejected.
    """
    peers = Peers(deployments.weights_path, deployments.cache_directory) if deployments.weights_path else None
    if peers is None:
        deployments.skip_reasons["every peer"] = "the weights are unknown; pass --weights"
    timings_by_size, ratios_by_size = {}, {}
    for width, height in sizes:
        frame = vessel_frame(width, width, height, lesion=True)[0]
        with ExitStack() as stack:
            calls, default_classifier = _create_ecam_calls(deployments, frame, device_type, stack)
            default_name, default_device_type = next(iter(calls)), default_classifier.backend_info.device_type
            if default_device_type == "cuda":
                calls |= _create_gpu_frame_calls(deployments, default_name, stack)
            for peer_device_type in [device_type] if device_type else ["cuda", "cpu"]:
                factories = peers.get_call_factories(peer_device_type, include_slow=include_slow_peers) if peers else {}
                for name, create_call in factories.items():
                    try:
                        calls[name] = create_call(frame)
                    except BackendError as error:
                        deployments.skip_reasons[name] = str(error)
            timings = time_interleaved_calls(calls, run_count)
        timings_by_size[f"{width}x{height}"] = timings
        ratios_by_size[f"{width}x{height}"] = _compute_ratios(timings, default_name, default_device_type)
    return LatencyResults(
        default=default_name, ms=timings_by_size, ratios=ratios_by_size, skipped=deployments.skip_reasons
    )


def _create_ecam_calls(
    deployments: Deployments, frame: Pixels, device_type: str | None, stack: ExitStack
) -> tuple[dict[str, InferenceCall], Classifier]:
    """Open ecam's deployments on `stack`. Return their calls, with the default first, and the default classifier."""
    warmup_sizes = [(frame.shape[1], frame.shape[0])] if device_type == "cuda" else []
    classifiers = list(map(stack.enter_context, deployments.open_classifiers(device_type, sizes=warmup_sizes)))
    if not classifiers:
        deployments.print_skip_reasons()
        raise EcamError("no backend can run this model on this machine")
    default_classifier = classifiers[0]
    classifiers_by_name = {f"ecam {classifier.backend}": classifier for classifier in classifiers}
    classifiers_by_name[f"ecam {default_classifier.backend}{_NO_CHECKS_SUFFIX}"] = stack.enter_context(
        next(deployments.open_classifiers(device_type, field="full", check_quality=False, sizes=warmup_sizes))
    )
    if deployments.weights_path and not deployments.card.int8 and default_classifier.backend_info.name == "openvino":
        int8_classifier = stack.enter_context(
            Classifier(deployments.get_int8_timing_model_path(), backend="openvino", distance_limit=math.inf)
        )
        classifiers_by_name[f"ecam {int8_classifier.backend}"] = int8_classifier
    calls: dict[str, InferenceCall] = {
        name: partial(_predict_or_raise, classifier, frame) for name, classifier in classifiers_by_name.items()
    }
    return calls, default_classifier


def _create_gpu_frame_calls(deployments: Deployments, default_name: str, stack: ExitStack) -> dict[str, InferenceCall]:
    """Return calls for a 1080p screen in GPU memory, with the heatmap left there. They are skipped without CuPy."""
    try:
        cupy = import_optional("cupy", "cuda")
    except BackendError as error:
        deployments.skip_reasons["a frame on the GPU"] = str(error)
        return {}
    screen = cupy.asarray(compose_screen(vessel_frame(1, 385, lesion=True)[0], corner=0.2))
    classifier = stack.enter_context(
        next(deployments.open_classifiers("cuda", sizes=[(1350, 1080)], screens=[(1920, 1080)]))
    )
    predict = partial(_predict_or_raise, classifier, screen, heatmap="device")
    return {
        f"{default_name}, a 1080p GPU frame": predict,
        f"{default_name}, a 1080p GPU frame, fixed field": partial(predict, field=classifier.predict(screen).field),
    }


def _predict_or_raise(
    classifier: Classifier, frame: Pixels, *, heatmap: HeatmapMode = True, field: Field | None = None
) -> None:
    """Score `frame`, and raise if it is rejected, because the duration would then exclude the network."""
    if (reason := classifier.predict(frame, heatmap=heatmap, field=field).reason) is not None:
        raise EcamError(f"the benchmark's frame was rejected as {reason!r}, so the network did not run")


def _compute_ratios(timings: dict[str, Timing], default_name: str, device_type: str) -> dict[str, float | None]:
    def find_min_median(prefix: str, precision: str = "") -> float:
        medians_ms = [
            timing["p50"]
            for name, timing in timings.items()
            if name.startswith(prefix) and device_type in name and name.endswith(precision)
        ]
        return min(medians_ms, default=math.nan)

    default_ms, no_checks_ms = timings[default_name]["p50"], timings[default_name + _NO_CHECKS_SUFFIX]["p50"]
    ratios = {
        SPEED_UP_KEY: find_min_median("unoptimized") / default_ms,
        "the same, both in fp32": find_min_median("unoptimized", "fp32") / find_min_median("ecam", "fp32"),
        "the same, ecam in int8": find_min_median("unoptimized") / find_min_median("ecam", "int8"),
        "speed-up over Grad-CAM": find_min_median("grad-cam") / default_ms,
        "time relative to the backbone, without the checks": no_checks_ms / find_min_median("backbone"),
    }
    return {name: None if math.isnan(ratio) else ratio for name, ratio in ratios.items()}


def print_results(results: LatencyResults) -> None:
    """Print the timings and the ratios of `results` as two tables."""
    timing_rows = [
        (size, name, timing["p50"], timing["p95"], timing["p99"], timing["first"])
        for size, timings in results["ms"].items()
        for name, timing in timings.items()
    ]
    print_table(("size", "deployment", "p50 ms", "p95 ms", "p99 ms", "first call ms"), timing_rows)
    ratios_by_size = results["ratios"]
    ratio_names = [name for name, ratio in next(iter(ratios_by_size.values())).items() if ratio]
    print_table(
        (results["default"], *ratios_by_size),
        [(name, *(ratios[name] for ratios in ratios_by_size.values())) for name in ratio_names],
    )


def write_plot(timings_by_size: dict[str, dict[str, Timing]], output_path: Path) -> None:
    """Plot each deployment's median in `timings_by_size` against the frame size, as a PNG at `output_path`."""
    figure = Figure((9, 5), layout="constrained")
    axes = figure.add_subplot(xlabel="Frame size", ylabel="Median ms, host to host", yscale="log")
    for name in next(iter(timings_by_size.values())):
        line_style = "o-" if name.startswith("ecam") else ":" if name.startswith("backbone") else "s--"
        medians_ms = [timings[name]["p50"] for timings in timings_by_size.values()]
        axes.plot(list(timings_by_size), medians_ms, line_style, label=name)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("{x:g}")
    figure.legend(loc="outside right upper", fontsize="small")
    png_buffer = io.BytesIO()
    figure.savefig(png_buffer, format="png", dpi=120)
    write_bytes(output_path, png_buffer.getvalue())


def main(options: argparse.Namespace) -> int:
    """Run the benchmark with the parsed `options`, and return 1 if the latency exceeds `--budget-ms`."""
    if options.runs < 1:
        raise EcamError(f"--runs must be at least 1, got {options.runs}")
    deployments = Deployments(options.model, options.weights)
    results = measure_latency(
        deployments, options.sizes, options.runs, options.device, include_slow_peers=options.slow_peers
    )
    print_results(results)
    deployments.print_skip_reasons()
    write_results(options.json, results)
    write_plot(results["ms"], options.json.with_suffix(".png"))
    max_p99_ms = max(timings[results["default"]]["p99"] for timings in results["ms"].values())
    is_over_budget = options.budget_ms is not None and max_p99_ms > options.budget_ms
    if is_over_budget:
        print(f"Over budget: {results['default']} has a p99 of {max_p99_ms:.2f} ms, above {options.budget_ms} ms")
    return int(is_over_budget)


if __name__ == "__main__":
    parser = create_argument_parser(__doc__, "latency")
    add_sizes_argument(parser)
    parser.add_argument("--runs", type=int, default=100, help="timed calls for each deployment and size (default: 100)")
    parser.add_argument("--device", choices=("cpu", "cuda"), help="device type to measure (default: both)")
    parser.add_argument("--slow-peers", action="store_true", help="add torch.compile on the CPU, and pytorch-grad-cam")
    parser.add_argument("--budget-ms", type=float, help="fail if the default backend's p99 exceeds this at any size")
    run_benchmark(parser, main)
