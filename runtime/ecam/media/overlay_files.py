"""File names of overlays, and the fingerprint in an overlay's metadata that identifies its source."""

import re
from pathlib import Path
from typing import NamedTuple

from PIL import Image
from typing_extensions import Self

from ecam.errors import summarize_error
from ecam.log import logger

IMAGE_OVERLAY_SUFFIX, VIDEO_OVERLAY_SUFFIX = ".overlay.png", ".overlay.mp4"
PROXY_VIDEO_SUFFIX = ".review.mp4"
FINGERPRINT_METADATA_KEY = "comment"
"""The key of the PNG text chunk or MP4 tag that stores the fingerprint."""


class SourceFingerprint(NamedTuple):
    """The identity of an overlay's source. It consists of digests, so that the overlay discloses no file name.

    Attributes:
        path_digest: The digest of the source's path.
        content_digest: The digest of the source's content.
        settings_digest: The digest of the model and options with which the overlay was rendered.
    """

    path_digest: str
    content_digest: str
    settings_digest: str

    def __str__(self) -> str:
        return " ".join(["ecam", *self])

    @classmethod
    def from_overlay(cls, overlay_path: Path) -> Self:
        """Read the fingerprint of `overlay_path`. All digests are empty if it has none or cannot be read."""
        try:
            match = re.fullmatch(r"ecam (\w+) (\w+) (\w+)", _read_comment(overlay_path))
        except Exception as error:  # an empty fingerprint matches no source, so the file is never overwritten
            logger.debug("cannot read the source fingerprint of %s: %s", overlay_path, summarize_error(error))
            match = None
        return cls(*match.groups()) if match else cls("", "", "")

    def has_same_source(self, other: "SourceFingerprint") -> bool:
        """Return whether `other` identifies the same file, which may have been either moved or modified."""
        return self.path_digest == other.path_digest or self.content_digest == other.content_digest


def is_overlay(path: Path) -> bool:
    """Return whether `path` is named like an overlay or like a review's proxy video."""
    return path.name.endswith((IMAGE_OVERLAY_SUFFIX, VIDEO_OVERLAY_SUFFIX, PROXY_VIDEO_SUFFIX))


def get_overlay_path(stem: Path, suffix: str, page_index: int = 0) -> Path:
    """Return the path of an overlay.

    Args:
        stem: The path without the overlay suffix.
        suffix: `IMAGE_OVERLAY_SUFFIX` or `VIDEO_OVERLAY_SUFFIX`.
        page_index: The zero-based page of a multi-page image. Pages after the first are named `.page-2` and so on.
    """
    return stem.with_name(stem.name + (f".page-{page_index + 1}" if page_index else "") + suffix)


def find_existing_overlays(stem: Path) -> dict[Path, SourceFingerprint]:
    """Return the path and fingerprint of each file that exists at the image or video overlay path of `stem`."""
    paths = (get_overlay_path(stem, suffix) for suffix in (IMAGE_OVERLAY_SUFFIX, VIDEO_OVERLAY_SUFFIX))
    return {path: SourceFingerprint.from_overlay(path) for path in paths if path.exists()}


def _read_comment(overlay_path: Path) -> str:
    if overlay_path.name.endswith(IMAGE_OVERLAY_SUFFIX):
        with Image.open(overlay_path, formats=["PNG"]) as image:
            return str(image.info.get(FINGERPRINT_METADATA_KEY))
    import av

    with av.open(overlay_path.absolute(), format="mp4") as container:
        return str(container.metadata.get(FINGERPRINT_METADATA_KEY))
