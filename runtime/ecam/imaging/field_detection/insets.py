"""Detection of insets: the panels, banners and picture-in-picture windows on a screen.

Unlike anything in tissue, an inset has sharp, straight, axis-aligned edges that meet in a rectangle.

1. Keep only the abrupt steps in the thumbnail's gradients. The rows and columns with a long connected run of steps are
   the candidates for edges.
2. Read a strip around each candidate at full resolution. It becomes a line if the edge is sharp and stays at exactly
   the same pixel along such a run. Each line records in which thumbnail cells along it the edge is present. The four
   sides of the screen are lines too.
3. Test every combination of two horizontal and two vertical lines. It is a rectangle if all four sides are closed,
   which means that they have few gaps, and if two adjacent sides are visible as sharp edges. One dominant side is
   enough instead, as for a status bar that spans the screen.
4. Discard rectangles that contain much of the screen's image content, because they could be the field itself, and
   those that merely extend a better rectangle across the tissue.
"""

import math
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from ecam.array_types import IndexArray, Mask, Pixels
from ecam.imaging.field_detection.thumbnail import Thumbnail, compute_border_mask, compute_max_channel_difference
from ecam.imaging.geometry import Box

INSET_MARGIN_PIXELS = 3
"""The margin around each inset, which covers the color that a codec bleeds into its surroundings."""

_MIN_EDGE_CONTRAST = 12  # 8-bit levels between the two sides of an edge
_MAX_EDGE_WIDTH_PIXELS = 3  # a codec spreads an edge over this many
_MAX_CANDIDATES = 24  # per direction, strongest first
_MAX_CONTENT_FRACTION = 0.37  # of the screen's image content: a rectangle with more could be the field

# Lengths, as fractions of the frame's shorter side.
_MIN_INSET_WIDTH_FRACTION = 0.2
_MIN_INSET_HEIGHT_FRACTION = 0.055
_MIN_HORIZONTAL_RUN_FRACTION = 0.12  # the connected run of edge cells that makes a line
_MIN_VERTICAL_RUN_FRACTION = 0.04
_MIN_INTERIOR_HORIZONTAL_RUN_FRACTION = 0.18  # the search runs only if the foreground has one of these longer runs
_MIN_INTERIOR_VERTICAL_RUN_FRACTION = 0.25

# Fractions of the cells along one side of a rectangle.
_MIN_CLOSED_FRACTION = 0.75
_MIN_VISIBLE_FRACTION = 0.5
_MIN_DOMINANT_FRACTION = 0.9

_ScalarT = TypeVar("_ScalarT", np.uint8, np.bool_)


class _Line(NamedTuple):
    """A horizontal or vertical line across the whole frame, on which a side of an inset may lie.

    Attributes:
        position: The y of the first pixel below it, or the x of the first pixel to its right.
        is_sharp: For each cell along the line, whether it has a sharp edge.
        is_closed: For each cell, whether it has at least a weak edge, or has border on both sides, where the side of
            an inset would be invisible.
    """

    position: int
    is_sharp: Mask
    is_closed: Mask


class _Segments(NamedTuple):
    """Properties of the segments into which perpendicular lines divide a set of lines.

    Each array has the axes (line, perpendicular line at the start, perpendicular line at the end).

    Attributes:
        is_closed: The segment is long enough for an inset's side, and most of its cells are closed.
        gap_count: The number of its cells that are not closed.
        is_visible: At least half of its cells have a sharp edge.
        is_dominant: It spans at least half of the screen, and almost all of its cells have a sharp edge.
    """

    is_closed: Mask
    gap_count: IndexArray
    is_visible: Mask
    is_dominant: Mask


class _Rectangle(NamedTuple):
    """A possible inset, with the number of cells along its four sides that are not closed."""

    box: Box
    gap_count: int

    def is_extension_of(self, other: "_Rectangle") -> bool:
        """Return whether this rectangle is `other` extended across the tissue to an unrelated line."""
        has_common_corner = bool(set(self.box.corners) & set(other.box.corners))
        has_equal_side = self.box.width == other.box.width or self.box.height == other.box.height
        return (
            self.box.contains(other.box)
            and (has_common_corner or has_equal_side)
            and self.gap_count > other.gap_count + 2
        )


