"""Scoring of labeled frames through the runtime's `Classifier`, so that the evaluated code is the deployed code."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from tqdm import tqdm

from ecam.array_types import Float32Array
from ecam.imaging.geometry import Field
from ecam.imaging.preprocessing import fill_outside_tissue
from ecam.imaging.resize import paste_heatmap
from ecam.inference.classifier import Classifier
from ecam.inference.prediction import Prediction
from ecam.manifests.errors import DataError
from ecam.manifests.rows import index_by_normalized_name, normalize_name
from ecam.model.model_card import ClassCounts, ModelCard
from ecam.postprocessing.out_of_distribution import is_out_of_distribution
from ecam.rejection import UNFAMILIAR
from ecam_training.data.dataset import Sample
from ecam_training.evaluation.labeled_predictions import LabeledPrediction
from ecam_training.evaluation.stress import StressResult, run_stress_tests
from ecam_training.stats.metrics import LocalizationMetrics, compute_localization_metrics

OCCLUDED_FRACTION = 0.2
"""The fraction of a frame that the occlusion test fills in."""
_MAX_OCCLUSION_FRAMES_PER_FOLD = 60
_MAX_STRESS_FRAMES = 1000  # over all folds
_MAX_LISTED_LABELS = 20

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class EvaluationFold:
    """A test fold or a whole dataset, and the model that scores it.

    Attributes:
        name: The value of the `fold` column.
        samples: The frames to score.
        split_sizes: The frame and patient counts of each of the model's splits, by the split's name.
        model_path: The model file.
        open_classifier: Returns a context manager for the model. It is called again for the report's images.
    """

    name: str
    samples: Sequence[Sample]
    split_sizes: dict[str, ClassCounts]
    model_path: Path
    open_classifier: Callable[[], AbstractContextManager[Classifier]]


@dataclass(frozen=True, slots=True)
class ScoredFrame(LabeledPrediction):
    """The prediction for one frame, without its heatmap.

    Attributes:
        sample: The frame.
        reason: Why it was rejected, or None if it was assessed.
        peak: As in `Prediction`.
        area: As in `Prediction`.
        distance: As in `Prediction`.
    """

    sample: Sample
    reason: str | None
    peak: float | None
    area: float | None
    distance: float | None

    @classmethod
    def from_prediction(
        cls, prediction: Prediction, sample: Sample, fold: str, label: str, card: ModelCard
    ) -> "ScoredFrame":
        """Combine a prediction with its ground truth.

        Args:
            prediction: The classifier's result for `sample`.
            sample: The frame.
            fold: The fold's name.
            label: The true class, as `card` spells it.
            card: Provides the positive classes.

        Returns:
            The scored frame.
        """
        return cls(
            group=sample.group,
            fold=fold,
            label=label,
            is_positive=label in card.positive,
            predicted_label=prediction.label,
            is_predicted_positive=prediction.label in card.positive,
            score=prediction.score,
            probabilities=tuple(prediction.probabilities.values()),
            sample=sample,
            reason=prediction.reason,
            peak=prediction.peak,
            area=prediction.area,
            distance=prediction.distance,
        )


class OcclusionDrops(NamedTuple):
    """The decrease in one frame's score when a part of it is filled in.

    Attributes:
        top_region: For the pixels with the highest heatmap values.
        control_region: For the same shape, shifted by half the frame.
    """

    top_region: float
    control_region: float


@dataclass
class Evaluation:
    """The per-frame results of `evaluate_folds`.

    Attributes:
        folds: By name.
        cautions: Reasons why the metrics may be inflated.
        cards: The card of each fold's model, by the fold's name.
        thresholds: The threshold that each fold was scored with, by its name.
        backend: The backend, device and precision.
        frames: Every frame, assessed or not.
        unfamiliar_frames: The frames that `frames` has as rejected for being unfamiliar, here with their scores.
        localization_metrics: For each assessed frame with a non-empty lesion mask.
        occlusion_drops: For a subset of the frames that have no mask and are predicted positive.
        stress_results: For a subset of the assessed frames, after each perturbation.
    """

    folds: dict[str, EvaluationFold]
    cautions: list[str]
    cards: dict[str, ModelCard] = field(default_factory=dict)
    thresholds: dict[str, float] = field(default_factory=dict)
    backend: str = ""
    frames: list[ScoredFrame] = field(default_factory=list)
    unfamiliar_frames: list[ScoredFrame] = field(default_factory=list)
    localization_metrics: list[LocalizationMetrics] = field(default_factory=list)
    occlusion_drops: list[OcclusionDrops] = field(default_factory=list)
    stress_results: list[StressResult] = field(default_factory=list)

    @property
    def card(self) -> ModelCard:
        """The first fold's card, for the fields that all folds share, such as the classes."""
        return next(iter(self.cards.values()))

    @property
    def has_patients(self) -> bool:
        """Whether the data has patient IDs."""
        return bool(self.frames[0].sample.row.patient)


def evaluate_folds(folds: Sequence[EvaluationFold], cautions: list[str]) -> Evaluation:
    """Score each fold with its model, and run the heatmap and stress tests.

    Args:
        folds: At least one. Their labels must have passed `validate_labels`.
        cautions: Stored in the result.

    Returns:
        The results of all folds.
    """
    evaluation = Evaluation({fold.name: fold for fold in folds}, cautions)
    max_stress_frames = math.ceil(_MAX_STRESS_FRAMES / len(folds))
    for fold in folds:
        with fold.open_classifier() as classifier:
            evaluation.cards[fold.name], evaluation.thresholds[fold.name] = classifier.card, classifier.threshold
            evaluation.backend = classifier.backend
            start_index = len(evaluation.frames)
            _score_fold(fold, classifier, evaluation)
            fold_frames = evaluation.frames[start_index:]
            evaluation.stress_results += _stress_test_frames(fold_frames, classifier, max_stress_frames)
    return evaluation


