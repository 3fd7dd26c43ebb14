"""Scoring of every frame of an image or video file."""

from collections.abc import Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path

from ecam.imaging.frame import Frame
from ecam.inference.classifier import Classifier
from ecam.inference.prediction import Prediction
from ecam.inference.worker_pool import WorkerPool
from ecam.media.prefetch import prefetch_frames
from ecam.media.sources import TimedFrame, read_frames
from ecam.streaming.stream import Result, Stream, TrackedFrame


def score_file(stream: Stream, path: Path, worker_pool: WorkerPool | None) -> Iterator[tuple[TimedFrame, Result]]:
    """Decode a file on a background thread, and score each of its frames.

    Args:
        stream: Tracks the field and the alerts. It is reset before each still image.
        path: An image, video or DICOM file.
        worker_pool: Scores the frames of a video in parallel. None to score them on the calling thread.

    Yields:
        Each frame and its result, in order.

    Raises:
        EcamError: If the file cannot be read. A damaged file first yields the frames that could be decoded.
    """
    with prefetch_frames(read_frames(path)) as frames:
        for frame in frames:
            if frame.time_s is None:  # the pages of a multi-page image are unrelated to each other
                stream.reset()
            elif worker_pool:
                yield from _score_in_parallel(stream, chain([frame], frames), worker_pool)
                return
            yield frame, stream.push(frame.pixels, frame.time_s or 0.0, index=frame.index)


def _score_in_parallel(
    stream: Stream, frames: Iterator[TimedFrame], worker_pool: WorkerPool
) -> Iterator[tuple[TimedFrame, Result]]:
    """Run inference on the pool's threads, while field tracking and alerts process the frames in order."""

    def predict_frame(
        classifier: Classifier, task: tuple[TimedFrame, TrackedFrame]
    ) -> tuple[TimedFrame, TrackedFrame, Prediction]:
        frame, tracked_frame = task
        return frame, tracked_frame, tracked_frame.predict(classifier)

    tasks = ((frame, stream.track_field(Frame(frame.pixels), frame.time_s or 0.0, frame.index)) for frame in frames)
    with closing(worker_pool.map(predict_frame, tasks)) as completed_tasks:
        for frame, tracked_frame, prediction in completed_tasks:
            yield frame, stream.commit_prediction(tracked_frame, prediction)
