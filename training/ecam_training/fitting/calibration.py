"""Fitting of the calibration, the threshold and the region limit, on validation patients only.

A patient's frames are near duplicates, so every fit takes the number of patients, not of frames, as its sample size.
With only a few patients, the priors below keep the result close to the uncalibrated model.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from ecam.array_types import Float32Array, Float64Array, Mask
from ecam.model.model_card import ModelCard
from ecam.postprocessing.scoring import combine_mean_and_peak
from ecam_training.data.dataset import Sample
from ecam_training.fitting.batches import compute_sample_weights
from ecam_training.stats.thresholds import find_threshold_for_sensitivity

_SCALE_GRID = np.geomspace(0.5, 8, 57)
_SHIFT_GRID = np.linspace(-3, 3, 121)
_LOG_SCALE_PRIOR_STD = 1.0
"""The standard deviation of the zero-mean prior on log(scale). It is wide, as the consistency loss shrinks logits."""
_SHIFT_PRIOR_STD = 0.5
"""The same for the shift, in log-odds."""
_THRESHOLD_PRIOR_STD = 0.3
"""The expected distance between the best threshold and that of a perfectly calibrated model, in log-odds."""
_MAX_PRIOR_LOG_ODDS = 0.85  # a threshold of 0.7
_REGION_OFFSET_FACTOR = 1.2


class ValidationLogits(NamedTuple):
    """The raw logits of N validation frames.

    Attributes:
        mean_logits: Shape (N, K): the means over the tissue.
        peak_logits: Shape (N, K): the means over each frame's highest-scoring window.
    """

    mean_logits: Float32Array
    peak_logits: Float32Array


def fit_platt_scaling(card: ModelCard, logits: Float32Array, samples: Sequence[Sample]) -> ModelCard:
    """Fit the scale and the shift of the logits, by a grid search for the maximum of their posterior.

    Positives and negatives have equal total weight. A score of 0.5 therefore means equal evidence for both, and weights
    a false negative like a false positive. It is not the risk at the dataset's prevalence.

    Args:
        card: A card with a negative class.
        logits: Shape (N, K): raw mean logits.
        samples: The N validation samples.

    Returns:
        The card with `logit_scale` and `logit_shift` set.
    """
    is_positive = get_positive_mask(samples, card)
    weights = compute_sample_weights(samples)
    weights /= 2 * np.where(is_positive, weights[is_positive].sum(), weights[~is_positive].sum())
    effective_sample_size = 2 * min(count_patients(samples, card))
    candidates = []
    for scale in _SCALE_GRID.tolist():
        scores = structs.replace(card, logit_scale=scale, logit_shift=0.0).score(logits)
        margins = (_convert_to_log_odds(scores) + _SHIFT_GRID[:, None]) * np.where(is_positive, 1, -1)
        negative_log_prior = ((np.log(scale) / _LOG_SCALE_PRIOR_STD) ** 2 + (_SHIFT_GRID / _SHIFT_PRIOR_STD) ** 2) / 2
        costs = effective_sample_size * np.logaddexp(0, -margins) @ weights + negative_log_prior
        candidates.append((costs.min(), scale, float(_SHIFT_GRID[costs.argmin()])))
    _, scale, shift = min(candidates)
    return structs.replace(card, logit_scale=scale, logit_shift=shift)


def fit_temperature(card: ModelCard, logits: Float32Array, samples: Sequence[Sample]) -> ModelCard:
    """Fit only the scale of the logits, with equal weight for every class and the prior of `fit_platt_scaling`.

    Args:
        card: A card without a negative class.
        logits: Shape (N, K): raw mean logits.
        samples: The N validation samples.

    Returns:
        The card with `logit_scale` set.
    """
    class_indices = [card.classes.index(sample.row.label) for sample in samples]
    weights, patient_count = compute_sample_weights(samples), len({sample.group for sample in samples})

    def compute_cost(scale: float) -> float:
        probabilities = structs.replace(card, logit_scale=scale).compute_probabilities(logits)
        likelihoods = probabilities[np.arange(len(class_indices)), class_indices]
        negative_log_prior = (np.log(scale) / _LOG_SCALE_PRIOR_STD) ** 2 / 2
        return float(-patient_count * np.log(likelihoods + 1e-12) @ weights + negative_log_prior)

    return structs.replace(card, logit_scale=min(_SCALE_GRID.tolist(), key=compute_cost))


def fit_region_logit_offset(card: ModelCard, logits: ValidationLogits, samples: Sequence[Sample]) -> float:
    """Fit the distance by which the region limit lies above the threshold.

    Even a negative frame's highest-scoring window exceeds the frame's mean. The offset is 1.2 times the average of that
    excess, so that regions usually leave the score of a negative frame unchanged.

    Args:
        card: A calibrated card with a negative class.
        logits: The raw logits of `samples`.
        samples: The validation samples.

    Returns:
        The offset in log-odds, at least 0.
    """
    is_negative = ~get_positive_mask(samples, card)
    excess = _convert_to_log_odds(card.score(logits.peak_logits)) - _convert_to_log_odds(card.score(logits.mean_logits))
    mean_excess = float(np.average(excess[is_negative], weights=compute_sample_weights(samples)[is_negative]))
    return _REGION_OFFSET_FACTOR * max(0.0, mean_excess)


def compute_frame_scores(card: ModelCard, logits: ValidationLogits, region_logit_offset: float | None) -> Float64Array:
    """Compute frame scores as the runtime does.

    Args:
        card: Provides the calibration and the positive classes.
        logits: The raw logits of N frames.
        region_logit_offset: The result of `fit_region_logit_offset`, or None to ignore regions.

    Returns:
        Shape (N,), from 0 to 1.
    """
    probabilities = combine_mean_and_peak(card, logits.mean_logits, logits.peak_logits, region_logit_offset)
    return np.asarray(card.reduce_to_score(probabilities))


def set_region_limit(card: ModelCard, region_logit_offset: float | None) -> ModelCard:
    """Return `card` with a region limit `region_logit_offset` log-odds above its threshold, or unchanged for None."""
    if region_logit_offset is None:
        return card
    threshold_log_odds = float(_convert_to_log_odds(np.array(card.threshold)))
    return structs.replace(card, region_limit=_convert_to_probability(threshold_log_odds + region_logit_offset))


def fit_threshold(
    card: ModelCard, scores: Float64Array, samples: Sequence[Sample], positive_fraction: float
) -> ModelCard:
    """Fit the default threshold as the precision-weighted mean of two estimates in log-odds.

    The empirical estimate lies between the mean log-odds of the negative and of the positive frames. The prior is a
    calibrated model's threshold, from 0.5 to 0.7. Scores with a low variance, or from many patients, decide nearly
    alone. The result always lies in the middle half between the two means.

    Args:
        card: A calibrated card with a negative class.
        scores: Shape (N,): the result of `compute_frame_scores`.
        samples: The N validation samples.
        positive_fraction: The fraction of the dataset's frames that are positive, between 0 and 1. A low value raises
            both estimates, because false positives would otherwise outnumber rare true positives.

    Returns:
        The card with `threshold` set.
    """
    prior_log_odds = float(np.clip(np.log((1 - positive_fraction) / positive_fraction) / 2, 0, _MAX_PRIOR_LOG_ODDS))
    log_odds, is_positive = _convert_to_log_odds(scores), get_positive_mask(samples, card)
    weights, patients = compute_sample_weights(samples), np.array([sample.group for sample in samples])
    negative, positive = (
        _compute_score_statistics(log_odds[mask], weights[mask], patients[mask]) for mask in (~is_positive, is_positive)
    )
    gap, variance = positive.mean - negative.mean, (negative.variance + positive.variance) / 2
    if gap <= 0:  # the scores are uninformative
        return structs.replace(card, threshold=_convert_to_probability(prior_log_odds))
    # The decision boundary of two normal distributions with equal variance, limited to the middle half between them.
    boundary = (negative.mean + positive.mean) / 2 + min(prior_log_odds * variance / gap, gap / 4)
    boundary_variance = variance * (1 / negative.patient_count + 1 / positive.patient_count) / 4
    estimate = boundary + (prior_log_odds - boundary) * boundary_variance / (
        boundary_variance + _THRESHOLD_PRIOR_STD**2
    )
    threshold_log_odds = float(np.clip(estimate, negative.mean + gap / 4, positive.mean - gap / 4))
    return structs.replace(card, threshold=_convert_to_probability(threshold_log_odds))


def set_threshold_for_sensitivity(
    card: ModelCard, scores: Float64Array, samples: Sequence[Sample], sensitivity: float
) -> ModelCard:
    """Select the highest threshold that reaches a target sensitivity.

    Args:
        card: A calibrated card with a negative class.
        scores: Shape (N,): the result of `compute_frame_scores`.
        samples: The N validation samples.
        sensitivity: The fraction of the positive frames to detect, above 0 and at most 1.

    Returns:
        The card with `threshold` set.
    """
    positive_scores = scores[get_positive_mask(samples, card)]
    return structs.replace(card, threshold=find_threshold_for_sensitivity(positive_scores, sensitivity))


def get_positive_mask(samples: Sequence[Sample], card: ModelCard) -> Mask:
    """Return a mask of shape (N,) that is True for the `samples` whose label is a positive class of `card`."""
    return np.array([sample.row.label in card.positive for sample in samples])


class PatientCounts(NamedTuple):
    """The number of patients with a `positive` frame, and the number with a `negative` frame."""

    positive: int
    negative: int


def count_patients(samples: Sequence[Sample], card: ModelCard) -> PatientCounts:
    """Count the patients in `samples` that have a frame of a positive class of `card`, and of a negative class."""
    return PatientCounts(
        positive=len({sample.group for sample in samples if sample.row.label in card.positive}),
        negative=len({sample.group for sample in samples if sample.row.label not in card.positive}),
    )


class _ScoreStatistics(NamedTuple):
    """The weighted moments of the log-odds of either the positive or the negative frames."""

    mean: float
    variance: float
    patient_count: int


def _compute_score_statistics(
    log_odds: Float64Array, weights: Float64Array, patients: NDArray[np.str_]
) -> _ScoreStatistics:
    mean = np.average(log_odds, weights=weights)
    variance = np.average((log_odds - mean) ** 2, weights=weights)
    return _ScoreStatistics(float(mean), float(variance), len(set(patients)))


def _convert_to_probability(log_odds: float) -> float:
    """Apply the sigmoid, and keep the result strictly between 0 and 1, as a model card requires."""
    return float(np.clip(1 / (1 + np.exp(-log_odds)), 1e-6, 1 - 1e-6))


def _convert_to_log_odds(scores: Float64Array) -> Float64Array:
    scores = scores.clip(1e-12, 1 - 1e-12)
    return np.log(scores / (1 - scores))
