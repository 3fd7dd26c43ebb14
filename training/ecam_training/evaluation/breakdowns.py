"""Frame metrics per class, per subgroup and per operating point."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from ecam.model.model_card import ModelCard
from ecam_training.evaluation.labeled_predictions import (
    LabeledPrediction,
    binarize_by_positive_classes,
    binarize_one_vs_rest,
    estimate_metrics,
    get_estimate_columns,
)
from ecam_training.evaluation.schema import TableRow
from ecam_training.evaluation.scoring import ScoredFrame
from ecam_training.stats.estimates import Estimates, estimate_binary_metrics
from ecam_training.stats.metrics import BinaryPredictions
from ecam_training.stats.thresholds import (
    find_threshold_for_sensitivity,
    find_threshold_for_specificity,
    find_youden_threshold,
)

_TARGET_RATES = 0.8, 0.9, 0.95


def compute_class_rows(frames: Sequence[LabeledPrediction], card: ModelCard) -> Iterator[TableRow]:
    """Yield a row of `classes.csv` for each of `card`'s classes: its one-versus-rest metrics on `frames`."""
    for class_name in card.classes:
        predictions = binarize_one_vs_rest(frames, card, class_name)
        estimates = estimate_binary_metrics(predictions)
        yield {
            "class": class_name,
            "frames": int(predictions.is_positive.sum()),
            **get_estimate_columns("recall", estimates["sensitivity"]),
            **_select_estimate_columns(estimates, "precision", "f1", "auc"),
        }


def compute_subgroup_rows(
    frames: Sequence[ScoredFrame], card: ModelCard, subgroup_columns: Sequence[str]
) -> Iterator[TableRow]:
    """Compute the rows of `subgroups.csv`.

    Args:
        frames: All frames, assessed or not.
        card: Provides the classes.
        subgroup_columns: The columns that the frames' manifest rows were read with.

    Yields:
        A row per value of each column, in descending order of frame count within a column.
    """
    for column_index, column in enumerate(subgroup_columns):
        subgroups: dict[str, list[ScoredFrame]] = defaultdict(list)
        for frame in frames:
            subgroups[frame.sample.row.subgroups[column_index]].append(frame)
        for name, subgroup_frames in sorted(subgroups.items(), key=lambda item: (-len(item[1]), item[0])):
            row: TableRow = {
                "column": column,
                "group": name,
                "frames": len(subgroup_frames),
                "patients": len({frame.sample.row.patient for frame in subgroup_frames} - {""}) or None,
                "unassessed": sum(frame.score is None for frame in subgroup_frames),
            }
            if card.has_negative_class:
                row |= binarize_by_positive_classes(subgroup_frames).count_outcomes()._asdict()
            estimates = estimate_metrics(subgroup_frames, card)
            yield row | _select_estimate_columns(estimates, *estimates)


def compute_operating_point_rows(
    frames: Sequence[LabeledPrediction], model_threshold: float | None
) -> Iterator[TableRow]:
    """Compute the rows of `operating_points.csv`.

    Args:
        frames: All frames, assessed or not.
        model_threshold: The threshold that they were scored with; None in a study, whose folds have their own.

    Yields:
        A row for the predictions as scored, then one per target sensitivity and specificity, and one for the highest
        Youden index. Nothing unless there are both positive and negative frames.
    """
    predictions = binarize_by_positive_classes(frames)
    scores, is_positive = predictions.scores, predictions.is_positive
    if scores is None or not predictions.has_roc_curve():
        return
    yield _compute_operating_point("as scored", model_threshold, predictions)
    positive_scores, negative_scores = scores[is_positive], scores[~is_positive]
    thresholds = {
        **{f"sensitivity {rate:.0%}": find_threshold_for_sensitivity(positive_scores, rate) for rate in _TARGET_RATES},
        **{f"specificity {rate:.0%}": find_threshold_for_specificity(negative_scores, rate) for rate in _TARGET_RATES},
        "highest Youden index": find_youden_threshold(is_positive, scores),
    }
    for target, threshold in thresholds.items():
        yield _compute_operating_point(
            target, threshold, predictions._replace(is_predicted_positive=scores >= threshold)
        )


def _compute_operating_point(target: str, threshold: float | None, predictions: BinaryPredictions) -> TableRow:
    estimates = estimate_binary_metrics(predictions._replace(scores=None))
    # The negative predictive value is the precision of the task with both classes swapped.
    swapped = BinaryPredictions(
        ~predictions.is_positive, ~predictions.is_predicted_positive, None, predictions.patients
    )
    return {
        "aim": target,
        "threshold": threshold,
        **_select_estimate_columns(estimates, "sensitivity", "specificity", "precision"),
        **get_estimate_columns("npv", estimate_binary_metrics(swapped)["precision"]),
    }


def _select_estimate_columns(estimates: Estimates, *metrics: str) -> TableRow:
    row: TableRow = {}
    for metric in metrics:
        row |= get_estimate_columns(metric, estimates[metric])
    return row
