"""Command-line handling, timing, and the output of results as tables and JSON."""

import argparse
import os
import platform
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NoReturn, TypedDict

import numpy as np

from ecam.apps.check import describe_gpu, get_package_versions
from ecam.file_io import write_json
from ecam_cli.exits import run_with_error_handling
from ecam_cli.parser import parse_size_argument

DEFAULT_SIZES = [(458, 308), (517, 308), (577, 308), (636, 308), (696, 308)]
"""The frame sizes of the latency and parity benchmarks."""
CACHE_DIRECTORY = Path("build/benchmarks")
"""Where generated models, datasets and recordings are kept between runs."""
_CALLS_PER_BLOCK = 10
_WARMUP_CALLS_PER_BLOCK = 2
_PAUSE_BEFORE_BLOCK_S = 0.03


class Timing(TypedDict):
    """The percentiles of a call's duration, and the duration of the `first` call, all in milliseconds."""

    p50: float
    p95: float
    p99: float
    first: float


def create_argument_parser(description: str | None, name: str, *, model: bool = True) -> argparse.ArgumentParser:
    """Create a benchmark's argument parser, with the `--json` option.

    Args:
        description: The text at the top of `--help`.
        name: The stem of the default JSON file in `build/`.
        model: Whether to add the `model` argument and the `--weights` option.

    Returns:
        The parser.
    """
    parser = argparse.ArgumentParser(description=description)
    if model:
        parser.add_argument(
            "model", type=Path, nargs="?", help="weights, an ONNX file or an engine (default: the reference model)"
        )
        parser.add_argument("--weights", type=Path, help="weights that the ONNX file or engine was built from")
    json_path = Path(f"build/{name}.json")
    parser.add_argument("--json", type=Path, default=json_path, help=f"results file to write (default: {json_path})")
    return parser


def add_sizes_argument(parser: argparse.ArgumentParser) -> None:
    """Add the `--sizes` option to `parser`."""
    parser.add_argument(
        "--sizes",
        type=parse_size_argument,
        nargs="+",
        default=DEFAULT_SIZES,
        metavar="WxH",
        help="frame sizes (default: five from 458x308 to 696x308)",
    )


def run_benchmark(parser: argparse.ArgumentParser, command: Callable[[argparse.Namespace], int | None]) -> NoReturn:
    """Call `command` with the arguments that `parser` reads from the command line, and exit with its status."""
    sys.exit(run_with_error_handling(command, parser.parse_args()))


def measure_duration_ms(call: Callable[[], object]) -> float:
    """Run `call` once, and return its wall-clock duration in milliseconds."""
    start_s = time.perf_counter()
    call()
    return 1000 * (time.perf_counter() - start_s)


def time_interleaved_calls(calls: Mapping[str, Callable[[], object]], run_count: int) -> dict[str, Timing]:
    """Time several calls in alternating blocks, so that a change in the machine's load affects all of them equally.

    Before each block, a pause lets the previous call's threads stop spinning. Untimed calls then wake the next call's
    threads and fill the CPU caches.

    Args:
        calls: The functions to time, by name.
        run_count: The number of timed calls of each.

    Returns:
        The timings, by name.
    """
    first_call_ms = {name: measure_duration_ms(call) for name, call in calls.items()}
    durations_ms: dict[str, list[float]] = {name: [] for name in calls}
    for completed_count in range(0, run_count, _CALLS_PER_BLOCK):
        call_count = _WARMUP_CALLS_PER_BLOCK + min(_CALLS_PER_BLOCK, run_count - completed_count)
        for name, call in calls.items():
            time.sleep(_PAUSE_BEFORE_BLOCK_S)
            durations_ms[name] += [measure_duration_ms(call) for _ in range(call_count)][_WARMUP_CALLS_PER_BLOCK:]
    timings = {}
    for name, samples_ms in durations_ms.items():
        p50, p95, p99 = map(float, np.percentile(samples_ms, (50, 95, 99)))
        timings[name] = Timing(p50=p50, p95=p95, p99=p99, first=first_call_ms[name])
    return timings


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print `header` and `rows` as a Markdown table with aligned columns."""
    lines = [list(header), *([_format_cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    for cells in lines:
        print("| " + " | ".join(map(str.ljust, cells, widths)) + " |")
    print(flush=True)


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.4g}" if value >= 1000 else f"{value:.3g}"
    return "" if value is None else str(value)


def write_results(path: Path, results: Mapping[str, object]) -> None:
    """Write `results` to the JSON file `path`, with a description of this machine under the key `machine`."""
    machine = {
        "system": platform.platform(),
        "cores": os.cpu_count(),
        "gpu": describe_gpu(),
        "versions": get_package_versions(),
    }
    write_json(path, {"machine": machine, **results})
    print(f"Wrote {path}")
