"""The unit of batch scoring: one file in, its records out. A job runs identically locally and on a Dask worker."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from ecam.apps.annotation import annotate_frame
from ecam.apps.batch.records import EventCollector, FailureRecord, FrameRecord, Record, WarningRecord
from ecam.errors import EcamError, is_disk_full
from ecam.inference.classifier import Classifier
from ecam.inference.worker_pool import WorkerPool
from ecam.media.media_types import MediaType, detect_media_type
from ecam.media.overlay_files import SourceFingerprint
from ecam.media.overlay_writer import OverlayWriter
from ecam.streaming.file_scoring import score_file
from ecam.streaming.stream import Stream

_SMALL_FILE_LIMIT_BYTES = 16 << 20


@dataclass(frozen=True)
class OverlayTarget:
    """Where and how to write one file's overlay.

    Attributes:
        stem: The overlay's absolute path, without the overlay suffix.
        directory: The directory of `stem`, relative if the user's was, for the `overlay` column.
        fingerprint: The digests that the overlay stores to identify its source.
        redact: Whether to black out the pixels that are not scored.
    """

    stem: Path
    directory: Path
    fingerprint: SourceFingerprint
    redact: bool


@dataclass(frozen=True)
class FileJob:
    """One file to score.

    Attributes:
        source_name: The value of its rows' `source` column.
        path: The file's absolute path.
        smoothing_s: The time constant of the score's exponential smoothing, in seconds.
        overlay: Its overlay, or None to write none.
        patient: The patient id from the manifest, or an empty string.
    """

    source_name: str
    path: Path
    smoothing_s: float
    overlay: OverlayTarget | None = None
    patient: str = ""


def run_jobs(
    classifier: Classifier, jobs: Iterable[FileJob]
) -> Generator[tuple[FileJob, Iterable[Record]], None, None]:
    """Score files on every core: consecutive small images in parallel, and a video's frames in parallel.

    Args:
        classifier: The model to score with.
        jobs: The files to score.

    Yields:
        Each job and its records, in the order of `jobs`. Consume the records before advancing to the next job.
    """
    with closing(WorkerPool(classifier)) as worker_pool:
        for is_small_group, group in groupby(jobs, _is_small_image):
            grouped_jobs = list(group)
            if is_small_group and len(grouped_jobs) > 1:
                yield from worker_pool.map(_collect_job_records, grouped_jobs)
                continue
            for job in grouped_jobs:
                with closing(run_job(classifier, job, worker_pool)) as records:
                    yield job, records


def run_job(
    classifier: Classifier, job: FileJob, worker_pool: WorkerPool | None = None
) -> Generator[Record, None, None]:
    """Score one file, and write its overlay if it has one.

    Args:
        classifier: The model to score with.
        job: The file to score.
        worker_pool: Scores a video's frames in parallel. None to score them on the calling thread.

    Yields:
        The file's records. An unreadable file yields a `FailureRecord` instead of raising.

    Raises:
        OSError: If the disk is full, because that is not a failure of this file.
    """
    stream = Stream(classifier, smoothing_s=job.smoothing_s, heatmap=job.overlay is not None)
    event_collector = EventCollector()
    try:
        yield from _score_frames(stream, event_collector, job, worker_pool)
    except (EcamError, OSError) as error:
        if is_disk_full(error):
            raise
        yield create_failure_record(job, str(error))
    yield from event_collector.collect_new_events(stream.events)


def create_failure_record(job: FileJob, message: str) -> FailureRecord:
    """Return a record of `message` that names the file of `job` by its source name instead of its absolute path."""
    if str(job.path) in message:
        return FailureRecord(message.replace(str(job.path), job.source_name))
    return FailureRecord(f"{job.source_name}: {message}")


def _collect_job_records(classifier: Classifier, job: FileJob) -> tuple[FileJob, list[Record]]:
    return job, list(run_job(classifier, job))


def _is_small_image(job: FileJob) -> bool:
    try:
        return (
            job.path.is_file()
            and job.path.stat().st_size < _SMALL_FILE_LIMIT_BYTES
            and detect_media_type(job.path) is not MediaType.VIDEO
        )
    except (EcamError, OSError):  # the job will fail immediately, and report this error itself
        return True


def _score_frames(
    stream: Stream, event_collector: EventCollector, job: FileJob, worker_pool: WorkerPool | None
) -> Iterator[Record]:
    """Yield a record for each frame and each ended event, then a warning if the video has gaps."""
    overlay = job.overlay
    gaps: list[tuple[float, float]] = []  # start and duration, in seconds
    with ExitStack() as stack:
        overlay_writer = overlay and stack.enter_context(OverlayWriter(overlay.stem, overlay.fingerprint))
        try:
            for frame, result in score_file(stream, job.path, worker_pool):
                extra_values = {"patient": job.patient} if job.patient else {}
                if overlay and overlay_writer:
                    annotated_pixels = annotate_frame(frame.pixels, result, redact=overlay.redact)
                    overlay_path = overlay_writer.write_frame(annotated_pixels, frame.index, frame.time_s)
                    extra_values["overlay"] = str(overlay.directory / overlay_path.name)
                yield FrameRecord.from_result(result, has_timestamp=frame.time_s is not None, **extra_values)
                yield from event_collector.collect_new_events(stream.events, is_last_active=result.alert)
                if result.gap_s:
                    gaps.append((result.time_s - result.gap_s, result.gap_s))
        except EcamError as error:  # caught inside the writer's block, so the overlay keeps the readable frames
            yield create_failure_record(job, str(error))
    if gaps:
        total_duration_s = sum(duration_s for _, duration_s in gaps)
        yield WarningRecord(
            f"{job.source_name} has no frames for {total_duration_s:.1f} s, which were not assessed: "
            f"{len(gaps)} gap(s), the first starting at {gaps[0][0]:.2f} s"
        )
