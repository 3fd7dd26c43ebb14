"""Predictions with their ground truth, and the metrics that apply to frames and patients alike."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ecam.model.model_card import ModelCard
from ecam_training.evaluation.schema import TableRow
from ecam_training.stats.bootstrap import SINGLE_MODEL_PRIOR, PriorWeights
from ecam_training.stats.estimates import Estimate, Estimates, compute_macro_average, estimate_binary_metrics
from ecam_training.stats.metrics import BinaryPredictions

CORRECT, INCORRECT, NOT_ASSESSED = "right", "wrong", "not assessed"
"""The stored values of the `outcome` column."""


@dataclass(frozen=True, slots=True)
class LabeledPrediction:
    """The ground truth and a model's prediction for one frame or one patient.

    Attributes:
        group: The patient or, without patient IDs, the video or the image.
        fold: The name of the fold whose model made the prediction.
        label: The true class, as the card spells it.
        is_positive: Whether `label` is a positive class.
        predicted_label: The predicted class. None if not assessed, or if predicted by a model with other classes.
        is_predicted_positive: False if not assessed.
        score: From 0 to 1, or None if not assessed.
        probabilities: In the order of the card's classes; empty if not known.
    """

    group: str
    fold: str
    label: str
    is_positive: bool
    predicted_label: str | None
    is_predicted_positive: bool
    score: float | None
    probabilities: tuple[float, ...]

    def get_outcome(self, card: ModelCard) -> str:
        """Return `CORRECT`, `INCORRECT` or `NOT_ASSESSED`.

        If `card` has a negative class, only positive versus negative counts. Otherwise the class must match.
        """
        if self.score is None:
            return NOT_ASSESSED
        if card.has_negative_class:
            return CORRECT if self.is_predicted_positive == self.is_positive else INCORRECT
        return CORRECT if self.predicted_label == self.label else INCORRECT


def binarize_by_positive_classes(predictions: Sequence[LabeledPrediction]) -> BinaryPredictions:
    """Return the assessed `predictions` as the binary task of positive versus negative classes."""
    assessed = [prediction for prediction in predictions if prediction.score is not None]
    return _create_binary_predictions(
        assessed,
        is_positive=[prediction.is_positive for prediction in assessed],
        is_predicted_positive=[prediction.is_predicted_positive for prediction in assessed],
        scores=[prediction.score for prediction in assessed],
    )


def binarize_one_vs_rest(
    predictions: Sequence[LabeledPrediction], card: ModelCard, class_name: str
) -> BinaryPredictions:
    """Convert predictions to the binary task of one class versus all others.

    Args:
        predictions: Those without a predicted label are omitted.
        card: Provides the order of the classes.
        class_name: One of the card's classes.

    Returns:
        The task. Its scores are the probabilities of `class_name`, or None unless all of them are known.
    """
    assessed = [prediction for prediction in predictions if prediction.predicted_label is not None]
    class_index = card.classes.index(class_name)
    has_probabilities = all(prediction.probabilities for prediction in assessed)
    return _create_binary_predictions(
        assessed,
        is_positive=[prediction.label == class_name for prediction in assessed],
        is_predicted_positive=[prediction.predicted_label == class_name for prediction in assessed],
        scores=[prediction.probabilities[class_index] for prediction in assessed] if has_probabilities else None,
    )


def estimate_metrics(
    predictions: Sequence[LabeledPrediction], card: ModelCard, prior: PriorWeights = SINGLE_MODEL_PRIOR
) -> Estimates:
    """Estimate every metric that applies to a model.

    Args:
        predictions: For frames or for patients. Those that were not assessed are omitted.
        card: Provides the classes.
        prior: The bootstrap's prior.

    Returns:
        `METRIC_NAMES` if the card has a negative class, followed by `class_accuracy`, `macro_f1` and `macro_auc` if it
        has more than two classes.
    """
    estimates: Estimates = {}
    if card.has_negative_class:
        estimates |= estimate_binary_metrics(binarize_by_positive_classes(predictions), prior)
    if len(card.classes) > 2:
        estimates["class_accuracy"] = _estimate_class_accuracy(predictions, prior)
        class_estimates = [
            estimate_binary_metrics(binarize_one_vs_rest(predictions, card, class_name), prior)
            for class_name in card.classes
        ]
        for metric in ("f1", "auc"):
            estimates[f"macro_{metric}"] = compute_macro_average([by_metric[metric] for by_metric in class_estimates])
    return estimates


def get_estimate_columns(name: str, estimate: Estimate | None) -> TableRow:
    """Return the value and interval of `estimate` as the columns `name`, `name_low` and `name_high`."""
    value, (lower, upper) = (estimate.value, estimate.interval) if estimate else (None, (None, None))
    return {name: value, f"{name}_low": lower, f"{name}_high": upper}


def _estimate_class_accuracy(predictions: Sequence[LabeledPrediction], prior: PriorWeights) -> Estimate | None:
    """Estimate the multiclass accuracy, as the sensitivity of a task in which every item is positive."""
    assessed = [prediction for prediction in predictions if prediction.predicted_label is not None]
    task = _create_binary_predictions(
        assessed,
        is_positive=[True] * len(assessed),
        is_predicted_positive=[prediction.predicted_label == prediction.label for prediction in assessed],
        scores=None,
    )
    return estimate_binary_metrics(task, prior)["sensitivity"]


def _create_binary_predictions(
    predictions: Sequence[LabeledPrediction],
    *,
    is_positive: list[bool],
    is_predicted_positive: list[bool],
    scores: Sequence[float | None] | None,
) -> BinaryPredictions:
    return BinaryPredictions(
        np.array(is_positive, np.bool_),
        np.array(is_predicted_positive, np.bool_),
        None if scores is None else np.array(scores, np.float64),
        np.array([prediction.group for prediction in predictions]),
    )
