"""The schemas of the frame and event tables, which classify a row as a result, a status row or a user's row."""

from dataclasses import dataclass

TextRow = dict[str, str]
"""A row as it is saved: each cell's text, keyed by its column's name in lower case."""

# Existing tables contain these three strings and are matched against them, so they must not be reworded.
ERROR_PREFIX = "error: "
INCOMPLETE_PREFIX = "error: incomplete: "
RUNNING_STATUS = (
    f"{INCOMPLETE_PREFIX}a run is writing this table, or was cut off; then run it again, and nothing is lost"
)

UNFINISHED_STATUS = f"{INCOMPLETE_PREFIX}the run ended before this file was finished; run it again"


def parse_cell(text: str) -> float | str:
    """Return a cell's `text` as a number, with a decimal point or comma, or else without surrounding whitespace."""
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return text.strip()


@dataclass(frozen=True)
class TableSchema:
    """The columns that have a special meaning in one kind of table.

    A result row has a value in a key column. A status row has none, and holds an error or a remark in the status
    column. An incomplete marker is a status row that applies to the whole table instead of one source.

    Attributes:
        kind: "frames" or "events". The journal stores it with each row.
        key_columns: The first of these that is not empty identifies a result among those of its source.
        score_column: The column from which the table's decimal separator is detected.
        status_column: The column that holds a status row's text.
    """

    kind: str
    key_columns: tuple[str, ...]
    score_column: str
    status_column: str

    def get_result_key(self, row: TextRow) -> str | None:
        """Return the key of `row` among its source's results, such as "frame 3.0", or None if it is not a result."""
        return next((f"{column} {parse_cell(row[column])}" for column in self.key_columns if row.get(column)), None)

    def get_error(self, row: TextRow) -> str | None:
        """Return the status text of `row` if it is an error row, or else None."""
        status = row.get(self.status_column, "")
        return status if status.startswith(ERROR_PREFIX) and not self.get_result_key(row) else None

    def is_incomplete_marker(self, row: TextRow) -> bool:
        """Return whether `row` marks the whole table, as opposed to one source, as incomplete."""
        has_source = self.status_column != "source" and row.get("source")
        is_incomplete = row.get(self.status_column, "").startswith(INCOMPLETE_PREFIX)
        return is_incomplete and not has_source and not self.get_result_key(row)

    def create_status_row(self, source: str, status: str) -> TextRow:
        """Return a row with the text `status` about `source`, or about the whole table if `source` is empty."""
        if self.status_column == "source":
            return {"source": f"{status} ({source})" if source else status}
        return {"source": source, self.status_column: status}


FRAME_SCHEMA = TableSchema("frames", ("frame", "time_s"), "score", "reason")
EVENT_SCHEMA = TableSchema("events", ("start_s",), "peak_score", "source")
