"""Recognition of the files that an earlier run already wrote to the tables."""

from collections.abc import Sequence
from dataclasses import replace

from ecam.apps.batch.jobs import FileJob
from ecam.apps.batch.planning import escape_surrogates
from ecam.apps.batch.result_store.journal import SourceEntry, SourceState
from ecam.apps.batch.result_store.schema import EVENT_SCHEMA, FRAME_SCHEMA, UNFINISHED_STATUS
from ecam.apps.batch.result_store.store import ResultStore
from ecam.file_io import hash_values, try_compute_fingerprint
from ecam.log import logger
from ecam.media.overlay_files import find_existing_overlays


def resolve_source_names(jobs: Sequence[FileJob], store: ResultStore) -> list[FileJob]:
    """Make the jobs' source names consistent with the tables.

    A file that is in the tables keeps its name there. A file whose name is used by a different file is named by its
    absolute path.

    Args:
        jobs: The files to score.
        store: The existing tables.

    Returns:
        Copies of `jobs` with their final `source_name`.
    """
    names_by_stored_path = {source.path: source.name for source in store.stored_sources.values()}
    existing_names = {
        job.path: names_by_stored_path[path_text]
        for job in jobs
        if (path_text := escape_surrogates(job.path)) in names_by_stored_path
    }
    reserved_names = set(existing_names.values())

    def select_source_name(job: FileJob) -> str:
        if job.path in existing_names:
            return existing_names[job.path]
        stored_source = store.stored_sources.get(job.source_name)
        is_available = job.source_name not in reserved_names and (
            stored_source is None or stored_source.content_fingerprint in ("", try_compute_fingerprint(job.path))
        )
        return job.source_name if is_available else escape_surrogates(job.path)

    return [replace(job, source_name=select_source_name(job)) for job in jobs]


def create_source_entry(job: FileJob, run_digest: str, scored_by: str, store: ResultStore | None) -> SourceEntry:
    """Create a job's journal entry, which says whether the file needs to be scored.

    Args:
        job: The file.
        run_digest: A digest of ecam's version, the model, the backend and every setting.
        scored_by: This run's value of the `scored_by` column.
        store: The existing tables, or None if the run writes none.

    Returns:
        An entry that is `PREVIOUSLY_FINISHED` if the tables already hold what scoring would give, or else `PENDING`.
    """
    # Journals store this key, so a change to its inputs makes every finished file look new.
    cache_key = hash_values(run_digest, _get_size_and_mtime(job), job.patient)
    name, path_text = job.source_name, escape_surrogates(job.path)
    if store and _is_finished(job, cache_key, scored_by, store):
        fingerprint = store.stored_sources[name].content_fingerprint
        return SourceEntry(name, path_text, fingerprint, cache_key, SourceState.PREVIOUSLY_FINISHED, None)
    fingerprint = try_compute_fingerprint(job.path) if store else ""
    return SourceEntry(name, path_text, fingerprint, cache_key, SourceState.PENDING, UNFINISHED_STATUS)


def _get_size_and_mtime(job: FileJob) -> tuple[int, int] | None:
    try:
        file_stat = job.path.stat()
    except OSError as error:
        logger.debug("cannot read the size and modification time of %s (%s)", job.source_name, error.strerror)
        return None
    return file_stat.st_size, file_stat.st_mtime_ns


def _is_finished(job: FileJob, cache_key: str, scored_by: str, store: ResultStore) -> bool:
    """Return whether the file was finished with `cache_key`, and its rows and its overlay still exist."""
    name = job.source_name
    stored_source, frame_summary = store.stored_sources.get(name), store.summaries.get(FRAME_SCHEMA)
    if stored_source is None or frame_summary is None or stored_source.cache_key != cache_key:
        return False
    return (
        frame_summary.result_counts[name] >= stored_source.frame_count
        and store.summaries[EVENT_SCHEMA].result_counts[name] >= stored_source.event_count
        and frame_summary.scored_by.get(name, scored_by) == scored_by
        and (not job.overlay or job.overlay.fingerprint in find_existing_overlays(job.overlay.stem).values())
    )
