"""Paired differences between the evaluated model and that of another run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ecam.model.model_card import ModelCard
from ecam_training.evaluation.compared_run import ComparedRun
from ecam_training.evaluation.labeled_predictions import LabeledPrediction, estimate_metrics, get_estimate_columns
from ecam_training.evaluation.patients import aggregate_patients
from ecam_training.evaluation.schema import TableRow
from ecam_training.evaluation.scoring import Evaluation
from ecam_training.stats.bootstrap import PAIRED_PRIOR


@dataclass(frozen=True)
class Comparison:
    """The predictions of two models on the frames that both assessed.

    Attributes:
        other_run: The run that is compared with.
        frames: The evaluated model's predictions.
        other_frames: The other run's predictions for the same frames, in the same order.
    """

    other_run: ComparedRun
    frames: list[LabeledPrediction]
    other_frames: list[LabeledPrediction]

    @classmethod
    def from_evaluation(cls, evaluation: Evaluation, other_run: ComparedRun) -> "Comparison":
        """Return the comparison on the frames that have a score in both `evaluation` and `other_run`."""
        common_frames = [
            frame
            for frame in evaluation.frames
            if frame.score is not None and other_run.frames[frame.sample].score is not None
        ]
        return cls(other_run, list(common_frames), [other_run.frames[frame.sample] for frame in common_frames])

    def compute_difference_rows(self, evaluation: Evaluation) -> Iterator[TableRow]:
        """Compute the rows of `comparison.csv`: the evaluated model's metrics minus the other run's.

        Args:
            evaluation: The one that this comparison was created from.

        Yields:
            A row per metric that both define: for frames, and then for patients if there are patient IDs.
        """
        card = evaluation.card
        yield from self._compute_level_rows("frames", self.frames, self.other_frames, card)
        if evaluation.has_patients:
            patients = aggregate_patients(self.frames, card, evaluation.thresholds)
            other_patients = aggregate_patients(self.other_frames, card, self.other_run.thresholds)
            yield from self._compute_level_rows("patients", patients, other_patients, card)

    def _compute_level_rows(
        self,
        level: str,
        predictions: Sequence[LabeledPrediction],
        other_predictions: Sequence[LabeledPrediction],
        card: ModelCard,
    ) -> Iterator[TableRow]:
        other_estimates = estimate_metrics(other_predictions, card, PAIRED_PRIOR)
        for metric, estimate in estimate_metrics(predictions, card, PAIRED_PRIOR).items():
            if estimate and (other_estimate := other_estimates[metric]):
                difference = estimate.compute_difference(other_estimate)
                yield {
                    "run": self.other_run.name,
                    "level": level,
                    "count": len(predictions),
                    "metric": metric,
                    "this": estimate.value,
                    "other": other_estimate.value,
                    **get_estimate_columns("difference", difference),
                    "p": difference.p_value,
                }
