"""Conversion of a recording's timestamps, which may be missing or wrong, to monotonically increasing times."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import TypeVar

_ItemT = TypeVar("_ItemT")
# A longer backward step that the next timestamp confirms is the boundary between two concatenated recordings.
_MAX_BACKWARD_STEP_S = 1.0


@dataclass
class Clock:
    """Assigns a monotonically increasing time to each frame of a recording.

    Attributes:
        origin_s: The timestamp that corresponds to time 0. If None, the first timestamp determines it.
        time_s: The time of the latest frame, or None before the first.
    """

    origin_s: float | None
    time_s: float | None = None
    _period_s: float = 0.0

    def advance_frame(self, timestamp_s: float | None, next_timestamp_s: float | None, period_s: float) -> float:
        """Advance by one frame, and return its time.

        A single outlier is replaced by the expected time. A forward jump that the next timestamp confirms is a gap in
        the recording, and is preserved.

        Args:
            timestamp_s: The frame's timestamp in seconds, or None if it has none.
            next_timestamp_s: The timestamp of the next frame, or None if there is none.
            period_s: The frame's nominal duration in seconds.

        Returns:
            The time in seconds from the start of the recording.
        """
        previous_s = self.time_s
        expected_s = 0.0 if previous_s is None else previous_s + self._period_s
        self._period_s = period_s
        if timestamp_s is None:
            self.time_s = expected_s
            return expected_s
        if self.origin_s is None:
            self.origin_s = timestamp_s - expected_s
        declared_s = timestamp_s - self.origin_s
        next_s = None if next_timestamp_s is None else next_timestamp_s - self.origin_s

        if previous_s is None:
            self.time_s = max(0.0, declared_s)
        elif next_s is not None and next_s > previous_s and not previous_s < declared_s <= next_s:
            self.time_s = min(expected_s, (previous_s + next_s) / 2)
        elif declared_s > previous_s:
            self.time_s = declared_s
        else:
            self.time_s = expected_s
            if previous_s - declared_s > _MAX_BACKWARD_STEP_S:
                self.origin_s = timestamp_s - expected_s
        return self.time_s


def pair_with_next(items: Iterable[_ItemT]) -> Iterator[tuple[_ItemT, _ItemT | None]]:
    """Return each of `items` paired with its successor, and the last one paired with None."""
    return ((item, next_item) for item, next_item in pairwise(chain(items, [None])) if item is not None)
