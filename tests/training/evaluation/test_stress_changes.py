"""The perturbations of the stress test, and the table that summarizes their effect."""

import numpy as np
import pytest

from ecam_training.evaluation.stress import PIXEL_PERTURBATIONS, ROUND_FIELD, StressResult, compute_stress_rows


def test_stress_table_counts_a_rejection_as_a_changed_label_and_a_misclassification():
    results = [
        StressResult(
            ROUND_FIELD,
            is_positive=True,
            was_predicted_positive=True,
            is_predicted_positive=None,
            is_label_unchanged=False,
        ),
        StressResult(
            ROUND_FIELD,
            is_positive=True,
            was_predicted_positive=True,
            is_predicted_positive=True,
            is_label_unchanged=True,
        ),
        StressResult(
            ROUND_FIELD,
            is_positive=False,
            was_predicted_positive=True,
            is_predicted_positive=False,
            is_label_unchanged=False,
        ),
        StressResult(
            ROUND_FIELD,
            is_positive=False,
            was_predicted_positive=False,
            is_predicted_positive=None,
            is_label_unchanged=False,
        ),
    ]
    assert [list(row.values()) for row in compute_stress_rows(results)] == [
        ["as they came", 4, 0, 0, 1, 0.5],
        [ROUND_FIELD, 4, 0.75, 0.5, 0.5, 0.5],
    ]


@pytest.mark.parametrize("name", PIXEL_PERTURBATIONS)
def test_perturbation_changes_an_odd_sized_frame_moderately(name, frame):
    pixels = frame[:201, :333]
    perturbed = PIXEL_PERTURBATIONS[name](pixels, np.random.default_rng(0))
    assert (perturbed.shape, perturbed.dtype) == (pixels.shape, np.uint8)
    assert 1 < np.abs(perturbed.astype(int) - pixels).mean() < 8
