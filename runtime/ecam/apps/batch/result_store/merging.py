"""Merging a run's results into a table that already contains results and user notes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Set

from ecam.apps.batch.result_store.journal import Journal, SourceEntry
from ecam.apps.batch.result_store.schema import FRAME_SCHEMA, TextRow, parse_cell
from ecam.apps.batch.result_store.table_file import TableFile, get_row_source
from ecam.log import logger

_METADATA_COLUMNS = {"source", "scored_by", "overlay", "clock"}  # a change in these is not a change of result


class TableMerger:
    """Merges the journal's rows into one table. The merge is idempotent, so it can be repeated after a crash.

    A note is a value in a column that the user added.

    Args:
        table: The table to merge into.
        journal: Provides the new rows.
        entries: The run's sources, by name. The rows of other sources are left unchanged.
        replaced_sources: The sources whose new rows replace their old rows, at the same positions.
        modified_sources: Those of `replaced_sources` whose file content has changed. A note on a result that changed
            is moved to a separate row, because it may describe the old image.
    """

    def __init__(
        self,
        table: TableFile,
        journal: Journal,
        entries: Mapping[str, SourceEntry],
        replaced_sources: Set[str],
        modified_sources: Set[str],
    ) -> None:
        self._table, self._schema, self._journal = table, table.schema, journal
        self._entries, self._replaced_sources, self._modified_sources = entries, replaced_sources, modified_sources
        self._merged_keys: dict[str, set[str]] = defaultdict(set)
        self._old_error_rows: dict[str, list[TextRow]] = defaultdict(list)
        self._needs_backup = False

    def merge_rows(self) -> Iterator[TextRow]:
        """Yield every row of the merged table, then write a backup of the old table if any result has changed."""
        last_row_indices = self._table.summary.last_row_indices
        for row_index, row in enumerate(self._table.read_rows()):
            source = get_row_source(row)
            if self._schema.is_incomplete_marker(row):
                yield from self._detach_notes(row, "an incomplete table")
            elif source not in self._entries:
                yield row
            else:
                yield from self._update_row(source, row)
                if row_index == last_row_indices.get(source):
                    yield from self._generate_remaining_rows(source)
        for source in self._entries:
            if source not in last_row_indices:
                yield from self._generate_remaining_rows(source)
        if self._needs_backup:
            backup_path = self._table.write_backup()
            logger.warning(
                "some results in %s have changed; the previous table is saved as %s", self._table.path.name, backup_path
            )

    def _update_row(self, source: str, old_row: TextRow) -> Iterator[TextRow]:
        """Yield the rows that take the position of `old_row`. An error row is deferred to the end of its source."""
        if self._schema.get_error(old_row):
            self._old_error_rows[source].append(old_row)
            return
        result_key = self._schema.get_result_key(old_row)
        if result_key is None or source not in self._replaced_sources:
            yield old_row
            return
        new_row = self._table.format_row(self._journal.find_row(source, self._schema.kind, result_key) or {})
        is_unchanged = self._has_same_result(old_row, new_row)
        self._needs_backup |= not is_unchanged
        self._merged_keys[source].add(result_key)
        if new_row and (is_unchanged or source not in self._modified_sources):
            yield self._get_notes(old_row) | new_row
            return
        if new_row:
            yield new_row
        yield from self._detach_notes(old_row, f"the earlier result at {result_key.removesuffix('.0')}")

    def _has_same_result(self, old_row: TextRow, new_row: TextRow) -> bool:
        """Return whether `new_row` has every result value of `old_row`, however a spreadsheet formatted it."""
        return all(
            old_row[column] == new_row.get(column) or parse_cell(old_row[column]) == parse_cell(new_row.get(column, ""))
            for column in self._table.managed_columns - _METADATA_COLUMNS
            if old_row.get(column)
        )

    def _generate_remaining_rows(self, source: str) -> Iterator[TextRow]:
        """Yield the source's new rows that replace no old row, then its error row."""
        merged_keys, old_error_rows = self._merged_keys.pop(source, set()), self._old_error_rows.pop(source, [])
        if source in self._replaced_sources:
            new_rows = self._journal.read_rows(source, self._schema.kind)
            yield from (self._table.format_row(row) for result_key, row in new_rows if result_key not in merged_keys)
        if self._schema is FRAME_SCHEMA and (error := self._entries[source].error):
            notes = self._get_notes(old_error_rows.pop() if old_error_rows else {})
            yield notes | self._table.format_row({"source": source, "reason": error})
        for row in old_error_rows:
            yield from self._detach_notes(row, "an earlier error")

    def _get_notes(self, row: TextRow) -> TextRow:
        return {column: text for column, text in row.items() if text and column not in self._table.managed_columns}

    def _detach_notes(self, removed_row: TextRow, row_description: str) -> Iterator[TextRow]:
        """Yield a status row that preserves the notes of `removed_row`, if it has any."""
        if notes := self._get_notes(removed_row):
            source = "" if self._schema.is_incomplete_marker(removed_row) else removed_row.get("source", "")
            yield notes | self._schema.create_status_row(source, f"note on {row_description}")
