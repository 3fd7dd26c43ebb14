"""Expansion of input paths into jobs, and assignment of an overlay path to each job."""

import itertools
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ecam.apps.batch.jobs import FileJob, OverlayTarget
from ecam.errors import EcamError
from ecam.file_io import hash_values, try_compute_fingerprint
from ecam.log import logger
from ecam.media.directory_scan import DirectoryScan, format_file_counts, scan_directory
from ecam.media.overlay_files import SourceFingerprint, find_existing_overlays


def create_jobs(input_paths: Sequence[Path], smoothing_s: float) -> tuple[list[FileJob], Counter[str]]:
    """Create one job for each distinct file.

    Args:
        input_paths: Files, and directories to search recursively.
        smoothing_s: The time constant of the score's exponential smoothing, in seconds.

    Returns:
        The jobs, and the number of files in the directories that were skipped, by reason.

    Raises:
        EcamError: If a directory contains no image or video.
    """
    jobs_by_path: dict[Path, FileJob] = {}
    skipped_counts: Counter[str] = Counter()
    for input_path in input_paths:
        scan = _scan_input(input_path)
        if not scan.files:
            raise EcamError(
                f"there are no images or videos in {input_path}: {format_file_counts(0, 0, scan.skipped_counts)}"
            )
        skipped_counts += scan.skipped_counts
        for file_path in scan.files:
            absolute_path = get_absolute_path(file_path)
            jobs_by_path.setdefault(absolute_path, FileJob(escape_surrogates(file_path), absolute_path, smoothing_s))
    return list(jobs_by_path.values()), skipped_counts


def get_absolute_path(path: Path) -> Path:
    """Return `path` as a normalized absolute path, without following symbolic links."""
    return Path(os.path.abspath(path))  # noqa: PTH100 (resolve() would replace a link's name with its target's)


def escape_surrogates(text: str | Path) -> str:
    """Return `text` with backslash escapes for a file name's undecodable bytes, which a UTF-8 table cannot hold."""
    return str(text).encode("utf-8", "backslashreplace").decode()


def assign_overlays(jobs: Sequence[FileJob], overlay_directory: Path, scored_by: str, *, redact: bool) -> list[FileJob]:
    """Choose each job's overlay path.

    Overlays mirror the inputs' directories below their common parent. If that path holds another file's overlay, more
    of the input's parent directories are mirrored.

    Args:
        jobs: The files to score.
        overlay_directory: The root directory of the overlays.
        scored_by: Identifies the model and the settings.
        redact: Whether to black out the pixels that are not scored.

    Returns:
        Copies of `jobs` with `overlay` set.
    """
    input_root = Path(os.path.commonpath([job.path.parent for job in jobs]))
    settings_digest = hash_values(scored_by, redact)
    assigned_jobs: list[FileJob] = []
    assigned_stems: set[str] = set()
    relocations: list[str] = []
    for job in jobs:
        content_digest = try_compute_fingerprint(job.path) or "unread"
        fingerprint = SourceFingerprint(hash_values(str(job.path)), content_digest, settings_digest)
        stem = next(
            candidate
            for candidate in _generate_overlay_stems(job.path, input_root, overlay_directory)
            if str(candidate).casefold() not in assigned_stems
            and all(map(fingerprint.has_same_source, find_existing_overlays(candidate).values()))
        )
        assigned_stems.add(str(stem).casefold())
        if stem != overlay_directory / job.path.relative_to(input_root):
            relocations.append(f"the overlay of {job.source_name} is in {stem.parent}")
        assigned_jobs.append(replace(job, overlay=OverlayTarget(stem.absolute(), stem.parent, fingerprint, redact)))
    if relocations:
        logger.warning(
            "%d overlay(s) are in subdirectories of %s, because their default paths hold overlays of other files: %s",
            len(relocations),
            overlay_directory,
            relocations[0],
        )
    return assigned_jobs


def _scan_input(input_path: Path) -> DirectoryScan:
    """List a directory's media files. Any other path is listed itself, so that its job reports any error."""
    try:
        if input_path.is_dir():
            return scan_directory(input_path)
    except OSError as error:
        logger.debug("cannot scan %s (%s); treating it as a file", input_path, error)
    return DirectoryScan([input_path])


def _generate_overlay_stems(input_path: Path, input_root: Path, overlay_directory: Path) -> Iterator[Path]:
    """Yield candidate overlay stems without end, in order of preference."""
    for ancestor in (input_root, *input_root.parents):
        yield overlay_directory / input_path.relative_to(ancestor)
    for number in itertools.count(2):
        yield overlay_directory / str(number) / input_path.relative_to(input_root)
