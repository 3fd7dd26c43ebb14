"""Accumulation of the largest parity errors over many frames."""

from dataclasses import dataclass, field

import numpy as np

from ecam.model.model_card import ModelCard
from ecam.model.parity import ModelOutput, ParityErrors, compare_outputs, compute_max_error


@dataclass
class ParityStats:
    """The differences between two ways of running a model.

    Attributes:
        frame_count: The number of frames compared.
        max_errors: The largest absolute error of each output.
        label_flip_count: The number of frames whose two scores are on opposite sides of the threshold.
    """

    frame_count: int = 0
    max_errors: ParityErrors = field(default_factory=ParityErrors)
    label_flip_count: int = 0

    def add_frame(
        self, card: ModelCard, actual: ModelOutput, expected: ModelOutput, actual_score: float, expected_score: float
    ) -> None:
        """Compare the outputs for one frame.

        Args:
            card: Provides the calibration and the threshold.
            actual: The output under test.
            expected: The reference output.
            actual_score: The final score under test, which a region may have raised above that of the logits.
            expected_score: The reference's final score.
        """
        score_error = ParityErrors(compute_max_error(np.array(actual_score), np.array(expected_score)))
        self.frame_count += 1
        self.max_errors = self.max_errors.merge_max(compare_outputs(card, actual, expected)).merge_max(score_error)
        self.label_flip_count += bool(actual_score >= card.threshold) != bool(expected_score >= card.threshold)

    def is_within_tolerance(self, precision: str) -> bool:
        """Return whether at least one frame was compared, and no error exceeds the tolerances of `precision`."""
        return self.frame_count > 0 and not self.max_errors.find_exceeded_tolerances(precision)

    def to_columns(self) -> dict[str, float]:
        """Return the statistics as table cells, by column name."""
        return {"frames": self.frame_count, **self.max_errors._asdict(), "label_flips": self.label_flip_count}
