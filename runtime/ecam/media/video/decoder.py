"""Decoding of a video stream's packets to frames, continuing after damaged packets."""

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

import av

from ecam.errors import VideoError
from ecam.imaging.pixel_formats import validate_pixel_count
from ecam.media.video.decoded_frame import DecodedFrame, Orientation, VideoColorConverter
from ecam.media.video.deinterlacing import deinterlace_frames

if TYPE_CHECKING:
    Packet: TypeAlias = av.Packet[Any]  # a packet of any stream type
else:
    Packet = av.Packet  # not generic in PyAV 17


def select_video_stream(container: av.container.InputContainer) -> av.VideoStream | None:
    """Return the video stream of `container` that a player would show, or None. Cover art does not count."""
    stream = container.streams.best("video")
    if not isinstance(stream, av.VideoStream) or stream.disposition & av.stream.Disposition.attached_pic:
        return None
    return stream


class Decoder:
    """Decodes and deinterlaces the main video stream of a container.

    Args:
        container: The open container.
        source_name: The name of the source, for error messages.
        on_damage: Called for each packet that cannot be read or completely decoded.
        default_pixel_aspect: The pixel aspect ratio to use if the video declares none.

    Attributes:
        stream: The selected video stream.
        time_base: The unit of the stream's timestamps, in seconds.
        period_s: The nominal duration of the latest frame, in seconds.

    Raises:
        VideoError: If the container has no decodable video stream.
        FrameError: If the frame size exceeds the limit on pixels.
    """

    def __init__(
        self,
        container: av.container.InputContainer,
        source_name: str,
        on_damage: Callable[[], None],
        default_pixel_aspect: float = 1,
    ) -> None:
        stream = select_video_stream(container)
        if stream is None or stream.codec_context is None:
            raise VideoError(f"{source_name} has no decodable video stream")
        assert stream.time_base is not None  # FFmpeg gives every input stream a default
        self.stream, self.time_base = stream, stream.time_base
        self._codec, self._on_damage = stream.codec_context, on_damage
        validate_pixel_count(self._codec.width, self._codec.height)
        self.period_s = 1 / float(stream.guessed_rate or 25)
        declared_aspect = float(stream.sample_aspect_ratio or 1)
        self._initial_aspect = default_pixel_aspect if declared_aspect == 1 else declared_aspect
        self._initial_codec_aspect = self._codec.sample_aspect_ratio
        # The decoder delays its output, so each frame looks up the aspect ratio that applied to its packet.
        self._aspect_by_pts: dict[int | None, float] = {}
        self._orientation, self._color_converter = Orientation(), VideoColorConverter()
        # AVI stores no presentation timestamps, and FFmpeg's estimate is wrong for a codec that reorders frames.
        self._uses_dts = container.format.name == "avi"

    def decode_frames(self, packets: Iterable[Packet]) -> Iterator[DecodedFrame]:
        """Decode `packets` of `stream`, and return the progressive frames in presentation order."""
        return deinterlace_frames(map(self._attach_metadata, self._decode_packets(packets)))

    def _decode_packets(self, packets: Iterable[Packet]) -> Iterator[av.VideoFrame]:
        try:
            for packet in packets:
                yield from self._decode_packet(packet)
        except av.FFmpegError:  # demuxing failed, so only the buffered frames remain
            self._on_damage()
            yield from self._decode_packet(None)

    def _decode_packet(self, packet: Packet | None) -> list[av.VideoFrame]:
        """Decode one packet, or flush the decoder if `packet` is None."""
        try:
            frames = self.stream.decode(packet)
        except av.FFmpegError:
            self._on_damage()
            return []
        if packet is not None:
            self._aspect_by_pts[packet.pts] = self._get_pixel_aspect()
        return frames

    def _get_pixel_aspect(self) -> float:
        """Return the container's pixel aspect ratio, or the codec's if that has changed since the start."""
        codec_aspect = self._codec.sample_aspect_ratio
        return self._initial_aspect if codec_aspect == self._initial_codec_aspect else float(codec_aspect or 1)

    def _attach_metadata(self, frame: av.VideoFrame) -> DecodedFrame:
        validate_pixel_count(frame.width, frame.height)
        if frame.is_corrupt:
            self._on_damage()
        if (display_matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
            self._orientation = Orientation.from_display_matrix(bytes(display_matrix))
        if frame.duration:
            self.period_s = float(frame.duration * self.time_base)
        pixel_aspect = self._aspect_by_pts.pop(frame.pts, None) or self._get_pixel_aspect()
        return DecodedFrame(
            frame, self._get_timestamp_s(frame), self.period_s, pixel_aspect, self._orientation, self._color_converter
        )

    def _get_timestamp_s(self, frame: av.VideoFrame) -> float | None:
        timestamp = frame.dts if self._uses_dts or frame.pts is None else frame.pts
        if timestamp is None:
            return None
        reorder_delay_s = self._codec.reorder_depth * self.period_s if self._uses_dts else 0.0
        return float(timestamp * self.time_base - reorder_delay_s)
