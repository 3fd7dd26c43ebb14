"""Selection of a threshold that meets a target on given scores. A score equal to the threshold is positive."""

import math

import numpy as np
from sklearn.metrics import roc_curve

from ecam.array_types import Float64Array, Mask

_SCORE_TOLERANCE = 1e-4  # the rounding error of an FP32 backend, by which a threshold avoids the nearest score


def find_threshold_for_sensitivity(positive_scores: Float64Array, sensitivity: float) -> float:
    """Find the highest threshold that reaches a sensitivity.

    Args:
        positive_scores: The scores of the positive frames; at least one.
        sensitivity: Above 0 and at most 1.

    Returns:
        The threshold, strictly between 0 and 1.
    """
    index = _compute_required_count(sensitivity, len(positive_scores)) - 1
    return _clip_threshold(np.sort(positive_scores)[::-1][index] - _SCORE_TOLERANCE)


def find_threshold_for_specificity(negative_scores: Float64Array, specificity: float) -> float:
    """Find the lowest threshold that reaches a specificity.

    Args:
        negative_scores: The scores of the negative frames; at least one.
        specificity: Above 0 and at most 1.

    Returns:
        The threshold, strictly between 0 and 1.
    """
    index = _compute_required_count(specificity, len(negative_scores)) - 1
    return _clip_threshold(np.sort(negative_scores)[index] + _SCORE_TOLERANCE)


def find_youden_threshold(is_positive: Mask, scores: Float64Array) -> float:
    """Find the threshold that maximizes the sum of sensitivity and specificity.

    Args:
        is_positive: Shape (N,): the ground truth, with both values present.
        scores: Shape (N,).

    Returns:
        The threshold, strictly between 0 and 1.
    """
    false_positive_rates, true_positive_rates, thresholds = roc_curve(is_positive, scores)
    return _clip_threshold(thresholds[(true_positive_rates - false_positive_rates).argmax()] - _SCORE_TOLERANCE)


def _compute_required_count(fraction: float, total_count: int) -> int:
    return max(1, math.ceil(fraction * total_count - 1e-9))


def _clip_threshold(threshold: float) -> float:
    return float(np.clip(threshold, 1e-6, 1 - 1e-6))
