"""Detection of the field of view in a single frame.

An endoscopy processor surrounds the field with a border of a few flat colors, nearly always black, and the field is
convex. The algorithm works on a thumbnail, whose elements are called cells:

1. Estimate the border colors from the frame's perimeter (`thumbnail`). All other cells form the foreground mask.
2. Apply a morphological opening to the mask, which removes text and lines on the border.
3. Find panels, banners and picture-in-picture windows (`insets`), and remove them from the mask.
4. Project the mask onto each axis, and keep the connected run with the most cells. Reject the frame if that region is
   too small, or if a second one is almost as large.
5. Take the region's convex hull as the outline (`outline`). Without a border or insets, it is the whole frame.
6. Reject the frame if the region is a menu or a form.
7. Find text (`text`). Insets and text that overlap the field become its excluded boxes.
"""

import numpy as np

from ecam.array_types import IndexArray, Mask
from ecam.imaging.field_detection.insets import INSET_MARGIN_PIXELS, find_insets
from ecam.imaging.field_detection.outline import compute_convex_outline
from ecam.imaging.field_detection.text import find_text
from ecam.imaging.field_detection.thumbnail import Thumbnail, compute_border_mask
from ecam.imaging.frame import Frame
from ecam.imaging.geometry import Box, Field
from ecam.rejection import NO_TISSUE, UNCLEAR_FIELD, Rejection

FieldDetection = Field | Rejection
"""The result of `detect_field`."""

AREA_MASK_SIZE = 160, 120
"""The width and height of the masks on which the areas of fields are compared."""

_TEXT_OPENING_FRACTION = 0.08  # of the frame's shorter side: anything thinner is a line of text or a separator
_INSET_OPENING_CELLS = 3  # anything thinner that remains beside an inset is the inset's own border
_MIN_FIELD_FRACTION = 0.15  # of the frame's width, and of its height
_MAX_SECOND_RUN_RATIO = 0.6  # to the largest run's cells: a larger second run could equally be the field
_MAX_DARK_LEVEL = 40
_MIN_FAINT_FRACTION = 0.15  # of the cells of an underexposed frame
_MIN_FORM_FLAT_FRACTION = 0.7  # of a form's cells equal their right or lower neighbor
_MIN_FORM_STROKE_LEVELS = 60  # the contrast of a form's letters and lines


def detect_frame_field(frame: Frame) -> Field | None:
    """Return the field of `frame`, or None if `detect_field` rejects the frame."""
    detection = detect_field(Thumbnail.from_frame(frame))
    return detection if isinstance(detection, Field) else None


def detect_field(thumbnail: Thumbnail) -> FieldDetection:
    """Detect a frame's field of view.

    Args:
        thumbnail: The frame's thumbnail.

    Returns:
        The field in frame pixels, which is the whole frame if that has no border. Otherwise a `Rejection` whose reason
        is `NO_TISSUE` or `UNCLEAR_FIELD`.
    """
    frame = thumbnail.frame
    foreground_mask = ~compute_border_mask(thumbnail.planes, thumbnail.border_colors)
    if thumbnail.border_colors:
        foreground_mask = _apply_opening(foreground_mask, thumbnail.compute_cell_count(_TEXT_OPENING_FRACTION))
    if insets := find_insets(thumbnail, foreground_mask):
        for inset in insets:
            foreground_mask[thumbnail.get_cell_slices(inset)] = False
        foreground_mask = _apply_opening(foreground_mask, _INSET_OPENING_CELLS)
    if thumbnail.border_colors or insets:
        columns, are_columns_ambiguous = _find_largest_run(foreground_mask.sum(0))
        rows, are_rows_ambiguous = _find_largest_run(foreground_mask[:, columns].sum(1))
        min_rows, min_columns = (_MIN_FIELD_FRACTION * length for length in foreground_mask.shape)
        if rows.stop - rows.start < min_rows or columns.stop - columns.start < min_columns:
            return Rejection(NO_TISSUE)
        if are_columns_ambiguous or are_rows_ambiguous:
            return Rejection(UNCLEAR_FIELD)
        field = compute_convex_outline(thumbnail, foreground_mask, rows, columns)
    else:
        field = Field.rectangle(0, 0, *frame.size)
    region = field.get_bounding_box(*frame.size)
    if _is_form(thumbnail, region):
        return Rejection(NO_TISSUE)
    return subtract_overlays(field, region, [*insets, *find_text(frame, region)])