def predict_sample(classifier: Classifier, sample: Sample, *, heatmap: bool = True) -> Prediction:
    """Return `classifier`'s prediction for `sample` in the sample's field of view, with a heatmap if `heatmap`."""
    return classifier.predict(sample.read_pixels(), field=sample.field, heatmap=heatmap)


def validate_labels(samples: Sequence[Sample], card: ModelCard) -> None:
    """Check that every label is one of a model's classes.

    Args:
        samples: Their labels are compared under `normalize_name`.
        card: Provides the classes.

    Raises:
        DataError: If a label is not a class.
    """
    class_names = set(map(normalize_name, card.classes))
    labels = {sample.row.label for sample in samples}
    if unknown_labels := sorted(label for label in labels if normalize_name(label) not in class_names):
        raise DataError(
            f"labels must be among the model's classes, {', '.join(card.classes)}, got "
            f"{', '.join(unknown_labels[:_MAX_LISTED_LABELS])}; "
            f"map each to a class, as in --map '{unknown_labels[0]}={card.classes[0]}'"
        )


def get_full_frame_heatmap(prediction: Prediction) -> Float32Array:
    """Return the heatmap of `prediction`, which must have one, at the frame's size and with 0 outside its region."""
    assert prediction.heatmap is not None
    return np.asarray(paste_heatmap(prediction.heatmap, prediction.region, prediction.frame_size))


def _score_fold(fold: EvaluationFold, classifier: Classifier, evaluation: Evaluation) -> None:
    """Append the fold's frames and heatmap metrics to `evaluation`."""
    card = classifier.card
    class_names = index_by_normalized_name(card.classes)
    # Without the distance limit, one forward pass gives both an unfamiliar frame's score and its rejection.
    unlimited_classifier = copy.copy(classifier)
    unlimited_classifier.distance_limit = math.inf
    occlusion_samples = []
    for sample in _show_progress(fold.samples, "scoring"):
        lesion_mask = sample.read_lesion_mask()
        has_lesion = lesion_mask is not None and bool(lesion_mask.any())
        prediction = predict_sample(unlimited_classifier, sample, heatmap=has_lesion)
        label = class_names[normalize_name(sample.row.label)]
        frame = ScoredFrame.from_prediction(prediction, sample, fold.name, label, card)
        if frame.distance is not None and is_out_of_distribution(np.asarray(frame.distance), classifier.distance_limit):
            evaluation.unfamiliar_frames.append(frame)
            frame = _reject_as_unfamiliar(frame)
        evaluation.frames.append(frame)
        if lesion_mask is not None and has_lesion and frame.score is not None:
            heatmap = get_full_frame_heatmap(prediction)
            evaluation.localization_metrics.append(compute_localization_metrics(heatmap, lesion_mask))
        elif lesion_mask is None and frame.is_predicted_positive and card.has_negative_class:
            occlusion_samples.append(sample)
    for sample in _subsample_evenly(occlusion_samples, _MAX_OCCLUSION_FRAMES_PER_FOLD):
        if drops := _measure_occlusion_drops(unlimited_classifier, sample):
            evaluation.occlusion_drops.append(drops)


def _reject_as_unfamiliar(frame: ScoredFrame) -> ScoredFrame:
    """Return `frame` as a classifier with a distance limit reports it: with only its distance."""
    return replace(
        frame,
        reason=UNFAMILIAR,
        predicted_label=None,
        is_predicted_positive=False,
        score=None,
        probabilities=(),
        peak=None,
        area=None,
    )


def _stress_test_frames(
    frames: Sequence[ScoredFrame], classifier: Classifier, max_frame_count: int
) -> list[StressResult]:
    assessed = [(frame, frame.predicted_label) for frame in frames if frame.predicted_label is not None]
    results: list[StressResult] = []
    for frame, predicted_label in _show_progress(_subsample_evenly(assessed, max_frame_count), "stress tests"):
        results += run_stress_tests(classifier, frame.sample, predicted_label, is_positive=frame.is_positive)
    return results


def _measure_occlusion_drops(classifier: Classifier, sample: Sample) -> OcclusionDrops | None:
    """Return the drops, or None if the frame is rejected before or after an occlusion."""
    pixels = sample.preprocess(classifier.card.working_height).pixels
    full_field = Field.rectangle(0, 0, *pixels.shape[1::-1])
    original = classifier.predict(pixels, field=full_field)
    if original.score is None or original.heatmap is None:
        return None
    top_mask = original.heatmap > np.quantile(original.heatmap, 1 - OCCLUDED_FRACTION)
    control_mask = np.roll(top_mask, np.array(top_mask.shape) // 2, (0, 1))
    drops = []
    for occlusion_mask in (top_mask, control_mask):
        occluded_pixels = pixels.copy()
        fill_outside_tissue(occluded_pixels, ~occlusion_mask)
        occluded_score = classifier.predict(occluded_pixels, field=full_field, heatmap=False).score
        if occluded_score is None:
            return None
        drops.append(original.score - occluded_score)
    return OcclusionDrops(*drops)


def _subsample_evenly(items: Sequence[_Item], max_count: int) -> Sequence[_Item]:
    return items[:: max(1, math.ceil(len(items) / max_count))]


def _show_progress(items: Sequence[_Item], description: str) -> Iterable[_Item]:
    """Wrap `items` in a progress bar, keeping their type, which the untyped `tqdm` would hide from mypy."""
    progress_bar: Iterable[_Item] = tqdm(items, description, disable=None, leave=False)
    return progress_bar
