"""Helpers that several test modules share: writing videos, reading tables and running other processes."""

import csv
import importlib
import shutil
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

REPOSITORY_ROOT = Path(__file__).parents[2]
_FRAME_RATE = 25
_TOOL_TIMEOUT_S = 200
_PYTHON_TIMEOUT_S = 400


def write_video(
    path,
    frames,
    times_ms=None,
    codec="libx264",
    options=None,
    container_options=None,
    configure_stream=None,
    **reformat_options,
):
    """Encode RGB frames as YUV 4:2:0 with PyAV.

    Args:
        path: The file to write.
        frames: Arrays of one shape (H, W, 3).
        times_ms: Each frame's timestamp. By default, 25 frames a second.
        codec: FFmpeg's encoder name.
        options: The encoder's options. By default, fast and nearly lossless for libx264.
        container_options: The muxer's options.
        configure_stream: Called with the stream before the first frame is encoded, to configure it.
        **reformat_options: Passed to `av.VideoFrame.reformat`.

    Returns:
        `path`.
    """
    import av  # the GPU tests use this module where PyAV is not installed

    default_options = {"crf": "10", "preset": "ultrafast"} if codec == "libx264" else {}
    time_base = Fraction(1, 1000 if times_ms else _FRAME_RATE)
    with av.open(str(path), "w", options=container_options or {}) as container:
        stream = container.add_stream(codec, _FRAME_RATE, options or default_options)
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        if times_ms:
            stream.codec_context.time_base = time_base
        if configure_stream:
            configure_stream(stream)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels.copy(), "rgb24").reformat(format="yuv420p", **reformat_options)
            frame.pts, frame.time_base = times_ms[index] if times_ms else index, time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def run_tool(name, *arguments, **subprocess_options):
    """Run the system program `name`, and return its standard output. Skip the test if it is not installed."""
    if not shutil.which(name):
        pytest.skip(f"{name} is not on PATH")
    process = subprocess.run(
        [name, *map(str, arguments)], capture_output=True, timeout=_TOOL_TIMEOUT_S, **subprocess_options
    )
    assert not process.returncode, process.stderr.decode()
    return process.stdout


def run_ffmpeg(*arguments, **subprocess_options):
    """Run the system's FFmpeg with `run_tool`, overwriting its output file."""
    return run_tool("ffmpeg", "-v", "error", "-y", *arguments, **subprocess_options)


def encode_with_ffmpeg(path, frames, options="", frame_rate=_FRAME_RATE):
    """Encode RGB `frames` at `frame_rate` fps with the system's FFmpeg and its `options`, and return `path`."""
    height, width = frames[0].shape[:2]
    input_arguments = "-f", "rawvideo", "-pix_fmt", "rgb24", "-s", f"{width}x{height}", "-r", frame_rate, "-i", "-"
    run_ffmpeg(*input_arguments, *options.split(), path, input=np.stack(frames).tobytes())
    return path


def compute_mean_difference(actual, expected):
    """Return the mean absolute difference between the images `actual` and `expected`, which must have one shape."""
    assert actual.shape == expected.shape
    return np.abs(actual.astype(int) - expected).mean()


def import_with_torch(module_name):
    """Import `module_name`, which needs PyTorch. Skip the test in a runtime-only installation, which lacks PyTorch."""
    pytest.importorskip("torch")
    return importlib.import_module(module_name)


def read_table(path):
    """Return the rows of the CSV file at `path` as dictionaries."""
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def run_python(*arguments, check=True, **subprocess_options):
    """Run Python with `arguments`, and return the completed process. With `check`, assert that it succeeded."""
    process = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=_PYTHON_TIMEOUT_S,
        **subprocess_options,
    )
    assert not (check and process.returncode), process.stdout + process.stderr
    return process
