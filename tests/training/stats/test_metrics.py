"""Point estimates of classification and localization metrics."""

import numpy as np
import pytest

from ecam_training.stats.metrics import (
    METRIC_NAMES,
    BinaryPredictions,
    compute_classification_metrics,
    compute_localization_metrics,
)


@pytest.mark.parametrize(
    ("true_positives", "true_negatives", "expected_percentages"),
    [(472, 531, (80.4, 92.0, 86.2, 91.1, 85.4)), (455, 576, (77.5, 99.8, 88.6, 99.8, 87.2))],
)
def test_metrics_match_fold_1_of_paper_table_2(true_positives, true_negatives, expected_percentages):
    """Table 1 gives 587 unhealthy and 577 healthy test frames. The counts follow from the published rates."""
    is_positive = np.repeat([True, False], [587, 577])
    is_predicted_positive = np.repeat(
        [True, False, False, True], [true_positives, 587 - true_positives, true_negatives, 577 - true_negatives]
    )
    predictions = BinaryPredictions(is_positive, is_predicted_positive, None, np.arange(len(is_positive)))
    values = compute_classification_metrics(predictions)
    assert tuple(round(100 * values[name], 1) for name in METRIC_NAMES[:5]) == expected_percentages


def test_localization_metrics_distinguish_peak_inside_and_outside_lesion():
    lesion_mask = np.zeros((40, 40), bool)
    lesion_mask[:20, :20] = True
    assert compute_localization_metrics(np.array([[1.0, 0], [0, 0]]), lesion_mask) == (True, 1)
    assert compute_localization_metrics(np.array([[0.0, 0], [0, 1]]), lesion_mask) == (False, 0.25)
