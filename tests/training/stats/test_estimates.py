"""Coverage of the confidence intervals, and error rates of the paired test, on simulated cohorts with known metrics."""

import numpy as np
import pytest
from scipy.stats import binom, norm

from ecam_training.stats import bootstrap
from ecam_training.stats.bootstrap import PAIRED_PRIOR, SINGLE_MODEL_PRIOR
from ecam_training.stats.estimates import Estimate, estimate_binary_metrics
from ecam_training.stats.metrics import METRIC_NAMES, BinaryPredictions

POSITIVE_PATIENT_COUNT, NEGATIVE_PATIENT_COUNT = 13, 31
PATIENT_COUNT = POSITIVE_PATIENT_COUNT + NEGATIVE_PATIENT_COUNT
TRIAL_COUNT = 500


def create_predictions(is_positive, scores, patients):
    return BinaryPredictions(is_positive, scores > 0, scores, patients)


class CohortSimulator:
    """Simulates scores as a patient effect plus frame noise, with a total variance of 1.

    Args:
        seed: For the random generator.
        intraclass_correlation: The fraction of the variance that is due to the patient.
        is_single_frame: If True, every patient has one frame. Otherwise they have from 1 to about 60.
    """

    def __init__(self, seed, intraclass_correlation, *, is_single_frame=False):
        self._rng = np.random.default_rng(seed)
        self._intraclass_correlation, self._is_single_frame = intraclass_correlation, is_single_frame

    def sample_cohort(self):
        if self._is_single_frame:
            frame_counts = np.ones(PATIENT_COUNT, int)
        else:
            frame_counts = 1 + self._rng.negative_binomial(2, 0.13, PATIENT_COUNT)
        self._patients = np.arange(PATIENT_COUNT).repeat(frame_counts)
        self._is_positive, self._shared_noise = self._patients < POSITIVE_PATIENT_COUNT, self._sample_noise()

    def sample_predictions(self, effect_size, model_correlation=0.0):
        """Simulate a model whose class means are `effect_size` apart, with noise correlated to other models'."""
        noise = model_correlation**0.5 * self._shared_noise + (1 - model_correlation) ** 0.5 * self._sample_noise()
        return create_predictions(self._is_positive, (self._is_positive - 0.5) * effect_size + noise, self._patients)

    def _sample_noise(self):
        patient_effects = self._rng.normal(size=PATIENT_COUNT)[self._patients]
        frame_noise = self._rng.normal(size=len(self._patients))
        correlation = self._intraclass_correlation
        return correlation**0.5 * patient_effects + (1 - correlation) ** 0.5 * frame_noise


def compute_true_metrics(effect_size):
    accuracy = norm.cdf(effect_size / 2)  # also the sensitivity and the specificity
    true_positives = POSITIVE_PATIENT_COUNT * accuracy
    false_positives, false_negatives = NEGATIVE_PATIENT_COUNT * (1 - accuracy), POSITIVE_PATIENT_COUNT * (1 - accuracy)
    return {
        "sensitivity": accuracy,
        "specificity": accuracy,
        "accuracy": accuracy,
        "precision": true_positives / (true_positives + false_positives),
        "f1": 2 * true_positives / (2 * true_positives + false_positives + false_negatives),
        "auc": norm.cdf(effect_size / 2**0.5),
    }


def estimate_from_draws(predictions, prior=SINGLE_MODEL_PRIOR):
    """Use the median draw as each point estimate, because scikit-learn would take most of the test's time."""
    return {
        name: Estimate(np.median([draws.lower, draws.upper]), draws)
        for name, draws in bootstrap.bootstrap_metrics(predictions, prior).items()
    }


def is_covered(estimate, true_value):
    return estimate is None or estimate.interval[0] <= true_value <= estimate.interval[1]


@pytest.fixture
def reduced_draw_count(monkeypatch):
    monkeypatch.setattr(bootstrap, "_DRAW_COUNT", 400)


def test_undefined_metrics_are_none():
    estimates = estimate_binary_metrics(create_predictions(np.zeros(2, bool), np.zeros(2), np.arange(2)))
    assert [name for name in METRIC_NAMES if estimates[name]] == ["specificity", "accuracy"]


@pytest.mark.parametrize(("frames_per_patient", "tolerance"), [(1, 1e-4), (20, 0.015)])
def test_lower_bound_for_13_of_13_patients_is_75_percent_for_any_frame_count(frames_per_patient, tolerance):
    is_positive = np.repeat(np.arange(44) < 13, frames_per_patient)
    patients = np.arange(44).repeat(frames_per_patient)
    estimates = estimate_binary_metrics(create_predictions(is_positive, is_positive - 0.5, patients))
    assert estimates["sensitivity"].interval == pytest.approx((0.025 ** (1 / 13), 1), abs=tolerance)
    assert all(0.7 < estimates[name].interval[0] < 0.95 for name in METRIC_NAMES)


