"""The model card: metadata that training, export and inference must agree on, stored as JSON with the model.

Field names are stored keys. docs/formats.md describes them.
"""

import json
import math
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Literal, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike

from ecam import limits
from ecam.array_types import ArrayT, Float64Array, Mask, Size
from ecam.errors import ModelError, summarize_error

CARD_FORMAT_VERSION = 2
"""Format 1 is the same, without `region_limit`, `familiarity` and `int8`."""
CARD_METADATA_KEY = "ecam.card"
"""The metadata key under which safetensors and ONNX files store the card."""
PREPROCESSING_ID = "field-crop/box-bilinear/mean-fill"
"""Identifies the algorithm of `ecam.imaging.preprocessing`. A card that names another one is rejected."""
MANUAL_THRESHOLD_BASIS = "no data: it was set by hand"
"""The `TrainingInfo.threshold_basis` of a threshold that the user gave."""

BatchShape = tuple[int, int, int, int]
"""Batch size, height, width and channel count."""
ClassCounts = dict[str, dict[str, int]]
"""Maps a class name to its count of `frames` and, if the data has patient IDs, of `patients`."""

_MIN_USEFUL_AUC = 0.65
_MAX_WORKING_HEIGHT = 2160
_MAX_CALIBRATION_MAGNITUDE = 1000


