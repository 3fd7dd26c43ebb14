"""Reading of a camera or network stream, with frames timed by their arrival and reconnection after an outage."""

import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from urllib.parse import parse_qsl

import av

from ecam.errors import VideoError
from ecam.log import logger
from ecam.media.decoded import DecodedFrames
from ecam.media.video.decoded_frame import DecodedFrame
from ecam.media.video.decoder import Decoder, Packet
from ecam.media.video.recording import RecordingReader, create_open_error

_OPEN_TIMEOUT_S, _READ_TIMEOUT_S = 10.0, 5.0
_RETRY_INTERVAL_S = 0.5
_MAX_QUEUED_FRAMES = 8  # while the consumer is busy, older frames are dropped
_MAX_INITIAL_BURST_S = 2.0
_MAX_LAG_S = 2.0  # beyond this, every buffered packet is stale, so the feed is reopened
# TCP is preferred because firewalls block UDP, and UDP loses packets. The other two options stop FFmpeg from probing
# the stream for five seconds before it returns the first frame.
_NETWORK_STREAM_OPTIONS = {"rtsp_flags": "prefer_tcp", "analyzeduration": "500000", "fpsprobesize": "0"}
_CAMERA_FORMAT_BY_PLATFORM = {"linux": "v4l2", "darwin": "avfoundation", "win32": "dshow"}


def read_live_feed(source: str, source_name: str, reconnect_s: float, stop_event: threading.Event) -> DecodedFrames:
    """Read the frames of a camera or a URL.

    Args:
        source: `camera:DEVICE` or a URL, which may contain credentials.
        source_name: The name of the source without credentials, for messages.
        reconnect_s: The number of seconds for which to try to reconnect after an interruption.
        stop_event: Ends the iteration of a live feed when it is set.

    Yields:
        Each frame's time in seconds since the first frame arrived, and the function that converts it to RGB. A URL
        that serves a recording is read like a file, with the recording's own times.

    Raises:
        VideoError: If the first attempt to open the source fails, or the feed does not resume within `reconnect_s`.
    """
    try:
        container = _open_source(source)
    except (av.FFmpegError, ValueError) as error:
        raise create_open_error(source_name, error) from error
    is_recording = container.duration or (container.format.name != "hls" and (container.size or 0) > 0)
    if is_recording:
        with container:
            yield from RecordingReader(container, source_name).read_frames()
    else:
        yield from _FeedReceiver(source, source_name, reconnect_s).read_frames(container, stop_event)


def parse_camera_source(source: str, platform: str = sys.platform) -> tuple[str, dict[str, str]]:
    """Parse a camera source into FFmpeg's device name and options.

    Args:
        source: `camera:DEVICE`, optionally followed by `?size=WxH&rate=N&format=NAME`.
        platform: A value of `sys.platform`, which determines the names of FFmpeg's options.

    Returns:
        The device name, and the options for `av.open`.

    Raises:
        VideoError: If the query has an unknown parameter.
    """
    device, _, query = source.removeprefix("camera:").rpartition("?")
    if "=" not in query or not device:
        return source.removeprefix("camera:"), {}
    ffmpeg_option_names = {
        "size": "video_size",
        "rate": "framerate",
        "format": "input_format" if platform == "linux" else "pixel_format",
    }
    parameters = dict(parse_qsl(query, keep_blank_values=True))
    if unknown_names := sorted(parameters.keys() - ffmpeg_option_names.keys()):
        raise VideoError(f"a camera parameter must be `size`, `rate` or `format`, not {unknown_names[0]!r}")
    return device, {ffmpeg_option_names[name]: value for name, value in parameters.items()}


def _open_source(source: str) -> av.container.InputContainer:
    timeouts_s = _OPEN_TIMEOUT_S, _READ_TIMEOUT_S
    if source.startswith("camera:"):
        device, options = parse_camera_source(source)
        return av.open(device, format=_CAMERA_FORMAT_BY_PLATFORM[sys.platform], options=options, timeout=timeouts_s)
    return av.open(source, options=_NETWORK_STREAM_OPTIONS, timeout=timeouts_s)


