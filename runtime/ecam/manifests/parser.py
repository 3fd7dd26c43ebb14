"""Parsing of a manifest's header and rows."""

import math
import re
import zipfile
from collections.abc import Iterator
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ecam import limits
from ecam.csv_io import Header, find_header, unescape_csv_cell
from ecam.manifests.errors import DataError, DataProblem, NoHeaderError
from ecam.manifests.rows import (
    SPLIT_ALIASES,
    DatasetListing,
    ManifestOptions,
    ManifestRow,
    normalize_column_name,
    normalize_name,
)
from ecam.manifests.spreadsheets import Sheet, open_csv_sheet, open_xlsx_sheets

_COLUMN_ALIASES = {
    "path": ("path", "filepath", "imagepath", "file", "filename", "image", "video"),
    "label": ("label", "class", "diagnosis"),
    "patient": ("patient", "patientid", "patientno", "patientnumber", "subject", "subjectid", "case", "caseid"),
    "fold": ("fold",),
    "split": ("split",),
    "mask": ("mask", "maskpath"),
    "start": ("starts", "start"),
    "end": ("ends", "end"),
}
"""The normalized titles that identify each column, in order of precedence."""

_MAX_LISTED_COLUMNS = 30
_MIN_ROUNDED_EXPONENT = 11  # Excel saves numbers from 1e11 in scientific notation, with six significant digits
_MISSING_VALUE_PATTERN = re.compile(r"#?n/a|na|nan|null|[-?]+|#[a-z/0]+[!?]", re.IGNORECASE)


class _ManifestTable(NamedTuple):
    """A sheet whose header has been found.

    Attributes:
        sheet: The cells.
        header_row_number: Counted from 1.
        header: The column titles, as written.
        column_indices: The index of each key of `_COLUMN_ALIASES` that the header has.
    """

    sheet: Sheet
    header_row_number: int
    header: list[str]
    column_indices: dict[str, int]

    def find_column_index(self, title: str, path: Path) -> int:
        """Return the index of the column that `--by` names as `title`. `path` is for error messages."""
        names, name = list(map(normalize_column_name, self.header)), normalize_column_name(title)
        if names.count(name) > 1:
            raise DataError(f"{path} has two columns named `{title}`; remove one")
        if name not in (*filter(None, names), *self.column_indices):
            title_list = ", ".join(list(filter(None, self.header))[:_MAX_LISTED_COLUMNS])
            raise DataError(f"{path} has no column {title!r}; its columns are {title_list}")
        return names.index(name) if name in names else self.column_indices[name]

    def read_data_rows(self, max_extra_index: int = 0) -> Iterator[tuple[int, list[str]]]:
        """Yield the number and the cells of each row below the header, except empty rows and repeats of the header.

        The cells include the known columns and all columns up to `max_extra_index`.
        """
        indices = sorted(self.column_indices.values())
        known_titles = [self.header[index] for index in indices]
        rows = self.sheet.read_rows(max(indices[-1], max_extra_index) + 1)
        for row_number, cells in islice(enumerate(rows, 1), self.header_row_number, None):
            known_cells = [cells[index] for index in indices if index < len(cells)]
            if known_cells != known_titles and "".join(known_cells).strip():
                yield row_number, cells


def read_manifest(path: Path, options: ManifestOptions) -> DatasetListing:
    """Parse a CSV or xlsx manifest.

    Args:
        path: The manifest. The paths in it are relative to its directory.
        options: Provides the encoding and the subgroup columns, and whether labels are required.

    Returns:
        The valid rows, and one problem per invalid row.

    Raises:
        NoHeaderError: If no row has the required column titles.
        DataError: If the file is unreadable or exceeds a limit, or if its header is ambiguous.
    """
    if path.stat().st_size > limits.MAX_MANIFEST_BYTES:
        raise DataError(f"{path} exceeds the limit of {limits.MAX_MANIFEST_BYTES:,} bytes for a manifest")
    required_columns = ("path", "label") if options.require_labels else ("path",)

    def count_known_columns(cells: list[str]) -> int:
        return len(_parse_header(cells, path, required_columns))

    def create_table(sheet: Sheet, header: Header) -> _ManifestTable:
        column_indices = _parse_header(header.cells, path, required_columns)
        return _ManifestTable(sheet, len(header.title_rows) + 1, header.cells, column_indices)

    if not zipfile.is_zipfile(path):
        sheet_and_header = open_csv_sheet(path, options.encoding, count_known_columns)
        table = create_table(*sheet_and_header) if sheet_and_header else None
        return _parse_table(table, path, options, required_columns)
    with open_xlsx_sheets(path) as sheets:
        headers = ((sheet, find_header(sheet.read_rows(None), count_known_columns)) for sheet in sheets)
        tables = [create_table(sheet, header) for sheet, header in headers if header]
        if len(tables) > 1:
            raise DataError(f"{path} has {len(tables)} sheets with {_format_columns(required_columns)}; keep only one")
        return _parse_table(tables[0] if tables else None, path, options, required_columns)


def _format_columns(columns: tuple[str, ...]) -> str:
    return f"the column{'s' * (len(columns) > 1)} " + " and ".join(f"`{column}`" for column in columns)


