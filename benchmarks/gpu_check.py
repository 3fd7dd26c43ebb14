"""Run the GPU tests, parity, latency and a short soak test on every GPU backend, and write one JSON file."""

import argparse
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path

import latency
import parity
import soak
from ecam.backends.cuda.device import CudaDevice
from harness.deployments import Deployments
from harness.measuring import DEFAULT_SIZES, create_argument_parser, run_benchmark, write_results

StageResult = Mapping[str, object]
"""The JSON results of a stage. The stage has passed only if `passed` is present and true."""
_MIN_SPEED_UP = 2  # over the fastest unoptimized export
_MAX_TEST_OUTPUT_CHARACTERS = 20_000


def _run_tests_stage(_deployments: Deployments) -> StageResult:
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "tests/gpu"]
    process = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    print(process.stdout)
    return {
        "passed": process.returncode == 0 and " passed" in process.stdout,
        "output": process.stdout[-_MAX_TEST_OUTPUT_CHARACTERS:],
    }


def _run_parity_stage(deployments: Deployments) -> StageResult:
    return parity.report_results(deployments, parity.compare_backends(deployments, DEFAULT_SIZES, [], "cuda"), [])


def _run_latency_stage(deployments: Deployments) -> StageResult:
    # Only one size, because each size is compiled twice, and compilation takes most of the time.
    results = latency.measure_latency(deployments, DEFAULT_SIZES[-1:], 500, "cuda")
    latency.print_results(results)
    speed_ups = [ratios[latency.SPEED_UP_KEY] or 0 for ratios in results["ratios"].values()]
    return {**results, "passed": all(speed_up >= _MIN_SPEED_UP for speed_up in speed_ups)}


def _run_soak_stage(deployments: Deployments) -> StageResult:
    return soak.soak_backends(deployments, 500, 10, "cuda", frames_per_size=10)


_STAGES = {
    "tests": _run_tests_stage,
    "parity": _run_parity_stage,
    "latency": _run_latency_stage,
    "soak": _run_soak_stage,
}


def run_stages(stages: Mapping[str, Callable[[], StageResult]], json_path: Path) -> bool:
    """Run every stage, and print its name, outcome and duration as it ends.

    Args:
        stages: The stages in order, by name.
        json_path: The results file, which is rewritten after each stage so that an interrupted run keeps its results.

    Returns:
        Whether all stages passed.
    """
    results: dict[str, dict[str, object]] = {}
    for name, run_stage in stages.items():
        start_s = time.monotonic()
        try:
            result = {"passed": False, **run_stage()}
        except Exception:  # GPU time is limited, so record the failure and continue with the next stage
            result = {"passed": False, "output": traceback.format_exc()}
            print(result["output"], file=sys.stderr)
        results[name] = result | {"seconds": round(time.monotonic() - start_s)}
        write_results(json_path, results)
        print(f"Stage {name} {'passed' if result['passed'] else 'FAILED'} in {results[name]['seconds']} s.", flush=True)
    failed_names = [name for name, result in results.items() if not result["passed"]]
    print(f"FAILED: {', '.join(failed_names)}." if failed_names else f"Passed: {', '.join(results)}.")
    return not failed_names


def create_parser() -> argparse.ArgumentParser:
    """Create the script's argument parser."""
    parser = create_argument_parser(__doc__, "gpu-check")
    parser.add_argument(
        "--stages", nargs="+", choices=_STAGES, default=list(_STAGES), help="stages to run, in order (default: all)"
    )
    return parser


def main(options: argparse.Namespace) -> int:
    """Run the stages that the parsed `options` select, and return 1 if any fails."""
    with closing(CudaDevice(0)) as device:
        print(f"Checking {device.name}", flush=True)
    deployments = Deployments(options.model, options.weights)
    has_passed = run_stages({name: partial(_STAGES[name], deployments) for name in options.stages}, options.json)
    deployments.print_skip_reasons()
    return int(not has_passed)


if __name__ == "__main__":
    run_benchmark(create_parser(), main)
