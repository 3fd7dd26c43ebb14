"""Rendering of a proxy video's frames: the field of view, above a strip that contains the heatmap.

A page that is opened from a file may draw a video's pixels, but may not read them. The heatmap is therefore stored in
the frame itself, which also keeps the two synchronized. The strip has three panels that web/player.js blends over the
image: the color premultiplied by its opacity, the opacity, and the outline.
"""

from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
from PIL import Image
from typing_extensions import Self

from ecam.array_types import Float32Array, Mask, Pixels, Size
from ecam.imaging.field_detection.detector import FieldDetection
from ecam.imaging.geometry import Box
from ecam.imaging.resize import compute_nearest_indices, resize_heatmap, resize_image
from ecam.inference.prediction import Prediction
from ecam.media.video.canvas import Canvas, YuvScaler, fit_even_box
from ecam.rejection import BLURRED, TOO_DARK, WASHED_OUT
from ecam.render.colormap import HeatmapColormap, quantize_heatmap
from ecam.render.redaction import apply_mask, compute_visible_mask

_PANEL_COUNT = 3
_MAX_HEIGHT_PX = 540
_SIZE_MULTIPLE_PX = 2 * _PANEL_COUNT  # H.264 requires even dimensions, for the panels too
# Such frames nearly always show tissue, but a dim patient form or a blurred face is rejected for these reasons too.
_REASONS_SHOWN_BLURRED = {TOO_DARK, BLURRED, WASHED_OUT}
_BLUR_RESOLUTION_PX = 16  # neither text nor a face is recognizable at 16x16 pixels
_OPACITY_GAIN = 2  # the strip stores the slider's maximum opacity, which is twice the default


