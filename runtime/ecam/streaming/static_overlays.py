"""Detection of overlays that stay constant while the tissue moves.

These are logos, watermarks, and text that cannot be recognized in a single frame. The video is divided into windows.
Within each, the minimum and maximum of every thumbnail cell are accumulated, and the window ends once most of the field
has changed. A cell that is constant and not dark in two consecutive windows belongs to an overlay.
"""

import numpy as np

from ecam.array_types import Mask, Pixels
from ecam.imaging.field_detection.thumbnail import Thumbnail, compute_max_channel_difference
from ecam.imaging.geometry import Box, Field

_MIN_WINDOW_THUMBNAILS = 15
_MAX_STATIC_RANGE_LEVELS = 16  # between a cell's minimum and maximum in a window
_MIN_MOVING_RANGE_LEVELS = 56
_MIN_MOVING_FRACTION = 0.7  # of the field's cells, for a window to end
_MAX_SHADOW_LEVEL = 48  # the lumen or a shadow can stay this dark however the endoscope moves
_TILE_SIDE_CELLS = 6
_MIN_STATIC_CELLS_PER_TILE = 2


class StaticOverlayDetector:
    """Finds the static overlays in one video whose frames all have the same size.

    Attributes:
        boxes: The overlays in frame pixels, as of the last completed window.
    """

    def __init__(self) -> None:
        self.boxes: list[Box] = []
        self._cell_ranges: tuple[Pixels, Pixels] | None = None
        self._thumbnail_count = 0
        self._previous_static_mask: Mask | None = None

    def add_thumbnail(self, thumbnail: Thumbnail, field: Field) -> None:
        """Add a frame's `thumbnail` to the window, and update `boxes` if enough of `field` has changed to end it."""
        minimum, maximum = self._cell_ranges or (thumbnail.planes, thumbnail.planes)
        minimum, maximum = np.minimum(minimum, thumbnail.planes), np.maximum(maximum, thumbnail.planes)
        self._cell_ranges = minimum, maximum
        self._thumbnail_count += 1
        if self._thumbnail_count < _MIN_WINDOW_THUMBNAILS:
            return
        variation = compute_max_channel_difference(maximum, minimum)
        (row_count, column_count), stride = variation.shape, thumbnail.stride
        tissue = field.render_mask(Box(0, 0, column_count * stride, row_count * stride), column_count, row_count)
        moving_count = np.count_nonzero(tissue & (variation > _MIN_MOVING_RANGE_LEVELS))
        if moving_count <= _MIN_MOVING_FRACTION * np.count_nonzero(tissue):
            return
        static_mask = tissue & (variation <= _MAX_STATIC_RANGE_LEVELS) & (minimum.max(0) > _MAX_SHADOW_LEVEL)
        if self._previous_static_mask is not None:
            self.boxes = _compute_overlay_boxes(static_mask & self._previous_static_mask, stride)
        self._previous_static_mask, self._cell_ranges, self._thumbnail_count = static_mask, None, 0


def _compute_overlay_boxes(static_mask: Mask, stride: int) -> list[Box]:
    """Return merged boxes, in frame pixels, around the tiles that have enough static cells."""
    rows, columns = np.nonzero(static_mask)
    tiles, cell_counts = np.unique(np.stack([columns, rows], 1) // _TILE_SIDE_CELLS, axis=0, return_counts=True)
    tile_size = _TILE_SIDE_CELLS * stride
    return Box.merge_overlapping(
        Box(tile_x * tile_size, tile_y * tile_size, tile_size, tile_size).expand(tile_size // 2)
        for tile_x, tile_y in tiles[cell_counts >= _MIN_STATIC_CELLS_PER_TILE].tolist()
    )
