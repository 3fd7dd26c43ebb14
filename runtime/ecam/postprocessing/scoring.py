"""Conversion of a frame's logit maps to its class probabilities, its score and per-class heatmaps.

A small lesion barely changes a mean over the whole field of view, so the maps are also averaged in local windows. The
frame's probabilities come from the mean over the tissue, or from the highest-scoring window if that scores higher after
the card's `region_logit_offset`. Inference, training and `--screen` graphs all call these functions.
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from types import ModuleType
from typing import Generic, NamedTuple

import numpy as np
from PIL import Image

from ecam.array_types import ArrayT, Float32Array, Float64Array, IndexArray
from ecam.errors import EcamError
from ecam.imaging.geometry import CropGeometry
from ecam.model.model_card import Calibration, ModelCard
from ecam.model.tensor_names import prepend_zero_logit

SAMPLE_STRIDE = 16
"""The distance between window centers, in pixels at the working size."""
_WINDOW_RADIUS = 3  # samples on each side of the center, which gives a window of 112x112 pixels


def subsample_maps(maps: ArrayT) -> ArrayT:
    """Return the values of (N, C, h, w) `maps` at the window centers, with shape (N, C, rows, columns)."""
    return maps[:, :, SAMPLE_STRIDE // 2 :: SAMPLE_STRIDE, SAMPLE_STRIDE // 2 :: SAMPLE_STRIDE]


def get_sample_positions(side_length: int) -> range:
    """Return the pixel coordinates of the window centers along an axis of `side_length` pixels."""
    return range(SAMPLE_STRIDE // 2, side_length, SAMPLE_STRIDE)


class _BoxKernel(NamedTuple):
    """Each sample's neighbors along one axis and their weights, both of shape (window length, sample count)."""

    indices: IndexArray
    weights: Float32Array


def _create_box_kernel(sample_count: int) -> _BoxKernel:
    """Create a box filter in which neighbors beyond either end have zero weight."""
    neighbors = np.arange(-_WINDOW_RADIUS, _WINDOW_RADIUS + 1)[:, None] + np.arange(sample_count)
    indices = neighbors.clip(0, sample_count - 1)
    return _BoxKernel(indices, np.asarray((neighbors == indices) / len(neighbors), np.float32))


class LocalMeanFilter:
    """A separable box filter over the subsampled logit maps of one field of view.

    Args:
        geometry: The geometry that the frames are preprocessed with.

    Attributes:
        tissue: Shape (rows, columns): True for the window centers that lie on tissue.
    """

    def __init__(self, geometry: CropGeometry) -> None:
        self.tissue = np.array(subsample_maps(geometry.mask[None, None])[0, 0])
        self._tissue_weights = self.tissue.astype(np.float32)
        self._vertical, self._horizontal = map(_create_box_kernel, self.tissue.shape)

    def __call__(self, samples: ArrayT, mean_logits: ArrayT, xp: ModuleType = np) -> ArrayT:
        """Average one frame's logit maps in each window.

        A sample outside the tissue counts as the frame's mean, so a thin strip at the field's edge cannot be a peak.

        Args:
            samples: Shape (K - 1, rows, columns), from `subsample_maps`.
            mean_logits: Shape (K - 1,): the maps' means over the tissue.
            xp: `numpy` or `ecam.graph.ops`.

        Returns:
            Raw logits of shape (rows * columns, K), in row-major order.
        """
        mean = mean_logits[:, None, None]
        deviation = (samples - mean) * self._tissue_weights
        # Gathers and sums, because TensorRT-RTX lacks an FP32 matrix product on some GPUs.
        deviation = (deviation[:, self._vertical.indices] * self._vertical.weights[:, :, None]).sum(axis=1)
        deviation = (deviation[:, :, self._horizontal.indices] * self._horizontal.weights).sum(axis=2)
        local_means = deviation * self._tissue_weights + mean
        local_logits = prepend_zero_logit(local_means.reshape(-1, self.tissue.size).T, xp)
        column_major: ArrayT = xp.asfortranarray(local_logits)  # NumPy reduces a short, contiguous axis slowly
        return column_major


@lru_cache(maxsize=8)
def get_local_mean_filter(geometry: CropGeometry) -> LocalMeanFilter:
    """Return the cached filter for `geometry`."""
    return LocalMeanFilter(geometry)


def combine_mean_and_peak(
    card: ModelCard, mean_logits: ArrayT, peak_logits: ArrayT, logit_offset: float | None, xp: ModuleType = np
) -> ArrayT:
    """Select each frame's class probabilities from its mean or from its highest-scoring window.

    Args:
        card: Provides the calibration and the positive classes.
        mean_logits: Shape (N, K): raw logits averaged over the tissue.
        peak_logits: Shape (N, K): raw logits of the highest-scoring window.
        logit_offset: Subtracted from the window's positive logits. None to use the mean alone.
        xp: `numpy` or `ecam.graph.ops`.

    Returns:
        Shape (N, K): whichever probabilities give the higher score.
    """
    mean = card.compute_probabilities(mean_logits, xp)
    if logit_offset is None:
        return mean
    peak = card.compute_probabilities(peak_logits, xp, logit_offset=logit_offset)
    is_peak_higher = card.reduce_to_score(peak, xp) > card.reduce_to_score(mean, xp)
    probabilities: ArrayT = xp.where(is_peak_higher[:, None], peak, mean)
    return probabilities


