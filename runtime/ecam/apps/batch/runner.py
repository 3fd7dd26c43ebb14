"""`predict_files`: batch scoring of images and videos into CSV tables and overlays."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import ecam
from ecam.apps.batch.cluster import run_jobs_on_cluster
from ecam.apps.batch.jobs import FileJob, run_jobs
from ecam.apps.batch.manifest_inputs import expand_manifests
from ecam.apps.batch.patients import PatientTable, assign_patients, validate_patient_table_path
from ecam.apps.batch.planning import assign_overlays, create_jobs
from ecam.apps.batch.record_writer import RecordWriter
from ecam.apps.batch.records import Row
from ecam.apps.batch.reruns import create_source_entry, resolve_source_names
from ecam.apps.batch.result_store.journal import SourceEntry, SourceState
from ecam.apps.batch.result_store.schema import FRAME_SCHEMA
from ecam.apps.batch.result_store.store import ResultStore
from ecam.apps.batch.session import ScoringSession, TablePaths, open_session
from ecam.apps.classifier_options import ClassifierOptions, parse_classifier_options
from ecam.errors import EcamError
from ecam.file_io import hash_values, remove_stale_temporary_files, validate_output_paths
from ecam.imaging.geometry import Field
from ecam.log import logger
from ecam.media.directory_scan import format_file_counts
from ecam.media.overlay_files import IMAGE_OVERLAY_SUFFIX, VIDEO_OVERLAY_SUFFIX, get_overlay_path
from ecam.media.sources import get_source_name, is_live
from ecam.options import BoxLike, PathLike, convert_to_list, parse_number, parse_path


@dataclass(frozen=True)
class BatchResult:
    """The result of `predict_files`.

    Attributes:
        scored_count: The number of files that this call scored to their end.
        previously_finished_count: The number of files that were not scored, because the table already had their rows.
        failed_count: The number of files that could not be scored to their end.
        skipped_count: The number of files in the input directories that are hidden, not media, or ecam's own output.
        csv_path: The frame table, or None if none was requested.
        events_path: The event table, or None if there is none.
        patients_path: The patient table, or None if none was requested.
        overlay_paths: The overlays of the files that this call scored.
        failure_messages: The message of each failure, which names its file.
    """

    scored_count: int
    previously_finished_count: int
    failed_count: int
    skipped_count: int
    csv_path: Path | None
    events_path: Path | None
    patients_path: Path | None
    overlay_paths: tuple[Path, ...]
    failure_messages: tuple[str, ...]


def predict_files(
    model: PathLike,
    inputs: PathLike | Iterable[PathLike],
    *,
    csv: PathLike | None = None,
    events: PathLike | None = None,
    patients: PathLike | None = None,
    overlay: PathLike | None = None,
    keep_border: bool = False,
    encoding: str | None = None,
    smoothing: float = 0.5,
    scheduler: str | None = None,
    field: str | Field = "auto",
    exclude: BoxLike | Iterable[BoxLike] = (),
    threshold: float | None = None,
    distance_limit: float | None = None,
    no_quality_check: bool = False,
    backend: str = "auto",
    device: str | None = None,
    precision: str = "auto",
    threads: int | None = None,
    on_header: Callable[[list[str]], object] | None = None,
    on_row: Callable[[Row], object] | None = None,
    on_progress: Callable[[int, int], object] | None = None,
) -> BatchResult:
    """Score every frame of images, videos and DICOM files, as `ecam predict` does.

    A file that cannot be read does not raise: it gets an error row, it is counted in the result, and the other files
    are still scored. An existing `csv` table is updated, and the files that it already holds are not scored again
    unless the file, the model or an option has changed. The tables are saved even if the call is interrupted.

    Nothing is printed; warnings and summaries go to the `ecam` logger. Callbacks run on the calling thread, and an
    exception in one ends the run.

    Example:
        ```python
        result = ecam.predict_files("model.onnx", ["frames", "case.mp4"], csv="scores.csv")
        print(result.scored_count, result.failure_messages)

        rows = []
        ecam.predict_files("model.onnx", "case.mp4", on_row=rows.append)
        ```

    Args:
        model: A `.onnx`, `.engine` or `.safetensors` file.
        inputs: One path or several: media files, directories to search recursively, and manifests (`.csv`, `.tsv` or
            `.xlsx`). A manifest needs a `path` column, and ecam's `evaluate` extra.
        csv: The frame table to create or update, with one row per frame. None to write none.
        events: The event table, with one row per alert. By default it is `NAME.events.csv` beside `csv`, and is only
            created if there is a video.
        patients: The patient table, with one row per patient. Every file must have a `patient` in a manifest.
        overlay: The directory for heatmap overlays: a PNG for each image and an MP4 for each video.
        keep_border: Keep the pixels that are not scored in overlays, although they may show the patient's name. By
            default they are black.
        encoding: The encoding of CSV manifests, such as "cp1250". None to detect it.
        smoothing: The time constant of the smoothed score that raises alerts, in seconds; greater than 0.
        scheduler: The address of a Dask scheduler to distribute the files with. It needs the `cluster` extra, and
            workers that have the model, the inputs and `overlay` at the same paths.
        field: The field of view: "auto" to detect it, "full" for the whole frame, a `Field`, or text of the form
            `[rectangle|round|octagon:]X,Y,W,H`.
        exclude: One box or several inside the field to leave out, each (x, y, width, height) in pixels or "X,Y,W,H".
        threshold: The score at or above which a frame is positive, between 0 and 1. None for the model card's.
        distance_limit: The distance above which a frame is rejected as unfamiliar. None for the model card's, and
            `math.inf` for no limit.
        no_quality_check: Also score the frames that would be rejected as dark, blurred, unfamiliar and so on.
        backend: "auto", "tensorrt", "onnxruntime", "openvino" or "torch".
        device: "cpu", "cuda" or "cuda:N". None for the fastest available.
        precision: "auto", "fp32", "fp16", "bf16" or "int8".
        threads: The number of CPU threads. None for every core.
        on_header: Called once, before any row, with the frame table's column names.
        on_row: Called with each frame row and error row that this call produces, with or without `csv`. The row is a
            new dictionary from each column name to its value: unrounded, unescaped, and None for an empty cell. The
            rows of previously finished files are not included.
        on_progress: Called before each file's rows, with the file's number, from 1, and the number of files to score.

    Returns:
        The file counts, the output paths and the failures' messages.

    Raises:
        ModelError: If the model cannot be loaded.
        BackendError: If the backend or device cannot run here, or a required extra is not installed.
        EcamError: If an option or a manifest is invalid, an input directory has no media files, an output would
            overwrite an input or an unrelated file, another run is writing the table, the scheduler is lost, or `csv`
            exists and no input does.
        OSError: If an output cannot be written, as on a full disk.
    """
    model_path, input_paths = parse_path(model), _parse_input_paths(inputs)
    csv_path, events_path, patients_path, overlay_directory = (
        parse_path(path) if path else None for path in (csv, events, patients, overlay)
    )
    table_paths = TablePaths(csv_path, events_path)
    smoothing_s = parse_number("smoothing", smoothing, float) or 0.0
    classifier_options = parse_classifier_options(
        backend=backend,
        device=device,
        precision=precision,
        threads=threads,
        threshold=threshold,
        distance_limit=distance_limit,
        field=field,
        exclude=exclude,
        no_quality_check=no_quality_check,
    )

    media_paths, listed_files = expand_manifests(input_paths, encoding)
    jobs, skipped_counts = create_jobs(media_paths, smoothing_s)
    jobs = assign_patients(jobs, listed_files)
    _validate_tables(jobs, table_paths, patients_path, [model_path, *input_paths])
    is_column_used = {"patient": any(job.patient for job in jobs), "overlay": overlay_directory is not None}

    with open_session(
        model_path,
        classifier_options,
        table_paths,
        smoothing_s=smoothing_s,
        extra_columns=[column for column, is_used in is_column_used.items() if is_used],
        on_header=on_header,
        on_row=on_row,
    ) as session:
        classifier, store, writer = session.classifier, session.store, session.writer
        if store:
            jobs = resolve_source_names(jobs, store)
        if overlay_directory:
            jobs = assign_overlays(jobs, overlay_directory, session.scored_by, redact=not keep_border)
            _validate_overlay_paths(jobs, table_paths, model_path)
            remove_stale_temporary_files(overlay_directory.rglob(".*"))

        # Journals store keys derived from this digest, so a change to its inputs makes every finished file look new.
        run_digest = hash_values(ecam.__version__, session.scored_by, classifier.backend, classifier_options)
        entries = [create_source_entry(job, run_digest, session.scored_by, store) for job in jobs]
        finished_sources = {entry.name for entry in entries if entry.state == SourceState.PREVIOUSLY_FINISHED}
        pending_jobs = [job for job, entry in zip(jobs, entries, strict=True) if entry.state == SourceState.PENDING]
        finished_count = len(jobs) - len(pending_jobs)
        if finished_count:
            logger.info("%d of %d files were finished by an earlier run", finished_count, len(jobs))

        patient_table = None
        if patients_path:
            patient_table = PatientTable(jobs, listed_files, classifier.card, classifier.threshold)
            _add_saved_frames(patient_table, store, finished_sources)
            writer.on_frame = patient_table.add_frame
        try:
            writer.begin_run(_select_entries_to_merge(entries, store), is_ordered=not scheduler)
            if scheduler:
                _score_on_cluster(session, pending_jobs, scheduler, model_path, classifier_options, on_progress)
            else:
                _score_locally(session, pending_jobs, on_progress)
            if patient_table and patients_path:
                patient_table.write_file(patients_path, finished_sources | writer.scored_sources, session.scored_by)
        finally:
            _log_summary(writer, len(pending_jobs), finished_count, skipped_counts)

    return BatchResult(
        scored_count=len(writer.scored_sources),
        previously_finished_count=finished_count,
        failed_count=writer.failed_count,
        skipped_count=skipped_counts.total(),
        csv_path=csv_path,
        events_path=table_paths.events if table_paths.events and table_paths.events.exists() else None,
        patients_path=patients_path,
        overlay_paths=tuple(path for path in map(Path, writer.overlay_paths) if path.exists()),
        failure_messages=tuple(writer.failure_messages),
    )


def _parse_input_paths(inputs: PathLike | Iterable[PathLike]) -> list[Path]:
    values = convert_to_list(inputs)
    if not values:
        raise EcamError("`inputs` must name at least one file, directory or manifest, got none")
    for value in values:
        if isinstance(value, str) and is_live(value):
            raise EcamError(
                f"`inputs` must be files, directories or manifests, got the live feed {get_source_name(value)}; "
                "use `ecam.LiveStream` or the `ecam predict` command"
            )
    return [parse_path(value) for value in values]


def _validate_tables(
    jobs: Sequence[FileJob], table_paths: TablePaths, patients_path: Path | None, input_paths: Sequence[Path]
) -> None:
    """Raise if a table cannot be computed, would overwrite another file, or would only gain rows for mistyped paths."""
    output_paths = table_paths.to_list()
    if patients_path:
        if job := next((job for job in jobs if not job.patient), None):
            raise EcamError(
                f"--patients needs a manifest with a `patient` for every file, but {job.source_name} has none"
            )
        validate_patient_table_path(patients_path)
        output_paths.append(patients_path)
    if table_paths.frames and table_paths.frames.exists() and not any(os.path.lexists(job.path) for job in jobs):
        raise EcamError(f"there is no file at {jobs[0].source_name}; check the path. {table_paths.frames} is unchanged")
    validate_output_paths(output_paths, [*input_paths, *(job.path for job in jobs)])


def _validate_overlay_paths(jobs: Sequence[FileJob], table_paths: TablePaths, model_path: Path) -> None:
    """Raise if an overlay would overwrite an input or a table."""
    overlay_paths = [
        get_overlay_path(job.overlay.stem, suffix)
        for job in jobs
        if job.overlay
        for suffix in (IMAGE_OVERLAY_SUFFIX, VIDEO_OVERLAY_SUFFIX)
    ]
    validate_output_paths([*table_paths.to_list(), *overlay_paths], [model_path, *(job.path for job in jobs)])


def _add_saved_frames(patient_table: PatientTable, store: ResultStore | None, finished_sources: set[str]) -> None:
    """Add the saved rows of the sources that this run does not score again."""
    if store and finished_sources:
        for source, row in store.read_frame_results():
            if source in finished_sources:
                patient_table.add_frame(source, row)


def _select_entries_to_merge(entries: Sequence[SourceEntry], store: ResultStore | None) -> list[SourceEntry]:
    """Return the pending entries, and the finished ones that have a stale error row to remove."""
    frame_summary = store.summaries.get(FRAME_SCHEMA) if store else None
    saved_errors = frame_summary.errors if frame_summary else {}
    return [entry for entry in entries if entry.state == SourceState.PENDING or entry.name in saved_errors]


def _score_locally(
    session: ScoringSession, jobs: Sequence[FileJob], on_progress: Callable[[int, int], object] | None
) -> None:
    with closing(run_jobs(session.classifier, jobs)) as job_results:
        for file_number, (job, records) in enumerate(job_results, 1):
            if on_progress:
                on_progress(file_number, len(jobs))
            session.writer.write_source(job.source_name, records)


def _score_on_cluster(
    session: ScoringSession,
    jobs: Sequence[FileJob],
    scheduler_address: str,
    model_path: Path,
    classifier_options: ClassifierOptions,
    on_progress: Callable[[int, int], object] | None,
) -> None:
    with closing(run_jobs_on_cluster(scheduler_address, model_path, classifier_options, jobs)) as job_results:
        for file_number, (job, records) in enumerate(job_results, 1):
            if on_progress:
                on_progress(file_number, len(jobs))
            session.writer.write_source(job.source_name, records)
            if session.store:  # the next file may take an hour, and nothing would flush these rows meanwhile
                session.store.flush()


def _log_summary(writer: RecordWriter, pending_count: int, finished_count: int, skipped_counts: Counter[str]) -> None:
    if writer.unlogged_failure_count:
        logger.warning(
            "%s more file(s) failed with similar errors; each has an error row", f"{writer.unlogged_failure_count:,}"
        )
    scored_count = len(writer.scored_sources)
    summary = format_file_counts(finished_count + scored_count, writer.failed_count, skipped_counts)
    unfinished_count = pending_count - scored_count - writer.failed_count
    logger.info("%s%s", summary, f", {unfinished_count} not finished" if unfinished_count else "")
