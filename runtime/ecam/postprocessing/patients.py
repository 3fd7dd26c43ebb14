"""Aggregation of frame scores into one result per patient, for both `ecam predict --patients` and reports."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ecam.model.model_card import ModelCard


class PatientScore(NamedTuple):
    """A patient's result: the mean over their assessed frames.

    Attributes:
        score: The mean score or, without a negative class, the highest mean probability.
        label: The class selected from the mean probabilities; None if those are not known.
        is_positive: Whether `score` reaches the threshold. Always True without a negative class.
        probabilities: The mean probability of each class; empty if not known.
    """

    score: float
    label: str | None
    is_positive: bool
    probabilities: tuple[float, ...]


class PatientAggregator:
    """Accumulates one patient's frames in constant memory.

    Args:
        card: Provides the classes.
        threshold: The score at or above which a frame or the patient is positive.

    Attributes:
        frame_count: The number of frames added, assessed or not.
        assessed_count: The number of frames that have a score.
        max_score: The highest frame score, or 0 before the first.
    """

    def __init__(self, card: ModelCard, threshold: float) -> None:
        self._card, self._threshold = card, threshold
        self.frame_count = self.assessed_count = 0
        self.max_score = self._score_sum = 0.0
        self._probability_sums = np.zeros(len(card.classes))

    def add_frame(self, score: float | None, probabilities: Sequence[float] = ()) -> None:
        """Add one frame.

        Args:
            score: The frame's score, or None if it was rejected.
            probabilities: In the order of the card's classes. Empty, or NaN, where they are not known.
        """
        self.frame_count += 1
        if score is not None:
            self.assessed_count += 1
            self.max_score = max(self.max_score, score)
            self._score_sum += score
            self._probability_sums += probabilities if len(probabilities) else np.nan

    def compute_score(self) -> PatientScore | None:
        """Return the patient's result, or None if no frame was assessed."""
        if not self.assessed_count:
            return None
        card, means = self._card, self._probability_sums / self.assessed_count
        score = self._score_sum / self.assessed_count if card.has_negative_class else float(means.max())
        is_positive = score >= self._threshold or not card.has_negative_class
        if np.isnan(means).any():
            return PatientScore(score, None, is_positive, ())
        return PatientScore(score, card.select_label(means, self._threshold), is_positive, tuple(means.tolist()))