def subtract_overlays(field: Field, region: Box, overlays: list[Box]) -> FieldDetection:
    """Exclude from a field the overlays that cover part of it.

    Args:
        field: The field of view.
        region: Its bounding box.
        overlays: The boxes of insets, text and logos anywhere on the screen. They may repeat or contain each other.

    Returns:
        The field with those boxes excluded, or a `Rejection` for `UNCLEAR_FIELD` if they cover half of it or more.
    """
    # Shrink each box first, so that an adjacent inset does not count merely because of its margin.
    overlapping = [box for box in dict.fromkeys(overlays) if box.expand(-2 * INSET_MARGIN_PIXELS).overlaps(region)]
    outermost = [box for box in overlapping if not any(other != box and other.contains(box) for other in overlapping)]
    if not outermost:
        return field

    def measure_area(candidate: Field) -> int:
        return int(np.count_nonzero(candidate.render_mask(region, *AREA_MASK_SIZE)))

    full_area = measure_area(field)
    remainder = field.exclude_boxes(box for box in outermost if measure_area(field.exclude_boxes([box])) < full_area)
    return remainder if measure_area(remainder) > full_area / 2 else Rejection(UNCLEAR_FIELD)


def is_underexposed(thumbnail: Thumbnail) -> bool:
    """Distinguish a very dark image from a screen that has only a border and text.

    Args:
        thumbnail: The thumbnail of a frame in which no field was detected.

    Returns:
        True if almost all cells are dark, but many are slightly brighter than the darkest or slightly colored.
    """
    brightness = thumbnail.planes.max(0)
    has_signal = (brightness > np.quantile(brightness, 0.05) + 1) | (brightness > thumbnail.planes.min(0) + 1)
    return bool(
        (brightness > _MAX_DARK_LEVEL).mean() < 0.1
        and (has_signal & (brightness <= _MAX_DARK_LEVEL)).mean() > _MIN_FAINT_FRACTION
    )


def _is_form(thumbnail: Thumbnail, region: Box) -> bool:
    """Return whether `region` shows a menu or a form.

    Computer graphics are perfectly flat between thin, high-contrast strokes. Tissue that is flat has no such strokes.
    """
    rows, columns = thumbnail.get_cell_slices(region)
    horizontal = thumbnail.horizontal_gradient[rows, columns]
    vertical = thumbnail.vertical_gradient[rows, columns][: len(horizontal) - 1, : horizontal.shape[1]]
    is_flat = (horizontal[:-1] == 0) | (vertical == 0)
    if np.count_nonzero(is_flat) <= _MIN_FORM_FLAT_FRACTION * is_flat.size:
        return False
    is_edge = horizontal > _MIN_FORM_STROKE_LEVELS
    return bool((is_edge[:, 1:] & is_edge[:, :-1]).any())  # a stroke is a cell with an edge on both sides


def _apply_opening(mask: Mask, side_length: int) -> Mask:
    """Erode and then dilate `mask` with a square, which removes everything thinner than `side_length` cells."""
    # The square is separable, and each shift doubles the window. The shifts add up to `side_length` - 1.
    shifts = [min(1 << power, side_length - (1 << power)) for power in range((side_length - 1).bit_length())]
    for _axis in range(2):
        for shift in shifts:
            mask = mask[shift:] & mask[:-shift]
        mask = mask.T
    mask = np.pad(mask, side_length - 1)
    for _axis in range(2):
        for shift in shifts:
            mask = mask[shift:] | mask[:-shift]
        mask = mask.T
    return mask


def _find_largest_run(counts: IndexArray) -> tuple[slice, bool]:
    """Return the connected run of nonzero `counts` with the largest sum, and whether another is almost as large."""
    boundaries = np.flatnonzero(np.diff(counts > 0, prepend=False, append=False)).tolist()
    runs = [slice(start, stop) for start, stop in zip(boundaries[::2], boundaries[1::2], strict=True)]
    largest, *smaller = sorted(runs, key=lambda run: -counts[run].sum()) or [slice(0, 0)]
    return largest, bool(smaller and counts[smaller[0]].sum() > _MAX_SECOND_RUN_RATIO * counts[largest].sum())
