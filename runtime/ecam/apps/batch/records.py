"""The records that scoring a source produces: table rows, warnings and failures. docs/formats.md lists the columns."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields

from typing_extensions import Self

from ecam.streaming.alerts import Event
from ecam.streaming.stream import Result

CellValue = str | int | float | None
Row = dict[str, CellValue]
"""A table row's values, by column name. None is an empty cell."""

EVENT_COLUMNS = ["source", *(field.name for field in fields(Event))]


def get_frame_columns(class_names: Iterable[str]) -> list[str]:
    """Return the columns that every frame table has, for a model with `class_names`."""
    leading_columns = ["source", "frame", "time_s", "label", "score", "reason", "smoothed", "alert"]
    return [*leading_columns, *(f"p_{name}" for name in class_names), "peak", "area", "scored_by"]


@dataclass(frozen=True)
class FrameRecord:
    """A row of the frame table.

    Attributes:
        values: The row, without its `source` and `scored_by` columns.
    """

    values: Row

    @classmethod
    def from_result(cls, result: Result, *, has_timestamp: bool, **extra_values: CellValue) -> Self:
        """Create the record of one frame.

        Args:
            result: The frame's result.
            has_timestamp: False for a still image, whose row has no `time_s`, `smoothed` or `alert`.
            **extra_values: The values of optional columns, such as `patient`.

        Returns:
            The record.
        """
        prediction = result.prediction
        values: Row = {
            "frame": result.index,
            "label": prediction.label,
            "score": prediction.score,
            "reason": prediction.reason,
        }
        if has_timestamp:
            values |= {"time_s": result.time_s, "smoothed": result.smoothed, "alert": int(result.alert)}
        probabilities = {f"p_{name}": probability for name, probability in prediction.probabilities.items()}
        return cls({**values, **probabilities, "peak": prediction.peak, "area": prediction.area, **extra_values})


@dataclass(frozen=True)
class EventRecord:
    """A row of the event table.

    Attributes:
        values: The row, without its `source` column.
    """

    values: Row


@dataclass(frozen=True)
class WarningRecord:
    """A problem that did not prevent a source from being scored.

    Attributes:
        message: The text to log.
    """

    message: str


@dataclass(frozen=True)
class FailureRecord:
    """A failure that prevented a source from being scored to its end.

    Attributes:
        message: The text to log and to write to the source's error row.
    """

    message: str


Record = FrameRecord | EventRecord | WarningRecord | FailureRecord


class EventCollector:
    """Converts each event to a record once, as soon as it has ended, so that it is saved even if the run is killed."""

    def __init__(self) -> None:
        self._collected_start_times_s: set[float] = set()

    def collect_new_events(self, events: list[Event], *, is_last_active: bool = False) -> list[EventRecord]:
        """Collect the events that have ended since the last call.

        Args:
            events: All of the source's events so far.
            is_last_active: Whether the last of `events` is still in progress.

        Returns:
            A record for each ended event that no earlier call returned.
        """
        ended_events = {event.start_s: event for event in (events[:-1] if is_last_active else events)}
        records = [
            EventRecord(asdict(event))
            for start_s, event in ended_events.items()
            if start_s not in self._collected_start_times_s
        ]
        self._collected_start_times_s.update(ended_events)
        return records
