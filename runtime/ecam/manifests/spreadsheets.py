"""Streaming access to the cells of CSV and xlsx files."""

import csv
import math
import zipfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import charset_normalizer

from ecam import limits
from ecam.csv_io import Header, detect_delimiter
from ecam.errors import summarize_error
from ecam.manifests.errors import DataError

_CANDIDATE_ENCODINGS = ["utf_8", "utf_16", "cp1252", "cp1251", "cp932", "gb18030", "cp949"]
_MIN_CSV_ROW_BYTES = 2
_MIN_XLSX_ROW_BYTES = 30  # of uncompressed XML


@dataclass(frozen=True)
class Sheet:
    """A CSV file or one worksheet of an xlsx file.

    Attributes:
        read_rows: Iterates over the rows from the first, on every call. It takes the number of columns that the caller
            needs, or None for all, and may omit the others. It raises `DataError` if the file is malformed.
        max_row_count: An upper bound on the number of rows, from the file's size.
        guessed_encoding: The encoding, if it was detected and is not ASCII or Unicode.
    """

    read_rows: Callable[[int | None], Iterator[list[str]]]
    max_row_count: int
    guessed_encoding: str | None = None


def open_csv_sheet(
    path: Path, encoding: str | None, count_known_columns: Callable[[list[str]], int]
) -> tuple[Sheet, Header] | None:
    """Open a CSV file and detect its delimiter and header.

    Args:
        path: The file.
        encoding: Its encoding, or None to detect it.
        count_known_columns: As for `ecam.csv_io.find_header`.

    Returns:
        The sheet and its header, or None if no delimiter gives a header.

    Raises:
        DataError: If the file cannot be decoded or is not valid CSV.
    """
    guessed_encoding = None
    if encoding is None:
        encoding = _detect_encoding(path)
        guessed_encoding = None if encoding.startswith(("utf", "ascii")) else encoding

    def read_rows(delimiter: str, _column_count: int | None = None) -> Iterator[list[str]]:
        try:
            with path.open(encoding=encoding) as file:
                lines = (line.removeprefix("\ufeff") for line in file)
                yield from csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        except (LookupError, UnicodeError) as error:
            raise DataError(f"cannot read {path} as {encoding} ({error}); pass another --encoding") from error
        except csv.Error as error:
            raise DataError(f"cannot read {path} as CSV: {summarize_error(error)}") from error

    if not (delimiter_and_header := detect_delimiter(read_rows, count_known_columns)):
        return None
    delimiter, header = delimiter_and_header
    return Sheet(partial(read_rows, delimiter), path.stat().st_size // _MIN_CSV_ROW_BYTES, guessed_encoding), header


def _detect_encoding(path: Path) -> str:
    # The noise threshold is disabled, because short names look like noise in any encoding.
    matches = charset_normalizer.from_path(path, cp_isolation=_CANDIDATE_ENCODINGS, threshold=math.inf)
    # UTF-8 takes precedence, because text in another encoding is almost never valid UTF-8.
    best_match = min(matches, key=lambda match: "utf_8" not in match.could_be_from_charset, default=None)
    if best_match is None:
        raise DataError(f"cannot detect the encoding of {path}; save it as CSV UTF-8, or pass --encoding")
    return best_match.encoding


@contextmanager
def open_xlsx_sheets(path: Path) -> Iterator[list[Sheet]]:
    """Open an xlsx file for the duration of a `with` block.

    Args:
        path: The file.

    Yields:
        Its worksheets. A formula's cell has its cached value.

    Raises:
        DataError: If the file is not valid xlsx, or if its uncompressed size exceeds the limit.
    """
    import openpyxl

    def read_rows(worksheet: Any, column_count: int | None) -> Iterator[list[str]]:
        with _translate_xlsx_errors(path):
            worksheet.reset_dimensions()  # many writers store wrong dimensions
            max_row_index = 2 * limits.MAX_MANIFEST_ROWS
            for row_index, values in enumerate(worksheet.iter_rows(max_col=column_count, values_only=True)):
                if row_index > max_row_index:
                    raise ValueError(f"a sheet exceeds the limit of {max_row_index:,} rows, including empty ones")
                yield ["" if value is None else str(value) for value in values]

    with path.open("rb") as file:
        with _translate_xlsx_errors(path):
            uncompressed_bytes = sum(entry.file_size for entry in zipfile.ZipFile(file).infolist())
            max_bytes_by_ratio = max(limits.XLSX_ALWAYS_ALLOWED_BYTES, limits.MAX_XLSX_RATIO * path.stat().st_size)
            max_bytes = min(max_bytes_by_ratio, 4 * limits.MAX_MANIFEST_BYTES)
            if uncompressed_bytes > max_bytes:
                raise ValueError(f"its uncompressed size exceeds the limit of {max_bytes:,} bytes")
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
        with closing(workbook):
            max_row_count = uncompressed_bytes // _MIN_XLSX_ROW_BYTES
            yield [Sheet(partial(read_rows, worksheet), max_row_count) for worksheet in workbook.worksheets]


@contextmanager
def _translate_xlsx_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # openpyxl propagates the exceptions of the zip and XML readers
        raise DataError(f"cannot read {path} as xlsx: {summarize_error(error)}") from error
