"""Computation of an evaluation's metrics, in the structure of `metrics.json`."""

import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

import ecam
from ecam.file_io import compute_sha256
from ecam.manifests.rows import index_by_normalized_name, normalize_name
from ecam.model.model_card import MANUAL_THRESHOLD_BASIS, ClassCounts, ModelCard, format_chance_warning
from ecam_training.data.dataset import hash_dataset
from ecam_training.evaluation import stress
from ecam_training.evaluation.breakdowns import compute_class_rows, compute_operating_point_rows, compute_subgroup_rows
from ecam_training.evaluation.comparison import Comparison
from ecam_training.evaluation.labeled_predictions import LabeledPrediction, estimate_metrics
from ecam_training.evaluation.patients import PatientPrediction, aggregate_patients
from ecam_training.evaluation.schema import ComparisonSummary, EvaluationMetrics, HeatmapSummary, MetricValues, TableRow
from ecam_training.evaluation.scoring import OCCLUDED_FRACTION, Evaluation, EvaluationFold

_METRICS_FORMAT_VERSION = 1
_MULTICLASS_EQUIVALENTS = {"accuracy": "class_accuracy", "f1": "macro_f1", "auc": "macro_auc"}


def compute_evaluation_metrics(
    evaluation: Evaluation, sources: Sequence[Path], subgroup_columns: Sequence[str], comparisons: Sequence[Comparison]
) -> EvaluationMetrics:
    """Compute everything that `metrics.json` stores.

    Args:
        evaluation: The per-frame results.
        sources: The manifests and directories that the frames came from.
        subgroup_columns: The columns that the frames were read with.
        comparisons: One per compared run.

    Returns:
        The metrics, which can be serialized as JSON.
    """
    frames, card = evaluation.frames, evaluation.card
    pooled = _pool_frames(evaluation, include_unfamiliar=False)
    folds = {name: _summarize_fold(fold, evaluation) for name, fold in evaluation.folds.items()}
    is_study = len(folds) > 1
    auc_name = resolve_metric_name("auc", card)
    data_description = "out of fold" if is_study else "on these frames"
    model_threshold = None if is_study else next(iter(evaluation.thresholds.values()))
    confusion_counts = Counter((frame.label, frame.predicted_label) for frame in frames)
    patients = aggregate_patients(frames, card, evaluation.thresholds) if evaluation.has_patients else []
    return {
        "format": _METRICS_FORMAT_VERSION,
        "version": ecam.__version__,
        "chance_warning": format_chance_warning(pooled[auc_name], pooled["intervals"][auc_name], data_description),
        "model": {"architecture": card.architecture, "backbone": card.backbone, "recipe": card.training.recipe},
        "data": {
            "sources": [source.resolve().name for source in sources],
            "sha256": hash_dataset([frame.sample for frame in frames]),
        },
        "backend": evaluation.backend,
        "classes": card.classes,
        "positive": card.positive,
        "cautions": evaluation.cautions,
        "frames": len(frames),
        "unassessed": dict(Counter(f"{frame.label}, {frame.reason}" for frame in frames if frame.reason)),
        "sensitivity_of_all_frames": _compute_mean(
            frame.is_predicted_positive for frame in frames if frame.is_positive and card.has_negative_class
        ),
        "pooled": pooled,
        "with_unfamiliar": _pool_frames(evaluation, include_unfamiliar=True) if evaluation.unfamiliar_frames else None,
        "folds": folds,
        "fold_mean": {metric: _compute_mean(fold[metric] for fold in folds.values()) for metric in pooled["intervals"]},
        "confusion": [
            [confusion_counts[label, predicted_label] for predicted_label in (*card.classes, None)]
            for label in card.classes
        ],
        "patients": [_create_patient_row(patient, card) for patient in patients],
        "by_patient": _compute_metric_values(patients, card),
        "by_class": list(compute_class_rows(frames, card)),
        "subgroups": list(compute_subgroup_rows(frames, card, subgroup_columns)),
        "operating_points": list(compute_operating_point_rows(frames, model_threshold)),
        "comparisons": [_summarize_comparison(comparison, evaluation) for comparison in comparisons],
        "stress": stress.compute_stress_rows(evaluation.stress_results, has_negative_class=card.has_negative_class),
        "heatmaps": _summarize_heatmaps(evaluation),
    }


