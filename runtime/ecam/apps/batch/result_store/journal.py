"""The hidden SQLite file beside a table, which holds unmerged results and the identity of each source's file."""

import json
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from enum import Enum
from pathlib import Path
from typing import Any

from ecam.apps.batch.records import Row
from ecam.errors import EcamError

# The fields of `StoredSource`, `SourceEntry` and `JournalRow` map by position to `known`, `entries` and `results`.
_SETUP_SCRIPT = """
    PRAGMA locking_mode = EXCLUSIVE;
    PRAGMA secure_delete = ON;
    PRAGMA auto_vacuum = FULL;
    CREATE TABLE IF NOT EXISTS known (name TEXT PRIMARY KEY, path, content, key, frames, events);
    CREATE TABLE IF NOT EXISTS run (columns);
    CREATE TABLE IF NOT EXISTS entries (name TEXT PRIMARY KEY, path, content, key, state, error);
    CREATE TABLE IF NOT EXISTS results (name TEXT, kind TEXT, key TEXT, cells);
    CREATE INDEX IF NOT EXISTS by_key ON results (name, kind, key);
    PRAGMA user_version = 2;  -- a write, which acquires the exclusive lock until the connection is closed
"""


class SourceState(str, Enum):
    """The state of a source in a run. The values are stored in the journal.

    Attributes:
        PENDING: Not yet scored to its end.
        SCORED: Scored to its end by this run.
        FAILED: Could not be scored to its end.
        PREVIOUSLY_FINISHED: Finished by an earlier run. The merge only removes its error row, if a later run that was
            interrupted left one.
    """

    PENDING = "waiting"
    SCORED = "done"
    FAILED = "failed"
    PREVIOUSLY_FINISHED = "kept"


@dataclass(frozen=True)
class SourceEntry:
    """A source in the current run.

    Attributes:
        name: The value of its rows' `source` column.
        path: The file's absolute path; empty for a live feed.
        content_fingerprint: A digest of the file's content; empty if it cannot be read.
        cache_key: A digest of the file's size and modification time and of every setting. Equal keys give equal rows.
        state: Its progress.
        error: The text of the error row that it gets if the run ends now, or None.
    """

    name: str
    path: str
    content_fingerprint: str
    cache_key: str
    state: SourceState
    error: str | None


@dataclass(frozen=True)
class StoredSource:
    """A source that an earlier run merged into the tables.

    Attributes:
        name: The value of its rows' `source` column.
        path: The file's absolute path; empty for a live feed.
        content_fingerprint: A digest of the file's content; empty if it could not be read.
        cache_key: As in `SourceEntry`; empty unless the source was finished.
        frame_count: The number of rows that it added to the frame table.
        event_count: The number of rows that it added to the event table.
    """

    name: str
    path: str
    content_fingerprint: str
    cache_key: str
    frame_count: int
    event_count: int


@dataclass(frozen=True)
class JournalRow:
    """A result row that has not been merged yet.

    Attributes:
        source: The source's name.
        table_kind: The `kind` of its table's schema.
        result_key: Identifies it among its source's rows.
        values: The row's values, by column.
    """

    source: str
    table_kind: str
    result_key: str
    values: Row


