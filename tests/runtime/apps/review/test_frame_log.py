"""The totals of assessed and unassessed time, and their formatting."""

from itertools import accumulate
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ecam.apps.review.frame_log import FrameLog, format_duration
from ecam.streaming.gaps import GapDetector

INTERVALS_MS = st.sampled_from([17, 40, 41, 900, 1500, 60_000])
REASONS = st.sampled_from([None, "blurred"])


@given(st.lists(st.tuples(INTERVALS_MS, REASONS), min_size=1))
def test_every_millisecond_is_counted_exactly_once(intervals_and_reasons):
    intervals_ms, reasons = zip(*intervals_and_reasons, strict=True)
    frame_log, gap_detector, times_ms = FrameLog(), GapDetector(), list(accumulate(intervals_ms))
    for time_ms, reason in zip(times_ms, reasons, strict=True):
        prediction, time_s = SimpleNamespace(reason=reason, score=0.5, label=None), time_ms / 1000
        gap_s = gap_detector.measure_gap(time_s)
        frame_log.add_result(SimpleNamespace(prediction=prediction, time_s=time_s, smoothed=0.5, gap_s=gap_s))
    assert min(frame_log._duration_ms_by_reason.values()) >= 0
    assert frame_log._duration_ms_by_reason.total() == frame_log.duration_ms > times_ms[-1]
    assert not any(gap.start_ms <= time_ms < gap.end_ms for gap in frame_log.gaps for time_ms in times_ms)
    assert sum(gap.end_ms - gap.start_ms for gap in frame_log.gaps) >= 55_000 * intervals_ms.count(60_000)


@pytest.mark.parametrize(
    ("duration_ms", "expected"),
    [
        (0, "0 s"),
        (40, "0.04 s"),
        (39_990, "39.9 s"),
        (60_000, "1 min"),
        (899_999, "14 min 59 s"),
        (3_605_000, "1 h 5 s"),
    ],
)
def test_formatted_duration_is_rounded_down(duration_ms, expected):
    assert format_duration(duration_ms) == expected
