"""Threshold selection for a target sensitivity or specificity."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ecam_training.stats.thresholds import find_threshold_for_sensitivity, find_threshold_for_specificity

SCORES = st.lists(st.floats(0.01, 0.99), min_size=1, max_size=40).map(np.array)
TARGETS = st.floats(0.05, 1)


@given(SCORES, TARGETS)
def test_sensitivity_threshold_is_the_highest_that_meets_the_target(scores, target):
    threshold = find_threshold_for_sensitivity(scores, target)
    assert (scores >= threshold + 3e-4).mean() < target <= (scores >= threshold).mean() + 1e-9


@given(SCORES, TARGETS)
def test_specificity_threshold_is_the_lowest_that_meets_the_target(scores, target):
    threshold = find_threshold_for_specificity(scores, target)
    assert (scores < threshold - 3e-4).mean() < target <= (scores < threshold).mean() + 1e-9
