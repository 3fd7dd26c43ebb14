"""The type that every frame reader returns."""

from collections.abc import Callable, Iterator

from ecam.array_types import Pixels

DecodedFrames = Iterator[tuple[float | None, Callable[[], Pixels]]]
"""For each frame, its time in seconds (None for a still image) and a function that converts it to RGB.

The function returns an upright H x W x 3 image with square pixels. It is not called for a frame that is skipped.
"""