@dataclass(frozen=True)
class PooledMaps(Generic[ArrayT]):
    """The result of `pool_logit_maps`.

    Attributes:
        probabilities: Shape (1, K): the frame's calibrated class probabilities.
        peak_logits: Shape (1, K): raw logits of the highest-scoring window.
        local_scores: Shape (rows * columns,): each window's calibrated score.
    """

    probabilities: ArrayT
    peak_logits: ArrayT
    local_scores: ArrayT


def pool_logit_maps(
    card: ModelCard, logits: ArrayT, samples: ArrayT, geometry: CropGeometry, xp: ModuleType = np
) -> PooledMaps[ArrayT]:
    """Pool one frame's logit maps into class probabilities.

    Args:
        card: Provides the calibration, the positive classes and the region limit.
        logits: Shape (K,): the maps' means over the tissue, of which the first is 0.
        samples: Shape (K - 1, rows, columns), from `subsample_maps`.
        geometry: The geometry that the frame was preprocessed with.
        xp: `numpy` or `ecam.graph.ops`.

    Returns:
        The probabilities, and the intermediate results that regions and training use.
    """
    local_logits = get_local_mean_filter(geometry)(samples, logits[1:], xp)
    local_probabilities = card.compute_probabilities(local_logits, xp)
    if card.has_negative_class:
        local_scores = card.reduce_to_score(local_probabilities, xp)
    else:
        local_scores = local_probabilities[:, xp.argmax(logits, axis=0)]
    peak_logits = local_logits[xp.argmax(local_scores, axis=0)][None]
    probabilities = combine_mean_and_peak(card, logits[None], peak_logits, card.region_logit_offset, xp)
    return PooledMaps(probabilities, peak_logits, local_scores)


class FrameScore(NamedTuple):
    """The result of `compute_frame_score`.

    Attributes:
        probabilities: Shape (K,): calibrated class probabilities.
        score: From 0 to 1.
        local_scores: Shape (rows, columns): each window's score.
    """

    probabilities: Float64Array
    score: float
    local_scores: Float64Array


def compute_frame_score(card: ModelCard, logits: np.ndarray, samples: np.ndarray, geometry: CropGeometry) -> FrameScore:
    """Score one frame on the CPU. The arguments are those of `pool_logit_maps`."""
    pooled = pool_logit_maps(card, logits, samples, geometry)
    probabilities = pooled.probabilities[0]
    score = min(1.0, float(card.reduce_to_score(probabilities)))
    return FrameScore(probabilities, score, pooled.local_scores.reshape(samples.shape[1:]))


def compute_top_class_heatmap(maps: ArrayT, logits: ArrayT, calibration: Calibration, xp: ModuleType = np) -> ArrayT:
    """Compute the heatmap of a model that has no negative class.

    Args:
        maps: Shape (N, K - 1, h, w): raw logit maps, relative to the first class.
        logits: Shape (N, K - 1): their means over the tissue.
        calibration: The card's.
        xp: `numpy`, `torch` or `ecam.graph.ops`.

    Returns:
        Shape (N, h, w): each pixel's probability of its frame's most likely class.
    """
    maps, logits = prepend_zero_logit(maps, xp), prepend_zero_logit(logits, xp)
    is_top_class = logits >= xp.amax(logits, axis=1)[:, None]
    odds = xp.exp(calibration.apply(maps - xp.amax(maps, axis=1)[:, None], is_positive=False))
    heatmap: ArrayT = xp.amax(odds * is_top_class[:, :, None, None], axis=1) / odds.sum(axis=1)
    return heatmap


@dataclass(frozen=True, eq=False)
class ClassLogitMaps:
    """One frame's logit maps, kept so that per-class heatmaps can be computed on demand.

    Attributes:
        card: The model's card.
        geometry: The geometry that the frame was preprocessed with.
        maps: Shape (K - 1, h, w) from a CPU backend; the result of `subsample_maps` from a GPU backend.
    """

    card: ModelCard
    geometry: CropGeometry
    maps: Float32Array

    def __getstate__(self) -> dict[str, object]:
        # `replace` drops the geometry's cached properties, which are large and may refer to an unpicklable module.
        return vars(self) | {"geometry": replace(self.geometry)}

    def compute_heatmap(self, class_name: str) -> Float32Array:
        """Compute each pixel's probability of one class.

        Args:
            class_name: One of the card's classes.

        Returns:
            Shape (h, w), with 0 outside the tissue.

        Raises:
            EcamError: If the model has no such class.
        """
        classes = self.card.classes
        if class_name not in classes:
            raise EcamError(f"class name must be one of {', '.join(classes)}, got {class_name!r}")
        logits = np.moveaxis(prepend_zero_logit(self.maps[None])[0], 0, -1)
        heatmap = self.card.compute_probabilities(logits)[..., classes.index(class_name)].astype(np.float32)
        if heatmap.shape != self.geometry.mask.shape:
            width, height = self.geometry.size
            source_box = 0, 0, width / SAMPLE_STRIDE, height / SAMPLE_STRIDE
            coarse_image = Image.fromarray(np.pad(heatmap, (0, 1), "edge"))
            heatmap = np.asarray(coarse_image.resize((width, height), Image.Resampling.BILINEAR, source_box))
        return np.asarray(heatmap * self.geometry.mask)
