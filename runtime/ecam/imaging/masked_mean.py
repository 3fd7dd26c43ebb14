"""Means over the tissue, shared by the CPU pipeline and the GPU graph.

`xp` is `numpy`, `torch` or `ecam.graph.ops`, so this module uses only operations that all three provide.
"""

from types import ModuleType

import numpy as np

from ecam.array_types import Array, ArrayT

_MIN_GRID_ROWS = 32


class MaskedMean:
    """A callable that averages the last two axes of an array over a fixed mask.

    Args:
        mask: Shape (h, w): True for the elements to average.
        xp: The library that `mask` belongs to.

    Attributes:
        weights: `mask` as float32.
    """

    def __init__(self, mask: Array, xp: ModuleType = np) -> None:
        self.weights = xp.asarray(mask, dtype=xp.float32)
        self._element_count = xp.clip(self.weights.sum(), 1, None)

    def __call__(self, values: ArrayT) -> ArrayT:
        """Return the float32 means, of shape (...), of `values` of shape (..., h, w). An empty mask gives 0."""
        if isinstance(values, np.ndarray):  # einsum avoids allocating an array of the products
            sums = np.einsum("...hw,hw->...h", values, self.weights).sum(axis=-1)
        else:
            sums = (values * self.weights).sum(axis=(-2, -1))
        means: ArrayT = sums / self._element_count
        return means


class ColorSampleGrid:
    """A sparse grid of about 32 rows, on which a frame's color statistics are computed.

    Args:
        tissue: The tissue mask, of shape (h, w).
        xp: The library that `tissue` belongs to.

    Attributes:
        stride: The distance in pixels between the grid's rows, and between its columns.
        masked_mean: Averages values on the grid over the tissue.
    """

    def __init__(self, tissue: Array, xp: ModuleType = np) -> None:
        height = tissue.shape[0]
        # At least 1. `max` cannot be used, because in a graph `height` may be a symbolic tensor.
        self.stride = height // _MIN_GRID_ROWS + (height < _MIN_GRID_ROWS)
        self.masked_mean = MaskedMean(tissue[:: self.stride, :: self.stride], xp)
        self._xp = xp

    def sample_planes(self, pixels: ArrayT) -> list[ArrayT]:
        """Return the red, green and blue planes of (N, h, w, 3) `pixels`, each of shape (N, grid rows, columns)."""
        samples = pixels[:, :: self.stride, :: self.stride]
        return [samples[:, :, :, channel] for channel in range(3)]

    def compute_fill_color(self, pixels: ArrayT) -> ArrayT:
        """Compute the color for the pixels outside the tissue.

        It is the tissue's mean color, which minimizes the contrast along the field's outline.

        Args:
            pixels: RGB frames of shape (N, h, w, 3).

        Returns:
            Shape (N, 3): float32 levels from 0 to 255, rounded to integers.
        """
        fill_color: ArrayT = self._xp.round(self.masked_mean(self._xp.stack(self.sample_planes(pixels), axis=1)))
        return fill_color