@pytest.mark.slow
@pytest.mark.usefixtures("reduced_draw_count")
@pytest.mark.parametrize(
    ("effect_size", "intraclass_correlation", "is_single_frame"),
    [(1, 0.95, False), (2.5, 0.5, False), (2.5, 0.95, False), (4, 0.95, False), (2.5, 1, True)],
)
def test_intervals_cover_true_values_with_13_positive_patients(effect_size, intraclass_correlation, is_single_frame):
    simulator = CohortSimulator(0, intraclass_correlation, is_single_frame=is_single_frame)
    estimate_metrics = estimate_binary_metrics if is_single_frame else estimate_from_draws
    true_metrics, coverage, auc_interval_widths = compute_true_metrics(effect_size), [], []
    for _ in range(TRIAL_COUNT):
        simulator.sample_cohort()
        estimates = estimate_metrics(simulator.sample_predictions(effect_size))
        coverage.append([is_covered(estimates[name], true_value) for name, true_value in true_metrics.items()])
        auc_interval_widths.append(np.ptp(estimates["auc"].interval))
    print(np.mean(coverage, axis=0), np.mean(auc_interval_widths))
    assert np.mean(coverage, axis=0).min() >= 0.92
    assert np.mean(auc_interval_widths) < 0.4  # the trivial interval from 0 to 1 would have full coverage


@pytest.mark.slow
@pytest.mark.usefixtures("reduced_draw_count")
@pytest.mark.parametrize(
    ("effect_sizes", "model_correlation", "intraclass_correlation"),
    [
        ((1, 1), 0, 0.95),
        ((2.5, 2.5), 0, 0.95),
        ((2.5, 2.5), 0.8, 0.5),
        ((3, 1), 0.5, 0.5),
        ((3, 2), 0.8, 0.95),
        ((6, 2.2), 0, 1),
    ],
)
def test_paired_test_has_coverage_low_type_1_error_and_power(effect_sizes, model_correlation, intraclass_correlation):
    simulator, coverage, significance = CohortSimulator(1, intraclass_correlation), [], []
    first_metrics, second_metrics = map(compute_true_metrics, effect_sizes)
    true_differences = {name: first_metrics[name] - second_metrics[name] for name in METRIC_NAMES}
    for _ in range(TRIAL_COUNT):
        simulator.sample_cohort()
        first, second = (
            estimate_from_draws(simulator.sample_predictions(effect_size, model_correlation), PAIRED_PRIOR)
            for effect_size in effect_sizes
        )
        differences = {name: first[name].compute_difference(second[name]) for name in METRIC_NAMES}
        coverage.append([is_covered(differences[name], true_differences[name]) for name in METRIC_NAMES])
        significance.append([differences[name].p_value < 0.05 for name in METRIC_NAMES])
    coverage_rates, rejection_rates = np.mean(coverage, axis=0), np.mean(significance, axis=0)
    print(coverage_rates, rejection_rates)
    assert coverage_rates.min() >= 0.92
    if effect_sizes[0] == effect_sizes[1]:
        assert rejection_rates.max() <= 0.07
    if effect_sizes == (3, 1):
        assert rejection_rates[METRIC_NAMES.index("accuracy")] > 0.9
        assert rejection_rates[METRIC_NAMES.index("auc")] > 0.9


@pytest.mark.parametrize("false_negative_rate", [0.05, 0.15, 0.2, 0.4])
def test_difference_from_a_perfect_model_is_covered_with_13_patients(false_negative_rate):
    """The exact coverage, summed over every possible number of false negatives, including none."""
    patients = np.arange(POSITIVE_PATIENT_COUNT)

    def estimate_sensitivity(false_negative_count):
        predictions = BinaryPredictions(np.ones(len(patients), bool), patients >= false_negative_count, None, patients)
        return estimate_binary_metrics(predictions, PAIRED_PRIOR)["sensitivity"]

    perfect_sensitivity, coverage = estimate_sensitivity(0), 0
    for false_negative_count in range(len(patients) + 1):
        difference = perfect_sensitivity.compute_difference(estimate_sensitivity(false_negative_count))
        probability = binom.pmf(false_negative_count, len(patients), false_negative_rate)
        coverage += probability * is_covered(difference, false_negative_rate)
    assert coverage >= 0.92
