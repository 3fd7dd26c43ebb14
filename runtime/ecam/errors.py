"""The exception types for errors that a user can cause or fix, and helpers for their messages."""

import errno
import re

_MAX_SUMMARY_LENGTH = 200


class EcamError(Exception):
    """The base class of all errors that the caller can fix. The message says how."""


class ModelError(EcamError):
    """A model file is missing, corrupt or built for another machine, or the model produced a non-finite output."""


class BackendError(EcamError):
    """A backend, device, precision or optional package is unavailable or has failed."""


class BackendUnavailableError(BackendError):
    """A backend's package, driver or device is absent, as opposed to present and failing."""


class UnsupportedPrecisionError(BackendError):
    """A backend is available, but cannot run the model in the requested precision."""


class FrameError(EcamError):
    """A frame or image file has an invalid type, shape or size. The classifier remains usable."""


class VideoError(EcamError):
    """A video cannot be opened, or is corrupt.

    Args:
        message: The error message.
        length_s: Stored as the attribute of the same name.

    Attributes:
        length_s: The duration in seconds that a truncated video declares; None if it is unknown.
    """

    def __init__(self, message: str, length_s: float | None = None) -> None:
        super().__init__(message)
        self.length_s = length_s


def normalize_message(message: str, *variable_parts: object) -> str:
    """Reduce an error message to a key that groups the same error across many rows or files.

    Args:
        message: The message about one row or file.
        *variable_parts: Values in the message that differ between rows or files, such as a path.

    Returns:
        `message` without `variable_parts`, quoted values and numbers.
    """
    for part in sorted(map(str, variable_parts), key=len, reverse=True):
        message = message.replace(part, "")
    return re.sub(r"'.*?'|\d+", "", message)


def is_disk_full(error: BaseException) -> bool:
    """Return whether `error` reports a full disk, quota or file size limit, rather than a problem with an input."""
    return getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def summarize_error(error: BaseException) -> str:
    """Return the first line of another library's `error`, truncated to 200 characters, or else its type's name."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return lines[0][:_MAX_SUMMARY_LENGTH] if lines else type(error).__name__
