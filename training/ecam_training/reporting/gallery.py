"""Selection and rendering of the example frames in a report."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ecam.array_types import Float32Array
from ecam.imaging.frame import Frame
from ecam.imaging.geometry import Box, create_full_mask
from ecam.imaging.preprocessing import PreprocessedFrame
from ecam.model.model_card import ModelCard
from ecam.optional_imports import require_extra
from ecam.render.colormap import HeatmapColormap
from ecam.render.drawing import draw_heatmap
from ecam.render.pages import encode_image_url
from ecam_training.evaluation.labeled_predictions import INCORRECT
from ecam_training.evaluation.scoring import Evaluation, ScoredFrame, predict_sample

_MAX_ERROR_EXAMPLES = 8
_MAX_CLASSES = 6


class Example(NamedTuple):
    """One frame of the gallery.

    Attributes:
        frame: Its prediction and ground truth.
        threshold: The threshold that it was scored with.
        panels: The data URL of each image, by title.
    """

    frame: ScoredFrame
    threshold: float
    panels: dict[str, str]


@dataclass(frozen=True)
class Gallery:
    """The example frames of a report.

    Attributes:
        typical_examples: Correctly classified frames with a median error for their class.
        error_examples: The misclassified frames with the largest errors, at most one per patient.
        misclassified_frame_count: The number of all misclassified frames.
        misclassified_group_count: The number of patients, or without IDs of images and videos, that have one.
    """

    typical_examples: list[Example]
    error_examples: list[Example]
    misclassified_frame_count: int
    misclassified_group_count: int

    @classmethod
    def from_evaluation(cls, evaluation: Evaluation) -> "Gallery":
        """Select examples from `evaluation`, score them again for their heatmaps, and return them rendered."""
        card = evaluation.card
        assessed_frames = (frame for frame in evaluation.frames if frame.score is not None)
        ranked_frames = sorted(assessed_frames, key=lambda frame: _compute_score_error(frame, card))
        typical_frames = []
        for label in card.classes[:_MAX_CLASSES]:
            correct_frames = [frame for frame in ranked_frames if frame.label == frame.predicted_label == label]
            count = 3 if len(card.classes) == 2 and label in card.positive else 1
            # Start at the median, because the best frames would not be representative.
            typical_frames += _select_first_per_group(correct_frames[len(correct_frames) // 2 :])[:count]
        misclassified_frames = [frame for frame in ranked_frames if frame.get_outcome(card) == INCORRECT]
        worst_frames = _select_first_per_group(misclassified_frames[::-1])
        return cls(
            [_render_example(evaluation, frame, include_details=True) for frame in typical_frames],
            [_render_example(evaluation, frame, include_details=False) for frame in worst_frames[:_MAX_ERROR_EXAMPLES]],
            len(misclassified_frames),
            len(worst_frames),
        )


def _compute_score_error(frame: ScoredFrame, card: ModelCard) -> float:
    """Return the distance of an assessed frame's prediction from the ground truth, from 0 to 1."""
    if card.has_negative_class:
        return abs(frame.is_positive - (frame.score or 0))
    return 1 - frame.probabilities[card.classes.index(frame.label)]


def _select_first_per_group(frames: Sequence[ScoredFrame]) -> list[ScoredFrame]:
    first_frames: dict[str, ScoredFrame] = {}
    for frame in frames:
        first_frames.setdefault(frame.group, frame)
    return list(first_frames.values())


def _render_example(evaluation: Evaluation, frame: ScoredFrame, *, include_details: bool) -> Example:
    """Render the preprocessed frame and its heatmap, and with `include_details` the per-class or per-scale heatmaps."""
    fold, card = evaluation.folds[frame.fold], evaluation.card
    with fold.open_classifier() as classifier:
        prediction = predict_sample(classifier, frame.sample)
    assert prediction.heatmap is not None  # only assessed frames are selected
    preprocessed = frame.sample.preprocess(card.working_height)
    panels = {
        "Frame": encode_image_url(preprocessed.pixels * preprocessed.geometry.mask[..., None]),
        "Heatmap": _render_overlay_url(preprocessed, prediction.heatmap, prediction.colormap),
    }
    if include_details and len(card.classes) > 2:
        probabilities, colormap = prediction.probabilities, HeatmapColormap(1 / len(card.classes), is_positive=True)
        for name in sorted(card.classes, key=lambda name: -probabilities[name])[:_MAX_CLASSES]:
            if (heatmap := prediction.heatmap_of(name)) is not None:
                panels[f"Class {name}: {probabilities[name]:.2f}"] = _render_overlay_url(
                    preprocessed, heatmap, colormap
                )
    elif include_details and fold.model_path.suffix.lower() == ".safetensors":  # other formats lack per-scale maps
        with require_extra("train"):
            from ecam_training.reporting.scale_heatmaps import compute_scale_heatmaps

        for stride, heatmap in compute_scale_heatmaps(fold.model_path, preprocessed.pixels).items():
            panels[f"From {stride}-pixel cells alone"] = _render_overlay_url(preprocessed, heatmap, prediction.colormap)
    return Example(frame, prediction.threshold, panels)


def _render_overlay_url(frame: PreprocessedFrame, heatmap: Float32Array, colormap: HeatmapColormap) -> str:
    """Draw `heatmap` over `frame`, with black outside the field of view, and return the image as a data URL."""
    geometry = frame.geometry
    if heatmap.shape != geometry.mask.shape:  # it covers the whole screen
        heatmap = heatmap[geometry.region.slices]
    canvas = frame.pixels.copy()
    draw_heatmap(Frame(canvas), Box(0, 0, *geometry.size), heatmap, create_full_mask(*heatmap.shape), colormap)
    return encode_image_url(canvas * geometry.mask[..., None])
