"""The geometry of a frame's field of view, which is the part of the screen that shows tissue.

`Box` and `Field` describe regions in a frame's pixels. `CropGeometry` is a field prepared for one screen size and one
model: the box to crop, the working size to resize it to, and the tissue mask at that size.

The origin is the frame's top left corner, x increases to the right and y downward. Coordinates refer to the corners of
pixels, so pixel (x, y) spans x to x + 1 and y to y + 1.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, reduce
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from ecam import limits
from ecam.array_types import Mask, Size
from ecam.errors import FrameError
from ecam.imaging.masked_mean import ColorSampleGrid, MaskedMean

_ELLIPSE_VERTEX_COUNT = 64


class Box(NamedTuple):
    """An axis-aligned rectangle in a frame's pixels, with the origin at the frame's top left corner.

    A box is an immutable tuple `(x, y, width, height)`, so it can be shared between threads.

    Attributes:
        x: The column of its left edge.
        y: The row of its top edge.
        width: Its width in pixels.
        height: Its height in pixels.
    """

    x: int
    y: int
    width: int
    height: int

    @property
    def slices(self) -> tuple[slice, slice]:
        """The row and column slices, so that `frame[box.slices]` crops the box. `x` and `y` must not be negative."""
        return slice(self.y, self.y + self.height), slice(self.x, self.x + self.width)

    @property
    def corners(self) -> tuple[tuple[int, int], ...]:
        """The four (x, y) corners, clockwise from the top left."""
        right, bottom = self.x + self.width, self.y + self.height
        return (self.x, self.y), (right, self.y), (right, bottom), (self.x, bottom)

    def expand(self, margin: int) -> "Box":
        """Add a margin on all four sides.

        Args:
            margin: The margin in pixels. A negative value shrinks the box.

        Returns:
            A new box with the same center. It is not clipped to any frame.
        """
        return Box(self.x - margin, self.y - margin, self.width + 2 * margin, self.height + 2 * margin)

    def fit_aspect_ratio(self, width: int, height: int) -> "Box":
        """Fit a box with the aspect ratio `width` : `height` into this one.

        Args:
            width: The ratio's horizontal term, above 0.
            height: The ratio's vertical term, above 0.

        Returns:
            The largest such box, centered in this one and at least 1x1 pixels.
        """
        scale = min(self.width / width, self.height / height)
        width, height = max(1, round(width * scale)), max(1, round(height * scale))
        return Box(self.x + (self.width - width) // 2, self.y + (self.height - height) // 2, width, height)

    def union(self, other: "Box") -> "Box":
        """Return the smallest box that contains both this box and `other`."""
        xs, ys = zip(*self.corners, *other.corners, strict=True)
        return Box(min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys))

    def contains(self, other: "Box") -> bool:
        """Return whether `other` lies entirely inside this box. A box contains itself."""
        return self.union(other) == self

    def overlaps(self, other: "Box") -> bool:
        """Return whether this box and `other` have a pixel in common. Boxes that only touch do not overlap."""
        union = self.union(other)
        return union.width < self.width + other.width and union.height < self.height + other.height

    @staticmethod
    def merge_overlapping(boxes: Iterable["Box"]) -> list["Box"]:
        """Replace overlapping boxes with their union, repeatedly.

        Args:
            boxes: The boxes to merge, in any order.

        Returns:
            Boxes that cover all of `boxes`, and of which no two overlap.
        """
        disjoint_boxes: list[Box] = []
        for box in boxes:
            while overlapping := [other for other in disjoint_boxes if other.overlaps(box)]:
                disjoint_boxes = [other for other in disjoint_boxes if other not in overlapping]
                box = reduce(Box.union, overlapping, box)
            disjoint_boxes.append(box)
        return disjoint_boxes


def _parse_box(values: tuple[int, int, int, int]) -> Box:
    """Validate a caller's (x, y, width, height), and convert it to a `Box` of integers."""
    if len(values) != 4 or min(values[2:]) <= 0:
        raise FrameError(f"a box must be (x, y, width, height) with a positive width and height, got {values}")
    return Box(*map(int, values))


