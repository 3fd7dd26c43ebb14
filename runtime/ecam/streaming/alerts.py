"""Conversion of noisy per-frame scores to stable alerts and events."""

import math
from dataclasses import dataclass, replace

from ecam.errors import EcamError
from ecam.streaming.gaps import GapDetector

_RELEASE_RATIO = 0.8  # an alert ends when the smoothed score falls below this fraction of the threshold
_UNASSESSED_TIMEOUT_S = 1.0  # after this long without an assessed frame, earlier scores are discarded
_MAX_STEP_TIME_CONSTANTS = 0.6  # limits one frame's weight, so that a single frame after a pause cannot dominate
_MIN_ALERT_WEIGHT = 0.5  # the total weight that the average needs before it can start an alert


@dataclass(frozen=True)
class Event:
    """A time interval of a video during which the smoothed score raised an alert.

    The interval runs from where the frames' own scores rose to where they fell, so it does not have the delay of the
    smoothing. Times are on the time axis of `Result.time_s`. An event is immutable, so it can be shared between
    threads.

    Attributes:
        start_s: The time in seconds of the frame at which the score rose to the threshold.
        end_s: The time in seconds of the last frame whose score was at least 0.8 times the threshold.
        peak_s: The time in seconds of the highest-scoring frame.
        peak_score: That frame's unsmoothed score, from 0 to 1.
    """

    start_s: float
    end_s: float
    peak_s: float
    peak_score: float


class AlertTracker:
    """Smooths scores with an exponential moving average, and thresholds the average with hysteresis.

    Each frame is weighted by the time since the previous one, so the result does not depend on the frame rate.

    Args:
        threshold: The smoothed score at which an alert starts.
        smoothing_s: The time constant of the average, in seconds.

    Attributes:
        gap_s: The length in seconds of the gap before the last frame, or 0 if there was none.
        pending_event: The event that is reported if the score stays high. It equals `active_event` during an alert.
        active_event: The event of the current alert, up to the last frame.

    Raises:
        EcamError: If `smoothing_s` is not a positive, finite number.
    """

    def __init__(self, threshold: float, smoothing_s: float) -> None:
        if not 0 < smoothing_s < math.inf:
            raise EcamError(f"`smoothing_s` (--smoothing) must be a finite time above 0 s, got {smoothing_s}")
        self._threshold = threshold
        self._smoothing_s = smoothing_s
        self._last_frame_s: float | None = None
        self._last_assessed_s = -math.inf
        self._weighted_sum = self._total_weight = 0.0
        self._gap_detector = GapDetector()
        self.gap_s = 0.0
        self.pending_event: Event | None = None
        self.active_event: Event | None = None

    def add_score(self, time_s: float, score: float | None) -> tuple[float | None, Event | None]:
        """Process the next frame.

        Args:
            time_s: The frame's time in seconds.
            score: Its score from 0 to 1, or None if it was not assessed.

        Returns:
            The smoothed score, which is None if `score` is, and the event that this frame ended, if any.

        Raises:
            EcamError: If `time_s` is not finite, or is earlier than the previous frame's.
        """
        elapsed_s = 0.0 if self._last_frame_s is None else time_s - self._last_frame_s
        if not (math.isfinite(time_s) and elapsed_s >= 0):
            raise EcamError(
                f"`time_s` must be finite and must not decrease, got {time_s} after {self._last_frame_s}; "
                "call reset() before a new recording"
            )
        self.gap_s = self._gap_detector.measure_gap(time_s)
        is_previous_unassessed = self._last_assessed_s != self._last_frame_s
        has_timed_out = is_previous_unassessed and time_s - self._last_assessed_s > _UNASSESSED_TIMEOUT_S
        ended_event = self.end_event() if self.gap_s or has_timed_out else None
        self._last_frame_s = time_s
        if score is None:
            return None, ended_event
        self._last_assessed_s = time_s

        frame_weight = 1 - math.exp(-min(elapsed_s / self._smoothing_s, _MAX_STEP_TIME_CONSTANTS))
        self._weighted_sum += frame_weight * (score - self._weighted_sum)
        self._total_weight += frame_weight * (1 - self._total_weight)
        smoothed_score = self._weighted_sum / self._total_weight if self._total_weight else score

        release_threshold = _RELEASE_RATIO * self._threshold
        if self.active_event and smoothed_score < release_threshold:
            ended_event, self.active_event, self.pending_event = self.active_event, None, None
        elif not self.active_event and max(score, smoothed_score) < self._threshold:
            self.pending_event = None
        else:
            # The average lags, so the event starts at the frame whose own score rose.
            event = self.pending_event or Event(time_s, time_s, time_s, score)
            if score > event.peak_score:
                event = replace(event, peak_s=time_s, peak_score=score)
            if score >= release_threshold:
                event = replace(event, end_s=time_s)
            self.pending_event = event
            if self.active_event or (smoothed_score >= self._threshold and self._total_weight >= _MIN_ALERT_WEIGHT):
                self.active_event = event
        return smoothed_score, ended_event

    def end_event(self) -> Event | None:
        """Reset the average and end the current alert. Return its event, or None if there is no alert."""
        ended_event, self.active_event, self.pending_event = self.active_event, None, None
        self._weighted_sum = self._total_weight = 0.0
        return ended_event
