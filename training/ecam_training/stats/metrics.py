"""Point estimates of classification and localization metrics."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn import metrics

from ecam.array_types import Float32Array, Float64Array, Mask
from ecam.imaging.resize import resize_heatmap

METRIC_NAMES = ("sensitivity", "specificity", "accuracy", "precision", "f1", "auc")


class ConfusionCounts(NamedTuple):
    """The cells of a binary confusion matrix. The field names are columns of `subgroups.csv`."""

    true_negatives: int
    false_positives: int
    false_negatives: int
    true_positives: int


class BinaryPredictions(NamedTuple):
    """The ground truth and the predictions of one binary task, for N frames or N patients.

    Attributes:
        is_positive: Shape (N,): the ground truth.
        is_predicted_positive: Shape (N,).
        scores: Shape (N,), or None to leave the AUC undefined.
        patients: Shape (N,): the ID of each item's patient, which is the unit of resampling.
    """

    is_positive: Mask
    is_predicted_positive: Mask
    scores: Float64Array | None
    patients: NDArray[np.str_] | NDArray[np.intp]

    def has_roc_curve(self) -> bool:
        """Return whether there are scores, and both positive and negative items."""
        return self.scores is not None and bool(self.is_positive.any()) and not self.is_positive.all()

    def count_outcomes(self) -> ConfusionCounts:
        """Return the confusion matrix."""
        return ConfusionCounts(*np.bincount(2 * self.is_positive + self.is_predicted_positive, minlength=4).tolist())


class LocalizationMetrics(NamedTuple):
    """The agreement of one heatmap with a lesion mask.

    Attributes:
        is_peak_on_lesion: The pointing game: whether the heatmap's maximum is inside the mask.
        average_precision: Over the pixels, from 0 to 1.
    """

    is_peak_on_lesion: bool
    average_precision: float


def compute_classification_metrics(predictions: BinaryPredictions) -> dict[str, float | None]:
    """Compute the metrics of the paper's Table 2 for the positive class, and the AUC.

    Args:
        predictions: May be empty.

    Returns:
        A value from 0 to 1 for each of `METRIC_NAMES`, or None where the metric is undefined.
    """
    is_positive, is_predicted_positive, scores, _ = predictions
    if not len(is_positive):
        return dict.fromkeys(METRIC_NAMES)
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(
        is_positive, is_predicted_positive, labels=[False, True], average=None, zero_division=np.nan
    )
    auc = metrics.roc_auc_score(is_positive, scores) if predictions.has_roc_curve() else math.nan
    accuracy = metrics.accuracy_score(is_positive, is_predicted_positive)
    values = recall[1], recall[0], accuracy, precision[1], f1[1], auc
    return {name: None if math.isnan(value) else float(value) for name, value in zip(METRIC_NAMES, values, strict=True)}


def compute_localization_metrics(heatmap: Float32Array, lesion_mask: Mask) -> LocalizationMetrics:
    """Score a heatmap against a lesion mask.

    Args:
        heatmap: Shape (h, w), covering the whole frame. It is resized to the mask.
        lesion_mask: Shape (H, W), with at least one True pixel.

    Returns:
        The result of the pointing game, and the pixel average precision.
    """
    height, width = lesion_mask.shape
    scores, is_lesion = resize_heatmap(heatmap, width, height).ravel(), lesion_mask.ravel()
    average_precision = float(metrics.average_precision_score(is_lesion, scores))
    return LocalizationMetrics(bool(is_lesion[scores.argmax()]), average_precision)
