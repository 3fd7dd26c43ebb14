"""Fitting of the calibration, the threshold and the region limit, on simulated logits."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ecam.model.model_card import ModelCard
from ecam_training.fitting.calibration import (
    ValidationLogits,
    compute_frame_scores,
    fit_platt_scaling,
    fit_region_logit_offset,
    fit_threshold,
    set_region_limit,
    set_threshold_for_sensitivity,
)
from helpers.samples import create_sample

CARD = ModelCard(("healthy", "lesion"), ("lesion",), "ecam", "resnet18", 308)


def convert_to_logits(log_odds):
    return np.stack([0 * log_odds, log_odds], 1)


def simulate_validation_set(patient_count, frames_per_patient, bias):
    """Return logits that are calibrated except for `bias`, and their samples. Every second patient is positive."""
    class_indices = (np.arange(patient_count) % 2).repeat(frames_per_patient)
    patient_noise = np.random.default_rng(0).normal(0, 2, patient_count).repeat(frames_per_patient)
    samples = [
        create_sample(index, CARD.classes[class_index], str(index // frames_per_patient))
        for index, class_index in enumerate(class_indices)
    ]
    return convert_to_logits(2 * (2 * class_indices - 1) + patient_noise + bias), samples


def get_lesion_mask(samples):
    return np.array([sample.row.label == "lesion" for sample in samples])


def compute_sensitivity_and_specificity(card, logits, samples):
    is_detected, is_lesion = card.score(logits) >= card.threshold, get_lesion_mask(samples)
    return is_detected[is_lesion].mean(), (~is_detected[~is_lesion]).mean()


def test_platt_scaling_removes_bias_given_many_patients():
    card = fit_platt_scaling(CARD, *simulate_validation_set(2000, 1, bias=1.5))
    assert (card.logit_scale, card.logit_shift) == pytest.approx((1, -1.5), abs=0.2)


def test_platt_scaling_stays_near_prior_given_few_patients_regardless_of_frame_count():
    card, card_from_repeated_frames = (
        fit_platt_scaling(CARD, *simulate_validation_set(4, frames_per_patient, bias=1.5))
        for frames_per_patient in (1, 200)
    )
    assert card == card_from_repeated_frames
    assert abs(card.logit_shift) < 0.6


@pytest.mark.parametrize(("positive_fraction", "expected_log_odds"), [(0.5, 1.5), (0.2, 1.5 + np.log(4) / 2)])
def test_threshold_follows_scores_of_many_patients_and_rises_for_rare_positives(positive_fraction, expected_log_odds):
    logits, samples = simulate_validation_set(2000, 1, bias=1.5)
    threshold = fit_threshold(CARD, CARD.score(logits), samples, positive_fraction).threshold
    assert np.log(threshold / (1 - threshold)) == pytest.approx(expected_log_odds, abs=0.15)


@given(st.floats(-4, 4), st.floats(0.005, 3), st.floats(0.02, 0.9), st.integers(2, 12))
def test_threshold_separates_separable_scores(offset, class_gap, positive_fraction, patients_per_class):
    """This must hold for any offset, however small the gap and however few the patients."""
    _, samples = simulate_validation_set(2 * patients_per_class, 10, bias=0)
    noise = np.random.default_rng(patients_per_class).normal(0, 0.1, len(samples))
    logits = convert_to_logits(offset + class_gap * (get_lesion_mask(samples) + noise))
    card = fit_threshold(CARD, CARD.score(logits), samples, positive_fraction)
    assert min(compute_sensitivity_and_specificity(card, logits, samples)) >= 0.9


def test_threshold_falls_back_to_prior_for_uninformative_scores():
    logits, samples = simulate_validation_set(6, 3, bias=0)
    assert fit_threshold(CARD, CARD.score(-logits), samples, 0.2).threshold == pytest.approx(2 / 3, abs=1e-3)


def test_region_logit_offset_exceeds_typical_peak_excess_of_negative_frames():
    mean_logits, samples = simulate_validation_set(20, 3, bias=0)
    is_lesion = get_lesion_mask(samples)
    logits = ValidationLogits(mean_logits, mean_logits + np.outer(np.where(is_lesion, 5, 1.5), (0, 1)))
    offset = fit_region_logit_offset(CARD, logits, samples)
    assert 1.5 < offset < 2
    assert set_region_limit(CARD, offset).region_logit_offset == pytest.approx(offset)
    is_score_raised = compute_frame_scores(CARD, logits, offset) > CARD.score(mean_logits)
    assert np.array_equal(is_score_raised, is_lesion)


@pytest.mark.parametrize("target_sensitivity", [0.5, 0.9, 1])
def test_threshold_for_sensitivity_reaches_the_target(target_sensitivity):
    logits, samples = simulate_validation_set(200, 1, bias=0)
    card = set_threshold_for_sensitivity(CARD, CARD.score(logits), samples, target_sensitivity)
    sensitivity, _ = compute_sensitivity_and_specificity(card, logits, samples)
    assert sensitivity == pytest.approx(target_sensitivity, abs=0.011)
