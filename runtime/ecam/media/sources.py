"""Reading of timestamped frames from a video, a DICOM file, an image, a camera or a network stream."""

import math
import os
import stat
import threading
from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ecam.array_types import Pixels
from ecam.errors import FrameError
from ecam.media.decoded import DecodedFrames
from ecam.media.images import read_image_sequence
from ecam.media.media_types import MediaType, detect_media_type

DEFAULT_RECONNECT_S = 60.0


@dataclass(frozen=True)
class TimedFrame:
    """A frame that `read_frames` yields. It remains valid after later frames have been read.

    Attributes:
        index: The zero-based position among the decoded frames. With a `start_s`, the decoding of a video begins at a
            key frame shortly before that time, and the index counts from there.
        time_s: The time in seconds. In a recording, it is measured from the start. In a live feed, it is the time of
            arrival, measured from that of the first frame. It is None for a still image.
    """

    index: int
    time_s: float | None
    _convert_to_rgb: Callable[[], Pixels]

    @cached_property
    def pixels(self) -> Pixels:
        """The upright image with square pixels, as an H x W x 3 uint8 array in RGB order. It may be read-only.

        The conversion runs on first access and is cached, so skipping a frame is cheap.

        Raises:
            VideoError: If FFmpeg cannot convert the video's pixel format to RGB.
        """
        return self._convert_to_rgb()


def is_live(source: str | Path) -> bool:
    """Return whether `source` is a camera (`camera:DEVICE`) or a URL, as opposed to a file."""
    return isinstance(source, str) and (source.startswith("camera:") or "://" in source)


def read_frames(
    source: str | Path,
    start_s: float = 0,
    end_s: float = math.inf,
    *,
    reconnect_s: float = DEFAULT_RECONNECT_S,
    stop: threading.Event | None = None,
) -> Generator[TimedFrame, None, None]:
    """Read the frames of a file or a live feed, in order, as a video player displays them.

    The source is opened on the first iteration, and released when the generator is exhausted or closed. A live feed is
    decoded on a background thread, which drops the oldest frames if the caller falls behind.

    Args:
        source: The path of a video, DICOM or image file, or a string that names a live feed: a URL such as
            `rtsp://host/live`, or `camera:DEVICE`, optionally followed by `?size=WxH&rate=N&format=NAME`.
        start_s: The start of the time range in seconds, inclusive. The range does not apply to still images.
        end_s: The end of the time range in seconds, exclusive.
        reconnect_s: The number of seconds for which to try to reconnect after a live feed is interrupted.
        stop: An event that another thread can set to end a live feed, even while the generator is waiting for a frame.

    Yields:
        Each frame, with its `index`, its `time_s` (None for a still image) and its `pixels` (H x W x 3 uint8 RGB).

    Raises:
        FrameError: If the path is not a readable file, an image is damaged or has an unsupported format, or a frame
            exceeds the limit on pixels.
        VideoError: If a video, DICOM file or live feed cannot be opened, or a live feed does not resume within
            `reconnect_s`. A damaged recording first yields every frame that can be decoded, and then raises this
            error with the time of the damage.
    """
    if is_live(source):
        from ecam.media.video.live_feed import read_live_feed

        decoded_frames = read_live_feed(str(source), get_source_name(source), reconnect_s, stop or threading.Event())
    else:
        decoded_frames = _read_file(Path(source), start_s)
    for index, (unrounded_time_s, convert_to_rgb) in enumerate(decoded_frames):
        # Without rounding, floating-point error could put a frame at 1.16 s just before a range that starts there.
        time_s = unrounded_time_s and round(unrounded_time_s, 9)
        if time_s is not None and time_s >= end_s:
            return
        if time_s is None or time_s >= start_s:
            yield TimedFrame(index, time_s, convert_to_rgb)


def get_source_name(source: str | Path) -> str:
    """Return the name of `source` for tables and messages: a path as it is, or a URL without credentials and query."""
    scheme, separator, location = str(source).partition("://")
    if not separator:
        return str(source)
    address, _, query = location.partition("?")
    if ":" in address and "@" in query:  # the `?` may be part of a password, so neither side of it is safe to show
        return f"{scheme}://***"
    return f"{scheme}://{address.rpartition('@')[2]}"


def _read_file(path: Path, start_s: float) -> DecodedFrames:
    """Dispatch to the reader for the file's media type."""
    media_type = _probe_file(path)
    if media_type is MediaType.VIDEO:
        from ecam.media.video.recording import read_recording

        return read_recording(path, str(path), start_s)
    if media_type is MediaType.DICOM:
        from ecam.media.dicom.reading import read_dicom

        return read_dicom(path, start_s)
    return ((time_s, pixels.view) for time_s, pixels in read_image_sequence(path))


def _probe_file(path: Path) -> MediaType | None:
    """Return the media type of `path`, or raise `FrameError` if it is not a readable regular file."""
    try:
        if path.is_dir():
            os.scandir(path).close()  # `scan_directory` returns unreadable directories too: report that error
        if not stat.S_ISREG(path.stat().st_mode):
            raise FrameError(f"{path} is not a file; check the path")
        return detect_media_type(path)
    except (FileNotFoundError, NotADirectoryError) as error:
        cause = f"{path} is a broken symbolic link" if path.is_symlink() else f"there is no file at {path}"
        raise FrameError(f"{cause}; check the path") from error
    except OSError as error:
        raise FrameError(f"cannot read {path}: {error.strerror}") from error