def find_insets(thumbnail: Thumbnail, foreground_mask: Mask) -> list[Box]:
    """Find the insets on a screen.

    Args:
        thumbnail: The frame's thumbnail.
        foreground_mask: Shape (thumbnail rows, thumbnail columns): True for the cells that are not border.

    Returns:
        Boxes in frame pixels, expanded by `INSET_MARGIN_PIXELS`. They may overlap.
    """
    rows, columns = np.flatnonzero(foreground_mask.any(1)), np.flatnonzero(foreground_mask.any(0))
    if not len(rows):
        return []
    # The second is transposed, so that in both arrays an edge runs along a row.
    horizontal_edges = _suppress_gradual_changes(thumbnail.vertical_gradient)
    vertical_edges = _suppress_gradual_changes(thumbnail.horizontal_gradient.T)

    def find_horizontal_lines(cell_rows: range, min_run_fraction: float) -> list[_Line]:
        return _find_lines(thumbnail, horizontal_edges, cell_rows, min_run_fraction, is_horizontal=True)

    def find_vertical_lines(cell_columns: range, min_run_fraction: float) -> list[_Line]:
        return _find_lines(thumbnail, vertical_edges, cell_columns, min_run_fraction, is_horizontal=False)

    # Most screens return here: an inset has at least one long edge inside the foreground's bounding box.
    if not (
        find_horizontal_lines(range(rows[0] + 2, rows[-1] - 2), _MIN_INTERIOR_HORIZONTAL_RUN_FRACTION)
        or find_vertical_lines(range(columns[0] + 2, columns[-1] - 2), _MIN_INTERIOR_VERTICAL_RUN_FRACTION)
    ):
        return []
    horizontal_lines = find_horizontal_lines(range(len(horizontal_edges)), _MIN_HORIZONTAL_RUN_FRACTION)
    vertical_lines = find_vertical_lines(range(len(vertical_edges)), _MIN_VERTICAL_RUN_FRACTION)
    (width, height), (row_count, column_count) = thumbnail.frame.size, foreground_mask.shape
    horizontal_lines += [_create_screen_boundary(0, column_count), _create_screen_boundary(height, column_count)]
    vertical_lines += [_create_screen_boundary(0, row_count), _create_screen_boundary(width, row_count)]

    # Flat cells have little weight, so that even a large flat panel is never taken for the main image.
    is_textured = np.zeros(foreground_mask.shape, np.float32)
    is_textured[:, 1:] = thumbnail.horizontal_gradient > 1
    content_weights = foreground_mask * (is_textured + 0.1)
    max_content = _MAX_CONTENT_FRACTION * content_weights.sum()
    rectangles = [
        rectangle
        for rectangle in _find_rectangles(thumbnail, horizontal_lines, vertical_lines)
        if content_weights[thumbnail.get_cell_slices(rectangle.box)].sum() < max_content
    ]
    return [
        rectangle.box.expand(INSET_MARGIN_PIXELS)
        for rectangle in rectangles
        if not any(map(rectangle.is_extension_of, rectangles))
    ]


def _suppress_gradual_changes(gradient: Pixels) -> Pixels:
    """Zero each element of `gradient` that is not over twice the smaller of the elements above and below it."""
    edges = gradient.copy(order="C")
    edges[1:-1] *= edges[1:-1] >> 1 > np.minimum(edges[:-2], edges[2:])
    return edges


