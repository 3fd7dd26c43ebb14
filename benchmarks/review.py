"""Benchmark `ecam review` on 1080p30: run time versus `ecam predict`, memory, and load and seek time in Chromium."""

import argparse
import random
import shutil
import statistics
from pathlib import Path

from playwright.sync_api import sync_playwright

from ecam import EcamError
from harness.deployments import Deployments
from harness.measuring import create_argument_parser, print_table, run_benchmark, write_results
from harness.processes import NO_DISTANCE_LIMIT_ARGUMENTS, get_or_create_recording, measure_python_process

_SEEK_COUNT, _RUN_PAIR_COUNT = 50, 3
_OUTPUT_DIRECTORY = Path("build/benchmarks")
# Resolves when the page has drawn the proxy video's frame at `time`, with the milliseconds elapsed since `startTime`.
_WAIT_FOR_FRAME_SCRIPT = """(time, startTime) => new Promise(resolve => {
  const video = getElement("proxy-video"), canvas = getElement("frame-canvas");
  const pollFrame = () => video.readyState > 1 && !video.seeking && canvas.dataset.time === String(time)
    ? resolve(performance.now() - startTime) : requestAnimationFrame(pollFrame);
  requestAnimationFrame(pollFrame);
})"""
_MEASURE_LOAD_SCRIPT = f"() => ({_WAIT_FOR_FRAME_SCRIPT})(player.getPosition(), 0)"
_MEASURE_SEEK_SCRIPT = f"""time => {{
  const startTime = performance.now();
  player.seekToTime(time);
  return ({_WAIT_FOR_FRAME_SCRIPT})(player.getPosition(), startTime);
}}"""


def measure_browser_latency(page_path: Path, duration_s: int) -> dict[str, float]:
    """Open a review in headless Chromium, and time its first frame and 50 random seeks.

    Args:
        page_path: The review's HTML file.
        duration_s: The duration of the recording.

    Returns:
        The number of events and the latencies in seconds, by row title.

    Raises:
        EcamError: If Chromium is not installed.
    """
    if not (chromium_path := shutil.which("chromium")):
        raise EcamError("`chromium` was not found on PATH; install it")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium_path)
        page = browser.new_page(viewport={"width": 1366, "height": 650})
        page.goto(page_path.absolute().as_uri())
        load_latency_ms = page.evaluate(_MEASURE_LOAD_SCRIPT)
        seek_targets_ms = random.Random(0).sample(range(1000 * duration_s), _SEEK_COUNT)
        seek_latencies_ms = [page.evaluate(_MEASURE_SEEK_SCRIPT, target_ms) for target_ms in seek_targets_ms]
        return {
            "events": page.locator("#event-list img").count(),
            "opens, s": load_latency_ms / 1000,
            "seeks, median s": statistics.median(seek_latencies_ms) / 1000,
            "seeks, slowest s": max(seek_latencies_ms) / 1000,
        }


def compare_with_predict(model_path: Path, duration_s: int, threshold: float) -> dict[str, float]:
    """Time `ecam predict` and `ecam review` alternately, so that background load affects both equally.

    Args:
        model_path: The ONNX model.
        duration_s: The duration of the synthetic recording.
        threshold: The score threshold, from 0 to 1.

    Returns:
        The median run times in seconds and their median ratio, by row title.
    """
    run_time_pairs_s = []
    for _ in range(_RUN_PAIR_COUNT):
        predict_s, _ = measure_python_process(
            "-m", "ecam", "predict", *_build_arguments(model_path, duration_s, threshold)
        )
        _, review_s, _ = _run_review(model_path, duration_s, threshold)
        run_time_pairs_s.append((predict_s, review_s))
    return {
        "predict, s": statistics.median(predict_s for predict_s, _ in run_time_pairs_s),
        "review, s": statistics.median(review_s for _, review_s in run_time_pairs_s),
        "review over predict": statistics.median(review_s / predict_s for predict_s, review_s in run_time_pairs_s),
    }


def measure_review(model_path: Path, duration_s: int, threshold: float) -> dict[str, float]:
    """Write one review, and measure its peak memory, file sizes and browser latency.

    Args:
        model_path: The ONNX model.
        duration_s: The duration of the synthetic recording.
        threshold: The score threshold, from 0 to 1.

    Returns:
        The measurements, by row title.
    """
    page_path, _, peak_memory_mb = _run_review(model_path, duration_s, threshold)
    proxy_path = next(_OUTPUT_DIRECTORY.glob(f"{page_path.stem}-*.review.mp4"))
    return {
        "peak MB": peak_memory_mb,
        "page MB": page_path.stat().st_size / 1e6,
        "copy MB": proxy_path.stat().st_size / 1e6,
        **measure_browser_latency(page_path, duration_s),
    }


def _run_review(model_path: Path, duration_s: int, threshold: float) -> tuple[Path, float, float]:
    """Run `ecam review`, and return the page's path, the run time in seconds and the peak memory in MB."""
    page_path = _OUTPUT_DIRECTORY / f"{duration_s}s.html"
    arguments = _build_arguments(model_path, duration_s, threshold)
    run_time_s, peak_memory_mb = measure_python_process("-m", "ecam", "review", *arguments, "--out", page_path)
    return page_path, run_time_s, peak_memory_mb


def _build_arguments(model_path: Path, duration_s: int, threshold: float) -> tuple[object, ...]:
    """Return the arguments that both commands share, after creating the recording if it does not exist."""
    return (
        model_path,
        get_or_create_recording(_OUTPUT_DIRECTORY, duration_s),
        *NO_DISTANCE_LIMIT_ARGUMENTS,
        "--threshold",
        threshold,
    )


def main(options: argparse.Namespace) -> None:
    """Run the benchmark with the parsed `options`, print its tables, and save them as JSON."""
    model_path = Deployments(options.model).get_onnx_path()
    run_times = compare_with_predict(model_path, 60 * min(options.minutes), options.threshold)
    print_table((f"{min(options.minutes)} min", "median"), run_times.items())
    columns = {
        f"{minutes} min": measure_review(model_path, 60 * minutes, options.threshold) for minutes in options.minutes
    }
    row_titles = next(iter(columns.values()))
    print_table(("", *columns), ((title, *(column[title] for column in columns.values())) for title in row_titles))
    write_results(options.json, {"speed": run_times, **columns})


if __name__ == "__main__":
    parser = create_argument_parser(__doc__, "review")
    parser.add_argument(
        "--minutes",
        type=int,
        nargs="+",
        default=[1, 60],
        help="durations of the recordings; the shortest is also timed against `ecam predict` (default: 1 60)",
    )
    parser.add_argument(
        "--threshold", type=float, default=0.3, help="a score at which the synthetic lesions are events (default: 0.3)"
    )
    run_benchmark(parser, main)