def resolve_metric_name(name: str, card: ModelCard) -> str:
    """Return the binary metric's `name`, or that of its multiclass equivalent if `card` has no negative class."""
    return name if card.has_negative_class else _MULTICLASS_EQUIVALENTS.get(name, name)


def _pool_frames(evaluation: Evaluation, *, include_unfamiliar: bool) -> MetricValues:
    """Compute the metrics over all folds' assessed frames, and optionally over the unfamiliar frames too."""
    extra_frames = evaluation.unfamiliar_frames if include_unfamiliar else []
    values = _compute_metric_values([*evaluation.frames, *extra_frames], evaluation.card)
    return {"unfamiliar": len(extra_frames), **values} if include_unfamiliar else values


def _compute_metric_values(predictions: Sequence[LabeledPrediction], card: ModelCard) -> MetricValues:
    estimates = estimate_metrics(predictions, card)
    return {
        **{name: estimate.value if estimate else None for name, estimate in estimates.items()},
        "intervals": {name: estimate.interval if estimate else None for name, estimate in estimates.items()},
    }


def _compute_mean(values: Iterable[float | None]) -> float | None:
    """Return the mean of the values that are not None, or None if there are no such values."""
    defined_values = [value for value in values if value is not None]
    return statistics.fmean(defined_values) if defined_values else None


def _summarize_fold(fold: EvaluationFold, evaluation: Evaluation) -> MetricValues:
    card, threshold = evaluation.cards[fold.name], evaluation.thresholds[fold.name]
    threshold_basis, positive_patient_count = _get_threshold_basis(card, threshold)
    return {
        "model": fold.model_path.name,
        "sha256": compute_sha256(fold.model_path),
        "sizes": _convert_labels_to_class_names(fold.split_sizes, card),
        "threshold": threshold,
        "threshold_basis": threshold_basis,
        "threshold_positive_patients": positive_patient_count,
        **_compute_metric_values([frame for frame in evaluation.frames if frame.fold == fold.name], card),
    }


def _convert_labels_to_class_names(split_sizes: dict[str, ClassCounts], card: ModelCard) -> dict[str, ClassCounts]:
    """Replace the data's spelling of each label with the card's."""
    class_names = index_by_normalized_name(card.classes)
    return {
        split: {class_names[normalize_name(label)]: counts for label, counts in class_counts.items()}
        for split, class_counts in split_sizes.items()
    }


def _get_threshold_basis(card: ModelCard, threshold: float) -> tuple[str, int | None]:
    """Return a description of the data that `threshold` is based on, and the number of positive patients in it."""
    training = card.training
    if threshold != card.threshold:
        return MANUAL_THRESHOLD_BASIS, None
    is_based_on_scores = training.threshold_basis or training.target_sensitivity
    return training.threshold_description, training.threshold_positive_patients if is_based_on_scores else None


def _create_patient_row(patient: PatientPrediction, card: ModelCard) -> TableRow:
    return {
        "patient": patient.group,
        "label": patient.label,
        "fold": patient.fold,
        "frames": patient.frame_count,
        "unassessed": patient.rejected_count,
        "called_positive": patient.predicted_positive_count,
        "mean_score": patient.score,
        "threshold": patient.threshold,
        "predicted": patient.predicted_label,
        "outcome": patient.get_outcome(card),
        "positive": patient.is_positive,
        "called": None if patient.score is None else patient.is_predicted_positive,
    }


def _summarize_comparison(comparison: Comparison, evaluation: Evaluation) -> ComparisonSummary:
    other_run = comparison.other_run
    return {
        "run": other_run.name,
        "model": other_run.model_description,
        "cautions": other_run.cautions,
        "frames": len(comparison.frames),
        "differences": list(comparison.compute_difference_rows(evaluation)),
    }


def _summarize_heatmaps(evaluation: Evaluation) -> HeatmapSummary:
    summary: HeatmapSummary = {}
    if evaluation.localization_metrics:
        hit_rate, average_precision = np.mean(evaluation.localization_metrics, 0).tolist()
        summary["masks"] = {
            "frames": len(evaluation.localization_metrics),
            "pointing": hit_rate,
            "average_precision": average_precision,
        }
    if evaluation.occlusion_drops:
        top_region_drop, control_region_drop = np.mean(evaluation.occlusion_drops, 0).tolist()
        summary["removal"] = {
            "frames": len(evaluation.occlusion_drops),
            "share": OCCLUDED_FRACTION,
            "hottest": top_region_drop,
            "elsewhere": control_region_drop,
        }
    return summary
