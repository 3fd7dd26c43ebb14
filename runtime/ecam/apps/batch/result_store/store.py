"""Writing one run's results to the frame and event CSV files.

The CSV files are authoritative, and no run removes a source from them. Rows go to a SQLite journal first. The rows of
new sources are also appended to the tables as they arrive, above a marker row that says that the table is incomplete.
`close()` merges the journal into each table atomically. If the process is killed first, the next run does the merge.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ecam.apps.batch.records import EVENT_COLUMNS, Row
from ecam.apps.batch.result_store.journal import Journal, JournalRow, SourceEntry, SourceState, StoredSource
from ecam.apps.batch.result_store.merging import TableMerger
from ecam.apps.batch.result_store.schema import (
    EVENT_SCHEMA,
    FRAME_SCHEMA,
    INCOMPLETE_PREFIX,
    RUNNING_STATUS,
    TableSchema,
    TextRow,
)
from ecam.apps.batch.result_store.table_file import TableFile, TableSummary, get_row_source
from ecam.csv_io import escape_csv_cell
from ecam.errors import EcamError
from ecam.log import logger

_FLUSH_INTERVAL_S = 1.0


class ResultStore:
    """The tables and the journal of one run. The constructor first merges the results that a killed run left.

    Args:
        frames_path: The frame table, or None to write events only.
        events_path: The event table. It is written if it exists, or once a frame has a timestamp.
        frame_columns: The frame table's columns.
        always_write_events: Write the event table even if the run has no video.

    Attributes:
        summaries: What each table contained before this run.
        stored_sources: The journal's record of each source that has rows in the tables, by name.

    Raises:
        EcamError: If a path holds a file that is not such a table, or another run is writing the tables.
    """

    def __init__(
        self,
        frames_path: Path | None,
        events_path: Path,
        frame_columns: Sequence[str],
        *,
        always_write_events: bool = False,
    ) -> None:
        paths = {FRAME_SCHEMA: frames_path, EVENT_SCHEMA: events_path}
        self._paths = {schema: path.resolve() for schema, path in paths.items() if path}
        self._primary_schema = FRAME_SCHEMA if frames_path else EVENT_SCHEMA
        self._frame_columns = frame_columns
        self._should_write_events = always_write_events or events_path.exists()
        self._entries: dict[str, SourceEntry] = {}
        self._buffered_rows: list[JournalRow] = []
        self._buffered_entries: list[SourceEntry] = []
        self._appended_sources: set[str] = set()
        self._appendable_tables: dict[TableSchema, TableFile] = {}
        self._last_flush_s = time.monotonic()
        # Scanning comes first, so that no journal is created beside a file that is not an ecam table.
        self.summaries = self._scan_tables()
        self._journal = Journal(self._paths[self._primary_schema])
        try:
            if self._journal.read_entries():
                self._recover_killed_run()
            self.stored_sources = {
                name: source for name, source in self._journal.read_stored_sources().items() if self.has_source(name)
            }
        except BaseException:
            self._journal.close()
            raise

    def has_source(self, source: str) -> bool:
        """Return whether either table had a row of `source` before this run."""
        return any(source in summary.last_row_indices for summary in self.summaries.values())

    def read_frame_results(self) -> Iterator[tuple[str, TextRow]]:
        """Yield the source's name and the cells of each result row in the frame table."""
        rows = self._open_table(FRAME_SCHEMA).read_rows()
        return ((get_row_source(row), row) for row in rows if FRAME_SCHEMA.get_result_key(row))

    def begin_run(self, entries: Sequence[SourceEntry], *, is_ordered: bool) -> None:
        """Record the run's sources, and mark the tables as incomplete.

        Args:
            entries: The sources whose rows this run may change.
            is_ordered: Whether results arrive in the order of `entries`. Only then are they appended as they arrive.
        """
        self._journal.begin_run(self._frame_columns, entries)
        self._entries = {entry.name: entry for entry in entries}
        self._appended_sources = {source for source in self._entries if is_ordered and not self.has_source(source)}
        self.flush()

    def add_row(self, source: str, schema: TableSchema, row: Row) -> None:
        """Buffer one result `row` of `source` for the table of `schema`, and flush if that is due."""
        self._should_write_events |= "time_s" in row
        if schema in self._paths:
            key_cells = {column: str(escape_csv_cell(row[column])) for column in schema.key_columns if column in row}
            self._buffered_rows.append(JournalRow(source, schema.kind, str(schema.get_result_key(key_cells)), row))
        self.flush_if_due()

    def finish_source(self, source: str, state: SourceState, error: str | None) -> None:
        """Buffer the final `state` of `source` and the text of its `error` row, and flush if that is due."""
        self._buffered_entries.append(replace(self._entries[source], state=state, error=error))
        self.flush_if_due()

    def flush_if_due(self) -> None:
        """Flush if anything is buffered and the last flush was over a second ago."""
        has_buffered_data = self._buffered_rows or self._buffered_entries
        if has_buffered_data and time.monotonic() - self._last_flush_s > _FLUSH_INTERVAL_S:
            self.flush()

    def flush(self) -> None:
        """Write the buffers to the journal, and append the rows of new sources to the tables."""
        rows = self._write_buffers_to_journal()
        for schema in self._get_active_schemas():
            try:
                table = self._get_appendable_table(schema)
                table.append_rows(
                    table.format_row(row.values)
                    for row in rows
                    if row.table_kind == schema.kind and row.source in self._appended_sources
                )
            except PermissionError as error:  # as while Excel has the table open
                logger.debug("cannot append to %s (%s); the rows are in the journal", self._paths[schema], error)
        self._last_flush_s = time.monotonic()

    def close(self) -> None:
        """Merge the run's results into the tables, and release the journal.

        Raises:
            EcamError: If a table cannot be written. The results stay in the journal for the next run.
        """
        try:
            if self._entries:
                self._write_buffers_to_journal()
                self._merge_journal()
        except OSError as error:
            raise EcamError(
                f"cannot finish writing {self._paths[self._primary_schema]} ({error.strerror}); "
                "run this again, no results are lost"
            ) from error
        finally:
            self._journal.close()

    def _scan_tables(self) -> dict[TableSchema, TableSummary]:
        return {schema: self._open_table(schema).summary for schema in self._paths}

    def _open_table(self, schema: TableSchema, frame_columns: Sequence[str] = ()) -> TableFile:
        columns = (frame_columns or self._frame_columns) if schema is FRAME_SCHEMA else EVENT_COLUMNS
        return TableFile(self._paths[schema], schema, columns)

    def _get_active_schemas(self) -> list[TableSchema]:
        """Return the schemas of the tables that this run writes."""
        return [schema for schema in self._paths if schema is FRAME_SCHEMA or self._should_write_events]

    def _write_buffers_to_journal(self) -> list[JournalRow]:
        """Empty the buffers into the journal, and return the rows that were written."""
        rows, entries = self._buffered_rows, self._buffered_entries
        self._buffered_rows, self._buffered_entries = [], []
        self._journal.write_progress(rows, entries)
        return rows

    def _get_appendable_table(self, schema: TableSchema) -> TableFile:
        """Return the table with the running marker as its last row, rewriting it on first use and after an edit."""
        if schema not in self._appendable_tables or self._appendable_tables[schema].is_modified_externally():
            table = self._open_table(schema)
            table.write_rows(TableMerger(table, self._journal, {}, set(), set()).merge_rows(), RUNNING_STATUS)
            self._appendable_tables[schema] = table
        return self._appendable_tables[schema]

    def _recover_killed_run(self) -> None:
        if self._paths[self._primary_schema].exists():
            self._should_write_events |= self._journal.has_video_rows()
            self._merge_journal()
            self.summaries = self._scan_tables()
        else:  # the user deleted the table to start a new one, so its unmerged results are discarded
            self._journal.commit_run([])

    def _merge_journal(self) -> None:
        """Merge the journal's uncommitted run into the tables, then commit it."""
        journal = self._journal
        entries, stored_sources = journal.read_entries(), journal.read_stored_sources()
        frame_columns = journal.read_frame_columns()
        tables = {schema: self._open_table(schema, frame_columns) for schema in self._get_active_schemas()}
        row_counts = {schema: journal.count_rows_by_source(schema.kind) for schema in (FRAME_SCHEMA, EVENT_SCHEMA)}
        new_counts, old_summary = row_counts[self._primary_schema], tables[self._primary_schema].summary
        # An interrupted or failed source replaces its old rows only if it has at least as many new ones.
        replaced_sources = {
            name
            for name, entry in entries.items()
            if entry.state == SourceState.SCORED or new_counts.get(name, 0) >= max(1, old_summary.result_counts[name])
        }
        modified_sources = {
            name
            for name in replaced_sources & stored_sources.keys()
            if stored_sources[name].content_fingerprint != entries[name].content_fingerprint
        }
        errors = old_summary.errors | {name: entry.error or "" for name, entry in entries.items()}
        unfinished_count = sum(error.startswith(INCOMPLETE_PREFIX) for error in errors.values())
        for schema, table in tables.items():
            # The frame table has an error row for each unfinished file; the event table has only this marker.
            needs_marker = unfinished_count and schema is EVENT_SCHEMA
            marker_text = f"{INCOMPLETE_PREFIX}{unfinished_count} file(s) are not finished" if needs_marker else None
            merger = TableMerger(table, journal, entries, replaced_sources, modified_sources)
            table.write_rows(merger.merge_rows(), marker_text)

        def create_stored_source(entry: SourceEntry) -> StoredSource:
            name = entry.name
            if name in stored_sources and name not in replaced_sources and old_summary.result_counts[name]:
                old_source = stored_sources[name]
                return replace(old_source, cache_key="") if entry.state == SourceState.FAILED else old_source
            return StoredSource(
                name,
                entry.path,
                entry.content_fingerprint,
                entry.cache_key if entry.state == SourceState.SCORED else "",
                row_counts[FRAME_SCHEMA].get(name, 0),
                row_counts[EVENT_SCHEMA].get(name, 0),
            )

        journal.commit_run(map(create_stored_source, entries.values()))
