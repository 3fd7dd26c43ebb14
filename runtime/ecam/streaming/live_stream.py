"""Scoring of live video on a background thread, which always takes the newest frame."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from typing_extensions import Self

from ecam.errors import EcamError
from ecam.imaging.frame import Frame
from ecam.imaging.pixel_formats import PixelOrder
from ecam.inference.classifier import Classifier
from ecam.media.frame_conversion import FrameLike, convert_to_frame
from ecam.streaming.alerts import Event
from ecam.streaming.stream import Result, Stream


@dataclass(frozen=True)
class _PendingFrame:
    """A frame that waits for the worker thread. `submitted_at_s` is on the `time.monotonic` clock."""

    frame: Frame
    index: int
    time_s: float
    submitted_at_s: float


class LiveStream:
    """Scores live video with a `Stream` on a worker thread, so that the capture loop never waits for inference.

    At most one frame waits for the worker, and a newer frame replaces it. A frozen image is rejected, as in
    `Stream(live=True)`. Use the stream as a context manager, or call `close`.

    `submit`, `latest`, `reset` and `close` may be called from any thread, except that `on_result` must not call
    `close`. An exception on the worker thread, including one from `on_result`, is raised once by the next call of
    `submit`, `latest` or `close`. The worker continues with the next frame.

    Args:
        classifier: Scores the frames. Closing the stream does not close it.
        max_age_s: For how many seconds after a frame's submission `latest` returns its result.
        smoothing_s: The time constant of the score's exponential moving average, in seconds.
        on_result: Called with each result on the worker thread. No frame is scored until it returns.

    Attributes:
        classifier: The classifier that was passed.
        submitted: The number of frames submitted since the stream was created.
        dropped: How many of those were replaced by a newer frame before they were scored.

    Raises:
        EcamError: If `smoothing_s` is not a positive, finite number.
    """

    def __init__(
        self,
        classifier: Classifier,
        *,
        max_age_s: float = 0.5,
        smoothing_s: float = 0.5,
        on_result: Callable[[Result], object] | None = None,
    ) -> None:
        self.classifier = classifier
        self._create_stream = lambda: Stream(classifier, smoothing_s=smoothing_s, live=True)
        self._max_age_s = max_age_s
        self._on_result = on_result
        self._condition = threading.Condition()
        self._worker_error: Exception | None = None
        self._is_closed = False
        self.submitted = 0
        self.dropped = 0
        self.reset()
        self._worker = threading.Thread(target=self._run_worker, name="ecam-live", daemon=True)
        self._worker.start()

    def reset(self) -> None:
        """Discard the field, the scores, the events and the waiting frame. Call this between patients.

        A frame that is being scored produces no result. The default `time_s` restarts at 0, but frame indices,
        `submitted` and `dropped` keep counting.
        """
        with self._condition:
            self._stream = self._create_stream()
            self._started_at_s = time.monotonic()
            self._pending_frame: _PendingFrame | None = None
            self._latest_result: Result | None = None
            self._result_expires_at_s = 0.0

    @property
    def events(self) -> list[Event]:
        """A new list of the events since the last reset, in order. During an alert, the last is still growing."""
        return self._stream.events

    def submit(
        self, frame: FrameLike, time_s: float | None = None, order: PixelOrder = "rgb", *, stream: int | None = None
    ) -> int:
        """Copy a frame and queue it for scoring, without waiting for inference.

        Args:
            frame: A frame as for `Classifier.predict`. Its buffer may be reused as soon as this call returns.
            time_s: The frame's time in seconds, which must not decrease. By default, the time since the last reset.
            order: The pixel format of an array, as for `Classifier.predict`.
            stream: The CUDA stream that is writing a GPU frame, as for `Classifier.predict`.

        Returns:
            The frame's index, from 0, which its `Result` will have unless the frame is dropped.

        Raises:
            FrameError: If the frame's type, dtype, shape or size is invalid.
            EcamError: If the stream is closed.
            Exception: Whatever the worker thread raised for an earlier frame. `frame` is then not queued.
        """
        frame_copy = convert_to_frame(frame, order, stream).copy()
        with self._condition:
            self._raise_worker_error()
            if self._is_closed:
                raise EcamError("this LiveStream is closed; create a new one")
            now_s, index = time.monotonic(), self.submitted
            if time_s is None:
                time_s = now_s - self._started_at_s
            self.dropped += self._pending_frame is not None
            self._pending_frame = _PendingFrame(frame_copy, index, time_s, now_s)
            self.submitted += 1
            self._condition.notify()
            return index

    def latest(self) -> Result | None:
        """Return the newest result, without waiting.

        Returns:
            The result, or None if there is none or its frame was submitted more than `max_age_s` seconds ago.

        Raises:
            Exception: Whatever the worker thread raised for an earlier frame.
        """
        with self._condition:
            self._raise_worker_error()
            return self._latest_result if time.monotonic() <= self._result_expires_at_s else None

    def close(self) -> None:
        """Wait until the remaining frame is scored, and stop the worker thread. Calling it again has no effect.

        Raises:
            Exception: Whatever the worker thread raised and no other call has raised yet.
        """
        with self._condition:
            self._is_closed = True
            self._condition.notify()
        self._worker.join()
        self._raise_worker_error()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _raise_worker_error(self) -> None:
        """Raise and clear the worker thread's last exception, if there is one."""
        error, self._worker_error = self._worker_error, None
        if error:
            raise error

    def _run_worker(self) -> None:
        """Score pending frames until the stream is closed and none remains."""
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._pending_frame or self._is_closed)
                if self._pending_frame is None:
                    return
                pending, stream = self._pending_frame, self._stream
                self._pending_frame = None
            try:
                result = stream.push(pending.frame, pending.time_s, index=pending.index)
                with self._condition:
                    if stream is not self._stream:  # `reset` was called, so this is the previous patient's result
                        continue
                    self._latest_result = result
                    self._result_expires_at_s = pending.submitted_at_s + self._max_age_s
                if self._on_result:
                    self._on_result(result)
            except Exception as error:  # raised again on the caller's thread
                with self._condition:
                    self._worker_error, self._latest_result = error, None