@dataclass(frozen=True)
class Field:
    """A field of view: the part of a frame that shows tissue, as a polygon minus some boxes.

    Create one with `Field.rectangle`, `Field.round` or `Field.octagon`, or pass any polygon to the constructor. A field
    is immutable and hashable, so it can be shared between threads.

    Attributes:
        outline: A tuple of the polygon's (x, y) vertices, in a frame's pixels from its top left corner.
        excluded: A tuple of the boxes that are not tissue, such as insets and text.
    """

    outline: tuple[tuple[float, float], ...]
    excluded: tuple[Box, ...] = ()

    @classmethod
    def rectangle(cls, x: int, y: int, width: int, height: int) -> "Field":
        """Create a rectangular field.

        Args:
            x: The column of its left edge.
            y: The row of its top edge.
            width: Its width in pixels.
            height: Its height in pixels.

        Returns:
            The field, with no excluded boxes.

        Raises:
            FrameError: If `width` or `height` is not positive.
        """
        return cls(_parse_box((x, y, width, height)).corners)

    @classmethod
    def round(cls, x: int, y: int, width: int, height: int) -> "Field":
        """Create the circular or elliptical field that is inscribed in a box.

        The box may extend beyond the frame, for a circle that the frame's edges cut off.

        Args:
            x: The column of the box's left edge.
            y: The row of the box's top edge.
            width: The box's width in pixels.
            height: The box's height in pixels.

        Returns:
            A polygon of 64 vertices, with no excluded boxes.

        Raises:
            FrameError: If `width` or `height` is not positive.
        """
        _parse_box((x, y, width, height))
        angles = [math.tau * index / _ELLIPSE_VERTEX_COUNT for index in range(_ELLIPSE_VERTEX_COUNT)]
        return cls(
            tuple((x + width * (1 + math.cos(angle)) / 2, y + height * (1 + math.sin(angle)) / 2) for angle in angles)
        )

    @classmethod
    def octagon(cls, x: int, y: int, width: int, height: int, corner: float = 0.2) -> "Field":
        """Create an octagonal field: a box whose corners are cut off at 45 degrees.

        Args:
            x: The column of the box's left edge.
            y: The row of the box's top edge.
            width: The box's width in pixels.
            height: The box's height in pixels.
            corner: How far each cut extends along the box's edges, as a fraction of its shorter side, from 0 to 0.5.

        Returns:
            The field, with no excluded boxes.

        Raises:
            FrameError: If `width` or `height` is not positive.
        """
        (left, top), _, (right, bottom), _ = _parse_box((x, y, width, height)).corners
        cut = corner * min(width, height)
        xs = (left + cut, right - cut, right, right, right - cut, left + cut, left, left)
        ys = (top, top, top + cut, bottom - cut, bottom, bottom, bottom - cut, top + cut)
        return cls(tuple(zip(xs, ys, strict=True)))

    def exclude_boxes(self, boxes: Iterable[tuple[int, int, int, int]]) -> "Field":
        """Exclude more boxes from the field.

        Args:
            boxes: Each is a `Box` or (x, y, width, height), in the frame's pixels.

        Returns:
            A field with the same outline, and with `boxes` appended to `excluded`.

        Raises:
            FrameError: If a box does not have four values, or its width or height is not positive.
        """
        new_boxes = tuple(map(_parse_box, boxes))
        return replace(self, excluded=self.excluded + new_boxes) if new_boxes else self

    def rescale(self, region: Box, size: Size) -> "Field":
        """Convert the field to the coordinates of a cropped and resized frame.

        Args:
            region: The part of the frame that is cropped.
            size: The width and height in pixels that `region` is resized to.

        Returns:
            The field in the new image's pixels. Excluded boxes are rounded outward.
        """
        x_scale, y_scale = size[0] / region.width, size[1] / region.height

        def transform_point(x: float, y: float) -> tuple[float, float]:
            return round((x - region.x) * x_scale, 6), round((y - region.y) * y_scale, 6)

        def transform_box(box: Box) -> Box:
            (left, top), (right, bottom) = transform_point(*box.corners[0]), transform_point(*box.corners[2])
            x, y = math.floor(left), math.floor(top)
            return Box(x, y, math.ceil(right) - x, math.ceil(bottom) - y)

        outline = tuple(transform_point(*vertex) for vertex in self.outline)
        return Field(outline, tuple(map(transform_box, self.excluded)))

    def get_bounding_box(self, width: int, height: int) -> Box:
        """Return the outline's bounding box, clipped to a frame.

        Args:
            width: The frame's width in pixels.
            height: The frame's height in pixels.

        Returns:
            A box of at least 1x1 pixels inside the frame.

        Raises:
            FrameError: If the field lies entirely outside the frame.
        """
        left, top, right, bottom = self._bounds
        left, top, right, bottom = max(left, 0), max(top, 0), min(right, width), min(bottom, height)
        if right <= left or bottom <= top:
            raise FrameError(f"the field lies outside the {width}x{height} frame; specify it in the frame's pixels")
        return Box(left, top, right - left, bottom - top)

    def render_mask(self, box: Box, width: int, height: int) -> Mask:
        """Rasterize the field.

        Args:
            box: The part of the frame that the mask covers.
            width: The mask's width in pixels.
            height: The mask's height in pixels.

        Returns:
            Shape (height, width): True for tissue. The mask stops about one pixel short of the outline and of the
                excluded boxes. It is cached and read-only, so copy it before modifying it.
        """
        return _rasterize_field(self, box, width, height)

    @cached_property
    def _bounds(self) -> tuple[int, int, int, int]:
        """The outline's left, top, right and bottom."""
        xs, ys = zip(*self.outline, strict=True)
        return round(min(xs)), round(min(ys)), round(max(xs)), round(max(ys))


