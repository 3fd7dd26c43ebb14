"""An evaluation's CSV tables. docs/formats.md describes their columns."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ecam_training.evaluation.schema import EvaluationMetrics, TableRow
from ecam_training.evaluation.scoring import Evaluation

TABLE_NAMES = (
    "summary",
    "predictions",
    "folds",
    "patients",
    "classes",
    "subgroups",
    "operating_points",
    "comparison",
    "stress",
)
"""The stems of the CSV files."""
_PATIENT_COLUMNS = (
    *("patient", "label", "fold", "frames", "unassessed", "called_positive"),
    *("mean_score", "threshold", "predicted", "outcome"),
)
_STRESS_COLUMNS = "change", "frames", "labels_changed", "refused", "sensitivity", "specificity"


class Table(NamedTuple):
    """The content of one CSV file.

    Attributes:
        columns: The header.
        rows: Each has a value for every column. Other keys are not written.
    """

    columns: list[str]
    rows: list[TableRow]

    @classmethod
    def from_rows(cls, rows: Iterable[TableRow], default_columns: Sequence[str]) -> "Table":
        """Return a table of `rows` with the first row's keys as columns, or with `default_columns` if it is empty."""
        row_list = list(rows)
        return cls(list(row_list[0] if row_list else default_columns), row_list)


def build_tables(
    evaluation: Evaluation, metrics: EvaluationMetrics, subgroup_columns: Sequence[str]
) -> dict[str, Table]:
    """Build every table of a report.

    Args:
        evaluation: The per-frame results.
        metrics: Computed from `evaluation`.
        subgroup_columns: The columns that the frames were read with.

    Returns:
        A table for each of `TABLE_NAMES`. One that does not apply has no rows.
    """
    fold_columns = ["fold", *metrics["pooled"]["intervals"], "threshold", "threshold_positive_patients"]
    difference_rows = (row for comparison in metrics["comparisons"] for row in comparison["differences"])
    tables = [
        Table.from_rows(_create_summary_rows(metrics), ["level"]),
        Table.from_rows(_create_prediction_rows(evaluation, subgroup_columns), ["path"]),
        Table(fold_columns, [{"fold": name, **fold} for name, fold in metrics["folds"].items()]),
        Table(list(_PATIENT_COLUMNS), metrics["patients"]),
        Table.from_rows(metrics["by_class"], ["class"]),
        Table.from_rows(metrics["subgroups"], ["column", "group"]),
        Table.from_rows(metrics["operating_points"], ["aim", "threshold"]),
        Table.from_rows(difference_rows, ["run", "level", "metric"]),
        Table.from_rows(metrics["stress"], _STRESS_COLUMNS),
    ]
    return dict(zip(TABLE_NAMES, tables, strict=True))


def _create_summary_rows(metrics: EvaluationMetrics) -> Iterator[TableRow]:
    values_by_level = {"frames": metrics["pooled"]}
    if metrics["patients"]:
        values_by_level["patients"] = metrics["by_patient"]
    for level, values in values_by_level.items():
        for metric, interval in values["intervals"].items():
            lower, upper = interval or (None, None)
            yield {"level": level, "metric": metric, "value": values[metric], "low": lower, "high": upper}


def _create_prediction_rows(evaluation: Evaluation, subgroup_columns: Sequence[str]) -> Iterator[TableRow]:
    card = evaluation.card
    for frame in evaluation.frames:
        sample, probabilities = frame.sample, frame.probabilities or [None] * len(card.classes)
        yield {
            "path": sample.name,
            "patient": sample.row.patient,
            "label": frame.label,
            "fold": frame.fold,
            "predicted": frame.predicted_label,
            "score": frame.score,
            "reason": frame.reason,
            "peak": frame.peak,
            "area": frame.area,
            "distance": frame.distance,
            "outcome": frame.get_outcome(card),
            **{f"p_{name}": probability for name, probability in zip(card.classes, probabilities, strict=True)},
            "pixels": sample.pixels_id,
            **{f"by_{column}": value for column, value in zip(subgroup_columns, sample.row.subgroups, strict=True)},
        }
