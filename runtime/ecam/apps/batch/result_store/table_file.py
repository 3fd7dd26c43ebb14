"""Reading and writing a result table in the CSV dialect that ecam or a spreadsheet last saved it in."""

import csv
import io
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, takewhile
from pathlib import Path
from typing import Literal, TextIO

from ecam.apps.batch.records import Row
from ecam.apps.batch.result_store.schema import RUNNING_STATUS, TableSchema, TextRow
from ecam.csv_io import detect_delimiter, escape_csv_cell, unescape_csv_cell
from ecam.errors import EcamError
from ecam.file_io import atomic_write, find_backup_path

_BYTE_ORDER_MARK = "\ufeff"
_OPTIONAL_COLUMNS = {"overlay", "clock"}  # ecam's columns that only some runs write
_UNDECODABLE_BYTE_PATTERN = "[\udc80-\udcff]"  # what `errors="surrogateescape"` decodes such a byte to


@dataclass
class TableSummary:
    """What a table contains for each source. Every mapping is keyed by the source's name.

    Attributes:
        result_counts: The number of result rows.
        last_row_indices: The index, among the rows below the header, of the source's last row.
        errors: The text of the source's last error row.
        scored_by: The source's last `scored_by` value.
    """

    result_counts: Counter[str] = field(default_factory=Counter)
    last_row_indices: dict[str, int] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
    scored_by: dict[str, str] = field(default_factory=dict)


