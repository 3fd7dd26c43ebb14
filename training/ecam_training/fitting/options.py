"""The user's options for a training run."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ecam.errors import EcamError
from ecam.options import convert_to_list, parse_boxes, parse_number
from ecam_training.fitting.recipes import RECIPES

_NUMERIC_OPTION_TYPES = {"seed": int, "folds": int, "steps": int, "sensitivity": float}


@dataclass(frozen=True)
class TrainingOptions:
    """The options of `ecam train`. The attribute names are the command's option names and the keys of `run.json`.

    Attributes:
        positive: The names of the positive classes. If empty, they are inferred from the class names.
        seed: Seeds the splits, the initialization and the augmentation; from 0 to 2^32 - 1.
        folds: The number of cross-validation folds, or None for no cross-validation.
        arch: "ecam", or "cam" for the paper's baseline.
        recipe: A key of `RECIPES`.
        backbone: A timm name or a checkpoint; see `ecam_training.model.checkpoints.find_checkpoint`.
        init: The path of an ecam model to fine-tune.
        pretrained: False for random backbone weights.
        height: The working height in pixels, "native" for no scaling, or "auto" to select it from the data.
        steps: The number of training steps, or None for the recipe's.
        sensitivity: The target sensitivity on the validation frames, or None for the default threshold.
        exclude: The x, y, width and height of areas to remove from every field of view, in frame pixels.
        notes: Free text for the model card.
        int8: Whether to quantize the trained network.

    Raises:
        EcamError: If any value is out of range.
    """

    positive: tuple[str, ...] = ()
    seed: int = 0
    folds: int | None = None
    arch: str = "ecam"
    recipe: str = "default"
    backbone: str = "mobilenetv4_conv_small.e2400_r224_in1k"
    init: str | None = None
    pretrained: bool = True
    height: int | Literal["auto", "native"] = "auto"
    steps: int | None = None
    sensitivity: float | None = None
    exclude: tuple[tuple[int, int, int, int], ...] = ()
    notes: str = ""
    int8: bool = False

    def __post_init__(self) -> None:
        requirements = {
            "seed": (0 <= self.seed < 2**32, "from 0 to 2^32 - 1"),
            "folds": (self.folds is None or self.folds >= 2, "at least 2"),
            "arch": (self.arch in ("ecam", "cam"), "ecam or cam"),
            "recipe": (self.recipe in RECIPES, " or ".join(RECIPES)),
            "steps": (self.steps is None or self.steps >= (0 if self.init else 1), "at least 1 (or 0 with --init)"),
            "sensitivity": (self.sensitivity is None or 0 < self.sensitivity <= 1, "above 0 and at most 1"),
            "height": (self.height in ("auto", "native", *range(32, 2161)), "auto, native, or from 32 to 2160"),
        }
        messages = [
            f"--{name} must be {requirement}, got {getattr(self, name)!r}"
            for name, (is_valid, requirement) in requirements.items()
            if not is_valid
        ]
        if self.init and not self.pretrained:
            messages.append("--init provides the weights, so omit --no-pretrained")
        if messages:
            raise EcamError("; ".join(messages))

    @classmethod
    def from_options(cls, options: Mapping[str, object]) -> "TrainingOptions":
        """Parse options from the command line or from Python.

        Args:
            options: Strings or Python values by attribute name, and optionally `no_pretrained`. None selects the
                default.

        Returns:
            The validated options.

        Raises:
            EcamError: If a value is invalid.
        """
        values = {name: value for name, value in options.items() if value is not None}
        if values.pop("no_pretrained", False):
            values["pretrained"] = False
        return cls(**{name: _parse_option(name, value) for name, value in values.items()})


def _parse_option(name: str, value: Any) -> Any:
    """Convert an unvalidated value to the type of the attribute `name`."""
    if name in _NUMERIC_OPTION_TYPES:
        return parse_number(name, value, _NUMERIC_OPTION_TYPES[name])
    if name == "positive":
        return tuple(map(str, convert_to_list(value)))
    if name == "exclude":
        return parse_boxes(value)
    if name == "height":
        return int(value) if str(value).isdecimal() else value
    if name in ("pretrained", "int8"):
        return bool(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)
