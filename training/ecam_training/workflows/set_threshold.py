"""`ecam set-threshold`: a copy of a model with another threshold, and the same weights and scores."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec import structs

from ecam.errors import EcamError
from ecam.file_io import validate_output_paths
from ecam.inference.classifier import Classifier
from ecam.manifests.errors import DataError
from ecam.manifests.rows import LabelMapLike, ManifestOptions, normalize_name
from ecam.model.model_card import MANUAL_THRESHOLD_BASIS, ModelCard
from ecam.options import BoxLike, PathLike, parse_boxes, parse_number, parse_path, parse_paths
from ecam_training.data.dataset import Sample, describe_group_unit, open_dataset
from ecam_training.evaluation.scoring import predict_sample, validate_labels
from ecam_training.model.stored_card import read_card, write_with_card
from ecam_training.stats.thresholds import find_threshold_for_sensitivity, find_threshold_for_specificity
from ecam_training.workflows.results import TrainingResult

# Cards store this text, and it is compared with theirs so that it is added only once.
_STALE_STUDY_CAUTION = (
    "The threshold was set again after the study, whose figures but for the AUC are at other thresholds."
)


class _ThresholdSelection(NamedTuple):
    """A threshold, a description of the data that it is based on, and the number of positive patients in that data."""

    threshold: float
    basis: str
    positive_patient_count: int | None


def set_threshold(
    model: PathLike,
    out: PathLike,
    *,
    threshold: float | str | None = None,
    sensitivity: float | str | None = None,
    specificity: float | str | None = None,
    data: PathLike | Iterable[PathLike] = (),
    map: LabelMapLike = (),
    split: str = "tuning",
    encoding: str | None = None,
    exclude: BoxLike | Iterable[BoxLike] = (),
) -> TrainingResult:
    """Write a copy of a model with another threshold, as `ecam set-threshold` does. No score changes.

    Pass either `threshold`, or `data` with one of `sensitivity` and `specificity`. A number may also be given as a
    string.

    Args:
        model: A `.safetensors` or `.onnx` file, or a result of `train` or of an export. It must have a negative class.
        out: The file to write, with the same suffix as `model`.
        threshold: The score at or above which a frame is positive, between 0 and 1.
        sensitivity: Selects the highest threshold that reaches this sensitivity on `data`; above 0 and at most 1.
        specificity: Selects the lowest threshold that reaches this specificity on `data`; above 0 and at most 1.
        data: The tuning frames, as for `evaluate`. They should not be the frames that the model is tested on.
        map: Renames the data's labels: "LABEL=CLASS" strings or a mapping. An empty or None class excludes the label.
        split: `train`, `val`, `test` or `all`. `tuning` selects the first of `val`, `train` and `test` that the data
            has, or all rows if it has no splits.
        encoding: The encoding of CSV manifests, such as `cp1250`; by default, it is detected.
        exclude: One or several boxes inside the field of view to ignore, as "X,Y,W,H" or a tuple, in pixels.

    Returns:
        The new model, whose card records what the threshold is based on. It has no reports.

    Raises:
        EcamError: If an option, the model or the data is invalid, or if `out` is one of the inputs.
    """
    model_path, output_path, sources = parse_path(model), parse_path(out), parse_paths(data)
    target_name, target_value = _parse_target(threshold, sensitivity, specificity, has_data=bool(sources))
    validate_output_paths([output_path], [model_path, *sources])
    card = read_card(model_path)
    if output_path.suffix.lower() != model_path.suffix.lower():
        raise EcamError(f"--out must have the model's suffix, {model_path.suffix}, got {output_path}")
    if not card.has_negative_class:
        raise EcamError(f"{model_path} has no negative class, so its labels do not depend on a threshold")

    if sources:
        manifest_options = ManifestOptions.from_options(encoding=encoding, label_map=map, split=split)
        with open_dataset(sources, parse_boxes(exclude), manifest_options) as samples:
            selection = _select_threshold(target_name, target_value, model_path, card, samples)
    else:
        selection = _ThresholdSelection(target_value, MANUAL_THRESHOLD_BASIS, None)
    cautions = [*card.training.cautions, *([_STALE_STUDY_CAUTION] if card.training.study else [])]
    training = structs.replace(
        card.training,
        threshold_basis=selection.basis,
        threshold_positive_patients=selection.positive_patient_count,
        target_sensitivity=target_value if target_name == "sensitivity" else None,
        cautions=tuple(dict.fromkeys(cautions)),
    )
    card = structs.replace(card.with_threshold(selection.threshold), training=training)
    write_with_card(model_path, card, output_path)
    return TrainingResult(output_path, card)


def _parse_target(
    threshold: float | str | None, sensitivity: float | str | None, specificity: float | str | None, *, has_data: bool
) -> tuple[str, float]:
    """Return the name and the value of the one option that is not None."""
    options = {"threshold": threshold, "sensitivity": sensitivity, "specificity": specificity}
    targets = [(name, parse_number(name, value, float) or 0) for name, value in options.items() if value is not None]
    if len(targets) != 1 or has_data == (threshold is not None):
        raise EcamError("pass either --threshold, or --data with one of --sensitivity and --specificity")
    ((name, value),) = targets
    if not (0 < value < 1 or (value == 1 and has_data)):
        allowed_range = "above 0 and at most 1" if has_data else "between 0 and 1"
        raise EcamError(f"--{name} must be {allowed_range}, got {value:g}")
    return name, value


def _select_threshold(
    metric: str, target_value: float, model_path: Path, card: ModelCard, samples: Sequence[Sample]
) -> _ThresholdSelection:
    """Find the threshold at which `metric`, the sensitivity or the specificity, reaches `target_value` on `samples`."""
    is_sensitivity = metric == "sensitivity"
    precision = "fp32" if card.precision == "fp32" else "auto"  # `auto` could run an FP32 model in bf16
    scores: dict[Sample, float] = {}
    with Classifier(model_path, device="cpu", precision=precision) as classifier:
        validate_labels(samples, classifier.card)
        positive_classes = set(map(normalize_name, classifier.card.positive))
        for sample in samples:
            if (normalize_name(sample.row.label) in positive_classes) == is_sensitivity:
                score = predict_sample(classifier, sample, heatmap=False).score
                if score is not None:
                    scores[sample] = score
    polarity = "positive" if is_sensitivity else "negative"
    if not scores:
        raise DataError(f"--{metric} needs {polarity} frames that can be assessed, and --data has none")
    find_threshold = find_threshold_for_sensitivity if is_sensitivity else find_threshold_for_specificity
    threshold = find_threshold(np.array(list(scores.values())), target_value)
    group_count = len({sample.group for sample in scores})
    groups_text = f"{group_count} {polarity} {describe_group_unit(samples)}"
    basis = f"a {metric} of {target_value:g} on the assessed frames of {groups_text}, after training"
    return _ThresholdSelection(threshold, basis, group_count if is_sensitivity and samples[0].row.patient else None)
