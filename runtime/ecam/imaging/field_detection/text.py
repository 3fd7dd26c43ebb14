"""Detection of white or green text that is burned into the field of view.

Glare can be as bright and as thin as text, but only letters have vertical strokes that stand side by side on one
baseline. The algorithm looks for those:

1. Compute a "text intensity" that is high for white and green, and low for red tissue.
2. Mark the ridge samples, whose intensity exceeds the background both to their left and to their right.
3. Join ridge samples in consecutive rows of one column into vertical strokes.
4. Group strokes from left to right into lines, by their spacing and by the alignment of their tops or bottoms.
5. Confirm a line if it has enough strokes, of which several share a baseline and several have the line's full height.
6. Extend each confirmed line sideways, add the shorter lines next to it, and return padded boxes around them.

Steps 1 and 2 run on the frame's device, and only the positions of the strokes are copied from a GPU. A large frame is
subsampled, so that its strokes are as thin as those of a small one. Lengths in this module are in those samples.
"""

from collections import Counter
from types import ModuleType
from typing import NamedTuple

import numpy as np

from ecam.array_types import Mask, Pixels
from ecam.imaging.frame import Frame
from ecam.imaging.geometry import Box
from ecam.imaging.gpu_arrays import to_numpy, use_array_device

_MIN_SHORT_SIDE_SAMPLES = 500  # a frame with twice as many pixels on its shorter side is subsampled
_ROW_SPACING = 2  # only every second row of samples is scanned
_RIDGE_RADIUS = 3  # the background is measured up to this far to the left and right
_MIN_RIDGE_CONTRAST = 20  # in units of two 8-bit levels
_MIN_STROKE_ROWS = 3  # consecutive scanned rows
_MIN_CONFIRMED_STROKES = 5  # in a line that is text by itself
_MIN_ADJACENT_STROKES = 2  # in a line that is text if it lies next to a confirmed one
_MIN_BASELINE_STROKES = 4  # of a confirmed line end in exactly the same row
_MIN_TALL_STROKES = 3  # of a confirmed line have at least 70% of its height
_MAX_STROKES = 400  # more indicate noise, which the quality check rejects
_MAX_STROKE_SAMPLES = 20 * _MAX_STROKES


class _Stroke(NamedTuple):
    """A vertical stroke, in samples from the top left of the search region."""

    x: int
    top: int
    bottom: int


_TextLine = list[_Stroke]
"""Strokes in order of increasing x."""


