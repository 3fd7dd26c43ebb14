"""Test long-running use: memory growth over many frames and opens, idle CPU load, and calls from several threads.

The exit status is 1 if threads change a result, memory grows, or an idle classifier uses CPU time.
"""

import argparse
import gc
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import psutil

from ecam import Classifier, EcamError
from ecam.array_types import Pixels
from ecam.backends.cuda.device import CudaDevice
from ecam.imaging.synthetic import vessel_frame
from harness.deployments import Deployments
from harness.measuring import create_argument_parser, print_table, run_benchmark, write_results

_SIZE_COUNT = 50
_MAX_RESIDENT_GROWTH_PERCENT = 5
_MAX_GPU_GROWTH_MB = 64
_MAX_IDLE_CPU_PERCENT = 2
_IDLE_DURATION_S = 3
_MEMORY_SAMPLE_COUNT = 10
_THREAD_COUNT = 4
_THREADED_REPEAT_COUNT = 40


class MemoryGrowth(NamedTuple):
    """The increase of resident memory, `resident_percent`, and of the GPU's used memory, `gpu_mb`."""

    resident_percent: float
    gpu_mb: float


@dataclass(frozen=True)
class SoakResult:
    """The result of `soak_classifier`.

    Attributes:
        is_thread_safe: Whether concurrent calls gave the same results as serial ones.
        growth_over_frames: The memory growth while predicting frames of many sizes.
        growth_over_opens: The memory growth while opening and closing classifiers.
        idle_cpu_percent: The CPU load with an open, idle classifier, as a percentage of one core.
    """

    is_thread_safe: bool
    growth_over_frames: MemoryGrowth
    growth_over_opens: MemoryGrowth
    idle_cpu_percent: float

    @property
    def has_passed(self) -> bool:
        """Whether every measurement is within its limit."""
        is_memory_stable = all(
            growth.resident_percent < _MAX_RESIDENT_GROWTH_PERCENT and growth.gpu_mb < _MAX_GPU_GROWTH_MB
            for growth in (self.growth_over_frames, self.growth_over_opens)
        )
        return self.is_thread_safe and is_memory_stable and self.idle_cpu_percent < _MAX_IDLE_CPU_PERCENT


def measure_memory_growth(
    run_step: Callable[[int], object], warmup_step_count: int, step_count: int, *, uses_gpu: bool
) -> MemoryGrowth:
    """Compare the memory in use after a warm-up with that after further steps. Each is the peak over ten steps.

    Args:
        run_step: Called with each step's index, from 0.
        warmup_step_count: The number of steps before the first measurement.
        step_count: The number of steps between the two measurements.
        uses_gpu: Whether to measure GPU memory too.

    Returns:
        The growth.
    """
    peaks = []
    for start, stop in ((0, warmup_step_count), (warmup_step_count, warmup_step_count + step_count)):
        samples = []
        for index in range(start, stop):
            run_step(index)
            if index >= stop - _MEMORY_SAMPLE_COUNT:
                gc.collect()
                # Negated free memory differs from used memory by a constant, which cancels in the growth.
                samples.append((psutil.Process().memory_info().rss, -_get_free_gpu_bytes() if uses_gpu else 0))
        peaks.append(np.max(samples, axis=0))
    (resident_before, gpu_before), (resident_after, gpu_after) = peaks
    return MemoryGrowth(float(100 * (resident_after / resident_before - 1)), float(gpu_after - gpu_before) / 1e6)


def _get_free_gpu_bytes() -> int:
    with closing(CudaDevice(0)) as device, device.make_current():
        return int(device.call("cuMemGetInfo"))


def _is_thread_safe(classifier: Classifier, frames: Sequence[Pixels]) -> bool:
    """Return whether concurrent predictions of `frames` equal the serial ones exactly."""
    serial_predictions = [classifier.predict(frame) for frame in frames]
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        threaded_predictions = list(pool.map(classifier.predict, list(frames) * _THREADED_REPEAT_COUNT))
    return all(
        actual.score == expected.score and np.array_equal(np.asarray(actual.heatmap), np.asarray(expected.heatmap))
        for actual, expected in zip(threaded_predictions, serial_predictions * _THREADED_REPEAT_COUNT, strict=True)
    )


def _measure_idle_cpu_percent() -> float:
    start_cpu_s = time.process_time()
    time.sleep(_IDLE_DURATION_S)
    return 100 * (time.process_time() - start_cpu_s) / _IDLE_DURATION_S


