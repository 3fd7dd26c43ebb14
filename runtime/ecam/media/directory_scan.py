"""Recursive discovery of the media files in a directory, with a count of the files that are skipped."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from ecam.media.media_types import contains_images
from ecam.media.overlay_files import is_overlay

_NOT_MEDIA, _HIDDEN, _ECAM_OUTPUT = "not an image or video", "hidden", "ecam output"


@dataclass
class DirectoryScan:
    """The result of `scan_directory`.

    Attributes:
        files: The image, video and DICOM files, in a deterministic order. A path that cannot be opened is included,
            so that reading it reports the failure.
        skipped_counts: The number of skipped entries for each reason: "not an image or video", "hidden" or
            "ecam output".
    """

    files: list[Path] = field(default_factory=list)
    skipped_counts: Counter[str] = field(default_factory=Counter)


def scan_directory(directory: Path) -> DirectoryScan:
    """List the media files in a directory and its subdirectories.

    Args:
        directory: The directory to scan. Symbolic links are followed, except those that point to an ancestor.

    Returns:
        The media files, and the number of skipped entries by reason.

    Raises:
        OSError: If `directory` itself cannot be listed.
    """
    scan = DirectoryScan()
    _walk_directory(directory, frozenset(directory.resolve().parents), scan)
    return scan


def format_file_counts(read_count: int, failed_count: int, skipped_counts: Counter[str]) -> str:
    """Format the summary line that ends a run over files.

    Args:
        read_count: The number of files that were read.
        failed_count: The number of files that could not be read.
        skipped_counts: The number of skipped files for each reason.

    Returns:
        A line such as "1804 read, 2 failed, 3 skipped (not an image or video)". That reason is listed even at 0.
    """
    skipped_parts = [f"{count} skipped ({reason})" for reason, count in {_NOT_MEDIA: 0, **skipped_counts}.items()]
    return ", ".join([f"{read_count} read", f"{failed_count} failed", *skipped_parts])


def _walk_directory(directory: Path, ancestors: frozenset[Path], scan: DirectoryScan) -> None:
    """Add the entries of `directory` to `scan`, unless it resolves to one of `ancestors`."""
    if (resolved_directory := directory.resolve()) in ancestors:
        return
    for path in sorted(directory.iterdir()):
        try:
            if path.name.startswith("."):
                scan.skipped_counts[_HIDDEN] += 1
            elif path.is_dir():
                _walk_directory(path, ancestors | {resolved_directory}, scan)
            elif is_overlay(path):
                scan.skipped_counts[_ECAM_OUTPUT] += 1
            elif not path.exists() or (path.is_file() and contains_images(path)):
                scan.files.append(path)
            else:
                scan.skipped_counts[_NOT_MEDIA] += 1
        except OSError:  # reading the path reports the error
            scan.files.append(path)