def find_text(frame: Frame, region: Box) -> list[Box]:
    """Find the blocks of text in or beside a region.

    Args:
        frame: A frame on the CPU or a GPU.
        region: The field's bounding box.

    Returns:
        Disjoint boxes in frame pixels, padded to include letters that have no vertical stroke. They may extend beyond
        the frame.
    """
    # Search beside the field too, so that a line which only partly overlaps it is recognized by its whole length.
    margin = region.height // 6
    left, right = max(0, region.x - margin), min(frame.size[0], region.x + region.width + margin)
    search_region = Box(left, region.y, right - left, region.height)
    stride = max(1, min(frame.size) // _MIN_SHORT_SIDE_SAMPLES)
    strokes = _find_strokes(frame, search_region, stride)
    lines = _group_into_lines(strokes)
    text_boxes = [_compute_padded_box(_extend_line(line, strokes)) for line in lines if _is_confirmed_text(line)]
    if not text_boxes:
        return []
    candidates = [_compute_padded_box(line) for line in lines if len(line) >= _MIN_ADJACENT_STROKES]
    while adjacent := [box for box in candidates if any(box.overlaps(text_box) for text_box in text_boxes)]:
        text_boxes += adjacent
        candidates = [box for box in candidates if box not in adjacent]
    return [
        Box(search_region.x + box.x * stride, search_region.y + box.y * stride, box.width * stride, box.height * stride)
        for box in Box.merge_overlapping(text_boxes)
    ]


def _find_strokes(frame: Frame, search_region: Box, stride: int) -> list[_Stroke]:
    """Return the vertical strokes from left to right, or none if there are too few or too many to be text."""
    xp, (rows, columns) = frame.xp, search_region.slices
    sampled_columns = slice(columns.start, columns.stop, stride)
    scanned_rows = slice(rows.start, rows.stop, _ROW_SPACING * stride)
    sparse_rows = slice(rows.start, rows.stop, _ROW_SPACING * stride * _MIN_STROKE_ROWS)
    with use_array_device(frame.pixels):
        # Most frames return here: every stroke is tall enough to cross one of the sparse rows.
        sparse_ridge_mask = _compute_ridge_mask(frame.read_planes_on_device(sparse_rows, sampled_columns), xp)
        if xp.flatnonzero(sparse_ridge_mask).shape[0] < _MIN_BASELINE_STROKES:
            return []
        stroke_mask = _compute_ridge_mask(frame.read_planes_on_device(scanned_rows, sampled_columns), xp)
        for _ in range(_MIN_STROKE_ROWS - 1):  # a vertical erosion
            stroke_mask = stroke_mask[1:] & stroke_mask[:-1]
        flat_indices = xp.flatnonzero(stroke_mask)
        if not _MIN_CONFIRMED_STROKES <= flat_indices.shape[0] <= _MAX_STROKE_SAMPLES:
            return []
        ys, xs = np.divmod(to_numpy(flat_indices), stroke_mask.shape[1])

    # In column-major order, each stroke is a run with a constant x and consecutive y.
    column_major_order = np.lexsort((ys, xs))
    ys, xs = ys[column_major_order], xs[column_major_order]
    run_starts = np.flatnonzero((np.diff(xs, prepend=-1) != 0) | (np.diff(ys, prepend=-2) != 1))
    run_ends = np.append(run_starts[1:], len(ys)) - 1
    stroke_xs = (xs[run_starts] + _RIDGE_RADIUS).tolist()
    tops = (_ROW_SPACING * ys[run_starts]).tolist()
    bottoms = (_ROW_SPACING * (ys[run_ends] + _MIN_STROKE_ROWS)).tolist()
    return [_Stroke(*values) for values in zip(stroke_xs, tops, bottoms, strict=True)][:_MAX_STROKES]


def _compute_ridge_mask(planes: Pixels, xp: ModuleType) -> Mask:
    """Mark the ridge samples of (3, rows, columns) `planes`, except in the first and last `_RIDGE_RADIUS` columns."""
    red, green, blue = planes[0], planes[1], planes[2]
    # White text has blue, and green text has more green than red. Tissue has little of either. Halved to fit in uint8.
    intensity = (blue >> 1) + ((xp.maximum(green, red) - red) >> 1)
    left_background = xp.minimum(intensity[:, :-6], intensity[:, 1:-5])
    right_background = xp.minimum(intensity[:, 5:-1], intensity[:, 6:])
    background = xp.maximum(left_background, right_background)
    ridge_mask: Mask = xp.maximum(intensity[:, 3:-3], background) - background > _MIN_RIDGE_CONTRAST
    return ridge_mask


def _group_into_lines(strokes: list[_Stroke]) -> list[_TextLine]:
    """Append each stroke, from left to right, to the first nearby line that it is aligned with, or start a new line."""
    lines: list[_TextLine] = []
    nearby_lines: list[_TextLine] = []
    for stroke in strokes:
        nearby_lines = [line for line in nearby_lines if stroke.x - line[-1].x <= 2.5 * _compute_line_height(line)]
        for line in nearby_lines:
            if stroke.x - line[-1].x <= 2 and stroke.top < line[-1].bottom and line[-1].top < stroke.bottom:
                break  # another column of the previous stroke, which is several samples wide
            if _is_aligned(stroke, line):
                line.append(stroke)
                break
        else:
            lines.append([stroke])
            nearby_lines.append(lines[-1])
    return lines


def _is_aligned(stroke: _Stroke, line: _TextLine) -> bool:
    """Compare `stroke` with the line's first stroke, so that the line cannot drift along a slanted streak of glare."""
    return abs(stroke.bottom - line[0].bottom) <= 2 or abs(stroke.top - line[0].top) <= 2


def _is_confirmed_text(line: _TextLine) -> bool:
    """Return whether `line` has enough strokes, enough of them on one baseline, and enough of full height."""
    baseline_count = Counter(stroke.bottom for stroke in line).most_common(1)[0][1]
    min_tall_height = 0.7 * _compute_line_height(line)
    tall_count = sum(stroke.bottom - stroke.top >= min_tall_height for stroke in line)
    return (
        len(line) >= _MIN_CONFIRMED_STROKES
        and baseline_count >= _MIN_BASELINE_STROKES
        and tall_count >= _MIN_TALL_STROKES
    )


def _extend_line(line: _TextLine, strokes: list[_Stroke]) -> _TextLine:
    """Add the strokes to the left and right of `line`, across spaces and letters with too little contrast."""
    top, bottom = min(stroke.top for stroke in line), max(stroke.bottom for stroke in line)
    max_gap = 5 * _compute_line_height(line)
    collinear = [stroke for stroke in strokes if top <= stroke.top and stroke.bottom <= bottom]
    split_indices = np.flatnonzero(np.diff([stroke.x for stroke in collinear]) > max_gap) + 1
    runs = np.split(np.arange(len(collinear)), split_indices)
    return next([collinear[index] for index in run] for run in runs if collinear.index(line[0]) in run)


def _compute_line_height(line: _TextLine) -> int:
    return max(stroke.bottom for stroke in line) - min(stroke.top for stroke in line)


def _compute_padded_box(line: _TextLine) -> Box:
    """Return the bounding box of `line`, padded by twice its height at each end and by half above and below."""
    height, top = _compute_line_height(line), min(stroke.top for stroke in line)
    return Box(line[0].x - 2 * height, top - height // 2, line[-1].x - line[0].x + 4 * height, 2 * height)
