"""A disk cache of compiled models, so that each input size is compiled once per machine and not at every start.

The cache only saves time. An unwritable directory or a corrupt entry is logged, and the model is compiled again.
"""

import hashlib
import os
from functools import lru_cache
from pathlib import Path

from ecam.errors import summarize_error
from ecam.file_io import write_bytes
from ecam.log import logger

_MAX_CACHE_BYTES = 256 << 20
_ENTRY_SUFFIX = ".compiled"
_DIGEST_BYTES = 32  # an entry is the SHA-256 digest of its content, followed by the content


def load_compiled_model(key: str) -> bytes | None:
    """Read a cache entry, and mark it as recently used.

    Args:
        key: Identifies the model, its input shape, the compiler's options and the machine.

    Returns:
        The stored content, or None if the cache is disabled or the entry is absent, unreadable or corrupt.
    """
    if (path := _get_entry_path(key)) is None:
        return None
    try:
        entry = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        _warn_access_failure("read", path.parent, error.strerror or summarize_error(error))
        return None
    digest, content = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    if hashlib.sha256(content).digest() != digest:
        logger.warning("the compile cache entry %s is corrupt; compiling the model again", path)
        return None
    try:
        os.utime(path)
    except OSError as error:  # a read-only cache is still usable
        logger.debug("cannot update the modification time of %s: %s", path, error)
    return content


def store_compiled_model(key: str, content: bytes) -> None:
    """Write a cache entry, and evict the least recently used entries beyond a total of 256 MiB.

    Args:
        key: As for `load_compiled_model`.
        content: The serialized compiled model.
    """
    if (path := _get_entry_path(key)) is None:
        return
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)  # private, because the entries contain the weights
        write_bytes(path, hashlib.sha256(content).digest() + content)
    except OSError as error:
        _warn_access_failure("write", path.parent, error.strerror or summarize_error(error))
        return
    try:
        _evict_old_entries(path.parent)
    except OSError as error:  # another process may be evicting the same entries
        logger.debug("cannot evict entries from the compile cache in %s: %s", path.parent, error)


def _evict_old_entries(directory: Path) -> None:
    total_bytes = 0
    for path in sorted(directory.glob(f"*{_ENTRY_SUFFIX}"), key=lambda path: -path.stat().st_mtime_ns):
        total_bytes += path.stat().st_size
        if total_bytes > _MAX_CACHE_BYTES:
            path.unlink()


def _get_entry_path(key: str) -> Path | None:
    """Return the path of the entry for `key`, or None if an empty `ECAM_CACHE` disables the cache."""
    from platformdirs import user_cache_dir

    directory = os.environ.get("ECAM_CACHE", user_cache_dir("ecam", appauthor=False))
    return Path(directory, key + _ENTRY_SUFFIX) if directory else None


@lru_cache(maxsize=8)  # the same failure recurs for every size and worker, and is logged once
def _warn_access_failure(operation: str, directory: Path, reason: str) -> None:
    logger.warning(
        "cannot %s the compile cache in %s (%s), so models are compiled at every start; "
        "set ECAM_CACHE to another directory, or to an empty value to disable the cache",
        operation,
        directory,
        reason,
    )
