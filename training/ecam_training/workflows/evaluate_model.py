"""`ecam evaluate`: evaluation of any model file on labeled data."""

import time
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path

from ecam.errors import EcamError
from ecam.inference.classifier import Classifier
from ecam.manifests.rows import LabelMapLike, ManifestOptions
from ecam.options import BoxLike, PathLike, parse_boxes, parse_number, parse_path, parse_paths
from ecam_training.data.dataset import count_samples_by_class, find_dataset_warnings, open_dataset
from ecam_training.evaluation.compared_run import read_compared_run
from ecam_training.evaluation.scoring import EvaluationFold, evaluate_folds, validate_labels
from ecam_training.reporting.report import Report, validate_report_paths, write_report

_OVERLAP_CAUTION = "Overlap with the model's training data was not checked. If there is any, these scores are inflated."


def evaluate(
    model: PathLike,
    data: PathLike | Iterable[PathLike],
    out: PathLike | None = None,
    *,
    by: str | Iterable[str] = (),
    compare: PathLike | Iterable[PathLike] = (),
    map: LabelMapLike = (),
    split: str = "auto",
    encoding: str | None = None,
    exclude: BoxLike | Iterable[BoxLike] = (),
    threshold: float | str | None = None,
    distance_limit: float | str | None = None,
    no_quality_check: bool = False,
    backend: str = "auto",
    device: str | None = None,
    precision: str = "auto",
    threads: int | str | None = None,
) -> Report:
    """Score a model on labeled data and write a report, as `ecam evaluate` does.

    Frames are scored by `ecam.Classifier`. Those that it rejects are counted, and excluded from the metrics. A number
    may also be given as a string.

    Args:
        model: A `.onnx`, `.engine` or `.safetensors` file, or a result of `train` or of an export.
        data: One or several CSV or xlsx manifests, review marks files, or directories of `class/patient/image`.
        out: The report's directory; by default, a new one under `runs/`. An earlier report in it is replaced.
        by: One or several manifest columns, for each of which the metrics are also reported per subgroup.
        compare: One or several reports, or their directories, on the same frames, for paired differences.
        map: Renames the data's labels: "LABEL=CLASS" strings or a mapping. An empty or None class excludes the label.
        split: `train`, `val`, `test` or `all`. `auto` selects the first of `test`, `val` and `train` that the data
            has, or all rows if it has no splits.
        encoding: The encoding of CSV manifests, such as `cp1250`; by default, it is detected.
        exclude: One or several boxes inside the field of view to ignore, as "X,Y,W,H" or a tuple, in pixels.
        threshold: The score at or above which a frame is positive, between 0 and 1; by default, the card's.
        distance_limit: The distance above which a frame is rejected as unfamiliar, or `inf` for no limit; by default,
            the card's.
        no_quality_check: If True, frames that are dark, blurred or unfamiliar are scored too.
        backend: `auto`, `tensorrt`, `onnxruntime`, `openvino` or `torch`.
        device: `cpu`, `cuda` or `cuda:N`; by default, the fastest.
        precision: `auto`, `fp32`, `fp16`, `bf16` or `int8`.
        threads: The number of CPU threads; by default, the backend's choice.

    Returns:
        The report, with its metrics and tables.

    Raises:
        EcamError: If an option, the model or the data is invalid, if a compared run has other frames or labels, or if
            `out` contains a training run or an input.
    """
    model_path, sources, compared_run_paths = parse_path(model), parse_paths(data), parse_paths(compare)
    manifest_options = ManifestOptions.from_options(encoding=encoding, subgroup_columns=by, label_map=map, split=split)
    output_directory = parse_path(out) if out else Path("runs") / time.strftime("evaluation-%Y%m%d-%H%M%S")
    if (output_directory / "run.json").exists():
        raise EcamError(
            f"{output_directory} contains a training run, whose report would be replaced; pass another --out"
        )
    validate_report_paths(output_directory, [model_path, *sources], compared_run_paths)
    with (
        Classifier(
            model_path,
            backend=backend,
            device=device,
            precision=precision,
            threads=parse_number("threads", threads, int),
            threshold=parse_number("threshold", threshold, float),
            check_quality=not no_quality_check,
            distance_limit=parse_number("distance_limit", distance_limit, float),
        ) as classifier,
        open_dataset(sources, parse_boxes(exclude), manifest_options) as samples,
    ):
        validate_labels(samples, classifier.card)
        compared_runs = [read_compared_run(path, samples, classifier.card) for path in compared_run_paths]
        split_sizes = {"test": count_samples_by_class(samples)}
        fold = EvaluationFold("all", samples, split_sizes, model_path, lambda: nullcontext(classifier))
        evaluation = evaluate_folds([fold], [_OVERLAP_CAUTION, *find_dataset_warnings(samples)])
        return write_report(evaluation, output_directory, sources, manifest_options.subgroup_columns, compared_runs)
