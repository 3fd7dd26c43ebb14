"""The outline of a field of view, as the convex hull of its foreground cells.

Dark tissue and the lumen can be as black as the border, and so be missing from the foreground mask. The convex hull
includes them again.

1. In each thumbnail row, take the first and the last foreground cell as points on the field's left and right side.
2. Refine their bounding box to the exact pixel. Each side moves outward by less than one cell, for as long as the next
   full-resolution line has over half as many foreground pixels as the side itself.
3. Read the four sides of that box at full resolution, and add the points at which the field starts and stops touching
   them. For an octagon, these are its eight vertices.
4. Compute the hull of the right points and of the left points with Andrew's monotone chain algorithm.
"""

from collections.abc import Callable, Iterable

import numpy as np

from ecam.array_types import IndexArray, Mask, Pixels
from ecam.imaging.field_detection.thumbnail import Thumbnail, compute_border_mask
from ecam.imaging.geometry import Box, Field


def compute_convex_outline(thumbnail: Thumbnail, foreground_mask: Mask, rows: slice, columns: slice) -> Field:
    """Compute the convex hull of a region of the foreground.

    Args:
        thumbnail: The frame's thumbnail.
        foreground_mask: Shape (thumbnail rows, thumbnail columns): True for the cells that may be tissue.
        rows: The region's cell rows, each of which must have a foreground cell within `columns`.
        columns: The region's cell columns.

    Returns:
        A field without excluded boxes, whose outline runs clockwise in frame pixels.
    """
    region_mask, stride = foreground_mask[rows, columns], thumbnail.stride
    first_cells = region_mask.argmax(1)
    last_cells = region_mask.shape[1] - 1 - region_mask[:, ::-1].argmax(1)
    ys = np.arange(rows.start, rows.stop) * stride
    left_xs, right_xs = (first_cells + columns.start) * stride, (last_cells + columns.start) * stride
    min_x, max_x = int(left_xs.min()), int(right_xs.max())
    refiner = _BoundaryRefiner(thumbnail, Box(min_x, int(ys[0]), max_x - min_x + 1, int(ys[-1] - ys[0]) + 1))
    (left, top), _, (right, bottom), _ = refiner.box.corners

    # Start from the thumbnail's points, and add exact ones where the field touches its bounding box.
    left_x_by_y = dict(zip(ys.tolist(), left_xs.tolist(), strict=True))
    right_x_by_y = dict(zip(ys.tolist(), right_xs.tolist(), strict=True))
    left_x_by_y[top], right_x_by_y[top] = refiner.find_row_extent(top, int(left_xs[0]), int(right_xs[0]))
    left_x_by_y[bottom], right_x_by_y[bottom] = refiner.find_row_extent(bottom - 1, int(left_xs[-1]), int(right_xs[-1]))
    for y in refiner.find_column_extent(left, ys[left_xs == min_x]):
        left_x_by_y[y] = left
    for y in refiner.find_column_extent(right - 1, ys[right_xs == max_x]):
        right_x_by_y[y] = right
    right_hull = _compute_half_hull((right_x_by_y[y], y) for y in sorted(right_x_by_y))
    left_hull = _compute_half_hull((left_x_by_y[y], y) for y in sorted(left_x_by_y, reverse=True))
    return Field((*right_hull, *left_hull))


