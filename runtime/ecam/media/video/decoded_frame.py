"""A decoded video frame, and its conversion to upright RGB with square pixels."""

import threading
from dataclasses import dataclass
from typing import NamedTuple

import av
import av.filter
import numpy as np
from av.video.reformatter import VideoReformatter
from typing_extensions import Self

from ecam.array_types import Pixels
from ecam.errors import VideoError, summarize_error
from ecam.imaging.pixel_formats import HD_MIN_HEIGHT
from ecam.imaging.resize import correct_pixel_aspect

# Code points of ITU-T H.273.
_UNSPECIFIED, _BT709, _SRGB = 2, 1, 13
_HDR_TRANSFERS = {16, 18}  # PQ and HLG
_WIDE_GAMUT_PRIMARIES = {9, 11, 12}  # BT.2020, DCI-P3 and Display P3


class Orientation(NamedTuple):
    """The transforms that display a stored frame upright, in the order in which they are applied.

    Attributes:
        transpose: Whether to swap rows and columns.
        flip_horizontal: Whether to reverse the columns.
        flip_vertical: Whether to reverse the rows.
    """

    transpose: bool = False
    flip_horizontal: bool = False
    flip_vertical: bool = False

    @classmethod
    def from_display_matrix(cls, display_matrix: bytes) -> Self:
        """Parse FFmpeg's 3x3 int32 `display_matrix`, which maps a stored pixel (x, y) to (a x + c y, b x + d y)."""
        a, b, _, c, d = np.frombuffer(display_matrix, np.int32)[:5].tolist()
        if abs(b) > abs(a):
            return cls(transpose=True, flip_horizontal=c < 0, flip_vertical=b < 0)
        return cls(transpose=False, flip_horizontal=a < 0, flip_vertical=d < 0)

    def transform_image(self, pixels: Pixels) -> Pixels:
        """Return the H x W x 3 image `pixels` upright, as a contiguous array."""
        if self.transpose:
            pixels = pixels.transpose(1, 0, 2)
        if self.flip_horizontal:
            pixels = pixels[:, ::-1]
        if self.flip_vertical:
            pixels = pixels[::-1]
        return np.ascontiguousarray(pixels)


class VideoColorConverter:
    """Converts the frames of one video to RGB. It is thread-safe.

    Reuse an instance for all frames: building the lookup tables for HDR takes about a second.
    """

    def __init__(self) -> None:
        self._reformatter, self._lock = VideoReformatter(), threading.Lock()
        self._filter_graph: av.filter.Graph | None = None
        self._filter_arguments = ("", "")

    def convert_to_rgb(self, frame: av.VideoFrame) -> Pixels:
        """Convert a frame to RGB, mapping HDR and wide-gamut colors to sRGB.

        Args:
            frame: A frame in any pixel format.

        Returns:
            An H x W x 3 image, with the stored orientation and pixel aspect ratio.

        Raises:
            VideoError: If FFmpeg cannot convert the pixel format.
        """
        try:
            with self._lock:
                needs_mapping = frame.color_trc in _HDR_TRANSFERS or frame.color_primaries in _WIDE_GAMUT_PRIMARIES
                rgb_frame = self._convert_wide_gamut(frame) if needs_mapping else self._convert_standard_gamut(frame)
        except (av.FFmpegError, ValueError) as error:
            raise VideoError(
                f"cannot convert pixel format {frame.format.name} to RGB: {summarize_error(error)}"
            ) from error
        return np.asarray(rgb_frame.to_ndarray(), np.uint8)

    def _convert_standard_gamut(self, frame: av.VideoFrame) -> av.VideoFrame:
        return self._reformatter.reformat(
            frame,
            format="rgb24",
            src_colorspace="ITU709" if _is_untagged_hd(frame) else None,
            src_color_range=frame.color_range,
            threads=1,
        )

    def _convert_wide_gamut(self, frame: av.VideoFrame) -> av.VideoFrame:
        """Convert with FFmpeg's `scale` filter, because PyAV 17's reformatter only changes the color tags."""
        buffer_arguments = (
            f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1"
            f":colorspace={frame.colorspace}:range={frame.color_range}"
        )
        transfer = _SRGB if frame.color_trc in _HDR_TRANSFERS else frame.color_trc
        scale_arguments = f"out_primaries={_BT709}:out_transfer={transfer}"
        if _is_untagged_hd(frame):
            scale_arguments += ":in_color_matrix=bt709"
        if self._filter_graph is None or self._filter_arguments != (buffer_arguments, scale_arguments):
            graph = av.filter.Graph()
            graph.link_nodes(
                graph.add("buffer", buffer_arguments),
                graph.add("scale", scale_arguments),
                graph.add("format", "rgb24"),
                graph.add("buffersink"),
            ).configure()
            self._filter_graph, self._filter_arguments = graph, (buffer_arguments, scale_arguments)
        self._filter_graph.vpush(frame)
        return self._filter_graph.vpull()


def _is_untagged_hd(frame: av.VideoFrame) -> bool:
    """Return whether `frame` is HD without a color matrix tag. Players assume BT.709 for it, but FFmpeg BT.601."""
    return frame.colorspace == _UNSPECIFIED and frame.height >= HD_MIN_HEIGHT


@dataclass(frozen=True)
class DecodedFrame:
    """A decoder's output, with the metadata needed to display it.

    Attributes:
        frame: The frame in its stored pixel format.
        timestamp_s: The timestamp in the file, in seconds. It may be wrong, and is None if it is missing.
        period_s: The nominal duration in seconds.
        pixel_aspect: The width of a pixel divided by its height.
        orientation: The transforms that display the frame upright.
        color_converter: The converter that all frames of the video share.
    """

    frame: av.VideoFrame
    timestamp_s: float | None
    period_s: float
    pixel_aspect: float
    orientation: Orientation
    color_converter: VideoColorConverter

    def convert_to_rgb(self) -> Pixels:
        """Return the frame as an upright H x W x 3 RGB image with square pixels."""
        pixels = self.color_converter.convert_to_rgb(self.frame)
        return self.orientation.transform_image(correct_pixel_aspect(pixels, self.pixel_aspect))