def _find_lines(
    thumbnail: Thumbnail, edges: Pixels, search_range: range, min_run_fraction: float, *, is_horizontal: bool
) -> list[_Line]:
    """Find the lines of one direction, and locate each to the pixel.

    Args:
        thumbnail: The frame's thumbnail.
        edges: From `_suppress_gradual_changes`, with one row for each boundary between cells in that direction.
        search_range: The rows of `edges` to search.
        min_run_fraction: The shortest connected run of sharp cells, as a fraction of the frame's shorter side.
        is_horizontal: Whether the rows of `edges` are rows of the frame, as opposed to columns.
    """
    min_run_length = thumbnail.compute_cell_count(min_run_fraction)
    if not (candidates := _select_candidate_rows(edges, min_run_length, search_range)):
        return []

    # Each strip has full resolution across the line, and one sample per cell along it.
    frame, stride, edge_width = thumbnail.frame, thumbnail.stride, _MAX_EDGE_WIDTH_PIXELS
    positions = np.array(candidates)[:, None] * stride + np.arange(-2 * edge_width, stride + 2 * edge_width + 1)
    axis_length = frame.size[1] if is_horizontal else frame.size[0]
    indices, strided = positions.clip(0, axis_length - 1).ravel(), slice(None, None, stride)
    if is_horizontal:
        strips = frame.read_planes(indices, strided)
    else:
        strips = frame.read_planes(strided, indices).transpose(0, 2, 1)
    strips = strips.reshape(3, *positions.shape, -1)

    # From here on, the axes are (candidate, offset across the line, cell along the line). `contrast` is the difference
    # over `edge_width` pixels, and `adjacent_contrast` is the smaller of those just before and just after them.
    differences = compute_max_channel_difference(strips[:, :, edge_width:], strips[:, :, :-edge_width])
    contrast = differences[:, edge_width:-edge_width]
    adjacent_contrast = np.minimum(differences[:, : -2 * edge_width], differences[:, 2 * edge_width :])
    border_mask = compute_border_mask(strips, thumbnail.border_colors)
    is_within_border = border_mask[:, edge_width : -2 * edge_width] & border_mask[:, 2 * edge_width : -edge_width]
    is_sharp = (contrast > _MIN_EDGE_CONTRAST) & (contrast // 3 > adjacent_contrast) & ~is_within_border
    # A weak edge cannot establish a line, but it can close a side on one.
    is_weak = (contrast > _MIN_EDGE_CONTRAST // 2) & (contrast // 2 >= adjacent_contrast) & ~is_within_border
    has_sharp_run = _compute_sliding_minimum(is_sharp, min_run_length).any(2)

    lines_by_position = {}
    for candidate in np.flatnonzero(has_sharp_run.any(1)):
        strengths = (contrast[candidate] * is_sharp[candidate]).sum(1)
        best_offset = int(strengths.argmax())
        # Keep a second edge too, because the sides of an inset and of the field can fall within one cell.
        is_separate = abs(np.arange(len(strengths)) - best_offset) >= edge_width
        second_strengths = strengths * has_sharp_run[candidate] * is_separate
        offsets = (best_offset, int(second_strengths.argmax())) if second_strengths.any() else (best_offset,)
        for offset in offsets:
            position = int(positions[candidate, offset]) + edge_width + 2  # the middle of the pixels of `contrast`
            is_closed = is_weak[candidate, offset] | is_within_border[candidate, offset]
            lines_by_position[position] = _Line(position, is_sharp[candidate, offset], is_closed)
    return list(lines_by_position.values())


def _select_candidate_rows(edges: Pixels, min_run_length: int, search_range: range) -> list[int]:
    """Return the rows of `edges` that have a connected run of `min_run_length` edge cells, strongest first."""
    searched_edges = edges[search_range.start : max(search_range.start, search_range.stop)]
    run_contrast = _compute_sliding_minimum(searched_edges, min_run_length)
    if run_contrast.max(initial=0) <= _MIN_EDGE_CONTRAST:
        return []
    rows = np.flatnonzero(run_contrast.max(1) > _MIN_EDGE_CONTRAST)
    strengths = np.square(run_contrast[rows], dtype=np.int32).sum(1)
    return [search_range.start + int(row) for row in rows[np.argsort(-strengths, kind="stable")[:_MAX_CANDIDATES]]]


def _compute_sliding_minimum(values: NDArray[_ScalarT], window_length: int) -> NDArray[_ScalarT]:
    """Return the minimum of each window of `window_length` elements along the last axis, by repeated doubling."""
    current_length = 1
    while current_length < window_length:
        shift = min(current_length, window_length - current_length)
        values = np.minimum(values[..., shift:], values[..., :-shift])
        current_length += shift
    return values


def _create_screen_boundary(position: int, cell_count: int) -> _Line:
    """Create the line for one side of the screen, which closes a rectangle but is never visible."""
    return _Line(position, is_sharp=np.zeros(cell_count, np.bool_), is_closed=np.ones(cell_count, np.bool_))


def _find_rectangles(
    thumbnail: Thumbnail, horizontal_lines: list[_Line], vertical_lines: list[_Line]
) -> list[_Rectangle]:
    """Return the rectangles with four closed sides, of which two adjacent ones are visible or one is dominant."""
    horizontal_lines = sorted(horizontal_lines, key=lambda line: line.position)
    vertical_lines = sorted(vertical_lines, key=lambda line: line.position)
    min_width = thumbnail.compute_cell_count(_MIN_INSET_WIDTH_FRACTION)
    min_height = thumbnail.compute_cell_count(_MIN_INSET_HEIGHT_FRACTION)
    horizontal = _pair_opposite_sides(_measure_segments(horizontal_lines, vertical_lines, thumbnail.stride, min_width))
    vertical = _pair_opposite_sides(_measure_segments(vertical_lines, horizontal_lines, thumbnail.stride, min_height))
    # After the transpose, the axes of both are (top line, bottom line, left line, right line).
    vertical = _swap_axis_pairs(vertical)
    has_evidence = (horizontal.is_visible & vertical.is_visible) | horizontal.is_dominant | vertical.is_dominant
    gap_counts = horizontal.gap_count + vertical.gap_count
    rectangles = []
    for top, bottom, left, right in np.argwhere(horizontal.is_closed & vertical.is_closed & has_evidence):
        x, y = vertical_lines[left].position, horizontal_lines[top].position
        box = Box(x, y, vertical_lines[right].position - x, horizontal_lines[bottom].position - y)
        rectangles.append(_Rectangle(box, int(gap_counts[top, bottom, left, right])))
    return rectangles


def _measure_segments(lines: list[_Line], perpendicular_lines: list[_Line], stride: int, min_length: int) -> _Segments:
    """Measure each of `lines` between each two of `perpendicular_lines`. `min_length` is in cells."""
    cell_count = len(lines[0].is_sharp)
    intersections = np.array([min(math.ceil(line.position / stride), cell_count) for line in perpendicular_lines])
    lengths = intersections - intersections[:, None]

    def count_per_segment(cell_masks: list[Mask]) -> IndexArray:
        prefix_sums = np.pad(np.cumsum(cell_masks, axis=1), ((0, 0), (1, 0)))[:, intersections]
        return np.asarray(prefix_sums[:, None] - prefix_sums[:, :, None])

    closed_counts = count_per_segment([line.is_closed for line in lines])
    sharp_counts = count_per_segment([line.is_sharp for line in lines])
    return _Segments(
        # One more cell may be open, to allow for a rounded corner.
        is_closed=(lengths >= min_length) & (closed_counts >= _MIN_CLOSED_FRACTION * lengths - 1),
        gap_count=lengths - closed_counts,
        is_visible=sharp_counts >= _MIN_VISIBLE_FRACTION * lengths,
        is_dominant=(lengths >= cell_count / 2) & (sharp_counts >= _MIN_DOMINANT_FRACTION * lengths),
    )


def _pair_opposite_sides(segments: _Segments) -> _Segments:
    """Combine each two parallel segments as opposite sides of a rectangle, which adds a leading line axis."""
    return _Segments(
        is_closed=segments.is_closed[:, None] & segments.is_closed,
        gap_count=segments.gap_count[:, None] + segments.gap_count,
        is_visible=segments.is_visible[:, None] | segments.is_visible,
        is_dominant=segments.is_dominant[:, None] | segments.is_dominant,
    )


def _swap_axis_pairs(segments: _Segments) -> _Segments:
    """Transpose a result of `_pair_opposite_sides`, so that the two perpendicular lines are the first two axes."""
    axes = 2, 3, 0, 1
    return _Segments(
        is_closed=segments.is_closed.transpose(axes),
        gap_count=segments.gap_count.transpose(axes),
        is_visible=segments.is_visible.transpose(axes),
        is_dominant=segments.is_dominant.transpose(axes),
    )
