"""The bootstrap's weighted metrics, compared with scikit-learn's."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from ecam_training.stats import bootstrap
from ecam_training.stats.metrics import METRIC_NAMES, BinaryPredictions


@given(st.integers(0, 10**6))
def test_draw_without_prior_equals_scikit_learn_with_the_same_weights(seed):
    rng = np.random.default_rng(seed)
    is_positive, scores, patients = np.arange(30) % 2 == 0, rng.integers(-2, 4, 30) / 1, np.arange(30) % 7
    is_predicted_positive = scores > 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bootstrap, "_DRAW_COUNT", 1)
        predictions = BinaryPredictions(is_positive, is_predicted_positive, scores, patients)
        draws = bootstrap.bootstrap_metrics(predictions, bootstrap.PriorWeights(0, 0))
    weights = np.random.default_rng(0).standard_exponential(7)[patients]
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(
        is_positive, is_predicted_positive, average=None, sample_weight=weights
    )
    accuracy = metrics.accuracy_score(is_positive, is_predicted_positive, sample_weight=weights)
    auc = metrics.roc_auc_score(is_positive, scores, sample_weight=weights)
    for name, expected in zip(METRIC_NAMES, (recall[1], recall[0], accuracy, precision[1], f1[1], auc), strict=True):
        assert np.concatenate([draws[name].lower, draws[name].upper]) == pytest.approx([expected, expected])
