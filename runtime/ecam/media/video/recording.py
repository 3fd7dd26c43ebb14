"""Reading of a recorded video, with corrected frame times and detection of damage and truncation."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import av

from ecam.errors import VideoError, summarize_error
from ecam.log import logger
from ecam.media.decoded import DecodedFrames
from ecam.media.video.clock import Clock, pair_with_next
from ecam.media.video.decoder import Decoder, Packet, select_video_stream

# Playlist formats are excluded, because they would make FFmpeg open other files or network addresses.
_ALLOWED_CONTAINER_FORMATS = (
    "mov,matroska,avi,mpeg,mpegts,mpegvideo,asf,flv,live_flv,mxf,dv,ogg,yuv4mpegpipe,ivf,nut,wtv,rm,"
    "h264,hevc,m4v,vc1,obu,mjpeg,jpeg_pipe"
)
# Concatenating two recordings flags a packet as corrupt up to this many packets before the boundary.
_CONCATENATION_WINDOW_PACKETS = 3
# Some containers seek to a point after the requested time, and an open GOP starts with undecodable frames.
_SEEK_MARGIN_S = 2.0


def has_video_stream(path: Path) -> bool:
    """Return whether the file at `path` is a supported container with a video stream."""
    try:
        with _open_container(path) as container:
            stream = select_video_stream(container)
            return stream is not None and (stream.codec_context is None or stream.codec_context.width > 0)
    except (av.FFmpegError, ValueError):
        return False


def read_recording(
    file: Path | BinaryIO,
    source_name: str,
    start_s: float = 0,
    *,
    default_period_s: float | None = None,
    default_pixel_aspect: float = 1,
) -> DecodedFrames:
    """Open a video and read its frames.

    Args:
        file: The path of the video, or a seekable binary file.
        source_name: The name of the source, for messages.
        start_s: The time to seek to, in seconds. Some earlier frames are also yielded.
        default_period_s: The frame duration in seconds, for a stream without timestamps.
        default_pixel_aspect: The pixel aspect ratio, for a video that declares none.

    Yields:
        Each frame's time in seconds, and the function that converts it to RGB.

    Raises:
        VideoError: If the video cannot be opened, or, after the last frame, if it is damaged or truncated.
        FrameError: If the frame size exceeds the limit on pixels.
    """
    try:
        container = _open_container(file)
    except (av.FFmpegError, ValueError) as error:
        raise create_open_error(source_name, error) from error
    with container:
        reader = RecordingReader(
            container, source_name, default_period_s=default_period_s, default_pixel_aspect=default_pixel_aspect
        )
        yield from reader.read_frames(start_s)


def create_open_error(source_name: str, error: Exception) -> VideoError:
    """Return the `VideoError` that reports that opening `source_name` failed with PyAV's `error`."""
    cause = getattr(error, "strerror", None) or summarize_error(error)
    return VideoError(f"cannot open {source_name}, so no frame was read from 0.00 s on: {cause}")


def _open_container(file: Path | BinaryIO) -> av.container.InputContainer:
    options = {"protocol_whitelist": "file", "format_whitelist": _ALLOWED_CONTAINER_FORMATS}
    return av.open(file.absolute() if isinstance(file, Path) else file, "r", options=options)