def soak_classifier(
    open_classifier: Callable[[], Classifier], frame_count: int, open_count: int, *, frames_per_size: int = 1
) -> SoakResult:
    """Run the soak test on one backend.

    Args:
        open_classifier: Opens a new classifier on that backend.
        frame_count: The number of predictions after the warm-up. They cycle through 50 frame sizes.
        open_count: The number of times that a classifier is opened and closed after the warm-up.
        frames_per_size: The number of consecutive predictions at each size.

    Returns:
        The measurements.
    """
    widest_frame = vessel_frame(0, 696, lesion=True)[0]
    frames = [widest_frame[:, : 224 + 9 * index] for index in range(_SIZE_COUNT)]

    def open_and_predict(_index: int) -> None:
        with open_classifier() as new_classifier:
            new_classifier.predict(frames[0])

    with open_classifier() as classifier:
        uses_gpu = classifier.backend_info.device_type == "cuda"
        is_thread_safe = _is_thread_safe(classifier, frames[:3])
        growth_over_frames = measure_memory_growth(
            lambda index: classifier.predict(frames[index // frames_per_size % _SIZE_COUNT]),
            max(frame_count // 20, _SIZE_COUNT * frames_per_size),  # the warm-up must include every size
            frame_count,
            uses_gpu=uses_gpu,
        )
        idle_cpu_percent = _measure_idle_cpu_percent()
        growth_over_opens = measure_memory_growth(
            open_and_predict, max(10, open_count // 5), open_count, uses_gpu=uses_gpu
        )
    return SoakResult(is_thread_safe, growth_over_frames, growth_over_opens, idle_cpu_percent)


def soak_backends(
    deployments: Deployments,
    frame_count: int,
    open_count: int,
    device_type: str | None,
    *,
    backend_name: str | None = None,
    frames_per_size: int = 1,
) -> dict[str, object]:
    """Run `soak_classifier` on each backend and precision, and print the results as a table.

    Args:
        deployments: The model to test.
        frame_count: As for `soak_classifier`.
        open_count: As for `soak_classifier`.
        device_type: "cpu", "cuda", or None for both.
        backend_name: The only backend to test, or None for all.
        frames_per_size: As for `soak_classifier`.

    Returns:
        The JSON results, with the overall outcome in `passed`.

    Raises:
        EcamError: If no selected backend can run the model.
    """
    results = {}
    for classifier in deployments.open_classifiers(device_type):
        classifier.close()
        info = classifier.backend_info
        if backend_name in (None, info.name):
            open_classifier = partial(
                Classifier,
                deployments.get_backend_model_path(info.name, info.device, info.precision),
                backend=info.name,
                device=info.device,
                precision=info.precision,
                distance_limit=math.inf,
            )
            results[classifier.backend] = soak_classifier(
                open_classifier, frame_count, open_count, frames_per_size=frames_per_size
            )
    if not results:
        raise EcamError("no backend that --backend and --device select can run this model on this machine")
    _print_results(results, frame_count, open_count)
    return {
        "backends": {name: asdict(result) | {"passed": result.has_passed} for name, result in results.items()},
        "passed": all(result.has_passed for result in results.values()),
    }


def _print_results(results: dict[str, SoakResult], frame_count: int, open_count: int) -> None:
    growth_columns = f"% over {frame_count} frames", "GPU MB", f"% over {open_count} opens", "GPU MB"
    rows = [
        (
            name,
            result.is_thread_safe,
            *result.growth_over_frames,
            *result.growth_over_opens,
            result.idle_cpu_percent,
            result.has_passed,
        )
        for name, result in results.items()
    ]
    print_table(("backend", "thread-safe", *growth_columns, "idle CPU %", "passed"), rows)


def main(options: argparse.Namespace) -> int:
    """Run the soak test with the parsed `options`, and return 1 if a backend fails it."""
    results = soak_backends(
        Deployments(options.model), options.frames, options.opens, options.device, backend_name=options.backend
    )
    write_results(options.json, results)
    return int(not results["passed"])


if __name__ == "__main__":
    parser = create_argument_parser(__doc__, "soak")
    parser.add_argument("--frames", type=int, default=10_000, help="number of frames to predict (default: 10000)")
    parser.add_argument("--opens", type=int, default=100, help="number of classifiers to open (default: 100)")
    parser.add_argument("--device", choices=("cpu", "cuda"), help="device type to test (default: both)")
    parser.add_argument("--backend", help="backend to test (default: all)")
    run_benchmark(parser, main)
