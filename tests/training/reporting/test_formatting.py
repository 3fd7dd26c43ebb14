"""Formatting of scores for the report."""

import pytest

from ecam_training.reporting.formatting import format_score_and_threshold


@pytest.mark.parametrize(
    ("score", "threshold", "expected"),
    [
        (0.57996, 0.58, ("0.57996", "0.58000")),
        (0.58, 0.58, ("0.580", "0.580")),
        (0.5799, 0.5801, ("0.5799", "0.5801")),
        (0.2, 0.58, ("0.200", "0.580")),
    ],
)
def test_score_below_threshold_is_never_formatted_as_equal(score, threshold, expected):
    assert format_score_and_threshold(score, threshold) == expected
