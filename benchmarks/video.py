"""Measure 1080p speed: from an array to its overlay, a file relative to real time, and the age of live results."""

import argparse
import math
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from ecam import Classifier, LiveStream, Result, read_frames
from ecam.array_types import Pixels
from ecam.backends.base import BackendOptions
from ecam.backends.openvino_cpu import OpenVinoBackend
from ecam.imaging.field_detection.detector import detect_frame_field
from ecam.imaging.frame import Frame
from ecam.imaging.geometry import get_crop_geometry
from ecam.imaging.preprocessing import preprocess_frame
from ecam.imaging.resize import resize_image
from ecam.imaging.synthetic import compose_screen, vessel_frame
from ecam.model.tensor_names import MAPS, TEXTURE
from harness.deployments import Deployments
from harness.measuring import (
    CACHE_DIRECTORY,
    create_argument_parser,
    print_table,
    run_benchmark,
    time_interleaved_calls,
    write_results,
)
from harness.processes import NO_DISTANCE_LIMIT_ARGUMENTS, get_or_create_recording, measure_python_process
from harness.yuv import convert_to_yuv

_RECORDING_DURATION_S = 40
_LIVE_DURATION_S = 10
_LIVE_FRAME_RATE = 60
_LIVE_CALLBACK_DELAY_S = 0.1


def measure_overlay_latency(classifier: Classifier) -> dict[str, float]:
    """Time `classifier` from 1080p screens to their overlays, and return the medians and p99s in ms by name."""
    borderless_frame = vessel_frame(696, 696, lesion=True)[0]
    lesion_screen = compose_screen(vessel_frame(1, 385, lesion=True)[0], corner=0.2)
    screens = {
        "healthy octagon": (compose_screen(vessel_frame(0, 385)[0], corner=0.2), "rgb"),
        "lesion octagon": (lesion_screen, "rgb"),
        **{f"lesion octagon, {layout}": (convert_to_yuv(lesion_screen, layout), layout) for layout in ("nv12", "uyvy")},
        "lesion, full screen": (resize_image(vessel_frame(1, 548, lesion=True)[0], 1920, 1080), "rgb"),
    }

    def render_overlay(screen: Pixels, order: str) -> object:
        return classifier.predict(screen, order).overlay(screen, order)

    calls: dict[str, Callable[[], object]] = {
        "predict, 696x308 without a border": partial(classifier.predict, borderless_frame),
        **{f"1080p to overlay, {name}": partial(render_overlay, *arguments) for name, arguments in screens.items()},
    }
    results: dict[str, float] = {}
    for name, timing in time_interleaved_calls(calls, 300).items():
        results |= {f"{name}: p50 ms": timing["p50"], f"{name}: p99 ms": timing["p99"]}
    return results


def measure_file_throughput(onnx_path: Path, video_path: Path, duration_s: int) -> dict[str, float]:
    """Time `ecam predict` on a recording.

    Args:
        onnx_path: The model.
        video_path: The recording.
        duration_s: Its length.

    Returns:
        The speed relative to real time, and the duration relative to a lower bound: the single-core time of decoding
        and inference, divided by the number of cores. Each is the median of three runs.
    """
    frame = Frame(next(read_frames(video_path)).pixels)
    backend = OpenVinoBackend(onnx_path, BackendOptions(None, "auto", threads=1))
    field, card = detect_frame_field(frame), backend.card
    assert field is not None
    pixels = preprocess_frame(frame, get_crop_geometry(field, frame.size, card.working_height)).pixels[None]
    run_network = partial(backend.run, pixels, (MAPS, TEXTURE) if card.familiarity else (MAPS,))

    predict_durations_s, lower_bound_ratios = [], []
    for _ in range(3):
        start_cpu_s = time.process_time()
        frame_count = sum(decoded.pixels is not None for decoded in read_frames(video_path))
        decoding_s = time.process_time() - start_cpu_s
        inference_s = frame_count * time_interleaved_calls({"network": run_network}, 100)["network"]["p50"] / 1000
        predict_s = measure_python_process(
            "-m", "ecam", "predict", onnx_path, video_path, *NO_DISTANCE_LIMIT_ARGUMENTS
        ).duration_s
        predict_durations_s.append(predict_s)
        lower_bound_ratios.append(predict_s * (os.cpu_count() or 1) / (decoding_s + inference_s))
    name = f"{duration_s} s of 1080p30 H.264, start-up included"
    return {
        f"{name}: times real time": duration_s / float(np.median(predict_durations_s)),
        "that time relative to decoding plus inference": float(np.median(lower_bound_ratios)),
    }


def measure_live_result_age(classifier: Classifier) -> dict[str, float]:
    """Feed `classifier` 60 frames a second for 10 s, with 100 ms added to each result, and return the maximum ages."""
    screens = [compose_screen(vessel_frame(seed, 385)[0]) for seed in range(7)]  # one screen would count as frozen
    ages_ms, start_s = [], time.monotonic()

    def record_age_after_delay(result: Result) -> None:
        time.sleep(_LIVE_CALLBACK_DELAY_S)
        ages_ms.append(1000 * (time.monotonic() - start_s - result.time_s))

    with LiveStream(classifier, on_result=record_age_after_delay) as stream:
        for index in range(_LIVE_DURATION_S * _LIVE_FRAME_RATE):
            time.sleep(max(0, start_s + index / _LIVE_FRAME_RATE - time.monotonic()))
            stream.submit(screens[index // 20 % len(screens)], time.monotonic() - start_s)
    first_half_max_ms, second_half_max_ms = (float(half.max()) for half in np.array_split(ages_ms, 2))
    return {
        "live: oldest result, first half, ms": first_half_max_ms,
        "live: oldest result, second half, ms": second_half_max_ms,
        "live: frames dropped": stream.dropped,
    }


def main(options: argparse.Namespace) -> None:
    """Run the benchmark with the parsed `options`."""
    onnx_path = Deployments(options.model).get_onnx_path()
    with Classifier(onnx_path, distance_limit=math.inf) as classifier:
        results = measure_overlay_latency(classifier) | measure_live_result_age(classifier)
    video_path = get_or_create_recording(CACHE_DIRECTORY, _RECORDING_DURATION_S)
    results |= measure_file_throughput(onnx_path, video_path, _RECORDING_DURATION_S)
    print_table(("measurement", "value"), results.items())
    write_results(options.json, results)


if __name__ == "__main__":
    run_benchmark(create_argument_parser(__doc__, "video"), main)
