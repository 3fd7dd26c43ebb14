"""Detection of gaps: intervals of a video in which frames are missing, as opposed to a low frame rate."""

NO_FRAMES = "no frames"
"""The reason that is reported for a gap."""

_MIN_GAP_S = 1.0  # an interval up to this long is never a gap
_MAX_FRAME_INTERVAL_S = 5.0  # a longer interval is always a gap
_MAX_INTERVAL_RATIO = 2.5  # between those limits, a gap is over this many times as long as the previous interval


class GapDetector:
    """Compares each interval between two frames with the previous interval."""

    def __init__(self) -> None:
        self._last_frame_s: float | None = None
        self._last_interval_s = 0.0

    def measure_gap(self, time_s: float) -> float:
        """Record a frame at `time_s`, and return the seconds since the previous frame if that is a gap, or else 0."""
        interval_s = 0.0 if self._last_frame_s is None else time_s - self._last_frame_s
        max_interval_s = min(max(_MAX_INTERVAL_RATIO * self._last_interval_s, _MIN_GAP_S), _MAX_FRAME_INTERVAL_S)
        self._last_frame_s, self._last_interval_s = time_s, interval_s
        return interval_s if interval_s > max_interval_s else 0.0
