"""The out-of-fold frames of finished studies, each with the fold model that did not train on its patient."""

import argparse
import csv
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ecam import Classifier, read_image
from ecam.array_types import Pixels


class LabeledFrame(NamedTuple):
    """A frame's (H, W, 3) RGB `pixels`, its true `label` and its `patient` ID."""

    pixels: Pixels
    label: str
    patient: str


def add_study_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the positional arguments `data` and `studies` to `parser`."""
    parser.add_argument("data", type=Path, help="directory that contains the studies' manifest")
    parser.add_argument("studies", type=Path, nargs="+", help="run directories with folds, whose results are pooled")


def iterate_folds(options: argparse.Namespace) -> Iterator[tuple[Classifier, list[LabeledFrame]]]:
    """Iterate over every fold of every study.

    Args:
        options: Has the arguments of `add_study_arguments`.

    Yields:
        The fold's model, which is closed when the iteration continues, and its test frames.
    """
    for study_directory in options.studies:
        with (study_directory / "predictions.csv").open(newline="", encoding="utf-8") as file:
            rows = list(csv.DictReader(file))
        for fold in sorted({row["fold"] for row in rows}):
            with Classifier(study_directory / f"fold-{fold}.safetensors") as classifier:
                frames = [
                    LabeledFrame(read_image(options.data / row["path"]), row["label"], row["patient"])
                    for row in rows
                    if row["fold"] == fold
                ]
                yield classifier, frames
