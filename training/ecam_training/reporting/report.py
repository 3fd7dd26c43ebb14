"""Writing of an evaluation's files: an offline HTML page, SVG plots, CSV tables and `metrics.json`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ecam.csv_io import write_csv
from ecam.file_io import validate_output_paths, write_bytes, write_json
from ecam.render.notebook import render_notebook_html
from ecam.render.pages import encode_data_url, render_legend_url, write_page
from ecam_training.evaluation.compared_run import ComparedRun, get_run_directory
from ecam_training.evaluation.comparison import Comparison
from ecam_training.evaluation.schema import EvaluationMetrics
from ecam_training.evaluation.scoring import Evaluation
from ecam_training.evaluation.summary import compute_evaluation_metrics
from ecam_training.reporting.formatting import (
    COLUMN_TITLES,
    collect_cautions,
    format_score_and_threshold,
    format_summary,
)
from ecam_training.reporting.gallery import Gallery
from ecam_training.reporting.plots import PLOT_NAMES, Plot, render_plots
from ecam_training.reporting.tables import TABLE_NAMES, Table, build_tables

if TYPE_CHECKING:
    import pandas

_PAGE_FILE_NAME = "report.html"
_METRICS_FILE_NAME = "metrics.json"
_NOTEBOOK_TABLE_NAMES = "summary", "comparison", "classes", "subgroups"


@dataclass(frozen=True)
class Report:
    """The result of `evaluate`, or of a training run's cross-validation or test split.

    A report is path-like, so it can be passed as `compare`. A notebook displays its main tables and its plots.

    Attributes:
        path: The `report.html` file. The CSV, SVG and JSON files are in the same directory.
        metrics: The content of `metrics.json`. For example, `metrics["pooled"]["auc"]` is the AUC over the assessed
            frames, and `metrics["pooled"]["intervals"]["auc"]` is its 95% confidence interval.
    """

    path: Path
    metrics: EvaluationMetrics = field(repr=False)
    _tables: dict[str, Table] = field(repr=False)
    _plots: dict[str, Plot] = field(repr=False)

    @cached_property
    def tables(self) -> dict[str, "pandas.DataFrame"]:
        """The CSV files as DataFrames, by file stem. A table that does not apply is empty.

        The keys are `summary`, `predictions`, `folds`, `patients`, `classes`, `subgroups`, `operating_points`,
        `comparison` and `stress`.
        """
        import pandas

        return {name: pandas.DataFrame(table.rows, columns=table.columns) for name, table in self._tables.items()}

    @property
    def summary(self) -> str:
        """The text that `ecam evaluate` prints: the main metrics, the cautions and the report's path."""
        return f"{format_summary(self.metrics)}\nThe report is {self.path}"

    def __fspath__(self) -> str:
        return str(self.path)

    def _repr_html_(self) -> str:
        warnings = filter(None, [self.metrics["chance_warning"], *collect_cautions(self.metrics)])
        text = "\n".join([*warnings, f"The report is {self.path}"])
        rows_by_table = {name: self._tables[name].rows for name in _NOTEBOOK_TABLE_NAMES}
        return render_notebook_html(text, rows_by_table, _encode_plot_urls(self._plots))


def validate_report_paths(directory: Path, input_paths: Iterable[Path], compared_run_paths: Iterable[Path]) -> None:
    """Check, before any frame is scored, that a report would overwrite none of its inputs.

    Args:
        directory: Where the report will be written.
        input_paths: The model and the data.
        compared_run_paths: The values of `--compare`.

    Raises:
        EcamError: If one of the report's files is an input, or if `directory` is that of a compared run.
    """
    file_names = _PAGE_FILE_NAME, _METRICS_FILE_NAME, *(f"{name}.csv" for name in TABLE_NAMES)
    compared_files = [get_run_directory(path) / _METRICS_FILE_NAME for path in compared_run_paths]
    validate_output_paths([directory / name for name in file_names], [*input_paths, *compared_files])


def write_report(
    evaluation: Evaluation,
    directory: Path,
    sources: Sequence[Path],
    subgroup_columns: Sequence[str],
    compared_runs: Sequence[ComparedRun],
) -> Report:
    """Compute an evaluation's metrics and write all of its files.

    Args:
        evaluation: The per-frame results. Its classifiers are opened again, for the example heatmaps.
        directory: Created if necessary. An earlier report in it is replaced.
        sources: The manifests and directories that the frames came from.
        subgroup_columns: The columns that the frames were read with.
        compared_runs: The runs to compute paired differences with.

    Returns:
        The report.
    """
    run_name = directory.resolve().name
    comparisons = [Comparison.from_evaluation(evaluation, run) for run in compared_runs]
    metrics = compute_evaluation_metrics(evaluation, sources, subgroup_columns, comparisons)
    tables = build_tables(evaluation, metrics, subgroup_columns)
    plots = render_plots(evaluation, run_name, comparisons)
    for name, (columns, rows) in tables.items():
        write_csv(directory / f"{name}.csv", columns, ([row[column] for column in columns] for row in rows))
    for name in PLOT_NAMES:
        if plot := plots.get(name):
            write_bytes(directory / f"{name}.svg", plot.svg)
        else:  # an earlier report's plot would be mistaken for this one's
            (directory / f"{name}.svg").unlink(missing_ok=True)
    write_json(directory / _METRICS_FILE_NAME, metrics)
    write_page(
        Path(__file__).with_name(_PAGE_FILE_NAME),
        directory / _PAGE_FILE_NAME,
        run_name=run_name,
        date=date.today().isoformat(),
        metrics=metrics,
        has_negative_class=evaluation.card.has_negative_class,
        cautions=collect_cautions(metrics),
        column_titles=COLUMN_TITLES,
        format_score_and_threshold=format_score_and_threshold,
        plot_urls=_encode_plot_urls(plots),
        legend_url=render_legend_url(),
        gallery=Gallery.from_evaluation(evaluation),
    )
    return Report(directory / _PAGE_FILE_NAME, metrics, tables, plots)


def _encode_plot_urls(plots: dict[str, Plot]) -> dict[str, str]:
    """Return each plot's data URL, by caption."""
    return {plot.caption: encode_data_url(plot.svg, "svg+xml") for plot in plots.values()}
