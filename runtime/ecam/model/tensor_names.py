"""The names and shapes of the exported network's input and outputs.

In shapes, N is the batch size, K the class count, S the network's scale count, and W x H the working size.
"""

from types import ModuleType

import numpy as np

from ecam.array_types import ArrayT
from ecam.model.model_card import ModelCard

FRAMES = "frames"
"""The input: uint8 RGB of shape (N, H, W, 3)."""
MAPS = "maps"
"""float32, shape (N, K - 1, H, W): the raw fused logit map of each class after the first, relative to the first."""
LOGITS = "logits"
"""float32, shape (N, K - 1): the spatial means of `MAPS`."""
DIRECT_LOGITS = "direct_logits"
"""The same values as `LOGITS`, computed from the low-resolution maps. A subgraph for this output does no upsampling."""
HEATMAP = "heatmap"
"""float32, shape (N, H, W): each pixel's calibrated probability of the positive classes."""
ECAMS = "ecams"
"""float32, shape (N, S + 1, K, H, W): each scale's logit maps, and then the fused maps. Only with `--all-scales`."""
TEXTURE = "texture"
"""float32, shape (N, cell count, C): the maximum of each of C features in each cell, with cells in row-major order.

It is present only if the card has a `familiarity`.
"""
TEXTURE_CELL_SIZE = 32
"""The side length of a cell of `TEXTURE`, in pixels."""


def count_texture_cells(side_length: int) -> int:
    """Return the number of cells along an axis of `side_length` pixels, including one that is at least half inside."""
    return (side_length + TEXTURE_CELL_SIZE // 2) // TEXTURE_CELL_SIZE


def get_output_shapes(frames_shape: tuple[int, ...], card: ModelCard) -> dict[str, tuple[int, ...]]:
    """Return the shapes of the outputs that `Classifier` uses.

    Args:
        frames_shape: (N, H, W, 3).
        card: Provides the class count and the number of texture features.

    Returns:
        The shapes of `MAPS`, `HEATMAP` and `TEXTURE`, by name.
    """
    batch_size, height, width, _ = frames_shape
    feature_count = len(card.familiarity.mean) if card.familiarity else 0
    return {
        MAPS: (batch_size, len(card.classes) - 1, height, width),
        HEATMAP: (batch_size, height, width),
        TEXTURE: (batch_size, count_texture_cells(height) * count_texture_cells(width), feature_count),
    }


def prepend_zero_logit(logits: ArrayT, xp: ModuleType = np) -> ArrayT:
    """Add the first class's logit, which is always 0, because the card's calibration takes all K logits.

    Args:
        logits: Shape (N, K - 1, ...), relative to the first class.
        xp: `numpy`, `torch` or `ecam.graph.ops`.

    Returns:
        Shape (N, K, ...).
    """
    all_logits: ArrayT = xp.concatenate([xp.zeros_like(logits[:, :1]), logits], axis=1)
    return all_logits