class RecordingReader:
    """Reads the frames of an open container once.

    Args:
        container: The container, which the caller closes.
        source_name: The name of the source, for messages.
        default_period_s: The frame duration in seconds, for a stream without timestamps.
        default_pixel_aspect: The pixel aspect ratio, for a video that declares none.
    """

    def __init__(
        self,
        container: av.container.InputContainer,
        source_name: str,
        *,
        default_period_s: float | None = None,
        default_pixel_aspect: float = 1,
    ) -> None:
        self._container, self._source_name = container, source_name
        self._decoder = Decoder(container, source_name, self._record_damage, default_pixel_aspect)
        self._stream = stream = self._decoder.stream
        self._time_base = self._decoder.time_base
        format_flags = av.format.Flags(container.format.flags)
        # An elementary stream has no container and no timestamps, so its frames are evenly spaced.
        self._is_elementary_stream = bool(format_flags & av.format.Flags.no_timestamps)
        self._elementary_period_s = default_period_s or 1 / float(stream.codec_context.framerate or 25)
        # The timestamps of such a format may restart at any point, so it has no reliable duration and no seek index.
        self._allows_concatenation = self._is_elementary_stream or bool(format_flags & av.format.Flags.ts_discont)
        self._clock = Clock(None if stream.start_time is None else float(stream.start_time * self._time_base))
        self._first_damage_s: float | None = None
        self._video_packet_count = 0
        self._demuxed_end_s = 0.0  # over all streams

    def read_frames(self, start_s: float = 0) -> DecodedFrames:
        """Read the frames from shortly before `start_s` to the end.

        Args:
            start_s: The time to seek to, in seconds.

        Yields:
            Each frame's time in seconds, and the function that converts it to RGB.

        Raises:
            VideoError: After the last frame, if the recording is damaged, truncated or empty.
        """
        frame_count = 0
        decoded_frames = self._decoder.decode_frames(self._read_packets(start_s - _SEEK_MARGIN_S))
        for frame, next_frame in pair_with_next(decoded_frames):
            next_timestamp_s = next_frame.timestamp_s if next_frame else None
            yield self._advance_clock(frame.timestamp_s, next_timestamp_s, frame.period_s), frame.convert_to_rgb
            frame_count += 1
        if (declared_duration_s := self._detect_truncation()) or not frame_count:
            self._record_damage()
        if self._first_damage_s is not None:
            raise VideoError(
                f"{self._source_name} is damaged or truncated at {self._first_damage_s:.2f} s; "
                f"{frame_count} frames were decoded",
                declared_duration_s,
            )

    def _advance_clock(self, timestamp_s: float | None, next_timestamp_s: float | None, period_s: float) -> float:
        if self._is_elementary_stream:
            return self._clock.advance_frame(None, None, self._elementary_period_s)
        return self._clock.advance_frame(timestamp_s, next_timestamp_s, period_s)

    def _record_damage(self) -> None:
        if self._first_damage_s is None:
            self._first_damage_s = self._clock.time_s or 0.0
            # Not a warning, because `read_frames` reports the damage as an error after the last frame.
            logger.debug("%s is damaged at %.2f s; skipping invalid packets", self._source_name, self._first_damage_s)

    def _read_packets(self, target_s: float) -> Iterator[Packet]:
        """Yield the video packets from the last key frame before `target_s`."""
        if target_s > 0 and self._allows_concatenation:
            yield from self._seek_linearly(target_s)
            return
        if target_s > 0 and self._clock.origin_s is not None:
            self._container.seek(int((self._clock.origin_s + target_s) / self._time_base), stream=self._stream)
        yield from self._demux_packets()

    def _demux_packets(self) -> Iterator[Packet]:
        """Yield the video packets from the current position, and record corrupt ones as damage."""
        corrupt_packet_numbers: list[int] = []  # those that a concatenation may still explain
        previous_dts = -math.inf
        for packet in self._container.demux():
            if packet.pts is not None and packet.time_base:
                packet_end_s = float((packet.pts + (packet.duration or 0)) * packet.time_base)
                self._demuxed_end_s = max(self._demuxed_end_s, packet_end_s)
            if packet.stream is self._stream:
                self._video_packet_count += packet.size > 0
                if packet.dts is not None:
                    if self._allows_concatenation and packet.is_keyframe and packet.dts < previous_dts:
                        corrupt_packet_numbers = []  # a concatenation only breaks the continuity counter
                    previous_dts = packet.dts
                if packet.is_corrupt:
                    corrupt_packet_numbers.append(self._video_packet_count)
                if (
                    corrupt_packet_numbers
                    and self._video_packet_count - corrupt_packet_numbers[0] >= _CONCATENATION_WINDOW_PACKETS
                ):
                    self._record_damage()
                    corrupt_packet_numbers = []
                yield packet
        if corrupt_packet_numbers:
            self._record_damage()

    def _seek_linearly(self, target_s: float) -> Iterator[Packet]:
        """Return the packets from the last key frame before `target_s`. Earlier ones only advance the clock."""

        def get_dts_s(packet: Packet | None) -> float | None:
            return None if packet is None or packet.dts is None else float(packet.dts * self._time_base)

        packet_pairs = pair_with_next(self._demux_packets())
        packets_since_key_frame: list[Packet] = []
        clock_at_key_frame = replace(self._clock)
        for packet, next_packet in packet_pairs:
            if packet.is_keyframe:
                packets_since_key_frame, clock_at_key_frame = [], replace(self._clock)
            packets_since_key_frame.append(packet)
            if self._advance_clock(get_dts_s(packet), get_dts_s(next_packet), self._decoder.period_s) >= target_s:
                break
        self._clock = clock_at_key_frame
        return chain(packets_since_key_frame, (packet for packet, _ in packet_pairs))

    def _detect_truncation(self) -> float | None:
        """Return the declared duration in seconds if the data ended before it, or else None.

        This is the only evidence of a file that is truncated exactly between two frames.
        """
        stream, container, actual_end_s = self._stream, self._container, self._clock.time_s or 0
        if self._allows_concatenation:
            return None
        if container.format.name == "avi":  # the duration is estimated from the file size, but the frame count is not
            declared_s = float(stream.frames * self._time_base)
        elif container.format.name.startswith("mov"):  # the index takes precedence over a wrong duration
            is_complete = 0 < stream.frames <= self._video_packet_count
            declared_s = 0 if is_complete else float((stream.duration or 0) * self._time_base)
        else:  # other containers declare one duration for all streams, and the audio may be the longest
            declared_s, actual_end_s = (container.duration or 0) / av.time_base, self._demuxed_end_s
        return declared_s if declared_s - actual_end_s > 2.5 * self._decoder.period_s else None
