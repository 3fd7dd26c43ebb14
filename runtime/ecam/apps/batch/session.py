"""The setup that batch and live scoring share: the classifier, the tables and the record writer."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from ecam.apps.batch.planning import escape_surrogates
from ecam.apps.batch.record_writer import RecordWriter
from ecam.apps.batch.records import Row, get_frame_columns
from ecam.apps.batch.result_store.store import ResultStore
from ecam.apps.classifier_options import ClassifierOptions, open_classifier
from ecam.file_io import compute_sha256, hash_values
from ecam.inference.classifier import Classifier


@dataclass(frozen=True)
class TablePaths:
    """The frame and event tables that the user asked for.

    Attributes:
        frames: The frame table, or None to write none.
        requested_events: The event table, or None for the default.
    """

    frames: Path | None
    requested_events: Path | None

    @property
    def events(self) -> Path | None:
        """The event table: by default `NAME.events.csv` beside the frame table, or None without a frame table."""
        return self.requested_events or (self.frames and self.frames.with_suffix(".events.csv"))

    def to_list(self) -> list[Path]:
        """Return the paths of the tables that the run may write."""
        return [path for path in (self.frames, self.events) if path]


@dataclass(frozen=True)
class ScoringSession:
    """The open resources of one run.

    Attributes:
        classifier: The loaded model.
        store: The tables, or None if the run writes none.
        writer: Receives each source's records.
        scored_by: The model's file name, and a digest of the model and the settings that change a result.
    """

    classifier: Classifier
    store: ResultStore | None
    writer: RecordWriter
    scored_by: str


@contextmanager
def open_session(
    model_path: Path,
    classifier_options: ClassifierOptions,
    table_paths: TablePaths,
    *,
    smoothing_s: float,
    extra_columns: Sequence[str],
    on_header: Callable[[list[str]], object] | None,
    on_row: Callable[[Row], object] | None,
) -> Iterator[ScoringSession]:
    """Load the model and open the tables. The results are merged into the tables on exit, even after an exception.

    Args:
        model_path: The model file.
        classifier_options: The classifier's arguments.
        table_paths: The tables to write.
        smoothing_s: The time constant of the score's exponential smoothing, in seconds.
        extra_columns: The optional columns of the frame table that this run writes.
        on_header: Called once with the frame table's columns.
        on_row: Called with each row of the frame table.

    Yields:
        The session.

    Raises:
        EcamError: If the model cannot be loaded, or the tables cannot be read or written.
    """
    with ExitStack() as stack:
        classifier = stack.enter_context(open_classifier(model_path, classifier_options))
        # Tables and overlays store this digest, so a change to its inputs makes every finished file look new.
        settings_digest = hash_values(compute_sha256(model_path), classifier.settings, smoothing_s)
        scored_by = f"{escape_surrogates(model_path.name)} {settings_digest[:8]}"
        columns = [*get_frame_columns(classifier.card.classes), *extra_columns]
        store = None
        if events_path := table_paths.events:
            always_write_events = table_paths.requested_events is not None
            store = ResultStore(table_paths.frames, events_path, columns, always_write_events=always_write_events)
            stack.callback(store.close)
        if on_header:
            on_header(columns.copy())
        writer = stack.enter_context(closing(RecordWriter(store, columns, scored_by, on_row)))
        yield ScoringSession(classifier, store, writer, scored_by)
