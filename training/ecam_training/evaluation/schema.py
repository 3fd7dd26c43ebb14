"""The structure of `metrics.json`. Every key is stored, and later runs read some of them back for `--compare`."""

from typing import Any, TypedDict

TableRow = dict[str, Any]
"""A JSON object that is also a CSV row. Its keys depend on the model's classes and on the options."""
MetricValues = dict[str, Any]
"""Maps each metric's name to its value, and `intervals` to a dictionary of their 95% intervals. None if undefined."""


class ModelSummary(TypedDict):
    """The evaluated model, from its card."""

    architecture: str
    backbone: str
    recipe: str | None


class DataSummary(TypedDict):
    """The names of the manifests or directories, and a digest of the pixels and annotations."""

    sources: list[str]
    sha256: str


class ComparisonSummary(TypedDict):
    """A comparison with another run, on the number of `frames` that both assessed."""

    run: str
    model: str
    cautions: list[str]
    frames: int
    differences: list[TableRow]


class MaskSummary(TypedDict):
    """The pointing game's hit rate and the mean pixel average precision, over the frames with a lesion mask."""

    frames: int
    pointing: float
    average_precision: float


class OcclusionSummary(TypedDict):
    """The mean score drop when the `hottest` fraction (`share`) is occluded, and when that shape is `elsewhere`."""

    frames: int
    share: float
    hottest: float
    elsewhere: float


class HeatmapSummary(TypedDict, total=False):
    """The heatmap metrics. A key is absent if no frame qualifies for it."""

    masks: MaskSummary
    removal: OcclusionSummary


class EvaluationMetrics(TypedDict):
    """The content of `metrics.json`. Metrics are fractions from 0 to 1, over the assessed frames unless noted.

    Attributes:
        format: The version of this structure.
        version: The version of ecam that wrote it.
        chance_warning: The warning for a model that is not shown to be better than chance, or None.
        model: The architecture, backbone and recipe.
        data: The sources and their digest.
        backend: The backend, device and precision that scored the frames.
        classes: The class names, in the order of the logits.
        positive: The positive classes.
        cautions: Reasons why the metrics may be inflated.
        frames: The number of frames, assessed or not.
        unassessed: The number of rejected frames for each "LABEL, REASON".
        sensitivity_of_all_frames: The sensitivity if rejected frames count as false negatives.
        pooled: The metrics over the frames of all folds.
        with_unfamiliar: `pooled` with the unfamiliar frames included, and their count as `unfamiliar`. None if no
            frame is unfamiliar.
        folds: Each fold's metrics, with its `model`, `sha256`, split `sizes`, `threshold`, `threshold_basis` and
            `threshold_positive_patients`. Without cross-validation there is one entry.
        fold_mean: The unweighted mean of each metric over the folds in which it is defined.
        confusion: Frame counts: a row per true class, a column per predicted class, and a last column for rejections.
        patients: A row per patient and label; empty without patient IDs.
        by_patient: The metrics over `patients`.
        by_class: The rows of `classes.csv`.
        subgroups: The rows of `subgroups.csv`.
        operating_points: The rows of `operating_points.csv`.
        comparisons: An entry per compared run.
        stress: The rows of `stress.csv`.
        heatmaps: The heatmap metrics.
    """

    format: int
    version: str
    chance_warning: str | None
    model: ModelSummary
    data: DataSummary
    backend: str
    classes: tuple[str, ...]
    positive: tuple[str, ...]
    cautions: list[str]
    frames: int
    unassessed: dict[str, int]
    sensitivity_of_all_frames: float | None
    pooled: MetricValues
    with_unfamiliar: MetricValues | None
    folds: dict[str, MetricValues]
    fold_mean: dict[str, float | None]
    confusion: list[list[int]]
    patients: list[TableRow]
    by_patient: MetricValues
    by_class: list[TableRow]
    subgroups: list[TableRow]
    operating_points: list[TableRow]
    comparisons: list[ComparisonSummary]
    stress: list[TableRow]
    heatmaps: HeatmapSummary