@lru_cache(maxsize=8)
def _rasterize_field(field: Field, box: Box, width: int, height: int) -> Mask:
    def transform_point(x: float, y: float) -> tuple[float, float]:
        return (x - box.x) * width / box.width, (y - box.y) * height / box.height

    # An outline runs between pixels, so the canvas has one element for each pixel corner.
    canvas = Image.new("L", (width + 1, height + 1))
    draw = ImageDraw.Draw(canvas)
    draw.polygon([transform_point(*vertex) for vertex in field.outline], fill=1)
    for excluded_box in field.excluded:
        draw.polygon([transform_point(*corner) for corner in excluded_box.corners], fill=0)
    # A pixel is tissue if the corners one pixel beyond its own are inside. Without this erosion, rounding and resizing
    # leave black pixels along the outline, which the network mistakes for vessels.
    is_corner_inside = np.pad(np.asarray(canvas).view(np.bool_), 1, "edge")
    vertically_eroded = is_corner_inside[:-3] & is_corner_inside[3:]
    mask: Mask = vertically_eroded[:, :-3] & vertically_eroded[:, 3:]
    mask.flags.writeable = False
    return mask


def create_full_mask(height: int, width: int) -> Mask:
    """Return a new mask of shape (`height`, `width`) that is True everywhere."""
    return np.ones((height, width), np.bool_)


@dataclass(frozen=True, eq=False)
class CropGeometry:
    """How a screen is cropped, resized and masked to give the network's input.

    Instances are compared and hashed by identity, which makes them cheap cache keys. `get_crop_geometry` returns the
    same instance for the same arguments.

    Attributes:
        region: The field's bounding box on the screen.
        size: The working size (w, h) that `region` is resized to.
        tissue: The tissue mask of shape (h, w), or None if every pixel is tissue.
    """

    region: Box
    size: Size
    tissue: Mask | None

    @cached_property
    def mask(self) -> Mask:
        """The tissue mask of shape (h, w), even if `tissue` is None."""
        width, height = self.size
        return create_full_mask(height, width) if self.tissue is None else self.tissue

    @cached_property
    def masked_mean(self) -> MaskedMean:
        """A callable that averages arrays of shape (..., h, w) over the tissue."""
        return MaskedMean(self.mask)

    @cached_property
    def sample_grid(self) -> ColorSampleGrid:
        """The grid on which the tissue's color is sampled."""
        return ColorSampleGrid(self.mask)


def compute_working_size(region: Box, working_height: int | None) -> Size:
    """Compute the size at which a region enters the network.

    Args:
        region: The field's bounding box, whose aspect ratio is preserved.
        working_height: The model's input height in pixels, or None to keep the region's size.

    Returns:
        The width and height in pixels.

    Raises:
        FrameError: If the result is outside the limits of `ecam.limits`.
    """
    height = working_height or region.height
    width = max(1, round(region.width * height / region.height))
    if min(width, height) < limits.MIN_SIDE_LENGTH or width * height > limits.MAX_WORKING_PIXELS:
        raise FrameError(
            f"the working size must be at least {limits.MIN_SIDE_LENGTH}x{limits.MIN_SIDE_LENGTH} and at most "
            f"{limits.MAX_WORKING_PIXELS:,} pixels, got {width}x{height} for a field of "
            f"{region.width}x{region.height}; check the frame's shape"
        )
    return width, height


@lru_cache(maxsize=8)
def get_crop_geometry(field: Field, screen_size: Size, working_height: int | None) -> CropGeometry:
    """Return the cached geometry of a field on a screen.

    Args:
        field: The field of view, in the screen's pixels.
        screen_size: The whole frame's width and height.
        working_height: The model's input height in pixels, or None to keep the field's size.

    Returns:
        The same instance for the same arguments, so that other caches can use it as their key.

    Raises:
        FrameError: If the field lies outside the screen or has no tissue, or its working size is outside the limits.
    """
    region = field.get_bounding_box(*screen_size)
    size = compute_working_size(region, working_height)
    if not field.excluded and set(field.outline) == set(region.corners):
        return CropGeometry(region, size, None)
    tissue = field.render_mask(region, *size)
    if not tissue.any():
        raise FrameError("the excluded boxes cover the whole field; make them smaller")
    return CropGeometry(region, size, tissue)