class _BoundaryRefiner:
    """Locates a field's boundary to the pixel, by reading a few lines of the frame at full resolution.

    Args:
        thumbnail: The frame's thumbnail.
        coarse_box: The bounding box of the field's cells, in frame pixels.

    Attributes:
        box: The field's exact bounding box.
    """

    def __init__(self, thumbnail: Thumbnail, coarse_box: Box) -> None:
        self._frame = thumbnail.frame
        self._border_colors = thumbnail.border_colors
        self._stride = thumbnail.stride
        self._coarse_box = coarse_box
        self.box = self._refine_box()

    def find_row_extent(self, y: int, first_cell_x: int, last_cell_x: int) -> tuple[int, int]:
        """Return the x at which the field starts and stops in row `y`, which is the top or bottom row of `box`.

        `first_cell_x` and `last_cell_x` are the pixel columns of the outermost cells in the nearest thumbnail row.
        """
        return self._find_extent(
            lambda columns: self._frame.read_planes(y, columns),
            slice(first_cell_x, last_cell_x + 1),
            self._coarse_box.slices[1],
            self.box.slices[1],
        )

    def find_column_extent(self, x: int, cell_ys: IndexArray) -> tuple[int, int]:
        """Return the y at which the field starts and stops in column `x`, which is the first or last column of `box`.

        `cell_ys` are the ascending pixel rows of the cells that lie on that side of the coarse box.
        """
        return self._find_extent(
            lambda rows: self._frame.read_planes(rows, x),
            slice(int(cell_ys[0]), int(cell_ys[-1]) + 1),
            self._coarse_box.slices[0],
            self.box.slices[0],
        )

    def _find_extent(
        self, read_line: Callable[[slice], Pixels], estimate: slice, coarse_side: slice, exact_side: slice
    ) -> tuple[int, int]:
        """Refine `estimate`, the thumbnail's extent of the field along one side of the box, by up to one cell."""
        window = slice(
            max(exact_side.start, estimate.start - self._stride), min(exact_side.stop, estimate.stop + self._stride)
        )
        positions = np.flatnonzero(~compute_border_mask(read_line(window), self._border_colors)) + window.start
        if len(positions):
            start, stop = int(positions[0]), int(positions[-1]) + 1
        else:
            start, stop = estimate.start, estimate.stop - 1
        # A corner that is square in the thumbnail stays square.
        if estimate.start == coarse_side.start:
            start = exact_side.start
        if estimate.stop == coarse_side.stop:
            stop = exact_side.stop
        return start, stop

    def _refine_box(self) -> Box:
        """Move each side of the coarse box outward over the lines between it and the next cell."""
        read_planes, stride = self._frame.read_planes, self._stride
        (left, top), _, (right, bottom), _ = self._coarse_box.corners
        rows, columns = slice(top, bottom, stride), slice(left, right, stride)

        def count_foreground(strip: Pixels, axis: int) -> IndexArray:
            return np.asarray((~compute_border_mask(strip, self._border_colors)).sum(axis))

        left_strip = read_planes(rows, slice(max(left - stride + 1, 0), left + 1))
        right_strip = read_planes(rows, slice(right - 1, right + stride - 1))
        top_strip = read_planes(slice(max(top - stride + 1, 0), top + 1), columns)
        bottom_strip = read_planes(slice(bottom - 1, bottom + stride - 1), columns)
        left -= _count_field_lines(count_foreground(left_strip, axis=0)[::-1])
        right += _count_field_lines(count_foreground(right_strip, axis=0))
        top -= _count_field_lines(count_foreground(top_strip, axis=1)[::-1])
        bottom += _count_field_lines(count_foreground(bottom_strip, axis=1))
        return Box(left, top, right - left, bottom - top)


def _count_field_lines(foreground_counts: IndexArray) -> int:
    """Count the consecutive lines beyond a box's side that still belong to the field.

    `foreground_counts` has the number of foreground pixels on the side itself, and then on each line outward.
    """
    return int(np.logical_and.accumulate(foreground_counts[1:] * 2 > foreground_counts[0]).sum())


def _compute_half_hull(points: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Return one side of the convex hull of (x, y) `points`, which are sorted by y in the clockwise direction."""
    hull: list[tuple[int, int]] = []
    for x, y in points:
        while len(hull) > 1:
            (x1, y1), (x2, y2) = hull[-2:]
            if (x2 - x1) * (y - y1) > (y2 - y1) * (x - x1):  # a clockwise turn, so the last point is convex
                break
            hull.pop()
        hull.append((x, y))
    return hull
