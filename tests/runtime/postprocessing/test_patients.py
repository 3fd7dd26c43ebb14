"""Aggregation of frame scores into one result per patient."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ecam.model.model_card import ModelCard
from ecam.postprocessing.patients import PatientAggregator, PatientScore

CLASSES = "a", "b", "c"


def create_card(positive_classes):
    return ModelCard(CLASSES, positive_classes, "ecam", "resnet18", 308)


@given(
    positive_classes=st.sampled_from([("a",), ("b", "c"), CLASSES]),
    threshold=st.floats(0.05, 0.95),
    assessed_flags=st.lists(st.booleans(), min_size=1, max_size=40).filter(any),
    seed=st.integers(0, 2**32 - 1),
)
def test_patient_score_matches_numpy_mean_over_assessed_frames(positive_classes, threshold, assessed_flags, seed):
    probabilities = np.random.default_rng(seed).dirichlet(np.ones(len(CLASSES)), len(assessed_flags))
    positive_mask = np.isin(CLASSES, positive_classes)
    has_negative_class = not positive_mask.all()
    scores = probabilities[:, positive_mask].sum(axis=1) if has_negative_class else probabilities.max(axis=1)
    aggregator = PatientAggregator(create_card(positive_classes), threshold)
    for is_assessed, score, frame_probabilities in zip(assessed_flags, scores, probabilities.tolist(), strict=True):
        if is_assessed:
            aggregator.add_frame(score, frame_probabilities)
        else:
            aggregator.add_frame(None)

    mean_probabilities = probabilities[assessed_flags].mean(axis=0)
    expected_score = scores[assessed_flags].mean() if has_negative_class else mean_probabilities.max()
    is_positive = not has_negative_class or expected_score >= threshold
    candidate_indices = np.flatnonzero(positive_mask == is_positive)
    expected_label = CLASSES[candidate_indices[mean_probabilities[candidate_indices].argmax()]]
    actual = aggregator.compute_score()
    assert actual.score == pytest.approx(expected_score, abs=1e-12)
    assert actual.probabilities == pytest.approx(tuple(mean_probabilities), abs=1e-12)
    assert (actual.label, actual.is_positive) == (expected_label, is_positive)
    assert (aggregator.frame_count, aggregator.assessed_count) == (len(assessed_flags), sum(assessed_flags))
    assert aggregator.max_score == scores[assessed_flags].max()


def test_patient_without_assessed_frames_has_no_score():
    aggregator = PatientAggregator(create_card(("c",)), 0.5)
    aggregator.add_frame(None)
    assert aggregator.compute_score() is None


def test_score_equal_to_threshold_is_positive():
    aggregator = PatientAggregator(create_card(("c",)), 0.25)
    aggregator.add_frame(0.25, (0.5, 0.25, 0.25))
    assert aggregator.compute_score() == PatientScore(0.25, "c", is_positive=True, probabilities=(0.5, 0.25, 0.25))


def test_frame_without_probabilities_gives_score_but_no_label():
    aggregator = PatientAggregator(create_card(("c",)), 0.5)
    aggregator.add_frame(0.5, (0.25, 0.25, 0.5))
    aggregator.add_frame(1.0)
    assert aggregator.compute_score() == PatientScore(0.75, None, is_positive=True, probabilities=())
