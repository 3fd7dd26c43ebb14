"""Conversion of the command's options to `Classifier` arguments, shared by batch scoring, live scoring and reviews."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal, TypedDict

from ecam.imaging.geometry import Field
from ecam.inference.classifier import Classifier
from ecam.log import logger
from ecam.options import BoxLike, parse_boxes, parse_field, parse_number


class BackendOptions(TypedDict):
    """The keyword arguments of `Classifier` that select how the model runs."""

    backend: str
    device: str | None
    precision: str
    threads: int | None


class ClassifierOptions(BackendOptions):
    """The keyword arguments of `Classifier` that the scoring commands have options for."""

    threshold: float | None
    distance_limit: float | None
    field: Field | Literal["auto", "full"]
    exclude: tuple[tuple[int, int, int, int], ...]
    check_quality: bool


def parse_classifier_options(
    *,
    backend: str = "auto",
    device: str | None = None,
    precision: str = "auto",
    threads: int | None = None,
    threshold: float | None = None,
    distance_limit: float | None = None,
    field: str | Field = "auto",
    exclude: BoxLike | Iterable[BoxLike] = (),
    no_quality_check: bool = False,
) -> ClassifierOptions:
    """Normalize the command's options, so that equal settings have an equal `repr` however they were written.

    Args:
        backend: As for `Classifier`.
        device: As for `Classifier`.
        precision: As for `Classifier`.
        threads: As for `Classifier`.
        threshold: As for `Classifier`.
        distance_limit: As for `Classifier`.
        field: "auto", "full", a `Field`, or text of the form `[rectangle|round|octagon:]X,Y,W,H`.
        exclude: One box or several, each (x, y, width, height) in pixels or "X,Y,W,H".
        no_quality_check: The inverse of the classifier's `check_quality`.

    Returns:
        The keyword arguments for `Classifier`.

    Raises:
        EcamError: If a number, the field or a box is malformed.
    """
    # This dictionary's `repr` is hashed into the keys of finished files: keep its order and its value types.
    return {
        "backend": backend,
        "device": device,
        "precision": precision,
        "threads": parse_number("threads", threads, int),
        "threshold": parse_number("threshold", threshold, float),
        "distance_limit": parse_number("distance_limit", distance_limit, float),
        "field": parse_field(field),
        "exclude": parse_boxes(exclude),
        "check_quality": not no_quality_check,
    }


def open_classifier(model_path: Path, options: ClassifierOptions) -> Classifier:
    """Load `model_path` with `options`, warn if it was no better than chance, and return it for the caller to close."""
    classifier = Classifier(model_path, **options)
    if warning := classifier.card.training.chance_warning:
        logger.warning("%s", warning)
    return classifier
