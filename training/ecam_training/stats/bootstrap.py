"""Rubin's Bayesian bootstrap: each metric under many random weightings of the patients.

A patient's frames are near duplicates, so they share one weight. An ordinary bootstrap cannot draw a patient who is
worse than all the observed ones, so it gives 13 correct of 13 an interval of zero width. One pseudo-patient with the
mean number of frames is therefore added: misclassified in every frame for an interval's lower bound, and classified
correctly in every frame for its upper bound. With one frame per patient, this is the Clopper-Pearson exact interval.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from ecam.array_types import Float64Array, IndexArray
from ecam_training.stats.metrics import BinaryPredictions

_DRAW_COUNT = 4000
_MAX_BATCH_ELEMENTS = 4_000_000  # draws times frames


class PriorWeights(NamedTuple):
    """The pseudo-patient's expected weight, where that of a real patient is 1.

    Attributes:
        confusion_matrix: For the metrics that are computed from the confusion matrix.
        auc: For the AUC.
    """

    confusion_matrix: float
    auc: float


SINGLE_MODEL_PRIOR = PriorWeights(1, 1)
PAIRED_PRIOR = PriorWeights(0.5, 0.1)
"""For a difference between two models, of which only one misclassifies the pseudo-patient. Tuned by simulation."""


class BootstrapDraws(NamedTuple):
    """One metric's bootstrap distributions.

    Attributes:
        lower: Shape (draws,): the values with the pseudo-patient misclassified.
        upper: Shape (draws,): the values with the pseudo-patient classified correctly.
        effective_patient_count: Kish's effective sample size, which is below the number of patients if their frame
            counts differ.
    """

    lower: Float64Array
    upper: Float64Array
    effective_patient_count: float


def bootstrap_metrics(
    predictions: BinaryPredictions, prior: PriorWeights = SINGLE_MODEL_PRIOR
) -> dict[str, BootstrapDraws]:
    """Draw the bootstrap distributions of all metrics.

    The seed is fixed, so the same patients always get the same weights and the draws of two models are paired.

    Args:
        predictions: At least one.
        prior: The pseudo-patient's weights.

    Returns:
        The draws for each of `METRIC_NAMES`. Those of an undefined metric are NaN.
    """
    is_positive = predictions.is_positive
    _, patient_indices = np.unique(predictions.patients, return_inverse=True)
    patient_count, frame_count, rng = patient_indices.max() + 1, len(patient_indices), np.random.default_rng(0)
    outcome_indices = 2 * is_positive + predictions.is_predicted_positive  # in the order of `ConfusionCounts`
    outcome_counts = sparse.csr_array((np.ones(frame_count), (outcome_indices, patient_indices)), (4, patient_count))
    histograms = _ScoreHistograms.from_predictions(predictions, patient_indices)
    confusion_batches, concordance_batches = [], []
    batch_size = max(1, _MAX_BATCH_ELEMENTS // frame_count)
    for start in range(0, _DRAW_COUNT, batch_size):
        weights = rng.standard_exponential((min(batch_size, _DRAW_COUNT - start), patient_count)).T.copy()
        confusion_batches.append(outcome_counts @ weights)
        concordance_batches.append(
            histograms.sum_concordant_pairs(weights) if histograms else np.full(weights.shape[1], np.nan)
        )
    frame_counts = [np.bincount(patient_indices[mask]) for mask in (~is_positive, is_positive)]
    prior_draws, auc_prior_draws = (rng.gamma(weight / 2, size=(2, _DRAW_COUNT)) for weight in prior)
    with np.errstate(invalid="ignore"):
        return _compute_metric_draws(
            np.hstack(confusion_batches), np.hstack(concordance_batches), frame_counts, prior_draws, auc_prior_draws
        )


def _compute_metric_draws(
    confusion: Float64Array,
    concordant_pairs: Float64Array,
    frame_counts: list[IndexArray],
    prior_draws: Float64Array,
    auc_prior_draws: Float64Array,
) -> dict[str, BootstrapDraws]:
    """Compute each metric's draws from the weighted counts.

    In a metric that depends on both classes, the pseudo-patient is half negative and half positive.

    Args:
        confusion: Shape (4, draws): the weighted cells of the confusion matrix.
        concordant_pairs: Shape (draws,), from `_ScoreHistograms.sum_concordant_pairs`.
        frame_counts: Each patient's number of negative frames, and then of positive frames.
        prior_draws: Shape (2, draws): the weights of the pseudo-patient's negative and positive halves.
        auc_prior_draws: The same, for the AUC.
    """
    mean_negative_frames, mean_positive_frames = (
        counts.sum() / max(1, int(np.count_nonzero(counts))) for counts in frame_counts
    )
    negative_patients, positive_patients = (
        float(counts.sum() ** 2 / max(1, int(counts @ counts))) for counts in frame_counts
    )
    balanced_patients = 2 * min(negative_patients, positive_patients) or negative_patients + positive_patients

    # The pseudo-patient's weighted frame count: all negative, all positive, each half, and both halves together.
    prior_weight = prior_draws.sum(axis=0)
    negative_prior, positive_prior = mean_negative_frames * prior_weight, mean_positive_frames * prior_weight
    half_negative_prior = mean_negative_frames * prior_draws[0]
    half_positive_prior = mean_positive_frames * prior_draws[1]
    if mean_negative_frames and mean_positive_frames:
        mixed_prior = half_negative_prior + half_positive_prior
    else:
        mixed_prior = negative_prior + positive_prior

    true_negatives, false_positives, false_negatives, true_positives = confusion
    positives, negatives = true_positives + false_negatives, true_negatives + false_positives
    errors, pairs = false_negatives + false_positives, positives * negatives
    positives_with_prior = positives + mean_positive_frames * auc_prior_draws[1]
    negatives_with_prior = negatives + mean_negative_frames * auc_prior_draws[0]
    prior_pairs = positives_with_prior * negatives_with_prior - pairs
    return {
        "sensitivity": _compute_proportion_draws(
            true_positives, false_negatives, positive_prior, positive_prior, positive_patients
        ),
        "specificity": _compute_proportion_draws(
            true_negatives, false_positives, negative_prior, negative_prior, negative_patients
        ),
        "accuracy": _compute_proportion_draws(
            true_positives + true_negatives, errors, mixed_prior, mixed_prior, balanced_patients
        ),
        "precision": _compute_proportion_draws(
            true_positives,
            false_positives,
            negative_prior if mean_negative_frames else positive_prior,
            positive_prior if mean_positive_frames else negative_prior,
            balanced_patients,
        ),
        "f1": _compute_proportion_draws(
            2 * true_positives, errors, mixed_prior, 2 * half_positive_prior, balanced_patients
        ),
        "auc": _compute_proportion_draws(
            concordant_pairs, pairs - concordant_pairs, prior_pairs, prior_pairs, balanced_patients
        ),
    }


def _compute_proportion_draws(
    successes: Float64Array,
    failures: Float64Array,
    prior_failures: Float64Array,
    prior_successes: Float64Array,
    effective_patient_count: float,
) -> BootstrapDraws:
    """Add `prior_failures` to the proportion for the lower draws, and `prior_successes` for the upper draws."""
    lower = successes / (successes + failures + prior_failures)
    upper = 1 - failures / (successes + failures + prior_successes)
    return BootstrapDraws(lower, upper, effective_patient_count)


class _ScoreHistograms(NamedTuple):
    """Each patient's frame count at each distinct score, with shape (scores, patients), in ascending order of score."""

    positive: sparse.csr_array
    negative: sparse.csr_array

    @classmethod
    def from_predictions(cls, predictions: BinaryPredictions, patient_indices: IndexArray) -> "_ScoreHistograms | None":
        """Return the histograms, or None if `predictions` has no scores."""
        if predictions.scores is None:
            return None
        _, score_ranks = np.unique(predictions.scores, return_inverse=True)
        masks = predictions.is_positive, ~predictions.is_positive
        return cls(*(sparse.csr_array((mask.astype(float), (score_ranks, patient_indices))) for mask in masks))

    def sum_concordant_pairs(self, weights: Float64Array) -> Float64Array:
        """Sum the weights of the pairs of frames in which the positive one scores higher. A tie counts half.

        Args:
            weights: Shape (patients, draws).

        Returns:
            Shape (draws,).
        """
        negative_weights = self.negative @ weights
        lower_negative_weights = negative_weights.cumsum(axis=0) - negative_weights / 2
        return np.asarray(((self.positive @ weights) * lower_negative_weights).sum(axis=0))
