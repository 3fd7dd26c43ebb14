"""Run five-fold studies of the default recipe, INT8, the CAM baseline, the paper's recipe and shuffled labels."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from ecam.csv_io import write_csv
from ecam.manifests.listing import read_rows
from ecam_training import train
from ecam_training.stats.metrics import METRIC_NAMES
from harness.measuring import create_argument_parser, print_table, run_benchmark, write_results

_StudyMetrics = dict[str, Any]
"""The pooled metrics of a study's metrics.json, with its `stress` and `comparisons` entries."""
_TRAINING_OPTIONS_BY_STUDY: dict[str, dict[str, Any]] = {
    **{f"ecam-{seed}": {"seed": seed} for seed in range(3)},
    "int8-0": {"int8": True},
    "cam-0": {"arch": "cam"},
    "paper-0": {"recipe": "paper"},
    "shuffled-0": {},
}
_MAIN_STUDY = "ecam-0"
_COMPARED_STUDIES = "int8-0", "cam-0", "paper-0"
_STRESS_KEYS_BY_COLUMN = {
    "labels changed": "labels_changed",
    "rejected": "refused",
    "sensitivity": "sensitivity",
    "specificity": "specificity",
}


def write_shuffled_manifest(manifest_path: Path, output_path: Path) -> Path:
    """Copy `manifest_path` to `output_path` with the labels permuted among the patients, and return `output_path`."""
    rows, _ = read_rows(manifest_path)
    labels = {row.patient: row.label for row in rows}
    permuted_labels = np.random.default_rng(0).permutation(list(labels.values())).tolist()
    shuffled_labels = dict(zip(labels, permuted_labels, strict=True))
    shuffled_rows = ((str(row.path.absolute()), shuffled_labels[row.patient], row.patient) for row in rows)
    write_csv(output_path, ("path", "label", "patient"), shuffled_rows)
    return output_path


def _run_study(name: str, options: argparse.Namespace) -> _StudyMetrics:
    manifest_path = options.data
    if name.startswith("shuffled"):
        manifest_path = write_shuffled_manifest(options.data, options.out / "shuffled.csv")
    compared_runs = [
        options.out / other for other in _COMPARED_STUDIES if name == _MAIN_STUDY and other in options.only
    ]
    study = train(
        manifest_path,
        options.out / name,
        compare=compared_runs,
        folds=5,
        positive=options.positive,
        notes=options.notes,
        **_TRAINING_OPTIONS_BY_STUDY[name],
    ).study
    assert study is not None
    return {**study.metrics["pooled"], "stress": study.metrics["stress"], "comparisons": study.metrics["comparisons"]}


def _print_metrics(results: dict[str, _StudyMetrics], seed_results: list[_StudyMetrics]) -> None:
    rows = [
        [name, *("{:.3f} ({:.2f} to {:.2f})".format(metrics[key], *metrics["intervals"][key]) for key in METRIC_NAMES)]
        for name, metrics in results.items()
    ]
    if seed_results:
        means = [np.mean([metrics[key] for metrics in seed_results]) for key in METRIC_NAMES]
        rows.append([f"ecam, mean of {len(seed_results)}", *(f"{mean:.3f}" for mean in means)])
    print_table(("study", *METRIC_NAMES), rows)


def _print_comparisons(results: dict[str, _StudyMetrics]) -> None:
    rows = [
        row
        for metrics in results.values()
        for comparison in metrics["comparisons"]
        for row in comparison["differences"]
    ]
    if rows:
        print_table(list(rows[0]), [list(row.values()) for row in rows])


def _print_stress_means(title: str, study_results: list[_StudyMetrics]) -> None:
    """Print each stress test's results, averaged over `study_results`."""
    table_rows = []
    for rows in zip(*(metrics["stress"] for metrics in study_results), strict=True):
        means = [float(np.mean([row[key] for row in rows])) for key in _STRESS_KEYS_BY_COLUMN.values()]
        table_rows.append([rows[0]["change"], *means])
    print_table((title, *_STRESS_KEYS_BY_COLUMN), table_rows)


def main(options: argparse.Namespace) -> None:
    """Run the studies that the parsed `options` select."""
    # The main study runs last, because it is compared with the others.
    results = {name: _run_study(name, options) for name in sorted(options.only, key=lambda name: name == _MAIN_STUDY)}
    seed_results = [metrics for name, metrics in results.items() if name.startswith("ecam")]
    _print_metrics(results, seed_results)
    _print_comparisons(results)
    if seed_results:
        _print_stress_means(f"stress, mean of {len(seed_results)}", seed_results)
    if "int8-0" in results:
        keys = "change", *_STRESS_KEYS_BY_COLUMN.values()
        print_table(
            ("stress, int8-0", *_STRESS_KEYS_BY_COLUMN),
            [[row[key] for key in keys] for row in results["int8-0"]["stress"]],
        )
    write_results(options.json, results)


if __name__ == "__main__":
    parser = create_argument_parser(__doc__, "study", model=False)
    parser.add_argument("data", type=Path, help="manifest with patient IDs")
    parser.add_argument("--positive", default="malignant", help="positive class (default: malignant)")
    parser.add_argument("--notes", default="", help="text for the model cards")
    parser.add_argument(
        "--out", type=Path, default=Path("runs/study"), help="directory for the runs (default: runs/study)"
    )
    parser.add_argument(
        "--only",
        nargs="+",
        choices=_TRAINING_OPTIONS_BY_STUDY,
        default=list(_TRAINING_OPTIONS_BY_STUDY),
        help="studies to run (default: all)",
    )
    run_benchmark(parser, main)
