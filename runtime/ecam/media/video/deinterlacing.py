"""Deinterlacing that outputs one progressive frame for each interlaced frame."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from fractions import Fraction

import av
import av.filter

from ecam.media.video.decoded_frame import DecodedFrame


def deinterlace_frames(decoded_frames: Iterable[DecodedFrame]) -> Iterator[DecodedFrame]:
    """Deinterlace the frames that are flagged as interlaced.

    The filter is created at the first interlaced frame, and again whenever the size or pixel format changes.

    Args:
        decoded_frames: The frames of one video, in presentation order.

    Yields:
        One progressive frame for each input frame, with the same metadata.
    """
    deinterlacer: _Deinterlacer | None = None
    for decoded_frame in decoded_frames:
        if deinterlacer and deinterlacer.frame_format != _get_frame_format(decoded_frame.frame):
            yield from deinterlacer.push_frame(None)
            deinterlacer = None
        if not deinterlacer and decoded_frame.frame.interlaced_frame:
            deinterlacer = _Deinterlacer(decoded_frame.frame)
        yield from deinterlacer.push_frame(decoded_frame) if deinterlacer else [decoded_frame]
    if deinterlacer:
        yield from deinterlacer.push_frame(None)


def _get_frame_format(frame: av.VideoFrame) -> tuple[int, int, str]:
    return frame.width, frame.height, frame.format.name


class _Deinterlacer:
    """FFmpeg's `bwdif` filter, for frames with the size and pixel format of `first_frame`."""

    def __init__(self, first_frame: av.VideoFrame) -> None:
        self.frame_format = _get_frame_format(first_frame)
        self._graph = graph = av.filter.Graph()
        source_node = graph.add_buffer(
            width=first_frame.width,
            height=first_frame.height,
            format=first_frame.format,
            time_base=first_frame.time_base or Fraction(1, 25),
        )
        filter_node = graph.add("bwdif", "mode=send_frame:deint=interlaced")
        graph.link_nodes(source_node, filter_node, graph.add("buffersink")).configure()
        # Without a previous frame, the filter would discard half the lines of the first one, which blurs it. The first
        # frame is therefore pushed twice, and None in the queue marks the output to discard.
        graph.push(first_frame)
        self._pending_frames: deque[DecodedFrame | None] = deque([None])

    def push_frame(self, decoded_frame: DecodedFrame | None) -> Iterator[DecodedFrame]:
        """Push a frame, or None to flush, and yield the available output, which lags by one frame."""
        self._graph.push(decoded_frame.frame if decoded_frame else None)
        if decoded_frame:
            self._pending_frames.append(decoded_frame)
        while self._pending_frames:
            try:
                progressive_frame = self._graph.vpull()
            except (BlockingIOError, EOFError):
                return
            if input_frame := self._pending_frames.popleft():
                yield replace(input_frame, frame=progressive_frame)