class Journal:
    """The file `.NAME.progress` beside the table `NAME`, locked exclusively until `close`.

    Each method that writes is one transaction. The constructor and every method raise `EcamError` if another run holds
    the lock, the file is corrupt, or it cannot be written.

    Args:
        table_path: The table that the journal belongs to. Its directory is created if necessary.
    """

    def __init__(self, table_path: Path) -> None:
        table_path.parent.mkdir(parents=True, exist_ok=True)
        self._table_path, self._path = table_path, table_path.with_name(f".{table_path.name}.progress")
        with self._translate_errors():
            self._connection = sqlite3.connect(self._path, timeout=0, check_same_thread=False)
            try:
                self._connection.executescript(_SETUP_SCRIPT)
            except sqlite3.Error:
                self.close()
                raise

    def close(self) -> None:
        """Close the database and release its lock."""
        self._connection.close()

    def read_stored_sources(self) -> dict[str, StoredSource]:
        """Return the sources of all committed runs, by name."""
        return {fields[0]: StoredSource(*fields) for fields in self._run_query("SELECT * FROM known")}

    def read_entries(self) -> dict[str, SourceEntry]:
        """Return the sources of the uncommitted run by name, in the order in which they were given to `begin_run`."""
        query = "SELECT * FROM entries ORDER BY rowid"
        return {
            name: SourceEntry(name, path, content_fingerprint, cache_key, SourceState(state), error)
            for name, path, content_fingerprint, cache_key, state, error in self._run_query(query)
        }

    def read_frame_columns(self) -> list[str]:
        """Return the frame table's columns in the uncommitted run, or an empty list if there is no such run."""
        return next((json.loads(columns) for (columns,) in self._run_query("SELECT columns FROM run")), [])

    def count_rows_by_source(self, table_kind: str) -> dict[str, int]:
        """Return each source's number of unmerged rows for the table of `table_kind`."""
        return dict(self._run_query("SELECT name, count(*) FROM results WHERE kind = ? GROUP BY name", table_kind))

    def has_video_rows(self) -> bool:
        """Return whether any unmerged row is an event or a frame with a timestamp."""
        return any(self._run_query("SELECT 1 FROM results WHERE kind = 'events' OR cells LIKE '%\"time_s\":%' LIMIT 1"))

    def read_rows(self, source: str, table_kind: str) -> Iterator[tuple[str, Row]]:
        """Yield the result key and values of each unmerged row of `source` for the table of `table_kind`, in order."""
        query = "SELECT key, cells FROM results WHERE name = ? AND kind = ? ORDER BY rowid"
        return ((result_key, json.loads(cells)) for result_key, cells in self._run_query(query, source, table_kind))

    def find_row(self, source: str, table_kind: str, result_key: str) -> Row | None:
        """Return the unmerged row of `source` with `result_key` for the table of `table_kind`, or None."""
        query = "SELECT cells FROM results WHERE name = ? AND kind = ? AND key = ?"
        return next((json.loads(cells) for (cells,) in self._run_query(query, source, table_kind, result_key)), None)

    def begin_run(self, frame_columns: Sequence[str], entries: Iterable[SourceEntry]) -> None:
        """Record a new run: the `frame_columns` that it writes, and the `entries` of its sources."""
        with self._translate_errors(), self._connection:
            self._connection.execute("INSERT INTO run VALUES (?)", [json.dumps(frame_columns)])
            self._connection.executemany("INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?)", map(astuple, entries))

    def write_progress(self, rows: Iterable[JournalRow], entries: Iterable[SourceEntry]) -> None:
        """Insert `rows`, and update the state and error of the sources in `entries`."""
        with self._translate_errors(), self._connection:
            row_fields = ((row.source, row.table_kind, row.result_key, json.dumps(row.values)) for row in rows)
            self._connection.executemany("INSERT INTO results VALUES (?, ?, ?, ?)", row_fields)
            entry_fields = ((entry.state, entry.error, entry.name) for entry in entries)
            self._connection.executemany("UPDATE entries SET state = ?, error = ? WHERE name = ?", entry_fields)

    def commit_run(self, sources: Iterable[StoredSource]) -> None:
        """Record `sources` as merged into the tables, and delete the run's entries and rows."""
        with self._translate_errors(), self._connection:
            self._connection.executemany("REPLACE INTO known VALUES (?, ?, ?, ?, ?, ?)", map(astuple, sources))
            for sql_table in ("run", "entries", "results"):
                self._connection.execute(f"DELETE FROM {sql_table}")

    def _run_query(self, query: str, *parameters: str) -> Iterator[Any]:
        with self._translate_errors():
            yield from self._connection.execute(query, parameters)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Convert a `sqlite3.Error` into an `EcamError` that names the fix."""
        try:
            yield
        except sqlite3.Error as error:
            if "is locked" in str(error):
                raise EcamError(
                    f"another run is writing {self._table_path}; wait until it ends, or choose another path"
                ) from error
            if type(error) is sqlite3.DatabaseError:  # every failure other than corruption raises a subclass
                raise EcamError(
                    f"the journal {self._path} is corrupt ({error}); delete it, which does not affect the table's rows"
                ) from error
            raise EcamError(
                f"cannot write the journal of {self._table_path} ({error}); free some disk space and run this again"
            ) from error
