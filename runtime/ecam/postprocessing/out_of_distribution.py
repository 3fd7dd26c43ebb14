"""Out-of-distribution detection: the distance of a frame's texture features from those of the training frames.

The CPU pipeline, the screen graph and training all call these functions. `xp` is `numpy`, `torch` or `ecam.graph.ops`,
so they use only operations that all three provide.
"""

from functools import lru_cache
from types import ModuleType
from typing import NamedTuple

import numpy as np

from ecam.array_types import Array, ArrayT, IndexArray
from ecam.imaging.geometry import CropGeometry
from ecam.imaging.resize import compute_nearest_indices
from ecam.model.model_card import ModelCard
from ecam.model.tensor_names import TEXTURE_CELL_SIZE, count_texture_cells

CELLS_PER_HALF = 96
"""The number of texture cells that are sampled from each of the upper and lower halves of the tissue."""
_MARGIN_PIXELS = 8  # how far the receptive field of a cell's features extends beyond the cell


class FeatureStatistics(NamedTuple):
    """The distribution of the training frames' pooled features, as arrays of the library that computes the distance.

    Attributes:
        mean: Shape (C,).
        whitening: Shape (C, C): transforms the centered features to unit covariance.
    """

    mean: Array
    whitening: Array

    @classmethod
    def from_card(cls, card: ModelCard) -> "FeatureStatistics | None":
        """Return the statistics in `card` as float32 NumPy arrays, or None if it has no `familiarity`."""
        if card.familiarity is None:
            return None
        return cls(np.array(card.familiarity.mean, np.float32), np.array(card.familiarity.whitening, np.float32))


def pool_texture_features(texture: ArrayT, cell_indices: Array, xp: ModuleType = np) -> ArrayT:
    """Pool each feature to the highest value that it reaches in both halves of the tissue.

    A single specular highlight lies in only one half, so it does not affect the result.

    Args:
        texture: Shape (N, cell count, C): the network's `texture` output.
        cell_indices: Shape (2, `CELLS_PER_HALF`), from `select_tissue_cells`.
        xp: `numpy`, `torch` or `ecam.graph.ops`.

    Returns:
        Shape (N, C).
    """
    features: ArrayT = xp.amin(xp.amax(texture[:, cell_indices], axis=2), axis=1)
    return features


def compute_ood_distance(features: ArrayT, statistics: FeatureStatistics, xp: ModuleType = np) -> ArrayT:
    """Compute the Mahalanobis distance from the training frames, divided by the square root of C.

    Args:
        features: Shape (N, C), from `pool_texture_features`.
        statistics: The training frames' distribution.
        xp: `numpy`, `torch` or `ecam.graph.ops`.

    Returns:
        Shape (N,). The training frames have a distance of about 1.
    """
    # A product and a sum, because a matrix multiplication on a GPU may run in reduced precision.
    whitened = ((features - statistics.mean)[:, None] * statistics.whitening).sum(axis=2)
    distances: ArrayT = xp.sqrt((whitened * whitened).mean(axis=1))
    return distances


@lru_cache(maxsize=8)
def select_tissue_cells(geometry: CropGeometry) -> IndexArray:
    """Select the texture cells whose receptive field lies entirely on tissue.

    If the field of view is too narrow to contain such a cell, those with the most tissue are selected.

    Args:
        geometry: The geometry that frames are preprocessed with.

    Returns:
        Shape (2, `CELLS_PER_HALF`): row-major cell indices for the upper and the lower half of the tissue. Cells are
        repeated or skipped to reach that count. The array is cached, and must not be modified.
    """
    width, height = geometry.size
    block_size = _MARGIN_PIXELS
    blocks_per_cell = TEXTURE_CELL_SIZE // block_size
    row_count, column_count = (count_texture_cells(length) * blocks_per_cell + 2 for length in (height, width))
    padded_mask = np.pad(geometry.mask, (_MARGIN_PIXELS, TEXTURE_CELL_SIZE))
    padded_mask = padded_mask[: row_count * block_size, : column_count * block_size]
    row_mask = padded_mask.reshape(row_count, block_size, -1).all(axis=1)
    block_mask = row_mask.reshape(row_count, column_count, block_size).all(axis=2)
    windows = np.lib.stride_tricks.sliding_window_view(block_mask, (blocks_per_cell + 2, blocks_per_cell + 2))
    tissue_block_counts = windows[::blocks_per_cell, ::blocks_per_cell].sum(axis=(2, 3))
    cell_indices = np.flatnonzero(tissue_block_counts == tissue_block_counts.max())
    return np.reshape(cell_indices[compute_nearest_indices(len(cell_indices), 2 * CELLS_PER_HALF)], (2, -1))


def is_out_of_distribution(distance: ArrayT, distance_limit: float) -> ArrayT:
    """Return where `distance`, from `compute_ood_distance`, makes a frame unfamiliar under `distance_limit`."""
    is_unfamiliar: ArrayT = distance > distance_limit
    return is_unfamiliar
