"""The results of a recording's frames, stored in 12 bytes each, and the total assessed and unassessed time."""

import base64
import math
from array import array
from collections import Counter
from typing import NamedTuple

from ecam.streaming.gaps import NO_FRAMES
from ecam.streaming.stream import Result

UNREADABLE = "unreadable"
"""The reason for the gap between the last frame of a truncated file and its declared end."""


def convert_to_milliseconds(time_s: float) -> int:
    """Convert `time_s` to whole milliseconds, rounded down so that a range that starts there includes the frame."""
    return math.floor(time_s * 1000 + 1e-7)


def format_duration(duration_ms: int) -> str:
    """Format `duration_ms` like "39.9 s" or "1 h 5 s", rounded down so that the assessed time is never overstated."""
    minutes, seconds = divmod(duration_ms // 1000, 60)
    if not minutes:
        return f"{duration_ms // 100 / 10 or duration_ms / 1000:g} s"
    components = (minutes // 60, "h"), (minutes % 60, "min"), (seconds, "s")
    return " ".join(f"{count} {unit}" for count, unit in components if count)


class Gap(NamedTuple):
    """A time range without frames.

    Attributes:
        start_ms: The start, inclusive.
        end_ms: The end, exclusive.
        reason: `NO_FRAMES` or `UNREADABLE`.
    """

    start_ms: int
    end_ms: int
    reason: str


class FrameLog:
    """Accumulates the results of a recording's frames, in order.

    A frame lasts until the next one starts. A frame before a gap, and the last frame, last as long as their
    predecessor.

    Attributes:
        gaps: The time ranges without frames, in order.
        duration_ms: The time up to the end of the last frame or gap.
    """

    def __init__(self) -> None:
        self.gaps: list[Gap] = []
        self.duration_ms = 0
        self._duration_ms_by_reason: Counter[str | None] = Counter()  # the key None counts the assessed time
        self._times_ms, self._scores, self._smoothed_scores = array("d"), array("H"), array("B")
        # An outcome is a pair of a label and a rejection reason. Each frame stores the index of its outcome.
        self._outcome_indices = array("B")
        self._index_by_outcome: dict[tuple[str | None, str | None], int] = {}
        self._previous_time_ms, self._period_ms = 0, 40
        self._previous_reason: str | None = None

    def add_result(self, result: Result) -> Gap | None:
        """Append the `result` of the next frame, and return the gap that precedes that frame, if any."""
        prediction, time_ms = result.prediction, convert_to_milliseconds(result.time_s)
        gap = None
        if (result.gap_s or not self._times_ms) and time_ms > self.duration_ms:
            gap = self.add_gap(time_ms, NO_FRAMES)
        elif self._times_ms:
            # The previous frame's duration was an estimate until now.
            self._duration_ms_by_reason[self._previous_reason] += time_ms - self.duration_ms
            self._period_ms = max(1, time_ms - self._previous_time_ms)
        self._previous_time_ms, self._previous_reason = time_ms, prediction.reason
        self.duration_ms = time_ms + self._period_ms
        self._duration_ms_by_reason[prediction.reason] += self._period_ms
        self._times_ms.append(time_ms)
        self._scores.append(round(1000 * (prediction.score or 0)))
        self._smoothed_scores.append(round(255 * (result.smoothed or 0)))
        outcome = prediction.label, prediction.reason
        self._outcome_indices.append(self._index_by_outcome.setdefault(outcome, len(self._index_by_outcome)))
        return gap

    def add_gap(self, end_ms: int, reason: str) -> Gap:
        """Append and return a gap with `reason`, from the current end of the log to `end_ms`."""
        gap = Gap(self.duration_ms, end_ms, reason)
        self.gaps.append(gap)
        self._duration_ms_by_reason[reason] += end_ms - self.duration_ms
        self.duration_ms = end_ms
        return gap

    @property
    def has_assessed_time(self) -> bool:
        """Whether any part of the recording was assessed."""
        return self._duration_ms_by_reason[None] > 0

    @property
    def assessed_summary(self) -> str:
        """A phrase such as "40 s of 52 s assessed"."""
        return f"{format_duration(self._duration_ms_by_reason[None])} of {format_duration(self.duration_ms)} assessed"

    @property
    def unassessed_summary(self) -> str:
        """A sentence such as "Not assessed: 8 s no frames, 4 s too dark.", or "" if all the time was assessed."""
        phrases = [
            f"{format_duration(duration_ms)} {reason}"
            for reason, duration_ms in self._duration_ms_by_reason.most_common()
            if reason and duration_ms
        ]
        return f"Not assessed: {', '.join(phrases)}." if phrases else ""

    def build_page_data(self) -> dict[str, object]:
        """Return the JSON object that web/recording.js reads, with each per-frame array encoded in base64."""
        return {
            "times": _encode_base64(self._times_ms.tobytes()),
            "scores": _encode_base64(self._scores.tobytes()),
            "smoothedScores": _encode_base64(self._smoothed_scores.tobytes()),
            "outcomeIndices": _encode_base64(self._outcome_indices.tobytes()),
            "outcomes": [{"label": label, "reason": reason} for label, reason in self._index_by_outcome],
            "gaps": [{"start": gap.start_ms, "end": gap.end_ms, "reason": gap.reason} for gap in self.gaps],
            "duration": self.duration_ms,
        }


def _encode_base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
