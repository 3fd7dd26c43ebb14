"""Detection of intervals in which frames are missing."""

import pytest

from ecam.streaming.gaps import GapDetector


@pytest.mark.parametrize(
    ("times_s", "expected_gaps_s"),
    [([0, 0.04, 48.04, 48.08], [48]), ([0, 0.04, 0.9, 1], []), ([0, 1, 3, 5, 7], []), ([0, 1, 3, 9, 15], [6, 6])],
)
def test_gap_is_distinguished_from_low_frame_rate(times_s, expected_gaps_s):
    gaps_s = [gap_s for gap_s in map(GapDetector().measure_gap, times_s) if gap_s]
    assert gaps_s == pytest.approx(expected_gaps_s)
