"""Writing of annotated frames as PNG files or as an MP4 video."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import TracebackType

from PIL import Image, PngImagePlugin
from typing_extensions import Self

from ecam.array_types import Pixels
from ecam.errors import EcamError
from ecam.file_io import atomic_write, find_backup_path
from ecam.media.overlay_files import (
    FINGERPRINT_METADATA_KEY,
    IMAGE_OVERLAY_SUFFIX,
    VIDEO_OVERLAY_SUFFIX,
    SourceFingerprint,
    get_overlay_path,
)


class OverlayWriter:
    """A context manager that writes the overlays of one source.

    Each file is written atomically, and never replaces the overlay of another source. A video is completed when the
    context exits without an exception, and preserves the times of its frames.

    Args:
        stem: The output path without the overlay suffix.
        fingerprint: The identity of the source, which is stored in each file's metadata.
    """

    def __init__(self, stem: Path, fingerprint: SourceFingerprint) -> None:
        self._stem, self._fingerprint = stem, fingerprint
        self._exit_stack = ExitStack()
        self._encode_frame: Callable[[Pixels, float], None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._exit_stack.__exit__(error_type, error, traceback)

    def write_frame(self, pixels: Pixels, index: int, time_s: float | None) -> Path:
        """Write a still image to its own PNG file, or append a frame to the video.

        Args:
            pixels: The annotated H x W x 3 RGB frame.
            index: The zero-based page of a still image. It is ignored for a video.
            time_s: The time of a video frame in seconds, or None for a still image.

        Returns:
            The path of the file that contains the frame.

        Raises:
            EcamError: If the overlay of another source exists at that path. For a video, it is raised on exit.
        """
        if time_s is not None:
            self._write_video_frame(pixels, time_s)
            return get_overlay_path(self._stem, VIDEO_OVERLAY_SUFFIX)
        metadata = PngImagePlugin.PngInfo()
        metadata.add_text(FINGERPRINT_METADATA_KEY, str(self._fingerprint))
        image_path = get_overlay_path(self._stem, IMAGE_OVERLAY_SUFFIX, index)
        with self._replace_overlay(image_path, IMAGE_OVERLAY_SUFFIX) as temporary_path:
            Image.fromarray(pixels).save(temporary_path, compress_level=1, pnginfo=metadata)
        return image_path

    @contextmanager
    def _replace_overlay(self, path: Path, suffix: str) -> Iterator[Path]:
        """Yield a temporary path that replaces `path` on exit, unless `path` belongs to another source."""
        with atomic_write(path, remove_stale=False) as temporary_path:
            yield temporary_path
            existing_fingerprint = SourceFingerprint.from_overlay(path) if path.exists() else self._fingerprint
            if not existing_fingerprint.has_same_source(self._fingerprint):
                raise EcamError(f"{path} belongs to another source file; rerun the command, or change --overlay")
            # The source was modified, so the existing overlay cannot be regenerated.
            if existing_fingerprint.content_digest != self._fingerprint.content_digest:
                path.rename(find_backup_path(path, suffix))

    def _write_video_frame(self, pixels: Pixels, time_s: float) -> None:
        if self._encode_frame is None:
            from ecam.media.video.encoder import open_rgb_encoder

            video_path = get_overlay_path(self._stem, VIDEO_OVERLAY_SUFFIX)
            temporary_path = self._exit_stack.enter_context(self._replace_overlay(video_path, VIDEO_OVERLAY_SUFFIX))
            size, metadata = (pixels.shape[1], pixels.shape[0]), {FINGERPRINT_METADATA_KEY: str(self._fingerprint)}
            self._encode_frame = self._exit_stack.enter_context(
                open_rgb_encoder(temporary_path, size, {"crf": "20"}, metadata)
            )
        self._encode_frame(pixels, time_s)