def _parse_header(cells: list[str], path: Path, required_columns: tuple[str, ...]) -> dict[str, int]:
    """Return the index of each known column, or an empty dictionary if `cells` lacks a required column."""
    names = list(map(normalize_column_name, cells))
    matched_aliases = {
        column: next((alias for alias in aliases if alias in names), None)
        for column, aliases in _COLUMN_ALIASES.items()
    }
    if not all(matched_aliases[column] for column in required_columns):
        return {}
    if duplicates := [alias for alias in matched_aliases.values() if alias and names.count(alias) > 1]:
        raise DataError(f"{path} has two columns named `{duplicates[0]}`; remove one")
    patient_like_titles = [cell for cell, name in zip(cells, names, strict=True) if "patient" in name]
    if patient_like_titles and not matched_aliases["patient"]:
        raise DataError(
            f"{path}: if the column {patient_like_titles[0]!r} identifies patients, name it `patient`; "
            "otherwise remove it"
        )
    return {column: names.index(alias) for column, alias in matched_aliases.items() if alias}


def _parse_table(
    table: _ManifestTable | None, path: Path, options: ManifestOptions, required_columns: tuple[str, ...]
) -> DatasetListing:
    if table is None:
        raise NoHeaderError(
            f"{path} has no header with {_format_columns(required_columns)}; save it as CSV or xlsx with such a header"
        )
    max_rows = limits.MAX_MANIFEST_ROWS
    if table.sheet.max_row_count > max_rows and next(islice(table.read_data_rows(), max_rows, None), None):
        raise DataError(f"{path} exceeds the limit of {max_rows:,} rows for a manifest")
    listing = DatasetListing()
    subgroup_indices = [table.find_column_index(column, path) for column in options.subgroup_columns]
    ignored_columns = () if options.require_labels else ("label", "fold", "split", "mask")
    column_indices = {column: index for column, index in table.column_indices.items() if column not in ignored_columns}
    for row_number, cells in table.read_data_rows(max(subgroup_indices, default=0)):
        location = f"row {row_number}"
        values = dict.fromkeys(_COLUMN_ALIASES, "")
        values |= {column: _get_cell_text(cells, index) for column, index in column_indices.items()}
        try:
            if any(cell.strip() for cell in cells[len(table.header) :]):
                raise ValueError("more cells than the header has; quote any cell that contains the delimiter")
            if missing_columns := [f"`{column}`" for column in required_columns if not values[column]]:
                raise ValueError(f"missing {' and '.join(missing_columns)}")
            subgroups = tuple(_get_cell_text(cells, index) for index in subgroup_indices)
            listing.rows.append(_parse_row(location, values, path.parent, subgroups))
        except ValueError as error:
            listing.problems.append(DataProblem(location, str(error)))
    if encoding := table.sheet.guessed_encoding:
        texts = (text for row in listing.rows for text in (row.label, row.patient, row.name))
        example = next((f", as in {text!r}" for text in texts if not text.isascii()), "")
        listing.warnings.append(f"{path} was read as {encoding}{example}; if that is wrong, pass --encoding")
    return listing


def _get_cell_text(cells: list[str], index: int) -> str:
    return unescape_csv_cell(cells[index].strip()) if index < len(cells) else ""


def _parse_row(location: str, values: dict[str, str], directory: Path, subgroups: tuple[str, ...]) -> ManifestRow:
    """Convert the text of each known column to a row, or raise `ValueError` with a message for the user."""
    for column in ("label", "patient", "fold"):
        # A failed spreadsheet lookup would otherwise be accepted as a class.
        if _MISSING_VALUE_PATTERN.fullmatch(values[column]):
            raise ValueError(f"`{column}` is the placeholder {values[column]!r}; enter a value, or remove the row")
    split = values["split"] and SPLIT_ALIASES.get(normalize_name(values["split"]))
    if split is None:
        raise ValueError(
            f"`split` must be train, val or test, got {values['split']!r}; correct it, or rename the column"
        )
    start_s, end_s = _parse_seconds(values["start"], default=0), _parse_seconds(values["end"], default=math.inf)
    if end_s <= start_s:
        raise ValueError(f"`end_s` must be greater than `start_s`, got {values['end']!r} and {values['start']!r}")
    name, mask_name = (values[column].replace("\\", "/") for column in ("path", "mask"))
    label, patient, fold = (_restore_integer_text(values[column], column) for column in ("label", "patient", "fold"))
    return ManifestRow(
        location=location,
        name=name,
        path=directory / name,
        label=" ".join(label.split()),
        patient=patient,
        fold=normalize_name(fold),
        mask=directory / mask_name if mask_name else None,
        start_s=start_s,
        end_s=end_s,
        split=split,
        subgroups=subgroups,
    )


def _restore_integer_text(text: str, column: str) -> str:
    """Convert an integer that a spreadsheet saved as "7.0" or "7E+00" back to "7". Other text is unchanged."""
    if not (match := re.fullmatch(r"\d+[.,]0+|\d([.,]\d+)?[eE]\+(\d\d)", text)):
        return text
    if int(match[2] or 0) >= _MIN_ROUNDED_EXPONENT:
        raise ValueError(f"a spreadsheet has rounded `{column}` to {text}; save that column as text")
    value = Decimal(text.replace(",", "."))
    return str(int(value)) if value == int(value) else text


def _parse_seconds(text: str, *, default: float) -> float:
    if not text:
        return default
    normalized = normalize_name(text).removesuffix("s").replace(",", ".")
    if not re.fullmatch(r"(\d{1,9}:){0,2}\d{1,9}(\.\d+)?(e[+-]\d\d)?", normalized):
        raise ValueError(f"a time must be in seconds (75.5) or h:mm:ss, got {text!r}")
    return sum(float(part) * 60.0**power for power, part in enumerate(reversed(normalized.split(":"))))
