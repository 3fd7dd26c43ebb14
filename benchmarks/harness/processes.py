"""Measurement of a command in a new process, and the synthetic recordings that such commands read."""

import subprocess
import sys
import time
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
import psutil

from ecam import EcamError
from ecam.array_types import Pixels, Size
from ecam.file_io import atomic_write
from ecam.imaging.synthetic import compose_screen, vessel_frame

NO_DISTANCE_LIMIT_ARGUMENTS = "--distance-limit", "inf"
"""Arguments that disable the rejection of unfamiliar frames, which synthetic frames are to most models."""
_MEMORY_POLL_INTERVAL_S = 0.01
_SCENE_DURATION_S = 4
_FIELD_WIDTH = 385  # pixels
_PAN_PIXELS_PER_FRAME = 2


class ProcessUsage(NamedTuple):
    """A process's wall-clock `duration_s`, and its peak resident memory `peak_mb`, sampled every 10 ms."""

    duration_s: float
    peak_mb: float


def measure_python_process(*arguments: object) -> ProcessUsage:
    """Run Python in a new process, and discard its standard output.

    Args:
        *arguments: The interpreter's arguments, which are converted to strings.

    Returns:
        The process's duration and peak memory.

    Raises:
        EcamError: If its exit status is not 0.
    """
    argument_texts = list(map(str, arguments))
    start_s, peak_bytes = time.perf_counter(), 0
    with psutil.Popen([sys.executable, *argument_texts], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        while process.poll() is None:
            peak_bytes = max(peak_bytes, process.memory_info().rss)
            time.sleep(_MEMORY_POLL_INTERVAL_S)
        if process.returncode:
            raise EcamError(f"{' '.join(argument_texts)} failed: {process.stderr.read().decode()[-500:]}")
    return ProcessUsage(time.perf_counter() - start_s, peak_bytes / 1e6)


def get_or_create_recording(directory: Path, duration_s: int, size: Size = (1920, 1080), frame_rate: int = 30) -> Path:
    """Write a synthetic H.264 recording of an endoscopy processor's screen, unless the file already exists.

    The view pans over tissue, with a lesion visible in the second half of every 8 s.

    Args:
        directory: Where to write the file.
        duration_s: The length, which is rounded up to a multiple of 8 s.
        size: The screen's width and height, in pixels.
        frame_rate: Frames per second.

    Returns:
        The MP4 file's path.
    """
    path = directory / f"{duration_s}s-{size[1]}p{frame_rate}.mp4"
    if path.exists():
        return path
    field_images = _create_panning_loop(frame_rate)
    with atomic_write(path) as temporary_path, av.open(str(temporary_path), "w") as container:
        stream = container.add_stream("libx264", frame_rate, {"preset": "veryfast", "crf": "20"})
        stream.codec_context.width, stream.codec_context.height = size
        frames = (
            av.VideoFrame.from_ndarray(compose_screen(np.ascontiguousarray(image), size, 0.2), "rgb24")
            for image in field_images
        )
        # The loop is encoded once, and its packets are repeated with shifted timestamps.
        packets = [packet for frame in frames for packet in stream.encode(frame)] + stream.encode(None)
        loop_packets = [(bytes(packet), packet.pts or 0, packet.dts or 0, packet.is_keyframe) for packet in packets]
        for frame_offset in range(0, duration_s * frame_rate, len(field_images)):
            for payload, pts, dts, is_keyframe in loop_packets:
                packet = av.Packet(payload)
                packet.stream, packet.time_base, packet.is_keyframe = stream, Fraction(1, frame_rate), is_keyframe
                packet.pts, packet.dts, packet.duration = frame_offset + pts, frame_offset + dts, 1
                container.mux(packet)
    return path


def _create_panning_loop(frame_rate: int) -> list[Pixels]:
    """Return the field images of a pan over healthy tissue, followed by those of a pan over a lesion."""
    pan_width = _PAN_PIXELS_PER_FRAME * _SCENE_DURATION_S * frame_rate
    scenes = [vessel_frame(seed, _FIELD_WIDTH + pan_width, lesion=bool(seed))[0] for seed in (0, 1)]
    return [scene[:, x : x + _FIELD_WIDTH] for scene in scenes for x in range(0, pan_width, _PAN_PIXELS_PER_FRAME)]
