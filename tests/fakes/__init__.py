"""Strict fakes of the libraries that need a GPU. They test ecam's logic, and prove nothing about the real libraries.

A call that the real library forbids, or that would be a data race on a GPU, raises `GpuMisuseError`.
"""

from typing import NamedTuple

HOST_TO_DEVICE, DEVICE_TO_HOST, DEVICE_TO_DEVICE = "host to device", "device to host", "device to device"


class Transfer(NamedTuple):
    """One memory copy: its `direction`, which is one of the constants above, and its `byte_count`."""

    direction: str
    byte_count: int


class GpuMisuseError(BaseException):
    """A fake detected incorrect use of its API. It is not an `Exception`, so that no handler in ecam catches it."""


def fail_if(condition, message):
    """Raise `GpuMisuseError` with `message` if `condition` is true."""
    if condition:
        raise GpuMisuseError(message)
