"""A subsampled frame, and the estimation of the screen's border colors from it.

A thumbnail is every n-th pixel of every n-th row, without filtering, so it is cheap to read even from a GPU and its
edges stay sharp. One of its elements is called a cell, to distinguish it from a pixel of the frame. For most screens,
field detection reads little else.

The border is the flat area around the field. Letterboxing and decorative frames can nest several borders, so their
colors are estimated from the outside in:

1. Collect the pixels along the image's perimeter, and ignore those that have a known border color.
2. Take their median as a new border color if enough of the perimeter matches it. Black is tried first.
3. Crop the image to the bounding box of everything that is not border, and repeat, for up to three colors.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ecam.array_types import Mask, Pixels
from ecam.imaging.frame import Frame
from ecam.imaging.geometry import Box

_MIN_SHORT_SIDE_CELLS = 100  # unless the frame has fewer pixels than that
_MAX_BORDER_COLORS = 3
_MAX_BLACK_LEVEL = 32
_FLAT_TOLERANCE_LEVELS = 3  # the variation within a border
_BORDER_TOLERANCE_LEVELS = 8  # tissue differs from a border color by more than this
_MIN_COLORED_PERIMETER_FRACTION = 0.6  # high, so that glare is not mistaken for a border


@dataclass(frozen=True)
class Thumbnail:
    """A subsampled RGB copy of a frame, on the CPU.

    Attributes:
        frame: The frame, from which a few more lines are read at full resolution.
        stride: The distance between cells in pixels. Cell (row, column) is pixel (row * stride, column * stride).
        planes: The cells as planar RGB, of shape (3, rows, columns).
    """

    frame: Frame
    stride: int
    planes: Pixels

    @classmethod
    def from_frame(cls, frame: Frame) -> "Thumbnail":
        """Return `frame` subsampled to between 100 and 199 cells along its shorter side, or unchanged if smaller."""
        stride = max(1, min(frame.size) // _MIN_SHORT_SIDE_CELLS)
        strided = slice(None, None, stride)
        return cls(frame, stride, frame.read_planes(strided, strided))

    @cached_property
    def vertical_gradient(self) -> Pixels:
        """The color difference between each cell and the one below it, with shape (rows - 1, columns)."""
        return compute_max_channel_difference(self.planes[:, 1:], self.planes[:, :-1])

    @cached_property
    def horizontal_gradient(self) -> Pixels:
        """The color difference between each cell and the one to its right, with shape (rows, columns - 1)."""
        return compute_max_channel_difference(self.planes[:, :, 1:], self.planes[:, :, :-1])

    @cached_property
    def border_colors(self) -> list[Pixels]:
        """The RGB colors of the borders from the outside in, each of shape (3,). Empty if there is no border."""
        colors: list[Pixels] = []
        interior, perimeter = self.planes, self._read_frame_perimeter()
        for _ in range(_MAX_BORDER_COLORS):
            if (color := _estimate_border_color(perimeter, colors)) is None:
                break
            colors.append(color)
            foreground_mask = ~compute_border_mask(interior, colors)
            rows, columns = np.flatnonzero(foreground_mask.any(1)), np.flatnonzero(foreground_mask.any(0))
            if len(rows) < 3 or len(columns) < 3:
                break
            interior = interior[:, rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
            perimeter = np.concatenate([interior[:, 0], interior[:, -1], interior[:, :, 0], interior[:, :, -1]], axis=1)
        return colors

    def compute_cell_count(self, short_side_fraction: float) -> int:
        """Convert `short_side_fraction` of the frame's shorter side to a length in cells, of at least 2."""
        return max(2, round(short_side_fraction * min(self.planes.shape[1:])))

    def get_cell_slices(self, box: Box) -> tuple[slice, slice]:
        """Return the row and column slices of the cells that were sampled inside `box`, which is in frame pixels."""
        (left, top), _, (right, bottom), _ = box.corners
        left, top, right, bottom = (max(0, -(-position // self.stride)) for position in (left, top, right, bottom))
        return slice(top, bottom), slice(left, right)

    def _read_frame_perimeter(self) -> Pixels:
        """Sample the frame's outermost pixels as (3, n). The thumbnail may lack the last row and column."""
        strided = slice(None, None, self.stride)
        last_row, last_column = self.frame.read_planes(-1, strided), self.frame.read_planes(strided, -1)
        return np.concatenate([self.planes[:, 0], last_row, self.planes[:, :, 0], last_column], axis=1)


def compute_max_channel_difference(first: Pixels, second: Pixels) -> Pixels:
    """Return the absolute difference of `first` and `second`, of shape (3, ...), maximized over the channel axis."""
    return np.asarray((np.maximum(first, second) - np.minimum(first, second)).max(0))


def compute_border_mask(
    planes: Pixels, border_colors: list[Pixels], *, tolerance: int = _BORDER_TOLERANCE_LEVELS
) -> Mask:
    """Find the pixels that have a border color.

    Args:
        planes: Planar RGB of shape (3, ...).
        border_colors: RGB colors, each of shape (3,).
        tolerance: The largest difference in any channel, in levels, that still matches a color.

    Returns:
        Shape (...): True where a pixel matches at least one of the colors.
    """
    border_mask = np.zeros(planes.shape[1:], np.bool_)
    for color in border_colors:
        border_mask |= compute_max_channel_difference(planes, color.reshape(3, *[1] * (planes.ndim - 1))) <= tolerance
    return border_mask


def _estimate_border_color(perimeter: Pixels, outer_colors: list[Pixels]) -> Pixels | None:
    """Return the next border color along a (3, n) `perimeter`, or None if there is no further border."""
    perimeter_length = perimeter.shape[1]
    unmatched = perimeter[:, ~compute_border_mask(perimeter, outer_colors)] if outer_colors else perimeter
    dark = unmatched[:, unmatched.max(0) <= _MAX_BLACK_LEVEL]
    if outer_colors:
        # This may be the field's own perimeter, so be strict enough that dark tissue is not mistaken for a border.
        min_black_fraction, flat_tolerance, max_chroma = 0.2, 1, _FLAT_TOLERANCE_LEVELS
    else:
        # The corners beside an octagonal field are enough to establish a black border.
        min_black_fraction, flat_tolerance, max_chroma = 0.01, _FLAT_TOLERANCE_LEVELS, _BORDER_TOLERANCE_LEVELS
    for pixels, min_fraction in ((dark, min_black_fraction), (unmatched, _MIN_COLORED_PERIMETER_FRACTION)):
        min_count = min_fraction * perimeter_length
        if pixels.shape[1] < min_count:
            continue
        median: Pixels = np.sort(pixels, axis=1, kind="stable")[:, pixels.shape[1] // 2]
        is_neutral = int(median.max()) - int(median.min()) <= max_chroma  # dark tissue is red, not gray
        allows_any_hue = pixels is unmatched and (not outer_colors or median.max() > _MAX_BLACK_LEVEL)
        if (is_neutral or allows_any_hue) and (
            np.count_nonzero(compute_border_mask(pixels, [median], tolerance=flat_tolerance)) >= min_count
        ):
            return median
    return None
