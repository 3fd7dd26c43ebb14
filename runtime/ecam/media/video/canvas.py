"""Composition of video frames in YUV 4:2:0, the encoder's format, which has half as many bytes as RGB."""

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from ecam.array_types import Mask, Pixels, Size
from ecam.imaging.geometry import Box

LIMITED_RANGE = 1
"""FFmpeg's `AVCOL_RANGE_MPEG`."""

_BLACK_LUMA, _NEUTRAL_CHROMA = 16, 128


class YuvScaler:
    """Scales an RGB image and converts it to YUV in one pass.

    FFmpeg rebuilds its scaling context whenever a size changes, so use one instance for each pair of sizes.
    """

    def __init__(self) -> None:
        self._reformatter = VideoReformatter()

    def convert_to_planes(self, pixels: Pixels, width: int, height: int) -> list[Pixels]:
        """Scale RGB `pixels` to `width` x `height`, and return the Y, U and V planes in limited-range BT.709 4:2:0."""
        yuv_frame = self._reformatter.reformat(
            av.VideoFrame.from_numpy_buffer(pixels, format="rgb24"),
            width,
            height,
            "yuv420p",
            dst_colorspace="ITU709",
            dst_color_range=LIMITED_RANGE,
            interpolation="AREA",
            threads=1,
        )
        return _get_plane_views(yuv_frame)


class Canvas:
    """A video frame in limited-range BT.709 4:2:0, initially black.

    Args:
        width: The width in pixels. It must be even, because of chroma subsampling.
        height: The height in pixels. It must be even.

    Attributes:
        frame: The PyAV frame that owns the pixels.
    """

    def __init__(self, width: int, height: int) -> None:
        self.frame = av.VideoFrame(width, height, "yuv420p")
        self._planes = _get_plane_views(self.frame)
        for plane, value in zip(self._planes, (_BLACK_LUMA, _NEUTRAL_CHROMA, _NEUTRAL_CHROMA), strict=True):
            plane.fill(value)

    def paste_image(self, pixels: Pixels, target_box: Box, scaler: YuvScaler, mask: Mask | None = None) -> None:
        """Scale an image into a rectangle of the canvas.

        Args:
            pixels: An H x W x 3 RGB image. Each row must be contiguous in memory.
            target_box: The destination. Its position and size must be even.
            scaler: The scaler to use.
            mask: The pixels to write, with the size of `target_box`. None writes all of them.
        """
        chroma_box = Box(*(coordinate // 2 for coordinate in target_box))
        # A chroma sample covers 2x2 pixels, and is written only if all four are in the mask.
        chroma_mask = True if mask is None else mask[::2, ::2] & mask[::2, 1::2] & mask[1::2, ::2] & mask[1::2, 1::2]
        luma, *chroma_planes = scaler.convert_to_planes(pixels, target_box.width, target_box.height)
        np.copyto(self._planes[0][target_box.slices], luma, where=True if mask is None else mask)
        for target_plane, source_plane in zip(self._planes[1:], chroma_planes, strict=True):
            np.copyto(target_plane[chroma_box.slices], source_plane, where=chroma_mask)

    def convert_to_rgb(self) -> Pixels:
        """Return a copy of the canvas as an H x W x 3 RGB image."""
        rgb_frame = self.frame.reformat(format="rgb24", src_colorspace="ITU709", src_color_range=LIMITED_RANGE)
        return np.asarray(rgb_frame.to_ndarray(), np.uint8)


def fit_even_box(image_size: Size, canvas_size: Size) -> Box:
    """Return the largest even box with the aspect ratio of `image_size`, centered in the even `canvas_size`."""
    half_box = Box(0, 0, canvas_size[0] // 2, canvas_size[1] // 2).fit_aspect_ratio(*image_size)
    return Box(*(2 * coordinate for coordinate in half_box))


def _get_plane_views(frame: av.VideoFrame) -> list[Pixels]:
    """Return a 2-D view of each plane's memory, without the row padding."""
    return [np.frombuffer(plane, np.uint8).reshape(-1, plane.line_size)[:, : plane.width] for plane in frame.planes]
