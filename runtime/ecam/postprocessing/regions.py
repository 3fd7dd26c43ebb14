"""Regions: the connected areas in which the heatmap's local mean reaches the threshold."""

from dataclasses import dataclass

import contourpy
import numpy as np
from PIL import Image, ImageDraw

from ecam.array_types import Float64Array, Mask, Size
from ecam.imaging.geometry import Box
from ecam.postprocessing.scoring import get_sample_positions

_FOREGROUND_VALUE = 1
_FILLED_VALUE = 2


@dataclass(frozen=True)
class Region:
    """A connected area of tissue in which the heatmap's local mean reaches the threshold.

    The local mean is taken over windows of 112x112 pixels at the working size, at a stride of 16 pixels. Regions are
    listed in `Prediction.regions`. They are immutable and hashable, and can be pickled.

    Attributes:
        outline: The outer boundary, as a polygon of (x, y) points in the frame's pixels, rounded to 0.1. The first
            point is not repeated at the end, and holes are omitted.
        peak: The highest local score in the region, from the threshold to 1.
        share: The fraction of the tissue that the region covers, from 0 to 1. Holes do not count.
    """

    outline: tuple[tuple[float, float], ...]
    peak: float
    share: float


@dataclass(frozen=True, eq=False)
class LocalScoreMap:
    """The score of each window of `ecam.postprocessing.scoring`, and the geometry that locates it in the frame.

    Attributes:
        scores: Shape (rows, columns): each window's calibrated score.
        tissue: Shape (rows, columns): True for the window centers that lie on tissue.
        box: The bounding box of the field of view, in the frame's pixels.
        size: The working size to which `box` was resized.
    """

    scores: Float64Array
    tissue: Mask
    box: Box
    size: Size

    def get_mask_above(self, threshold: float) -> Mask:
        """Return a (rows, columns) mask of the windows on tissue whose score is at least `threshold`."""
        return (self.scores >= threshold) & self.tissue

    def compute_tissue_fraction(self, mask: Mask) -> float:
        """Return the fraction of the tissue that `mask`, a subset of `tissue`, covers."""
        return int(np.count_nonzero(mask)) / max(1, int(np.count_nonzero(self.tissue)))

    def find_regions(self, threshold: float) -> tuple[Region, ...]:
        """Return the 4-connected regions whose scores are at least `threshold`, in descending order of their peak."""
        remaining_mask, regions = self.get_mask_above(threshold), []
        while remaining_mask.any():
            row, column = np.unravel_index((self.scores * remaining_mask).argmax(), remaining_mask.shape)
            region_mask = _find_connected_component(remaining_mask, int(row), int(column))
            outline = self._trace_outline(region_mask, threshold)
            regions.append(Region(outline, float(self.scores[row, column]), self.compute_tissue_fraction(region_mask)))
            remaining_mask &= ~region_mask
        return tuple(regions)

    def _trace_outline(self, region_mask: Mask, threshold: float) -> tuple[tuple[float, float], ...]:
        """Interpolate the contour at `threshold` around one region, in the frame's pixels."""
        box, (width, height) = self.box, self.size
        x_coordinates = box.x + np.array([0, *get_sample_positions(width), width]) * box.width / width
        y_coordinates = box.y + np.array([0, *get_sample_positions(height), height]) * box.height / height
        # The distance from the threshold is negated outside this region, so that other regions get no contour.
        signed_margins = np.where(region_mask, 1, -1) * (np.abs(self.scores - threshold) + 1e-9)
        generator = contourpy.contour_generator(
            x_coordinates, y_coordinates, np.pad(signed_margins, 1, "edge"), fill_type="OuterOffset"
        )
        points, ring_offsets = (np.asarray(arrays[0]) for arrays in generator.filled(0, 2))
        outer_ring = points[: ring_offsets[1] - 1]  # a ring ends with its first point, and the holes follow it
        return tuple((x, y) for x, y in outer_ring.round(1).tolist())


def _find_connected_component(mask: Mask, row: int, column: int) -> Mask:
    """Return the 4-connected component of `mask` that contains (`row`, `column`)."""
    image = Image.fromarray(mask * np.uint8(_FOREGROUND_VALUE)).copy()
    ImageDraw.floodfill(image, (column, row), _FILLED_VALUE)
    return np.asarray(np.asarray(image) == _FILLED_VALUE)
