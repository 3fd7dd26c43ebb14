"""Dispatch of a run's records to the tables, the caller's callback and the log."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from ecam.apps.batch.planning import escape_surrogates
from ecam.apps.batch.records import EventRecord, FailureRecord, FrameRecord, Record, Row
from ecam.apps.batch.result_store.journal import SourceEntry, SourceState
from ecam.apps.batch.result_store.schema import ERROR_PREFIX, EVENT_SCHEMA, FRAME_SCHEMA
from ecam.apps.batch.result_store.store import ResultStore
from ecam.errors import normalize_message
from ecam.log import logger

_MAX_LOGGED_FAILURES_PER_KIND = 3


class RecordWriter:
    """Writes each source's records, and keeps track of the sources' outcomes.

    Args:
        store: The tables, or None if the run writes none.
        frame_columns: The frame table's columns.
        scored_by: The value of the `scored_by` column.
        on_row: Called with each frame row and error row, which has a key for each of `frame_columns`.

    Attributes:
        scored_sources: The names of the sources that were scored to their end.
        failed_count: The number of sources that failed.
        failure_messages: The message of each failure, logged or not.
        overlay_paths: The distinct values of the `overlay` column, in order, as the keys of a dictionary.
        on_frame: If set, called with the source's name and the row of each frame.
    """

    def __init__(
        self,
        store: ResultStore | None,
        frame_columns: Sequence[str],
        scored_by: str,
        on_row: Callable[[Row], object] | None,
    ) -> None:
        self.scored_sources: set[str] = set()
        self.failed_count = 0
        self.failure_messages: list[str] = []
        self.overlay_paths: dict[str, None] = {}
        self.on_frame: Callable[[str, Row], object] | None = None
        self._store, self._frame_columns, self._scored_by, self._on_row = store, frame_columns, scored_by, on_row
        self._failure_counts_by_kind: Counter[str] = Counter()
        self._pending_entries: dict[str, SourceEntry] = {}

    @property
    def unlogged_failure_count(self) -> int:
        """The number of failures that got an error row but no log message, because earlier ones were similar."""
        return sum(max(0, count - _MAX_LOGGED_FAILURES_PER_KIND) for count in self._failure_counts_by_kind.values())

    def begin_run(self, entries: Sequence[SourceEntry], *, is_ordered: bool = True) -> None:
        """Register the run's sources.

        Args:
            entries: The sources whose rows this run may change.
            is_ordered: Whether `write_source` will be called in the order of `entries`.
        """
        self._pending_entries = {entry.name: entry for entry in entries if entry.state == SourceState.PENDING}
        if self._store and entries:
            self._store.begin_run(entries, is_ordered=is_ordered)

    def write_source(self, source: str, records: Iterable[Record]) -> None:
        """Write all `records` of `source`. A source with a failure is not marked finished, so a rerun retries it."""
        error = None
        for record in records:
            if isinstance(record, FrameRecord):
                self._write_frame(source, record)
            elif isinstance(record, EventRecord):
                if self._store:
                    self._store.add_row(source, EVENT_SCHEMA, {"source": source, **record.values})
            elif isinstance(record, FailureRecord):
                error = self._report_failure(source, record)
            else:
                logger.warning("%s", record.message)
        if error:
            self.failed_count += 1
        else:
            self.scored_sources.add(source)
        del self._pending_entries[source]
        if self._store:
            self._store.finish_source(source, SourceState.FAILED if error else SourceState.SCORED, error)

    def close(self) -> None:
        """Pass an error row for each unfinished source to `on_row`. The store writes its own such rows."""
        for entry in self._pending_entries.values():
            self._emit_row({"source": entry.name, "reason": entry.error})

    def _write_frame(self, source: str, record: FrameRecord) -> None:
        row: Row = {"source": source, **record.values, "scored_by": self._scored_by}
        self._emit_row(row)
        if self.on_frame:
            self.on_frame(source, row)
        if self._store:
            self._store.add_row(source, FRAME_SCHEMA, row)
        if "overlay" in row:
            self.overlay_paths[str(row["overlay"])] = None

    def _report_failure(self, source: str, record: FailureRecord) -> str:
        """Log the failure unless too many similar ones were logged, emit its row, and return that row's text."""
        self.failure_messages.append(record.message)
        failure_kind = normalize_message(record.message, source)
        self._failure_counts_by_kind[failure_kind] += 1
        if self._failure_counts_by_kind[failure_kind] <= _MAX_LOGGED_FAILURES_PER_KIND:
            logger.warning("%s", record.message)
        error = ERROR_PREFIX + escape_surrogates(record.message)
        self._emit_row({"source": source, "reason": error})
        return error

    def _emit_row(self, row: Row) -> None:
        if self._on_row:
            self._on_row({column: row.get(column) for column in self._frame_columns})
