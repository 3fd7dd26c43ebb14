"""Encoding of frames as H.264 in MP4, which all common players and browsers support."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from ecam.array_types import Pixels, Size
from ecam.media.video.canvas import LIMITED_RANGE, Canvas, YuvScaler, fit_even_box

_TIME_BASE_S = Fraction(1, 90_000)
_BT709, _SRGB = 1, 13  # code points of ITU-T H.273


@contextmanager
def open_canvas_encoder(
    path: Path, size: Size, x264_options: Mapping[str, str], metadata: Mapping[str, str] | None = None
) -> Iterator[Callable[[Canvas, float], None]]:
    """Open a video with a variable frame rate for writing. The encoder is flushed when the context exits.

    Args:
        path: The output file, with the suffix `.mp4`.
        size: The width and height of every canvas, in pixels.
        x264_options: Options for libx264. The default preset is `ultrafast`.
        metadata: Tags to store in the container.

    Yields:
        A function that encodes a canvas at a time in seconds. A time that does not increase is replaced by the next
        timestamp.
    """
    with av.open(str(path.absolute()), "w") as container:
        container.metadata.update(metadata or {})
        stream = container.add_stream("libx264", 25, {"preset": "ultrafast", **x264_options})
        codec = stream.codec_context
        codec.width, codec.height = size
        codec.pix_fmt, codec.time_base = "yuv420p", _TIME_BASE_S
        codec.colorspace, codec.color_primaries, codec.color_trc = _BT709, _BT709, _SRGB
        codec.color_range = LIMITED_RANGE
        pts = -1

        def encode_canvas(canvas: Canvas, time_s: float) -> None:
            nonlocal pts
            pts = max(pts + 1, round(time_s / _TIME_BASE_S))
            canvas.frame.pts, canvas.frame.time_base = pts, _TIME_BASE_S
            container.mux(stream.encode(canvas.frame))

        yield encode_canvas
        container.mux(stream.encode(None))


@contextmanager
def open_rgb_encoder(
    path: Path, size: Size, x264_options: Mapping[str, str], metadata: Mapping[str, str]
) -> Iterator[Callable[[Pixels, float], None]]:
    """Open a video for writing, as `open_canvas_encoder` does, but for RGB frames.

    Args:
        path: The output file, with the suffix `.mp4`.
        size: The width and height of the video, which are rounded up to even numbers.
        x264_options: Options for libx264.
        metadata: Tags to store in the container.

    Yields:
        A function that encodes an H x W x 3 RGB frame at a time in seconds. A frame of another size is scaled to fit,
        and letterboxed to preserve its aspect ratio.
    """
    even_size, scaler = (size[0] + size[0] % 2, size[1] + size[1] % 2), YuvScaler()
    with open_canvas_encoder(path, even_size, x264_options, metadata) as encode_canvas:

        def encode_frame(pixels: Pixels, time_s: float) -> None:
            canvas = Canvas(*even_size)
            target_box = fit_even_box((pixels.shape[1], pixels.shape[0]), even_size)
            canvas.paste_image(np.ascontiguousarray(pixels), target_box, scaler)
            encode_canvas(canvas, time_s)

        yield encode_frame
