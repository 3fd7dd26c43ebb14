"""Loading of a finished run's predictions for `--compare`, matched to the frames that are being evaluated."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from ecam.csv_io import unescape_csv_cell
from ecam.errors import EcamError
from ecam.manifests.rows import index_by_normalized_name, normalize_name
from ecam.manifests.spreadsheets import open_csv_sheet
from ecam.model.model_card import ModelCard
from ecam_training.data.dataset import Sample
from ecam_training.evaluation.labeled_predictions import LabeledPrediction

_REQUIRED_COLUMNS = {"path", "label", "fold", "predicted", "score"}


@dataclass(frozen=True)
class ComparedRun:
    """The results of a finished study or evaluation.

    Attributes:
        name: The name of its directory.
        model_description: Its architecture, backbone and recipe.
        cautions: Its chance warning, if any, and its cautions.
        thresholds: The threshold of each of its folds, by normalized fold name.
        frames: Its prediction for each sample, with the labels and patients of the current data.
    """

    name: str
    model_description: str
    cautions: list[str]
    thresholds: dict[str, float]
    frames: dict[Sample, LabeledPrediction]


def get_run_directory(run_path: Path) -> Path:
    """Return the directory of a run, given as `run_path` either that directory or a file in it."""
    return run_path.parent if run_path.is_file() else run_path


def read_compared_run(run_path: Path, samples: Sequence[Sample], card: ModelCard) -> ComparedRun:
    """Read a run's `metrics.json` and `predictions.csv`.

    Args:
        run_path: The run's directory, or a file in it.
        samples: The frames that are being evaluated.
        card: The card of the model that is being evaluated.

    Returns:
        The run, with a prediction for each of `samples`.

    Raises:
        EcamError: If either file is missing or invalid, or if the run has other frames, labels or positive classes.
    """
    directory = get_run_directory(run_path)
    try:
        metrics = json.loads((directory / "metrics.json").read_bytes())
        parser = _PredictionParser(directory, card, metrics["classes"], metrics["positive"])
        return ComparedRun(
            name=directory.resolve().name,
            model_description="{architecture} on {backbone}, {recipe} recipe".format(**metrics["model"]),
            cautions=list(filter(None, [metrics.get("chance_warning"), *metrics["cautions"]])),
            thresholds={normalize_name(name): fold["threshold"] for name, fold in metrics["folds"].items()},
            frames={sample: parser.parse_row(sample, row) for sample, row in _match_rows(directory, samples)},
        )
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise EcamError(
            f"{directory} has no valid metrics.json and predictions.csv; --compare must name the directory of a "
            "finished study or evaluation"
        ) from error


def _match_rows(directory: Path, samples: Sequence[Sample]) -> Iterator[tuple[Sample, dict[str, str]]]:
    """Pair each sample with its row by pixel digest or, for release 0.1, which stored no digest, by path."""
    rows = _read_prediction_rows(directory / "predictions.csv")
    has_digests = all("pixels" in row for row in rows)
    unmatched_rows: dict[str, list[dict[str, str]]] = defaultdict(list)
    for row in reversed(rows):
        unmatched_rows[row["pixels" if has_digests else "path"]].append(row)
    missing_names = []
    for sample in samples:
        if candidates := unmatched_rows[sample.pixels_id if has_digests else sample.name]:
            yield sample, candidates.pop()
        else:
            missing_names.append(sample.name)
    extra_names = [row["path"] for candidates in unmatched_rows.values() for row in candidates]
    if missing_names or extra_names:
        raise EcamError(
            f"{directory} scored other frames: {len(missing_names)} are missing and {len(extra_names)} are extra, such "
            f"as {[*missing_names, *extra_names][0]}; --compare needs the same frames, so run `ecam evaluate` with its "
            "model on this data"
        )


def _read_prediction_rows(path: Path) -> list[dict[str, str]]:
    """Read the rows, keyed by normalized column name. A spreadsheet may have saved the file in another dialect."""
    sheet_and_header = open_csv_sheet(path, None, _count_required_columns)
    if sheet_and_header is None:
        raise ValueError(f"{path} has no header")
    sheet, header = sheet_and_header
    columns = list(map(normalize_name, header.cells))
    rows = islice(sheet.read_rows(None), len(header.title_rows) + 1, None)
    return [dict(zip(columns, map(unescape_csv_cell, cells), strict=False)) for cells in rows if "".join(cells).strip()]


def _count_required_columns(cells: list[str]) -> int:
    return len(_REQUIRED_COLUMNS) if set(map(normalize_name, cells)) >= _REQUIRED_COLUMNS else 0


class _PredictionParser:
    """Converts another run's rows to the classes of `card`.

    If the two models have different classes, only positive versus negative is kept.
    """

    def __init__(
        self, directory: Path, card: ModelCard, other_classes: Sequence[str], other_positive_classes: Sequence[str]
    ) -> None:
        self._directory, self._card = directory, card
        self._other_positive_classes = set(map(normalize_name, other_positive_classes))
        self._class_names = index_by_normalized_name(card.classes)
        self._has_same_classes = self._class_names.keys() == set(map(normalize_name, other_classes))

    def parse_row(self, sample: Sample, row: dict[str, str]) -> LabeledPrediction:
        """Return the prediction in `row`, or raise `EcamError` if its ground truth differs from that of `sample`."""
        card = self._card
        label, other_label = self._class_names[normalize_name(sample.row.label)], normalize_name(row["label"])
        is_positive, is_other_positive = label in card.positive, other_label in self._other_positive_classes
        requires_same_label = self._has_same_classes or not card.has_negative_class
        if is_other_positive != is_positive or (requires_same_label and other_label != normalize_name(label)):
            raise EcamError(
                f"{self._directory} has other labels or other positive classes: it labels {sample.name} as "
                f"{row['label']}, which is {'positive' if is_other_positive else 'negative'} there"
            )
        predicted_label = normalize_name(row["predicted"])
        probability_cells = [row.get(normalize_name(f"p_{name}")) or "" for name in card.classes]
        has_probabilities = self._has_same_classes and all(probability_cells)
        return LabeledPrediction(
            group=sample.group,
            fold=normalize_name(row["fold"]),
            label=label,
            is_positive=is_positive,
            predicted_label=self._class_names[predicted_label] if predicted_label and self._has_same_classes else None,
            is_predicted_positive=predicted_label in self._other_positive_classes,
            score=_parse_decimal(row["score"]) if row["score"].strip() else None,
            probabilities=tuple(map(_parse_decimal, probability_cells)) if has_probabilities else (),
        )


def _parse_decimal(text: str) -> float:
    """Parse a number with a decimal point or a decimal comma."""
    return float(text.replace(",", "."))