class _CardSection(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """An unknown field is an error, because ignoring a later release's field could change the scores."""


class StudyInfo(_CardSection, frozen=True):
    """Pooled metrics of a cross-validation. An undefined metric is None.

    Attributes:
        folds: The number of folds.
        intervals: The 95% confidence interval of each metric, by name.
    """

    folds: int
    sensitivity: float | None
    specificity: float | None
    accuracy: float | None
    precision: float | None
    f1: float | None
    auc: float | None
    intervals: dict[str, tuple[float, float] | None]


class TrainingInfo(_CardSection, frozen=True):
    """How the model was trained and how its threshold was selected."""

    cautions: tuple[str, ...] = ()
    study: StudyInfo | None = None
    recipe: str | None = None
    pretrained: bool | None = None
    started_from: str | None = None
    """SHA-256 of the user's backbone weights, or of the model that was fine-tuned."""
    seed: int | None = None
    steps: int | None = None
    best_step: int | None = None
    train: ClassCounts | None = None
    validation: ClassCounts | None = None
    target_sensitivity: float | None = None
    threshold_basis: str | None = None
    """A description of the data that the threshold is based on."""
    threshold_positive_patients: int | None = None
    validation_auc: float | None = None
    training_loss: tuple[tuple[int, float], ...] = ()
    """Pairs of a step and the mean loss since the previous pair."""
    validation_loss: tuple[tuple[int, float], ...] = ()

    @property
    def threshold_description(self) -> str:
        """`threshold_basis`, or its equivalent for a format 1 card, which does not store it."""
        if self.threshold_basis is None and self.target_sensitivity:
            return f"a sensitivity of {self.target_sensitivity:g} on validation frames"
        return self.threshold_basis or "the fraction of frames that are positive"

    @property
    def chance_warning(self) -> str | None:
        """The result of `format_chance_warning` for the study's AUC or, without a study, the validation AUC."""
        if self.study:
            return format_chance_warning(self.study.auc, self.study.intervals.get("auc"), "out of fold")
        return format_chance_warning(self.validation_auc, None, "on its validation frames")


def format_chance_warning(auc: float | None, interval: Sequence[float] | None, data_description: str) -> str | None:
    """Format the warning for a model that is not shown to be better than chance.

    Args:
        auc: The measured AUC, or None if it is undefined.
        interval: The lower and upper end of its 95% interval, if known.
        data_description: Where the AUC was measured, such as "out of fold".

    Returns:
        The warning if `auc` is below 0.65 or `interval` includes 0.5, otherwise None.
    """
    if auc is None or (auc >= _MIN_USEFUL_AUC and (interval is None or interval[0] > 0.5)):
        return None
    interval_text = " (95% interval {:.2f} to {:.2f})".format(*interval) if interval else ""
    finding = f"the AUC {data_description} is {auc:.2f}{interval_text}"
    return f"NO BETTER THAN CHANCE, as far as the data show: {finding}. Do not rely on this model."


class OodStatistics(_CardSection, frozen=True):
    """Feature statistics of the training frames, for `ecam.postprocessing.out_of_distribution`."""

    limit: float
    """The distance above which a frame is rejected as unfamiliar."""
    mean: tuple[float, ...] = msgspec.field(name="centre")
    """Shape (C,)."""
    whitening: tuple[tuple[float, ...], ...]
    """Shape (C, C)."""

    def __post_init__(self) -> None:
        if self.limit <= 0:
            raise ModelError(f"model card: `familiarity.limit` must be positive, got {self.limit}")
        if not self.mean or {len(self.whitening), *map(len, self.whitening)} != {len(self.mean)}:
            raise ModelError("model card: `familiarity.whitening` must be C x C for a `familiarity.centre` of length C")

    def __repr__(self) -> str:
        return f"OodStatistics(limit={self.limit}, channel_count={len(self.mean)})"


class ReferenceOutput(_CardSection, frozen=True):
    """Raw logits and an 8x8 sample of the heatmap for `ecam.model.parity.create_reference_frame`."""

    logits: tuple[float, ...]
    heatmap: tuple[float, ...]


class ScreenInfo(_CardSection, frozen=True):
    """The fixed screen size and field of view of a file exported with `--screen`."""

    size: Size
    outline: tuple[tuple[float, float], ...]
    excluded: tuple[tuple[int, int, int, int], ...]
    region: tuple[int, int, int, int]
    """The x, y, width and height of the part of the screen that the heatmap covers."""
    reasons: tuple[str, ...]
    """The name of each value of the `reason` output, from 0."""


class ExportInfo(_CardSection, frozen=True):
    """The options that an ONNX file was exported with.

    Attributes:
        precision: None in the card of a safetensors file.
        size: The fixed input size of `--size`, if any.
        float_input: Whether the input is float32 in NCHW layout, instead of uint8 in NHWC.
        screen: The fixed screen of `--screen`, if any.
    """

    precision: Literal["fp32", "fp16"] | None = None
    size: Size | None = None
    float_input: bool = False
    screen: ScreenInfo | None = None

    @property
    def is_standalone(self) -> bool:
        """Whether the file is for a host that runs it without ecam. `Classifier` cannot load such a file."""
        return bool(self.size or self.float_input or self.screen)


class EngineInfo(_CardSection, frozen=True):
    """How a TensorRT engine was built, and what can load it."""

    builder: Literal["tensorrt", "tensorrt_rtx"]
    version: str
    rtx_only: bool
    system: str
    targets: tuple[str, ...]
    profile: tuple[BatchShape, BatchShape, BatchShape]
    """The min, opt and max shapes of the network's input, after preprocessing."""
    fp16_convolutions: int
    source_sha256: str
    sha256: str
    gpu: str | None = None
    """The GPU model that a standard TensorRT engine was tuned on."""
    largest_screen: Size | None = None
    """None unless the engine contains the screen graph, which `Classifier` requires."""

    def __post_init__(self) -> None:
        if min(map(min, self.profile)) < 1:
            raise ModelError(f"model card: `engine.profile` must have positive dimensions, got {self.profile}")

    @property
    def min_size(self) -> Size:
        """The smallest working size in the profile."""
        _, height, width, _ = self.profile[0]
        return width, height

    @property
    def max_size(self) -> Size:
        """The largest working size in the profile."""
        _, height, width, _ = self.profile[-1]
        return width, height

    @property
    def max_batch_size(self) -> int:
        """The largest batch size in the profile."""
        return self.profile[-1][0]

    @property
    def size_range_text(self) -> str:
        """The profile's range for messages, such as "224x308 to 696x308"."""
        return "{}x{} to {}x{}".format(*self.min_size, *self.max_size)

    def supports_size(self, width: int, height: int) -> bool:
        """Return whether the profile includes a working size of `width` x `height`."""
        return self.min_size[0] <= width <= self.max_size[0] and self.min_size[1] <= height <= self.max_size[1]


class Calibration(NamedTuple):
    """Platt scaling: every logit is multiplied by `scale`, and `shift` is added to those of the positive classes."""

    scale: float = 1.0
    shift: float = 0.0

    def apply(self, logits: ArrayT, is_positive: ArrayT | Mask | float) -> ArrayT:
        """Calibrate raw logits.

        Args:
            logits: Raw logits of any shape.
            is_positive: 1 or True for the positive classes, in a shape that broadcasts to `logits`.

        Returns:
            The calibrated logits.
        """
        return self.scale * logits + self.shift * is_positive


class ModelCard(_CardSection, frozen=True, omit_defaults=False, dict=True):
    """A model's classes, preprocessing, calibration and provenance. It contains no patient ID and no path.

    Attributes:
        classes: The K class names, in the order of the logits.
        positive: The classes that count as a finding.
        architecture: `ecam` or `cam`.
        backbone: A timm model name.
        working_height: The height in pixels to which a field of view is resized; None for native scale.
        preparation: Must equal `PREPROCESSING_ID`.
        logit_scale: See `Calibration`.
        logit_shift: See `Calibration`.
        threshold: The score at or above which a frame is positive.
        notes: The user's free text.
        training: How the model was trained.
        reference: The outputs that `ecam check` compares with.
        export: The options of an ONNX export.
        engine: Only in the card of an engine.
        region_limit: The peak score at which a region makes a frame positive; None to score by the mean alone.
        familiarity: The statistics for out-of-distribution detection; None to disable it.
        int8: Whether the network is quantized.

    Raises:
        ModelError: If a value is out of range.
    """

    classes: tuple[str, ...]
    positive: tuple[str, ...]
    architecture: str
    backbone: str
    working_height: int | None
    preparation: str = PREPROCESSING_ID
    logit_scale: float = 1.0
    logit_shift: float = 0.0
    threshold: float = 0.5
    notes: str = ""
    training: TrainingInfo = TrainingInfo()
    reference: ReferenceOutput | None = None
    export: ExportInfo = ExportInfo()
    engine: EngineInfo | None = None
    region_limit: float | None = None
    familiarity: OodStatistics | None = None
    int8: bool = False

    def __post_init__(self) -> None:
        height, classes, max_magnitude = self.working_height, set(self.classes), _MAX_CALIBRATION_MAGNITUDE
        requirements = {
            "classes": (
                2 <= len(classes) == len(self.classes) <= limits.MAX_CLASSES,
                f"2 to {limits.MAX_CLASSES} distinct names",
            ),
            "positive": (
                set() < set(self.positive) <= classes and (self.has_negative_class or len(classes) > 2),
                "a non-empty subset of `classes`, and not both of two classes",
            ),
            "architecture": (self.architecture in ("ecam", "cam"), "'ecam' or 'cam'"),
            # With a prefix or a slash, timm would download or read whatever the name points to.
            "backbone": (bool(re.fullmatch(r"[\w.]+", self.backbone)), "a timm model name without a prefix or a path"),
            "working_height": (
                height is None or limits.MIN_SIDE_LENGTH <= height <= _MAX_WORKING_HEIGHT,
                f"null or from {limits.MIN_SIDE_LENGTH} to {_MAX_WORKING_HEIGHT}",
            ),
            "preparation": (self.preparation == PREPROCESSING_ID, repr(PREPROCESSING_ID)),
            "logit_scale": (0 < self.logit_scale <= max_magnitude, f"above 0 and at most {max_magnitude}"),
            "logit_shift": (abs(self.logit_shift) <= max_magnitude, f"from -{max_magnitude} to {max_magnitude}"),
            "threshold": (0 < self.threshold < 1, "between 0 and 1"),
            "region_limit": (self.region_limit is None or 0 < self.region_limit < 1, "null or between 0 and 1"),
        }
        for name, (is_valid, requirement) in requirements.items():
            if not is_valid:
                raise ModelError(f"model card: `{name}` must be {requirement}, got {getattr(self, name)!r:.80}")

    @property
    def precision(self) -> str:
        """The stored precision of the convolutions: `fp32`, `fp16` or `int8`."""
        return "int8" if self.int8 else self.export.precision or "fp32"

    @property
    def has_negative_class(self) -> bool:
        """False if every class is positive. The score is then the probability of the most likely class."""
        return len(self.positive) < len(self.classes)

    @property
    def calibration(self) -> Calibration:
        """`logit_scale` and `logit_shift`."""
        return Calibration(self.logit_scale, self.logit_shift)

    @property
    def distance_limit(self) -> float:
        """The distance above which a frame is unfamiliar; infinite for a model without `familiarity`."""
        return self.familiarity.limit if self.familiarity else math.inf

    @cached_property
    def positive_mask(self) -> Mask:
        """Shape (K,): True for the positive classes."""
        return np.array([name in self.positive for name in self.classes])

    @cached_property
    def region_logit_offset(self) -> float | None:
        """The log-odds subtracted from a region's peak, so that a peak at `region_limit` scores `threshold`."""
        if self.region_limit is None:
            return None
        return math.log(self.region_limit / (1 - self.region_limit) * (1 - self.threshold) / self.threshold)

    def compute_probabilities(self, logits: ArrayT, xp: ModuleType = np, *, logit_offset: float = 0.0) -> ArrayT:
        """Convert raw logits to calibrated class probabilities.

        Args:
            logits: Shape (..., K).
            xp: `numpy`, or `ecam.graph.ops` to append the computation to a graph.
            logit_offset: Subtracted from the calibrated logits of the positive classes.

        Returns:
            Probabilities of shape (..., K); float64 with NumPy.
        """
        calibration = Calibration(self.logit_scale, self.logit_shift - logit_offset)
        calibrated = calibration.apply(xp.asarray(logits, dtype=xp.float64), self.positive_mask)
        odds: ArrayT = xp.exp(calibrated - calibrated.max(axis=-1, keepdims=True))
        return odds / odds.sum(axis=-1, keepdims=True)

    def score(self, logits: ArrayLike) -> Float64Array:
        """Compute the calibrated score of raw logits, without the contribution of regions.

        Args:
            logits: Shape (..., K), such as `Prediction.logits`.

        Returns:
            Scores from 0 to 1, of shape (...).
        """
        return self.reduce_to_score(self.compute_probabilities(np.asarray(logits)))

    def reduce_to_score(self, probabilities: ArrayT, xp: ModuleType = np) -> ArrayT:
        """Reduce class probabilities to a score.

        Args:
            probabilities: Shape (..., K).
            xp: `numpy` or `ecam.graph.ops`.

        Returns:
            Shape (...): the sum over the positive classes or, without a negative class, the maximum.
        """
        if self.has_negative_class:
            return (probabilities * self.positive_mask).sum(axis=-1)
        score: ArrayT = xp.amax(probabilities, axis=-1)
        return score

    def select_label(self, probabilities: Float64Array, threshold: float) -> str:
        """Select a frame's or a patient's label.

        Args:
            probabilities: Shape (K,).
            threshold: The score at or above which the label is a positive class.

        Returns:
            The most likely positive class if the score reaches `threshold`, otherwise the most likely negative class.
        """
        is_positive = not self.has_negative_class or probabilities[self.positive_mask].sum() >= threshold
        return self.classes[int(np.where(self.positive_mask == is_positive, probabilities, -1).argmax())]

    def with_threshold(self, threshold: float) -> "ModelCard":
        """Return a copy with another `threshold`. `region_limit` moves with it, so that no score changes."""
        if self.region_logit_offset is None:
            return replace(self, threshold=threshold)
        odds = threshold / (1 - threshold) * math.exp(self.region_logit_offset)
        return replace(self, threshold=threshold, region_limit=odds / (1 + odds))

    def validate_runtime_compatible(self, path: Path) -> None:
        """Check that `Classifier` can run the model.

        Args:
            path: The model file, for the error message.

        Raises:
            ModelError: If the file was exported for a host that runs it without ecam.
        """
        if self.export.is_standalone:
            raise ModelError(
                f"{path} was exported for another host; export it without --screen, --size and --float-input"
            )

    def to_json(self) -> str:
        """Serialize the card at the current format version."""
        fields = msgspec.to_builtins(self, enc_hook=np.generic.item)
        return json.dumps({"format": CARD_FORMAT_VERSION, **fields}, allow_nan=False)

    @classmethod
    def from_json(cls, text: str | bytes | None, path: Path) -> "ModelCard":
        """Parse and validate a card of any released format version.

        Args:
            text: The JSON text, or None if the model file has no card.
            path: The file that `text` came from, for error messages.

        Returns:
            The card.

        Raises:
            ModelError: If the card is missing, too large, invalid, or from a later release.
        """
        if text is None:
            raise ModelError(f"{path} has no ecam model card; create the file with `ecam train` or `ecam export`")
        if len(text) > limits.MAX_CARD_BYTES:
            raise ModelError(f"{path}: the model card exceeds the limit of {limits.MAX_CARD_BYTES:,} bytes")
        try:
            # msgspec's own decoder rejects lone surrogates, which `notes` has if its text was not valid UTF-8.
            fields = msgspec.convert(json.loads(text, parse_float=_parse_float, parse_constant=_parse_float), dict)
            if (version := fields.pop("format", None)) not in range(1, CARD_FORMAT_VERSION + 1):
                raise ModelError(
                    f"model card: `format` must be from 1 to {CARD_FORMAT_VERSION}, got {version!r:.80}; upgrade ecam"
                )
            for name in ("reference", "engine"):  # releases up to 0.2.0 stored an absent section as an empty object
                if fields.get(name) == {}:
                    del fields[name]
            return msgspec.convert(fields, cls)
        except ModelError as error:
            raise ModelError(f"{path}: {error}") from None
        except (ValueError, RecursionError) as error:
            raise ModelError(
                f"{path}: model card: {summarize_error(error)}; copy the file again, or upgrade ecam"
            ) from error


def _parse_float(text: str) -> float:
    """Parse a JSON number, and reject the NaN and infinity that the `json` module would accept."""
    if not math.isfinite(value := float(text)):
        raise ValueError(f"numbers must be finite, got {text:.80}")
    return value


def get_engine_card_path(engine_path: Path) -> Path:
    """Return the path of an engine's card. It is a separate file, so that NVIDIA's tools can load the engine."""
    return engine_path.with_name(engine_path.name + ".json")


def validate_model_file(path: Path) -> None:
    """Check a model file before it is read.

    Args:
        path: A safetensors, ONNX or engine file.

    Raises:
        ModelError: If the file does not exist or exceeds the size limit.
    """
    if not path.is_file():
        raise ModelError(f"there is no model file at {path}; check the path")
    if path.stat().st_size > limits.MAX_MODEL_BYTES:
        raise ModelError(f"{path} exceeds the limit of {limits.MAX_MODEL_BYTES:,} bytes for a model")
