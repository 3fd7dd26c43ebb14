"""Expansion of the manifests among a batch's inputs into the files that they list."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ecam.log import logger
from ecam.optional_imports import require_extra

_MANIFEST_SUFFIXES = {".csv", ".tsv", ".xlsx"}


class ListedFile(NamedTuple):
    """The part of a manifest's row that batch scoring uses.

    Attributes:
        path: The image or video.
        patient: The patient id, or an empty string.
        start_s: The start of the listed range of a video, in seconds.
        end_s: The end of that range, exclusive.
    """

    path: Path
    patient: str
    start_s: float
    end_s: float


def expand_manifests(input_paths: Sequence[Path], encoding: str | None) -> tuple[list[Path], list[ListedFile]]:
    """Replace each manifest among the inputs with the files that it lists.

    Args:
        input_paths: Media files, directories and manifests.
        encoding: The encoding of CSV manifests, or None to detect it.

    Returns:
        The expanded paths, and the rows of all manifests.

    Raises:
        BackendError: If there is a manifest and the `evaluate` extra is not installed.
        EcamError: If a manifest has invalid rows, or if the only input is a table without a manifest's header.
    """
    expanded_paths: list[Path] = []
    listed_files: list[ListedFile] = []
    for path in input_paths:
        is_table = path.suffix.lower() in _MANIFEST_SUFFIXES and path.is_file()
        rows = _read_listed_files(path, encoding, is_only_input=len(input_paths) == 1) if is_table else []
        expanded_paths += [row.path for row in rows] or [path]
        listed_files += rows
    return expanded_paths, listed_files


def _read_listed_files(manifest_path: Path, encoding: str | None, *, is_only_input: bool) -> list[ListedFile]:
    with require_extra("evaluate"):
        from ecam.manifests.errors import DataError, NoHeaderError
        from ecam.manifests.listing import read_listing
        from ecam.manifests.rows import ManifestOptions

    try:
        listing = read_listing([manifest_path], ManifestOptions(encoding=encoding, require_labels=False))
    except NoHeaderError:
        if is_only_input:
            raise
        # A shell pattern such as `directory/*` can match an unrelated table, which must not stop the other inputs.
        logger.debug("%s has no manifest header; treating it as a media file", manifest_path)
        return []
    for warning in listing.warnings:
        logger.warning("%s", warning)
    if listing.problems:
        raise DataError.from_problems(manifest_path, listing.problems)
    return [ListedFile(row.path, row.patient, row.start_s, row.end_s) for row in listing.rows]