@dataclass(frozen=True)
class FrameRenderer:
    """Renders the frames of one proxy video.

    Attributes:
        width: The width of the image and of the strip, in pixels.
        height: The height of the image without the strip, in pixels.
        keep_unassessed: Whether to show the field of a rejected frame unchanged, instead of blurred or black.
    """

    width: int
    height: int
    keep_unassessed: bool = field(kw_only=True)
    _image_scaler: YuvScaler = field(default_factory=YuvScaler)
    _strip_scaler: YuvScaler = field(default_factory=YuvScaler)

    @classmethod
    def from_prediction(cls, prediction: Prediction, *, keep_unassessed: bool) -> Self:
        """Create a renderer with the aspect ratio of one frame's field. Fields of other shapes are letterboxed.

        Args:
            prediction: The prediction of the frame. If it has no field, the whole frame is used.
            keep_unassessed: See the attribute.

        Returns:
            A renderer whose image is at most 540 pixels high, with an aspect ratio between 1:1 and 2:1.
        """
        width, height = prediction.frame_size
        field_box = prediction.field.get_bounding_box(width, height) if prediction.field else Box(0, 0, width, height)
        height = min(height, _MAX_HEIGHT_PX)
        unaligned_size = height * min(max(field_box.width / field_box.height, 1), 2), height
        width, height = (_SIZE_MULTIPLE_PX * round(length / _SIZE_MULTIPLE_PX) for length in unaligned_size)
        return cls(width, height, keep_unassessed=keep_unassessed)

    @property
    def canvas_size(self) -> Size:
        """The width and height of a video frame, including the strip."""
        return self.width, self.height + self.height // _PANEL_COUNT

    def create_black_canvas(self) -> Canvas:
        """Return a black video frame."""
        return Canvas(*self.canvas_size)

    def render_frame(self, pixels: Pixels, prediction: Prediction, detection: FieldDetection | None) -> Canvas:
        """Render a frame's field and heatmap. Everything outside the field is black.

        Args:
            pixels: The H x W x 3 RGB frame.
            prediction: The frame's prediction.
            detection: The result of field detection on this frame, or None to compute it. See `compute_visible_mask`.

        Returns:
            The video frame. Unless `keep_unassessed` is set, a rejected frame is blurred or black.
        """
        canvas = self.create_black_canvas()
        is_shown_unchanged = prediction.reason is None or self.keep_unassessed
        if prediction.field is None or not (is_shown_unchanged or prediction.reason in _REASONS_SHOWN_BLURRED):
            return canvas
        field_box = prediction.field.get_bounding_box(*prediction.frame_size)
        target_box = fit_even_box((field_box.width, field_box.height), (self.width, self.height))
        target_size = target_box.width, target_box.height
        visible_mask = compute_visible_mask(pixels, prediction.field, field_box, target_size, detection)
        image = np.ascontiguousarray(pixels)[field_box.slices]
        if not is_shown_unchanged:
            image = _blur_image(image, visible_mask)
        canvas.paste_image(image, target_box, self._image_scaler, visible_mask)
        heatmap = prediction.heatmap
        if heatmap is not None and (strip := self._render_strip(heatmap, prediction, field_box)) is not None:
            canvas.paste_image(strip, Box(0, self.height, self.width, len(strip)), self._strip_scaler)
        return canvas

    def render_thumbnail(self, canvas_pixels: Pixels) -> Pixels:
        """Render an event's thumbnail.

        Args:
            canvas_pixels: A result of `render_frame`, converted to RGB.

        Returns:
            The image on the left, and the image with its heatmap on the right, each with the size of a panel.
        """
        panels = np.split(canvas_pixels[self.height :], _PANEL_COUNT, axis=1)
        color, opacity, _ = (panel / _OPACITY_GAIN for panel in panels)
        image = resize_image(canvas_pixels[: self.height], color.shape[1], color.shape[0])
        return np.hstack([image, (image * (1 - opacity / 255) + color).astype(np.uint8)])

    def _render_strip(self, heatmap: Float32Array, prediction: Prediction, field_box: Box) -> Pixels | None:
        """Return the three panels as one RGB image, or None if the heatmap is transparent everywhere."""
        panel_width, panel_height = self.width // _PANEL_COUNT, self.height // _PANEL_COUNT
        target_box = Box(0, 0, panel_width, panel_height).fit_aspect_ratio(field_box.width, field_box.height)
        region, (row_count, column_count) = prediction.region, heatmap.shape
        region_y = field_box.y - region.y + compute_nearest_indices(field_box.height, target_box.height)
        region_x = field_box.x - region.x + compute_nearest_indices(field_box.width, target_box.width)
        rows, columns = region_y * row_count // region.height, region_x * column_count // region.width
        levels = quantize_heatmap(heatmap.take(rows, axis=0).take(columns, axis=1))
        colored_mask = levels >= prediction.colormap.first_level
        if not colored_mask.any():
            return None
        strip = np.zeros((panel_height, self.width, 3), np.uint8)
        color_panel, opacity_panel, outline_panel = np.split(strip, _PANEL_COUNT, axis=1)
        lookup_tables = _build_panel_lookup_tables(prediction.colormap)
        for panel, lookup_table in zip((color_panel, opacity_panel), lookup_tables, strict=True):
            panel[target_box.slices] = lookup_table.take(levels, axis=0)
        padded_mask = np.pad(colored_mask, 1)
        interior_mask = padded_mask[:-2, 1:-1] & padded_mask[2:, 1:-1] & padded_mask[1:-1, :-2] & padded_mask[1:-1, 2:]
        outline_panel[target_box.slices][colored_mask & ~interior_mask] = 255
        return strip


def _blur_image(image: Pixels, visible_mask: Mask) -> Pixels:
    """Return `image` blurred, at a quarter of the mask's size. Pixels outside the mask do not contribute."""
    subsampled_mask = visible_mask[::4, ::4]
    subsampled_pixels = resize_heatmap(image, subsampled_mask.shape[1], subsampled_mask.shape[0])
    masked_image = Image.fromarray(apply_mask(subsampled_pixels, subsampled_mask))
    coarse_image = masked_image.resize((_BLUR_RESOLUTION_PX, _BLUR_RESOLUTION_PX), Image.Resampling.BOX)
    return np.asarray(coarse_image.resize(masked_image.size, Image.Resampling.BILINEAR))


@lru_cache
def _build_panel_lookup_tables(colormap: HeatmapColormap) -> tuple[Pixels, Pixels]:
    """Return two RGB tables indexed by heatmap level: the premultiplied color, and the opacity as gray."""
    rgba_table = colormap.build_lookup_table()
    opacity = _OPACITY_GAIN * rgba_table[:, 3:].astype(float).repeat(3, axis=1)
    return (rgba_table[:, :3] * opacity / 255).round().astype(np.uint8), opacity.astype(np.uint8)
