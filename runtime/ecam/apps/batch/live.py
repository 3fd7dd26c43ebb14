"""Real-time scoring of a camera, a stream or a file played at its own frame rate, into the frame and event tables."""

import itertools
import logging
import queue
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

from ecam.apps.batch.planning import escape_surrogates
from ecam.apps.batch.records import EventCollector, FailureRecord, FrameRecord, Record, Row
from ecam.apps.batch.result_store.journal import SourceEntry, SourceState
from ecam.apps.batch.result_store.schema import ERROR_PREFIX
from ecam.apps.batch.result_store.store import ResultStore
from ecam.apps.batch.session import ScoringSession, TablePaths, open_session
from ecam.apps.classifier_options import ClassifierOptions
from ecam.apps.viewer import FrameFeeder, run_viewer
from ecam.errors import EcamError
from ecam.file_io import validate_output_paths
from ecam.log import logger
from ecam.media.sources import DEFAULT_RECONNECT_S, get_source_name
from ecam.streaming.gaps import NO_FRAMES
from ecam.streaming.live_stream import LiveStream
from ecam.streaming.stream import Result

_TERMINATED_STATUS = f"{ERROR_PREFIX}ecam was terminated here, so this feed's rows are incomplete"
_QUEUE_TIMEOUT_S = 0.25

_RecordQueue = queue.SimpleQueue[Record | None]  # None ends the records


def predict_live(
    model_path: Path,
    source: str,
    classifier_options: ClassifierOptions,
    *,
    csv_path: Path | None = None,
    events_path: Path | None = None,
    smoothing_s: float = 0.5,
    reconnect_s: float = DEFAULT_RECONNECT_S,
    show_window: bool = False,
    on_header: Callable[[list[str]], object] | None = None,
    on_row: Callable[[Row], object] | None = None,
) -> list[str]:
    """Score a source in real time until it ends or the user stops it. Frames are dropped if scoring is too slow.

    Args:
        model_path: The model file.
        source: A stream's URL, `camera:DEVICE`, or the path of a video to play at its own frame rate.
        classifier_options: The classifier's arguments.
        csv_path: The frame table to create or extend, or None to write none.
        events_path: The event table. By default it is `NAME.events.csv` beside `csv_path`.
        smoothing_s: The time constant of the score's exponential smoothing, in seconds.
        reconnect_s: For how many seconds to retry a feed that disconnects.
        show_window: Show the frames and their overlays in a window.
        on_header: Called once, before any row, with the frame table's columns.
        on_row: Called with each row of the frame table, on a background thread.

    Returns:
        The messages of the failures that occurred after the first frame. The list is empty on success.

    Raises:
        EcamError: If the model, the tables or the window cannot be opened, or the source fails before its first frame.
            No row is written then.
    """
    table_paths = TablePaths(csv_path, events_path)
    validate_output_paths(table_paths.to_list(), [model_path, Path(source)])
    with open_session(
        model_path,
        classifier_options,
        table_paths,
        smoothing_s=smoothing_s,
        extra_columns=["clock"],
        on_header=on_header,
        on_row=on_row,
    ) as session:
        _score_feed(session, source, smoothing_s, reconnect_s, show_window=show_window)
    return session.writer.failure_messages


def _score_feed(
    session: ScoringSession, source: str, smoothing_s: float, reconnect_s: float, *, show_window: bool
) -> None:
    """Read frames on this thread, score them on a second and write their records on a third."""
    record_queue = _RecordQueue()
    event_collector = EventCollector()

    def enqueue_result(result: Result) -> None:
        arrival_time_s = feeder.get_arrival_time(result.index)
        if result.gap_s:
            gap_start_s, gap_clock = result.time_s - result.gap_s, _format_clock(arrival_time_s - result.gap_s)
            record_queue.put(FrameRecord({"time_s": gap_start_s, "reason": NO_FRAMES, "clock": gap_clock}))
        record_queue.put(FrameRecord.from_result(result, has_timestamp=True, clock=_format_clock(arrival_time_s)))
        for event_record in event_collector.collect_new_events(feeder.events, is_last_active=result.alert):
            record_queue.put(event_record)

    live_stream = LiveStream(session.classifier, smoothing_s=smoothing_s, on_result=enqueue_result)
    feeder = FrameFeeder(live_stream, source, reconnect_s)
    with ThreadPoolExecutor(1) as executor:
        source_name = _create_unique_source_name(source, session.store)
        writer_future = executor.submit(_write_queued_records, session, source_name, record_queue)
        writer_future.add_done_callback(lambda _: feeder.stop_event.set())
        try:
            with live_stream:
                if show_window:
                    run_viewer(feeder)
                else:
                    feeder.submit_frames()
        except EcamError as error:
            if not live_stream.submitted:
                raise
            record_queue.put(FailureRecord(str(error)))
        finally:
            for record in [*event_collector.collect_new_events(feeder.events), None]:
                record_queue.put(record)
            _log_dropped_frames(live_stream)
        writer_future.result()


def _log_dropped_frames(live_stream: LiveStream) -> None:
    if live_stream.submitted:
        level = logging.WARNING if live_stream.dropped else logging.INFO
        logger.log(
            level, "%d of %d frames were dropped to stay in real time", live_stream.dropped, live_stream.submitted
        )


def _create_unique_source_name(source: str, store: ResultStore | None) -> str:
    """Return a name that the tables do not have yet. A feed cannot be scored again, so no run may replace another."""
    base_name = escape_surrogates(get_source_name(source))
    candidates = itertools.chain([base_name], (f"{base_name} ({number})" for number in itertools.count(2)))
    return next(name for name in candidates if not (store and store.has_source(name)))


def _format_clock(unix_time_s: float) -> str:
    return datetime.fromtimestamp(unix_time_s).astimezone().isoformat(timespec="milliseconds")


def _write_queued_records(session: ScoringSession, source_name: str, record_queue: _RecordQueue) -> None:
    """Write records until the queue yields None. The tables are not modified unless there is a record."""
    if (first_record := record_queue.get()) is not None:
        session.writer.begin_run([SourceEntry(source_name, "", "live", "", SourceState.PENDING, _TERMINATED_STATUS)])
        records = itertools.chain([first_record], _dequeue_records(record_queue, session.store))
        session.writer.write_source(source_name, records)


def _dequeue_records(record_queue: _RecordQueue, store: ResultStore | None) -> Iterator[Record]:
    while True:
        try:
            if (record := record_queue.get(timeout=_QUEUE_TIMEOUT_S)) is None:
                return
            yield record
        except queue.Empty:
            if store:  # otherwise the last rows before an outage would stay buffered until it ends
                store.flush_if_due()
