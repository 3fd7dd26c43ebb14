"""Atomic file writes, file hashes, and checks that an output does not overwrite an input."""

import hashlib
import itertools
import json
import os
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ecam.errors import EcamError
from ecam.log import logger

_TEMPORARY_NAME_PATTERN = re.compile(r"(\.[0-9a-f]{12})\.(partial(\..*)?|lock)")
_READ_CHUNK_BYTES = 1 << 20
_FINGERPRINT_CHUNK_COUNT = 16
_FINGERPRINT_CHUNK_BYTES = 16 << 10


@contextmanager
def atomic_write(path: Path, *, remove_stale: bool = True) -> Iterator[Path]:
    """Provide a temporary file that replaces `path` only if the `with` block ends without an exception.

    Args:
        path: The file to create or replace. Missing parent directories are created.
        remove_stale: Whether to first remove the temporary files that killed processes left in the directory. To write
            many files into one directory, pass False and call `remove_stale_temporary_files` once.

    Yields:
        The path that the block must write. It has the same directory and suffix as `path`.
    """
    from filelock import FileLock

    path.parent.mkdir(parents=True, exist_ok=True)
    if remove_stale:
        remove_stale_temporary_files(path.parent.glob(".*"))
    prefix = f".{secrets.token_hex(6)}"
    temporary_path, lock_path = path.with_name(f"{prefix}.partial{path.suffix}"), path.with_name(f"{prefix}.lock")
    try:
        with FileLock(lock_path):
            yield temporary_path
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
        lock_path.unlink(missing_ok=True)


def remove_stale_temporary_files(paths: Iterable[Path]) -> None:
    """Remove those of `paths` that are temporary files of `atomic_write`, unless a running process holds their lock."""
    from filelock import FileLock

    for path in list(paths):
        if match := _TEMPORARY_NAME_PATTERN.fullmatch(path.name):
            lock_path = path.with_name(f"{match[1]}.lock")
            try:
                with FileLock(lock_path, blocking=False):
                    path.unlink(missing_ok=True)
                lock_path.unlink(missing_ok=True)
            except OSError as error:  # it is in use, or belongs to another user
                logger.debug("did not remove the temporary file %s: %s", path, error)


def find_backup_path(path: Path, suffix: str) -> Path:
    """Find an unused path for a backup of a file that is about to be replaced.

    Args:
        path: The file, named `STEM` + `suffix`.
        suffix: The end of its name, which may contain several dots.

    Returns:
        `STEM.earlier-N` + `suffix` in the same directory, with the lowest N from 1 for which no file exists.
    """
    stem = path.name.removesuffix(suffix)
    candidates = (path.with_name(f"{stem}.earlier-{number}{suffix}") for number in itertools.count(1))
    return next(candidate for candidate in candidates if not candidate.exists())


def write_bytes(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_json(path: Path, content: object) -> None:
    """Write `content` to `path` atomically as indented JSON. NaN or infinity raises `ValueError`."""
    write_bytes(path, json.dumps(content, indent=1, allow_nan=False).encode() + b"\n")


def compute_sha256(path: Path) -> str:
    """Return the hexadecimal SHA-256 digest of the file at `path`."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(_READ_CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()


def compute_fingerprint(path: Path) -> str:
    """Compute a hash that identifies a video or image by its content, regardless of its name.

    It covers the file's size and 16 evenly spaced chunks of 16 KiB, so a large file is not read in full.

    Args:
        path: The file.

    Returns:
        32 hexadecimal digits.

    Raises:
        OSError: If the file cannot be read.
    """
    file_size = path.stat().st_size
    digest = hashlib.sha256(str(file_size).encode())
    with path.open("rb") as file:
        for chunk_index in range(_FINGERPRINT_CHUNK_COUNT):
            offset = (file_size - _FINGERPRINT_CHUNK_BYTES) * chunk_index // (_FINGERPRINT_CHUNK_COUNT - 1)
            file.seek(max(file.tell(), offset))
            digest.update(file.read(_FINGERPRINT_CHUNK_BYTES))
    return digest.hexdigest()[:32]


def try_compute_fingerprint(path: Path) -> str:
    """Return `compute_fingerprint(path)`, or an empty string if `path` is not a readable regular file."""
    try:
        return compute_fingerprint(path) if path.is_file() else ""
    except OSError as error:
        logger.debug("cannot compute the fingerprint of %s: %s", path, error)
        return ""


def hash_values(*values: object) -> str:
    """Return a hash of the `repr` of `values`, as 32 hexadecimal digits."""
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]


def validate_output_paths(output_paths: Iterable[Path], input_paths: Iterable[Path]) -> None:
    """Check that no output would overwrite an input or another output, including through a link.

    Args:
        output_paths: The files that will be written.
        input_paths: The files that are read.

    Raises:
        EcamError: If an output is the same file as an input or as another output.
    """
    input_ids, output_ids = set(map(_get_file_id, input_paths)), set()
    for output_path in output_paths:
        file_id = _get_file_id(output_path)
        if file_id in input_ids:
            raise EcamError(f"{output_path} is an input and would be overwritten; choose another output path")
        if file_id in output_ids:
            raise EcamError(f"{output_path} is the path of two outputs; choose a different path for each")
        output_ids.add(file_id)


def _get_file_id(path: Path) -> tuple[int, int] | Path:
    """Return the device and inode of an existing file, or else the resolved path."""
    return (path.stat().st_dev, path.stat().st_ino) if path.exists() else path.resolve()
