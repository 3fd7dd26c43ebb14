"""Synchronous scoring of a video, one frame after another."""

from dataclasses import dataclass

from ecam.backends.base import HeatmapMode
from ecam.imaging.field_detection.detector import FieldDetection
from ecam.imaging.frame import Frame
from ecam.imaging.geometry import Field
from ecam.imaging.pixel_formats import PixelOrder
from ecam.inference.classifier import Classifier
from ecam.inference.prediction import Prediction
from ecam.media.frame_conversion import FrameLike, convert_to_frame
from ecam.rejection import NO_SIGNAL
from ecam.streaming.alerts import AlertTracker, Event
from ecam.streaming.freeze import FreezeDetector
from ecam.streaming.tracker import FieldTracker


@dataclass(frozen=True)
class Result:
    """The result for one frame of a `Stream` or `LiveStream`.

    A result is immutable and no later call changes it, so it can be passed to another thread.

    Attributes:
        index: The frame's index in the video, from 0. Dropped frames are counted.
        time_s: The frame's time in seconds.
        prediction: The frame's own score, label and heatmap, or the reason why it cannot be assessed.
        smoothed: The exponential moving average of the scores, from 0 to 1. None if this frame was not assessed.
        alert: Whether an alert is active. It starts when `smoothed` reaches the classifier's threshold. It ends when
            `smoothed` falls below 0.8 times the threshold, after 1 s without an assessed frame, or at a gap.
        gap_s: The seconds since the previous frame, if frames were missing for long enough to count as a gap, which
            was not assessed. Otherwise 0.
    """

    index: int
    time_s: float
    prediction: Prediction
    smoothed: float | None
    alert: bool
    gap_s: float = 0.0


@dataclass(frozen=True)
class TrackedFrame:
    """A frame whose field has been tracked, and which is ready for inference on any thread.

    Attributes:
        frame: The frame, which is not copied.
        time_s: Its time in seconds.
        index: Its index in the video.
        field: The tracked field, or None to use the classifier's own `field` option.
        detection: The field detection of this frame alone, or None if detection was skipped.
        heatmap: The `heatmap` option for `Classifier.predict`.
    """

    frame: Frame
    time_s: float
    index: int
    field: Field | None
    detection: FieldDetection | None
    heatmap: HeatmapMode

    def predict(self, classifier: Classifier) -> Prediction:
        """Return the prediction of `classifier` for this frame and its tracked field."""
        return classifier.predict(self.frame, heatmap=self.heatmap, field=self.field)


class Stream:
    """Scores every frame of one patient's video, with a stable field of view and smoothed alerts.

    A stream is not thread-safe, so use it from one thread at a time. Streams on different threads may share one
    classifier. To drop frames instead of waiting for inference, use `LiveStream`.

    Args:
        classifier: Scores the frames. Its threshold at the time of the last reset is the alert threshold. The field is
            tracked only if its `field` option is `"auto"`.
        smoothing_s: The time constant of the score's exponential moving average, in seconds.
        heatmap: The `heatmap` option for `Classifier.predict`: True, False or `"device"`.
        live: Whether to reject a frame as `"no signal"` once the field has shown the same image for 1 s. It has no
            effect if the classifier's `check_quality` is False.

    Attributes:
        last_detection: The field that was detected in the last frame alone, or the reason why it has none. None if
            detection was skipped for that frame.

    Raises:
        EcamError: If `smoothing_s` is not a positive, finite number.
    """

    def __init__(
        self, classifier: Classifier, *, smoothing_s: float = 0.5, heatmap: HeatmapMode = True, live: bool = False
    ) -> None:
        self._classifier = classifier
        self._smoothing_s = smoothing_s
        self._heatmap_mode = heatmap
        self._rejects_frozen_frames = live and classifier.check_quality
        self.reset()

    def reset(self) -> None:
        """Discard the field, the scores and the events, and restart time and frame indices. Call between patients."""
        self._field_tracker = FieldTracker()
        self._alert_tracker = AlertTracker(self._classifier.threshold, self._smoothing_s)
        self._freeze_detector = FreezeDetector()
        self._ended_events: list[Event] = []
        self._next_index = 0
        self.last_detection: FieldDetection | None = None

    @property
    def events(self) -> list[Event]:
        """A new list of the events since the last reset, in order. During an alert, the last is still growing."""
        active_event = self._alert_tracker.active_event
        return [*self._ended_events, active_event] if active_event else list(self._ended_events)

    @property
    def is_event_pending(self) -> bool:
        """Whether the last frame belongs to an event, or will belong to one if the score stays high."""
        return self._alert_tracker.pending_event is not None

    def push(
        self,
        frame: FrameLike,
        time_s: float,
        order: PixelOrder = "rgb",
        *,
        index: int | None = None,
        stream: int | None = None,
    ) -> Result:
        """Score the next frame, and update the alerts.

        Args:
            frame: A frame as for `Classifier.predict`. Its buffer may be reused as soon as this call returns.
            time_s: The frame's time in seconds, which must not be earlier than the previous frame's.
            order: The pixel format of an array, as for `Classifier.predict`.
            index: The frame's index in the video. By default, the previous index plus 1, starting at 0.
            stream: The CUDA stream that is writing a GPU frame, as for `Classifier.predict`.

        Returns:
            The frame's prediction and the state of the alert.

        Raises:
            FrameError: If the frame's type, dtype, shape or size is invalid.
            ModelError: If the model's output is not finite.
            EcamError: If `time_s` decreases or is not finite, or the classifier is closed.
        """
        if index is None:
            index = self._next_index
        tracked_frame = self.track_field(convert_to_frame(frame, order, stream), time_s, index)
        return self.commit_prediction(tracked_frame, tracked_frame.predict(self._classifier))

    def track_field(self, frame: Frame, time_s: float, index: int) -> TrackedFrame:
        """Run the step of `push` that precedes inference. Most callers need only `push`.

        Frames must pass through this method in order, and through `commit_prediction` in order. Between the two, they
        may be scored in any order and on any thread.

        Args:
            frame: The next frame.
            time_s: Its time in seconds.
            index: Its index in the video.

        Returns:
            The frame with its tracked field. Its `predict` method runs inference.
        """
        field = self._field_tracker.update(frame, time_s) if self._classifier.field == "auto" else None
        return TrackedFrame(frame, time_s, index, field, self._field_tracker.last_detection, self._heatmap_mode)

    def commit_prediction(self, tracked_frame: TrackedFrame, prediction: Prediction) -> Result:
        """Run the step of `push` that follows inference: check for a frozen image, and update the alerts.

        Args:
            tracked_frame: The next result of `track_field`.
            prediction: The result of its `predict` method.

        Returns:
            The frame's prediction and the state of the alert.

        Raises:
            EcamError: If the frame's time is not finite, or is earlier than the previous frame's.
        """
        frame, time_s, index = tracked_frame.frame, tracked_frame.time_s, tracked_frame.index
        if self._rejects_frozen_frames and self._freeze_detector.is_frozen(frame, prediction.region, time_s):
            prediction = Prediction(frame.size, prediction.region, prediction.field, prediction.reason or NO_SIGNAL)
        smoothed_score, ended_event = self._alert_tracker.add_score(time_s, prediction.score)
        if ended_event:
            self._ended_events.append(ended_event)
        self._next_index, self.last_detection = index + 1, tracked_frame.detection
        is_alert_active = self._alert_tracker.active_event is not None
        return Result(index, time_s, prediction, smoothed_score, is_alert_active, self._alert_tracker.gap_s)
