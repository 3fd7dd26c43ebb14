"""Drawing of heatmaps and notices on a frame, in place and in the frame's own pixel format.

A heatmap has a lower resolution than the frame. Each plane of the frame is therefore divided into tiles of about one
heatmap pixel, and all bytes of a tile are blended with the same color. The blend uses fixed-point arithmetic:

    output = input * (128 - alpha) // 128 + premultiplied color

A lookup table holds both terms for each heatmap level, already converted to the frame's color space and byte order.
"""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from ecam.array_types import Float32Array, IndexArray, Mask, Pixels
from ecam.imaging.frame import Frame
from ecam.imaging.geometry import Box
from ecam.imaging.gpu_arrays import get_array_module
from ecam.imaging.pixel_formats import UNUSED_CHANNEL, PixelLayout, Plane
from ecam.render.colormap import HeatmapColormap, quantize_heatmap

_BAND_BYTES = 1 << 18  # a CPU blends this much at a time, so that the intermediate arrays stay in its cache
_TISSUE_EROSION_PIXELS = 2
_NOTICE_BACKGROUND_LEVEL = 60


def draw_heatmap(canvas: Frame, region: Box, heatmap: Float32Array, tissue: Mask, colormap: HeatmapColormap) -> None:
    """Blend a heatmap into a frame, in place.

    Args:
        canvas: A writable frame in any pixel format, on the CPU or on the current GPU.
        region: The part of `canvas` that the heatmap is resized to.
        heatmap: Probabilities of shape (h, w), on the same device as `canvas`.
        tissue: A NumPy mask of shape (h, w). Pixels outside it are left unchanged.
        colormap: The colors to use.
    """
    xp = canvas.xp
    is_pixel_aligned = heatmap.shape[::-1] == region[2:] and not canvas.layout.yuv
    levels = quantize_heatmap(heatmap) * xp.asarray(tissue if is_pixel_aligned else _erode_tissue_mask(tissue))
    for plane_view, plane in canvas.layout.get_plane_views(canvas.pixels, region):
        row_count, group_count, group_bytes = plane_view.shape
        tile_height = max(1, round(row_count / levels.shape[0]))
        tile_width = max(1, round(group_count / levels.shape[1]))
        heatmap_rows = _compute_tile_centers(row_count, tile_height, levels.shape[0])
        heatmap_columns = _compute_tile_centers(group_count, tile_width, levels.shape[1])
        tile_levels = levels.take(xp.asarray(heatmap_rows), axis=0).take(xp.asarray(heatmap_columns), axis=1)
        blend_table = xp.asarray(_get_blend_table(colormap, canvas.layout, plane, tile_width))
        band_height = max(1, _BAND_BYTES // (tile_height * group_count * group_bytes))
        for rows, columns in _split_into_bands(tile_levels, colormap.first_level, band_height):
            band = plane_view[
                rows.start * tile_height : rows.stop * tile_height,
                columns.start * tile_width : columns.stop * tile_width,
            ]
            _blend_band(band, blend_table.take(tile_levels[rows, columns], axis=0), tile_height)


def _erode_tissue_mask(tissue: Mask) -> Mask:
    """Return an eroded copy of `tissue`, so that no enlarged heatmap pixel extends beyond the field."""
    eroded = tissue.copy()
    for _ in range(_TISSUE_EROSION_PIXELS):
        eroded[1:-1] &= eroded[2:] & eroded[:-2]
        eroded[:, 1:-1] &= eroded[:, 2:] & eroded[:, :-2]
    return eroded


def _compute_tile_centers(plane_length: int, tile_length: int, heatmap_length: int) -> IndexArray:
    """Return the index of the heatmap pixel at the center of each tile along one axis."""
    doubled_centers = 2 * np.arange(0, plane_length, tile_length) + tile_length
    return np.minimum(doubled_centers * heatmap_length // (2 * plane_length), heatmap_length - 1)


@lru_cache
def _get_blend_table(
    colormap: HeatmapColormap, layout: PixelLayout, plane: Plane, tile_width: int
) -> NDArray[np.uint16]:
    """Return the blend coefficients for a tile row of `tile_width` byte groups, with shape (256 levels, bytes).

    The high byte of each is 128 - alpha, and the low byte is the premultiplied color.
    """
    rgba, byte_channels = colormap.build_lookup_table(), np.tile(plane.byte_channels, tile_width)
    alpha = rgba[:, 3:].astype(np.uint16) // 2 * (byte_channels != UNUSED_CHANNEL)
    colors = layout.convert_from_rgb(rgba[:, :3])[:, byte_channels]
    premultiplied_colors = (colors * alpha + 127) >> 7  # rounded up, because the frame's term is rounded down
    return np.ascontiguousarray((128 - alpha) << 8 | premultiplied_colors)


def _split_into_bands(tile_levels: Pixels, first_colored_level: int, band_height: int) -> list[tuple[slice, slice]]:
    """Return the rows and columns of tiles to blend in each pass.

    On a CPU, bands of `band_height` tile rows cover the bounding box of the colored tiles. A GPU uses a single pass.
    """
    if get_array_module(tile_levels) is not np:
        return [(slice(0, tile_levels.shape[0]), slice(0, tile_levels.shape[1]))]
    is_colored = tile_levels >= first_colored_level
    rows, columns = np.flatnonzero(is_colored.any(1)), np.flatnonzero(is_colored.any(0))
    if not len(rows):
        return []
    column_slice = slice(int(columns[0]), int(columns[-1]) + 1)
    return [(slice(top, top + band_height), column_slice) for top in range(rows[0], rows[-1] + 1, band_height)]


def _blend_band(band: Pixels, coefficients: NDArray[np.uint16], tile_height: int) -> None:
    """Blend `band` in place, with `coefficients` from `_get_blend_table` of shape (tile rows, tiles, bytes)."""
    byte_rows = band.reshape(band.shape[0], -1)
    row_length = byte_rows.shape[1]
    full_tile_rows, remaining_rows = divmod(byte_rows.shape[0], tile_height)
    coefficients = coefficients.reshape(coefficients.shape[0], 1, -1)[:, :, :row_length]
    frame_weights, premultiplied_colors = coefficients >> 8, coefficients.astype(np.uint8)
    split_row = full_tile_rows * tile_height
    sections = [(byte_rows[:split_row].reshape(full_tile_rows, tile_height, row_length), slice(full_tile_rows))]
    if remaining_rows:  # the last row of tiles is incomplete
        sections.append((byte_rows[None, split_row:], slice(full_tile_rows, None)))
    for section, tile_rows in sections:
        weighted = section.astype(np.uint16)
        weighted *= frame_weights[tile_rows]
        weighted >>= 7
        section[...] = weighted
        section += premultiplied_colors[tile_rows]


def draw_notice(canvas: Frame, region: Box, text: str, *, vertical_position: float = 0.5) -> None:
    """Draw one line of white text on a gray background, in place.

    Args:
        canvas: A writable frame in any pixel format, on the CPU or on the current GPU.
        region: The box in which the notice is centered horizontally. It also determines the font size.
        text: The text, which is clipped if it does not fit.
        vertical_position: From 0 for the top of `region` to 1 for its bottom.
    """
    font_size = max(8, min(region.height // 20, region.width // 26))
    notice = _render_notice_image(text, font_size)[: region.height, : region.width]
    (height, width), layout = notice.shape, canvas.layout
    x = region.x + (region.width - width) // 2
    y = region.y + round((region.height - height) * vertical_position)
    channels_by_gray_level = layout.convert_from_rgb(np.arange(256, dtype=np.uint8)[:, None].repeat(3, 1))
    for plane_view, plane in layout.get_plane_views(canvas.pixels, Box(x, y, width, height)):
        row_count, group_count, _ = plane_view.shape
        for byte_index, channel in enumerate(plane.byte_channels):
            if channel == UNUSED_CHANNEL:
                continue
            column_in_group = plane.byte_channels[:byte_index].count(channel)
            gray_levels = notice[:: plane.group_height, column_in_group :: plane.group_width][:row_count, :group_count]
            plane_view[:, :, byte_index] = canvas.xp.asarray(channels_by_gray_level[:, channel].take(gray_levels))


@lru_cache(maxsize=256)
def _render_notice_image(text: str, font_size: int) -> Pixels:
    """Render `text` with its background as a grayscale image."""
    font = ImageFont.load_default(font_size)
    image = Image.new("L", (round(font.getlength(text)) + font_size, font_size * 3 // 2), _NOTICE_BACKGROUND_LEVEL)
    ImageDraw.Draw(image).text((image.width / 2, image.height / 2), text, 255, font, "mm")
    return np.asarray(image)