class _FeedReceiver:
    """Decodes a feed on a background thread, so that a frame's time does not depend on when the consumer reads it."""

    def __init__(self, source: str, source_name: str, reconnect_s: float) -> None:
        self._source, self._source_name, self._reconnect_s = source, source_name, reconnect_s
        self._queue: deque[tuple[float, DecodedFrame] | Exception] = deque(maxlen=_MAX_QUEUED_FRAMES)
        self._queue_condition, self._closed_event = threading.Condition(), threading.Event()
        self._first_arrival_s: float | None = None
        self._latest_time_s = 0.0

    def read_frames(self, container: av.container.InputContainer, stop_event: threading.Event) -> DecodedFrames:
        """Start the thread on the open `container`, and yield its frames until `stop_event` is set."""
        thread = threading.Thread(target=self._run_receive_loop, args=[container], name="ecam-receive", daemon=True)
        thread.start()
        try:
            while not stop_event.is_set():
                with self._queue_condition:
                    if not self._queue_condition.wait_for(lambda: self._queue, timeout=0.1):
                        continue
                    item = self._queue.popleft()
                if isinstance(item, Exception):
                    raise item
                time_s, decoded_frame = item
                yield time_s, decoded_frame.convert_to_rgb
        finally:
            self._closed_event.set()
            thread.join(1)  # a stalled feed blocks the thread until the read timeout

    def _run_receive_loop(self, container: av.container.InputContainer | None) -> None:
        try:
            outage_start_s = None
            while container is not None:
                with container:
                    has_received_frame = self._receive_frames(container)
                if has_received_frame or outage_start_s is None:
                    outage_start_s = time.monotonic()
                    if self._reconnect_s > 0 and not self._closed_event.is_set():
                        logger.warning(
                            "%s was interrupted at %.2f s; reconnecting for up to %g s",
                            self._source_name,
                            self._latest_time_s,
                            self._reconnect_s,
                        )
                container = self._reopen_source(outage_start_s + self._reconnect_s)
            raise VideoError(
                f"{self._source_name} stopped at {self._latest_time_s:.2f} s, "
                f"and did not resume within {self._reconnect_s:g} s"
            )
        except Exception as error:  # raised again on the consumer's thread
            self._enqueue_item(error)

    def _reopen_source(self, deadline_s: float) -> av.container.InputContainer | None:
        """Retry until the source has a video stream. Return None at `deadline_s`, or when the consumer closes."""
        previous_cause = None
        while time.monotonic() < deadline_s and not self._closed_event.wait(_RETRY_INTERVAL_S):
            try:
                container = _open_source(self._source)
            except (av.FFmpegError, ValueError) as error:
                # The full message contains the URL with its credentials.
                cause = getattr(error, "strerror", None) or type(error).__name__
                if cause != previous_cause:
                    logger.debug("cannot reconnect to %s yet: %s", self._source_name, cause)
                previous_cause = cause
                continue
            if container.streams.video:
                return container
            container.close()
        return None

    def _receive_frames(self, container: av.container.InputContainer) -> bool:
        """Enqueue frames until the connection ends, and return whether there was at least one."""
        has_received_frame = False
        for decoded_frame in _decode_current_frames(container, self._source_name, self._closed_event):
            arrival_s = time.monotonic()
            if self._first_arrival_s is None:
                self._first_arrival_s = arrival_s
            elif not has_received_frame:
                logger.info("%s resumed at %.2f s", self._source_name, arrival_s - self._first_arrival_s)
            has_received_frame = True
            self._latest_time_s = arrival_s - self._first_arrival_s
            self._enqueue_item((self._latest_time_s, decoded_frame))
        return has_received_frame

    def _enqueue_item(self, item: tuple[float, DecodedFrame] | Exception) -> None:
        with self._queue_condition:
            self._queue.append(item)
            self._queue_condition.notify()


def _decode_current_frames(
    container: av.container.InputContainer, source_name: str, closed_event: threading.Event
) -> Iterator[DecodedFrame]:
    """Yield the frames of one connection that are neither stale nor corrupt, until it ends or lags too far behind.

    A read that blocks shows that no packet is buffered. The frames before the first such read are a stale burst.
    """
    connected_s = time.monotonic()
    last_blocked_s: float | None = None
    has_yielded_frame = has_logged_damage = False

    def log_first_damage() -> None:
        nonlocal has_logged_damage
        # Errors before the first frame are normal when a connection starts between two key frames.
        if has_yielded_frame and not has_logged_damage:
            has_logged_damage = True
            logger.warning("%s has damaged or missing packets; the affected frames are dropped", source_name)

    decoder = Decoder(container, source_name, log_first_damage)

    def demux_packets() -> Iterator[Packet]:
        nonlocal last_blocked_s
        read_start_s = time.monotonic()
        for packet in container.demux(decoder.stream):
            if closed_event.is_set():
                return
            if (now_s := time.monotonic()) - read_start_s > min(decoder.period_s, 0.04) / 8:
                last_blocked_s = now_s
            yield packet
            read_start_s = time.monotonic()

    # The lag is the wall time since a read last blocked, minus the duration of the frames decoded since then.
    decoded_duration_s, duration_origin_s = 0.0, last_blocked_s
    for decoded_frame in decoder.decode_frames(demux_packets()):
        if last_blocked_s != duration_origin_s:
            decoded_duration_s, duration_origin_s = 0.0, last_blocked_s
        decoded_duration_s += decoded_frame.period_s
        elapsed_s = time.monotonic() - (last_blocked_s or connected_s)
        if elapsed_s - decoded_duration_s > _MAX_LAG_S:
            logger.warning("decoding of %s lags by more than %g s; discarding the backlog", source_name, _MAX_LAG_S)
            return
        if (last_blocked_s or elapsed_s > _MAX_INITIAL_BURST_S) and not decoded_frame.frame.is_corrupt:
            has_yielded_frame = True
            yield decoded_frame
