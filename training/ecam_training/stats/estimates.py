"""Metrics with 95% confidence intervals, and paired differences between two models."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

from ecam_training.stats.bootstrap import SINGLE_MODEL_PRIOR, BootstrapDraws, PriorWeights, bootstrap_metrics
from ecam_training.stats.metrics import METRIC_NAMES, BinaryPredictions, compute_classification_metrics

Interval = tuple[float, float]
"""A lower and an upper bound."""


@dataclass(frozen=True)
class Estimate:
    """A metric, or a difference between two metrics, with its uncertainty.

    Attributes:
        value: The point estimate.
        draws: Its bootstrap distributions.
        exact_interval: The Clopper-Pearson interval, where it applies.
    """

    value: float
    draws: BootstrapDraws
    exact_interval: Interval | None = None

    @property
    def interval(self) -> Interval:
        """The 95% confidence interval: the exact one if there is one, otherwise from the bootstrap."""
        if self.exact_interval:
            return self.exact_interval
        return float(np.quantile(self.draws.lower, 0.025)), float(np.quantile(self.draws.upper, 0.975))

    @property
    def p_value(self) -> float:
        """For a difference: the two-sided p-value against 0, which is below 0.05 if `interval` excludes 0."""
        tail_count = min(np.count_nonzero(self.draws.lower <= 0), np.count_nonzero(self.draws.upper >= 0))
        return min(1.0, 2 * max(1, int(tail_count)) / len(self.draws.lower))

    def compute_difference(self, other: "Estimate") -> "Estimate":
        """Compute the paired difference `self - other`.

        A bootstrap of few patients is too narrow, so it is widened according to Student's t (Hesterberg 2015).

        Args:
            other: The same metric of another model on the same frames. Both estimates must use `PAIRED_PRIOR`.

        Returns:
            The difference, from -1 to 1.
        """
        patient_count = max(self.draws.effective_patient_count, 1.5)
        quantile_ratio = stats.t.ppf(0.975, patient_count - 1) / stats.norm.ppf(0.975)
        expansion_factor = quantile_ratio * np.sqrt((patient_count + 1) / (patient_count - 1))
        difference = self.value - other.value
        lower, upper = (
            np.clip(difference + expansion_factor * (draws - difference), -1, 1)
            for draws in (self.draws.lower - other.draws.upper, self.draws.upper - other.draws.lower)
        )
        return Estimate(difference, BootstrapDraws(lower, upper, patient_count))


Estimates = dict[str, Estimate | None]
"""Maps a metric's name to its estimate, or to None if it is undefined."""


def estimate_binary_metrics(predictions: BinaryPredictions, prior: PriorWeights = SINGLE_MODEL_PRIOR) -> Estimates:
    """Estimate the metrics of one binary task.

    Args:
        predictions: May be empty. If no patient occurs twice, the proportions get Clopper-Pearson intervals.
        prior: The bootstrap's prior.

    Returns:
        An entry for each of `METRIC_NAMES`.
    """
    if not len(predictions.is_positive):
        return dict.fromkeys(METRIC_NAMES)
    values, draws = compute_classification_metrics(predictions), bootstrap_metrics(predictions, prior)
    has_unique_patients = len(np.unique(predictions.patients)) == len(predictions.patients)
    exact_intervals = _compute_exact_intervals(predictions) if has_unique_patients else {}
    return {
        name: None if value is None else Estimate(value, draws[name], exact_intervals.get(name))
        for name, value in values.items()
    }


def compute_macro_average(estimates: Sequence[Estimate | None]) -> Estimate | None:
    """Return the unweighted mean of the defined `estimates`, or None if all are undefined."""
    if not (defined_estimates := [estimate for estimate in estimates if estimate]):
        return None
    mean_value = float(np.mean([estimate.value for estimate in defined_estimates]))
    lower, upper = np.mean([(estimate.draws.lower, estimate.draws.upper) for estimate in defined_estimates], axis=0)
    min_patient_count = min(estimate.draws.effective_patient_count for estimate in defined_estimates)
    return Estimate(mean_value, BootstrapDraws(lower, upper, min_patient_count))


def _compute_exact_intervals(predictions: BinaryPredictions) -> dict[str, Interval]:
    """Compute the Clopper-Pearson interval of each defined metric that is a binomial proportion."""
    true_negatives, false_positives, false_negatives, true_positives = predictions.count_outcomes()
    successes_and_failures = {
        "sensitivity": (true_positives, false_negatives),
        "specificity": (true_negatives, false_positives),
        "accuracy": (true_positives + true_negatives, false_negatives + false_positives),
        "precision": (true_positives, false_positives),
    }
    intervals = {
        name: stats.binomtest(successes, successes + failures).proportion_ci()
        for name, (successes, failures) in successes_and_failures.items()
        if successes + failures
    }
    return {name: (float(lower), float(upper)) for name, (lower, upper) in intervals.items()}