class TableFile:
    """A frame or event table on disk. The constructor scans the file, if it exists.

    Writing preserves the file's delimiter, decimal separator, byte order mark, title rows and extra columns.

    Args:
        path: The CSV file.
        schema: The kind of table.
        columns: The columns that this run writes. Those that the file lacks are added when it is written.

    Attributes:
        path: The CSV file.
        schema: The kind of table.
        summary: What the file contained when it was scanned.
        managed_columns: The lower-case names of the columns that ecam writes. All others belong to the user.

    Raises:
        EcamError: If `path` exists and is not a readable table of this kind.
    """

    def __init__(self, path: Path, schema: TableSchema, columns: Sequence[str]) -> None:
        self.path, self.schema, self.summary = path, schema, TableSummary()
        self._file_signature = _get_file_signature(path)
        self._delimiter, self._decimal_separator, self._byte_order_mark = ",", ".", ""
        self._title_rows: list[list[str]] = []
        self._header: TextRow = {}
        self._marker_offset, self._marker_bytes = 0, b""
        if self._file_signature:
            self._read_header()
            self._scan_rows()
        self._saved_columns = list(self._header)
        self._add_columns(columns)
        self.managed_columns = {*map(str.casefold, columns), *self._get_probability_columns(), *_OPTIONAL_COLUMNS}

    def read_rows(self) -> Iterator[TextRow]:
        """Yield each row below the header, or nothing if the file is absent or empty."""
        if self._file_signature:
            for cells in self._parse_body():
                yield dict(zip(self._saved_columns, cells, strict=False))

    def format_row(self, row: Row) -> TextRow:
        """Return `row` as escaped text, with this table's decimal separator and without its None values."""
        return {
            column.casefold(): str(escape_csv_cell(value)).replace(
                ".", self._decimal_separator if isinstance(value, float) else "."
            )
            for column, value in row.items()
            if value is not None
        }

    def write_rows(self, rows: Iterable[TextRow], marker_text: str | None = None) -> None:
        """Replace the file atomically.

        Args:
            rows: Every row below the header.
            marker_text: The text of an incomplete marker to write as the last row, or None for no marker.

        Raises:
            EcamError: If another process saved the file since it was scanned. The file is then left unchanged.
        """
        marker_rows = [self.schema.create_status_row("", marker_text)] if marker_text else []
        self._marker_bytes = self._encode_rows(marker_rows)
        with atomic_write(self.path) as temporary_path:
            self._marker_offset = self._write_table(temporary_path, rows)
            with temporary_path.open("ab") as file:
                file.write(self._marker_bytes)
            if self.is_modified_externally():
                raise EcamError(
                    f"{self.path} was modified while ecam was writing it; run this again, no results are lost"
                )
        self._file_signature = _get_file_signature(self.path)

    def write_backup(self) -> Path:
        """Copy the file's current rows, except the running marker, to `NAME.earlier-N.csv` and return that path."""
        backup_path = find_backup_path(self.path, self.path.suffix)
        rows = (row for row in self.read_rows() if row.get(self.schema.status_column) != RUNNING_STATUS)
        with atomic_write(backup_path, remove_stale=False) as temporary_path:
            self._write_table(temporary_path, rows)
        return backup_path

    def append_rows(self, rows: Iterable[TextRow]) -> None:
        """Insert rows above the marker of the last `write_rows` call.

        The file is modified in place, so the cost does not depend on the table's length.

        Args:
            rows: The rows to insert.

        Raises:
            OSError: If writing fails, as on a full disk. The file is then restored, with the marker as its last row.
        """
        row_bytes = self._encode_rows(rows)
        with self.path.open("r+b", buffering=0) as file:
            try:
                file.seek(self._marker_offset)
                remaining_bytes = row_bytes + self._marker_bytes
                while remaining_bytes:
                    remaining_bytes = remaining_bytes[file.write(remaining_bytes) :]
            except OSError:
                file.seek(self._marker_offset)
                file.write(self._marker_bytes)
                file.truncate()
                raise
            self._marker_offset += len(row_bytes)
            os.fsync(file.fileno())
        self._file_signature = _get_file_signature(self.path)

    def is_modified_externally(self) -> bool:
        """Return whether the file has changed since this object last scanned or wrote it."""
        return _get_file_signature(self.path) != self._file_signature

    def _write_table(self, output_path: Path, rows: Iterable[TextRow]) -> int:
        """Write the title rows, the header and `rows` to `output_path`, and return its size in bytes."""
        with _open_csv_file(output_path, "w") as file:
            if self.path.exists():
                shutil.copymode(self.path, output_path)
            file.write(self._byte_order_mark)
            writer = csv.writer(file, delimiter=self._delimiter)
            writer.writerows([*self._title_rows, self._header.values()])
            writer.writerows(map(self._order_cells, rows))
        return output_path.stat().st_size

    def _order_cells(self, row: TextRow) -> list[str]:
        """Return the cells of `row` in the header's order. A blank line stays blank."""
        return [row.get(column, "") for column in self._header] if row else []

    def _encode_rows(self, rows: Iterable[TextRow]) -> bytes:
        buffer = io.StringIO()
        csv.writer(buffer, delimiter=self._delimiter).writerows(map(self._order_cells, rows))
        return buffer.getvalue().encode()

    def _parse_file(self, delimiter: str, *, strict: bool = True) -> Iterator[list[str]]:
        """Yield each row's cells. Malformed CSV raises if `strict`, and otherwise ends the iteration."""
        with _open_csv_file(self.path, "r") as file:
            self._byte_order_mark = _BYTE_ORDER_MARK if file.read(1) == _BYTE_ORDER_MARK else ""
            if not self._byte_order_mark:
                file.seek(0)
            reader = csv.reader(file, delimiter=delimiter, strict=strict)
            try:
                yield from reader
            except csv.Error as error:
                if strict:
                    raise EcamError(
                        f"cannot parse line {reader.line_num} of {self.path} ({error}); correct that line"
                    ) from error

    def _parse_body(self) -> Iterator[list[str]]:
        """Yield the cells of each row below the header."""
        return islice(self._parse_file(self._delimiter), len(self._title_rows) + 1, None)

    def _read_header(self) -> None:
        """Detect the delimiter, the title rows and the header. An unnamed or duplicate column is keyed `#INDEX`."""
        required_columns = {"source", *self.schema.key_columns, self.schema.score_column}

        def count_known_columns(cells: list[str]) -> int:
            return len(required_columns) if required_columns <= {cell.strip().casefold() for cell in cells} else 0

        read_rows = partial(self._parse_file, strict=False)
        detection = detect_delimiter(read_rows, count_known_columns) if self.path.is_file() else None
        if detection is None:
            raise EcamError(
                f"{self.path} exists and is not an ecam {self.schema.kind} table in UTF-8 CSV; choose another path"
            )
        self._delimiter, header = detection
        self._title_rows = header.title_rows
        for index, title in enumerate(header.cells):
            column = title.strip().casefold()
            self._header[f"#{index}" if not column or column in self._header else column] = title

    def _scan_rows(self) -> None:
        """Fill `summary`, detect the decimal separator, and extend the header to the length of the longest row."""
        schema, summary = self.schema, self.summary
        for row_index, cells in enumerate(self._parse_body()):
            self._header |= {f"#{index}": "" for index in range(len(self._header), len(cells))}
            row = dict(zip(self._header, cells, strict=False))
            source = get_row_source(row)
            if result_key := schema.get_result_key(row):
                summary.result_counts[source] += 1
                if row.get("scored_by"):
                    summary.scored_by[source] = row["scored_by"]
                if "," in row.get(schema.score_column, ""):
                    self._decimal_separator = ","
            if (error := schema.get_error(row)) and not schema.is_incomplete_marker(row):
                summary.errors[source] = error
            if result_key or source in summary.errors:
                summary.last_row_indices[source] = row_index
        if any(re.search(_UNDECODABLE_BYTE_PATTERN, source) for source in summary.last_row_indices):
            raise EcamError(f"the `source` column of {self.path} is not valid UTF-8; save the file as CSV UTF-8")

    def _get_probability_columns(self) -> list[str]:
        """Return every model's `p_CLASS` columns. They directly follow `alert`, unlike a user's `p_value`."""
        columns = list(self._header)
        columns_after_alert = columns[columns.index("alert") + 1 :] if "alert" in columns else []
        return list(takewhile(lambda column: column.startswith("p_"), columns_after_alert))

    def _add_columns(self, titles: Sequence[str]) -> None:
        """Add the missing columns: a `p_CLASS` column after the existing ones, and any other at the end."""
        for title in titles:
            if (column := title.casefold()) in self._header:
                continue
            header_items, probability_columns = list(self._header.items()), self._get_probability_columns()
            if probability_columns and column.startswith("p_"):
                index = list(self._header).index(probability_columns[-1]) + 1
            else:
                index = len(header_items)
            header_items.insert(index, (column, title))
            self._header = dict(header_items)


def get_row_source(row: TextRow) -> str:
    """Return the unescaped `source` cell of `row`, or an empty string if it has none."""
    return unescape_csv_cell(row.get("source", ""))


def _open_csv_file(path: Path, mode: Literal["r", "w"]) -> TextIO:
    # `surrogateescape` preserves the bytes of a user's note that was saved in another encoding.
    return path.open(mode, newline="", encoding="utf-8", errors="surrogateescape")


def _get_file_signature(path: Path) -> tuple[int, int, int] | None:
    """Return the inode, size and modification time of `path`, or None if it is absent or an empty file."""
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return None
    file_stat = path.stat()
    return file_stat.st_ino, file_stat.st_size, file_stat.st_mtime_ns
