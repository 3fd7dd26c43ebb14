"""Formatting of an evaluation's metrics as text."""

from collections.abc import Iterator

from ecam_training.evaluation.schema import ComparisonSummary, EvaluationMetrics, MetricValues

COLUMN_TITLES = {
    "auc": "AUC",
    "f1": "F1",
    "npv": "NPV",
    "class_accuracy": "Class accuracy",
    "macro_f1": "Macro-F1",
    "macro_auc": "Macro-AUC",
    "labels_changed": "Labels changed",
    "refused": "Rejected",
}
"""The page's column title for each key. The title of any other key is the key itself, capitalized."""

_MIN_DECIMALS, _MAX_DECIMALS = 3, 8


def format_summary(metrics: EvaluationMetrics) -> str:
    """Return the lines that a command prints for `metrics`: any chance warning first, and the cautions last."""
    lines = [metrics["chance_warning"]] if metrics["chance_warning"] else []
    lines += _format_metric_lines(metrics["pooled"])
    rejected_count, frame_count = sum(metrics["unassessed"].values()), metrics["frames"]
    lines.append(
        f"{rejected_count} of {frame_count} frames could not be assessed ({rejected_count / frame_count:.1%}), "
        "and are excluded."
    )
    if values := metrics["with_unfamiliar"]:
        lines.append(f"{values['unfamiliar']} of them are unfamiliar to the model. With those included:")
        lines += _format_metric_lines(values)
    if metrics["patients"]:
        lines += ["By patient:", *_format_metric_lines(metrics["by_patient"])]
    for comparison in metrics["comparisons"]:
        lines += _format_comparison_lines(comparison)
    if perturbed_rows := metrics["stress"][1:]:
        worst_row = max(perturbed_rows, key=lambda row: row["labels_changed"])
        lines.append(
            f"Of the stress tests, {worst_row['change']} changes the most labels: {worst_row['labels_changed']:.1%}."
        )
    return "\n".join([*lines, *collect_cautions(metrics)])


def collect_cautions(metrics: EvaluationMetrics) -> list[str]:
    """Return the cautions in `metrics`, followed by those of each compared run, prefixed with its name."""
    compared_run_cautions = [
        f"Compared run {comparison['run']}: {caution}"
        for comparison in metrics["comparisons"]
        for caution in comparison["cautions"]
    ]
    return [*metrics["cautions"], *compared_run_cautions]


def format_score_and_threshold(score: float, threshold: float) -> tuple[str, str]:
    """Format `score` and `threshold` with three decimals, or with more if a lower score would look equal."""
    decimals = _MIN_DECIMALS
    if score < threshold:
        candidates = range(_MIN_DECIMALS, _MAX_DECIMALS + 1)
        decimals = next((count for count in candidates if f"{score:.{count}f}" != f"{threshold:.{count}f}"), decimals)
    return f"{score:.{decimals}f}", f"{threshold:.{decimals}f}"


def _format_metric_lines(values: MetricValues) -> Iterator[str]:
    for name, interval in values["intervals"].items():
        if interval:
            yield f"{name:14} {values[name]:.3f}  (95% interval {interval[0]:.3f} to {interval[1]:.3f})"
        else:
            yield f"{name:14} undefined"


def _format_comparison_lines(comparison: ComparisonSummary) -> Iterator[str]:
    yield f"This model minus {comparison['run']}, on the {comparison['frames']} frames that both assessed:"
    for row in comparison["differences"]:
        if row["level"] == "frames":
            interval_text = f"{row['difference_low']:+.3f} to {row['difference_high']:+.3f}"
            yield f"{row['metric']:14} {row['difference']:+.3f}  (95% interval {interval_text})"
