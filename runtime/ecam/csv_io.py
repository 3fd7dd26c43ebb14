"""CSV files as spreadsheets save and open them: header and delimiter detection, and formula escaping."""

import csv
import re
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ecam.file_io import atomic_write

DELIMITERS = ",;\t|"
FORMULA_PREFIX_PATTERN = r"'*[=+\-@\t\r]"
"""Matches the start of text that a spreadsheet would evaluate as a formula, or that is already escaped."""

_MAX_HEADER_ROW = 50


class Header(NamedTuple):
    """A table's header row.

    Attributes:
        title_rows: The rows above the header.
        cells: The header's cells, as written.
        column_count: The number of columns that the caller recognized.
    """

    title_rows: list[list[str]]
    cells: list[str]
    column_count: int


def find_header(rows: Iterable[list[str]], count_known_columns: Callable[[list[str]], int]) -> Header | None:
    """Find the header among a table's first 50 rows.

    A row with a single known column may be a title, so a later row with several takes precedence over it.

    Args:
        rows: The table's rows, from the first.
        count_known_columns: Returns how many of a row's cells are known column names, or 0 if a required one is absent.

    Returns:
        The header, or None if no row has the required columns.
    """
    header = None
    previous_rows: list[list[str]] = []
    for cells in islice(rows, _MAX_HEADER_ROW):
        column_count = count_known_columns(cells)
        if column_count > 1:
            return Header(previous_rows, cells, column_count)
        if column_count and header is None:
            header = Header(previous_rows.copy(), cells, column_count)
        previous_rows.append(cells)
    return header


def detect_delimiter(
    read_rows: Callable[[str], Iterable[list[str]]], count_known_columns: Callable[[list[str]], int]
) -> tuple[str, Header] | None:
    """Detect a CSV file's delimiter: the one under which its header has the most known columns.

    Args:
        read_rows: Parses the file with the given delimiter.
        count_known_columns: As for `find_header`.

    Returns:
        The delimiter and the header, or None if no delimiter gives a header.
    """
    headers = ((delimiter, find_header(read_rows(delimiter), count_known_columns)) for delimiter in DELIMITERS)
    candidates = [(delimiter, header) for delimiter, header in headers if header]
    return max(candidates, key=lambda candidate: candidate[1].column_count, default=None)


def escape_csv_cell(value: object) -> object:
    """Prefix formula-like text with an apostrophe, and round a float to six decimals. Other values are unchanged."""
    if isinstance(value, str) and re.match(FORMULA_PREFIX_PATTERN, value):
        return "'" + value
    return round(value, 6) if isinstance(value, float) else value


def unescape_csv_cell(text: str) -> str:
    """Remove the apostrophe that `escape_csv_cell` added to `text`, if any."""
    return text[1:] if re.match("'" + FORMULA_PREFIX_PATTERN, text) else text


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a UTF-8 CSV file atomically, with every cell escaped.

    Args:
        path: The file to create or replace.
        header: The column names.
        rows: The cells of each row. None is written as an empty cell.
    """
    with (
        atomic_write(path) as temporary_path,
        temporary_path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(escape_csv_cell, header))
        writer.writerows(map(escape_csv_cell, row) for row in rows)
