"""Conversion of RGB images to the YUV pixel formats of capture cards, by FFmpeg through PyAV.

The tests use it too, as an implementation that is independent of ecam's own conversion.
"""

import av
import numpy as np
from av.video.reformatter import ColorRange

from ecam.array_types import Pixels

_FFMPEG_FORMATS = {"nv12": "nv12", "uyvy": "uyvy422", "yuy2": "uyvy422"}  # YUY2 is UYVY with each byte pair swapped
_FFMPEG_COLORSPACES = {"bt601": "ITU601", "bt709": "ITU709"}


def convert_to_yuv(pixels: Pixels, layout: str, matrix: str = "bt709", *, full_range: bool = False) -> Pixels:
    """Convert an RGB image to YUV.

    Args:
        pixels: Shape (H, W, 3). W must be even, and for NV12 so must H.
        layout: "nv12", "uyvy" or "yuy2".
        matrix: "bt601" or "bt709".
        full_range: True for the full range of 0 to 255, False for limited range.

    Returns:
        A contiguous array of shape (H * 3 / 2, W) for NV12, and (H, W, 2) otherwise.
    """
    frame = av.VideoFrame.from_ndarray(pixels, "rgb24").reformat(
        format=_FFMPEG_FORMATS[layout],
        dst_colorspace=_FFMPEG_COLORSPACES[matrix],
        dst_color_range=ColorRange.JPEG if full_range else ColorRange.MPEG,
    )
    padded_rows = np.concatenate(
        [np.frombuffer(plane, np.uint8).reshape(-1, plane.line_size) for plane in frame.planes]
    )
    if layout == "nv12":
        return padded_rows[:, : frame.width].copy()
    byte_pairs = padded_rows[:, : 2 * frame.width].reshape(frame.height, frame.width, 2)
    return (byte_pairs if layout == "uyvy" else byte_pairs[..., ::-1]).copy()
