"""Aggregation of labeled frame predictions into patient predictions."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ecam.model.model_card import ModelCard
from ecam.postprocessing.patients import PatientAggregator
from ecam_training.evaluation.labeled_predictions import LabeledPrediction


@dataclass(frozen=True, slots=True)
class PatientPrediction(LabeledPrediction):
    """The prediction for one patient's frames of one label, from the mean of those that were assessed.

    Attributes:
        frame_count: The number of frames, assessed or not.
        rejected_count: The number of frames without a score.
        predicted_positive_count: The number of frames that were predicted positive.
        threshold: The threshold of the patient's fold.
    """

    frame_count: int
    rejected_count: int
    predicted_positive_count: int
    threshold: float


def aggregate_patients(
    frames: Sequence[LabeledPrediction], card: ModelCard, thresholds: Mapping[str, float]
) -> list[PatientPrediction]:
    """Aggregate frames by patient and label.

    Args:
        frames: The frame predictions, assessed or not.
        card: Provides the classes.
        thresholds: The threshold of each fold, by name.

    Returns:
        A prediction per patient and label, sorted by both.
    """
    groups: dict[tuple[str, str], list[LabeledPrediction]] = defaultdict(list)
    for frame in frames:
        groups[frame.group, frame.label].append(frame)
    return [_aggregate_patient(group, card, thresholds[group[0].fold]) for _, group in sorted(groups.items())]


def _aggregate_patient(frames: Sequence[LabeledPrediction], card: ModelCard, threshold: float) -> PatientPrediction:
    first_frame, assessed_frames = frames[0], [frame for frame in frames if frame.score is not None]
    aggregator = PatientAggregator(card, threshold)
    for frame in frames:
        aggregator.add_frame(frame.score, frame.probabilities)
    result = aggregator.compute_score()
    return PatientPrediction(
        group=first_frame.group,
        fold=first_frame.fold,
        label=first_frame.label,
        is_positive=first_frame.is_positive,
        predicted_label=result.label if result else None,
        is_predicted_positive=result is not None and result.is_positive,
        score=result.score if result else None,
        probabilities=result.probabilities if result else (),
        frame_count=len(frames),
        rejected_count=len(frames) - len(assessed_frames),
        predicted_positive_count=sum(frame.is_predicted_positive for frame in assessed_frames),
        threshold=threshold,
    )
