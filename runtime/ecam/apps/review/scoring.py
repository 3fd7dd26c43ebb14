"""The single pass over a recording that scores it, writes its proxy video and selects each event's peak frame."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from ecam.apps.review.frame_log import UNREADABLE, FrameLog, convert_to_milliseconds
from ecam.apps.review.peak_frames import PeakFrame, PeakFrameCollector
from ecam.apps.review.proxy_video import ProxyVideoWriter
from ecam.array_types import Pixels, Size
from ecam.errors import VideoError
from ecam.imaging.field_detection.detector import FieldDetection
from ecam.inference.worker_pool import WorkerPool
from ecam.streaming.alerts import Event
from ecam.streaming.file_scoring import score_file
from ecam.streaming.stream import Result, Stream

_MAX_PENDING_FRAMES = 4  # how far encoding may lag behind scoring


@dataclass(frozen=True)
class ScoredRecording:
    """The result of `score_recording`.

    Attributes:
        frame_log: The result of every frame.
        events: The events, in order.
        peak_frames: The highest-scoring frame of each event.
        image_size: The width and height of the proxy video, without its heatmap strip.
        damage_error: The error that a damaged recording raised, or None.
    """

    frame_log: FrameLog
    events: list[Event]
    peak_frames: list[PeakFrame]
    image_size: Size
    damage_error: VideoError | None


def score_recording(
    stream: Stream, worker_pool: WorkerPool, video_path: Path, proxy_path: Path, *, keep_unassessed: bool
) -> ScoredRecording:
    """Score every frame of a recording, while another thread writes the proxy video.

    Args:
        stream: A new stream, which smooths the scores and detects events.
        worker_pool: The classifiers that score frames in parallel.
        video_path: The recording.
        proxy_path: The proxy video to write.
        keep_unassessed: Whether to show the field of a rejected frame unchanged, instead of blurred or black.

    Returns:
        The results. Those of a damaged recording cover the frames that could be decoded.

    Raises:
        VideoError: If `video_path` is a still image or has no decodable frame.
    """
    with ExitStack() as exit_stack:
        recorder = _ResultRecorder(ProxyVideoWriter(proxy_path, exit_stack, keep_unassessed=keep_unassessed))
        damage_error = None
        with ThreadPoolExecutor(1, "ecam-proxy") as executor:
            pending_futures: deque[Future[None]] = deque()
            try:
                for frame, result in score_file(stream, video_path, worker_pool):
                    if frame.time_s is None:
                        raise VideoError(f"{video_path} is a still image, not a video; use `ecam predict --overlay`")
                    future = executor.submit(
                        recorder.record_frame,
                        frame.pixels,
                        result,
                        stream.last_detection,
                        is_event_pending=stream.is_event_pending,
                    )
                    pending_futures.append(future)
                    if len(pending_futures) > _MAX_PENDING_FRAMES:
                        pending_futures.popleft().result()
            except VideoError as error:
                if not pending_futures:  # no frame was scored
                    raise
                damage_error = error
            for future in pending_futures:
                future.result()
        declared_duration_ms = convert_to_milliseconds(damage_error.length_s or 0) if damage_error else 0
        image_size = recorder.finish_recording(declared_duration_ms)
    return ScoredRecording(
        recorder.frame_log, stream.events, recorder.peak_collector.peak_frames, image_size, damage_error
    )


class _ResultRecorder:
    """Passes each frame's result to the frame log, the proxy video and the collector of peak frames."""

    def __init__(self, proxy_writer: ProxyVideoWriter) -> None:
        self.frame_log, self.peak_collector = FrameLog(), PeakFrameCollector()
        self._proxy_writer = proxy_writer
        self._previous_result: Result | None = None

    def record_frame(
        self, pixels: Pixels, result: Result, detection: FieldDetection | None, *, is_event_pending: bool
    ) -> None:
        """Record the next frame. `detection` and `is_event_pending` are the stream's state right after that frame."""
        if gap := self.frame_log.add_result(result):
            self._proxy_writer.write_black_frame(gap.start_ms)
        time_ms = convert_to_milliseconds(result.time_s)
        canvas = self._proxy_writer.write_frame(pixels, result.prediction, detection, time_ms)
        if self._previous_result and self._previous_result.alert and not result.alert:
            self.peak_collector.commit_candidate()
        if not is_event_pending or result.gap_s:
            self.peak_collector.discard_candidate()
        if is_event_pending and canvas is not None:
            renderer = self._proxy_writer.get_or_create_renderer(result.prediction)
            self.peak_collector.update_candidate(result.prediction, canvas, renderer)
        self._previous_result = result

    def finish_recording(self, declared_duration_ms: int) -> Size:
        """End any open event, add a gap up to `declared_duration_ms`, and return the proxy video's image size."""
        assert self._previous_result is not None
        if self._previous_result.alert:
            self.peak_collector.commit_candidate()
        if declared_duration_ms > self.frame_log.duration_ms:
            self._proxy_writer.write_black_frame(self.frame_log.add_gap(declared_duration_ms, UNREADABLE).start_ms)
        self._proxy_writer.write_black_frame(self.frame_log.duration_ms)  # gives the last frame its full duration
        renderer = self._proxy_writer.get_or_create_renderer(self._previous_result.prediction)
        return renderer.width, renderer.height
