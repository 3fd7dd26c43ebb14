"""Resizing of frames and heatmaps.

Frames are resized by one separable filter, in training and deployment, on the CPU and the GPU. When an axis shrinks by
a factor of two or more, an output pixel is the mean of the whole source pixels that it covers (a box filter).
Otherwise the filter is bilinear. A tap is one source pixel that contributes to an output pixel.

The filter needs only gathers and integer sums, so NumPy, CuPy and the ONNX graph produce identical bytes from the same
kernels. YUV is converted afterwards in floating point, so there a rare byte may differ by one.

Heatmaps are smooth, so they are resized by nearest neighbor.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from types import ModuleType
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from ecam.array_types import Float32Array, IndexArray, Pixels, Size
from ecam.imaging.geometry import Box
from ecam.imaging.pixel_formats import PixelLayout, validate_pixel_count

_MAX_WEIGHT_SUM = 16  # each pass multiplies a byte by at most this, so the result of two passes fits in uint16

_ScalarT = TypeVar("_ScalarT", bound=np.generic)
_Uint16Array = NDArray[np.uint16]


@dataclass(frozen=True)
class ResampleKernel:
    """A filter along one axis: each output pixel is the weighted sum of its taps, divided by `weight_sum`.

    Attributes:
        indices: Shape (taps, output length): each tap's source index. `get_buffer_kernels` adds a third axis.
        weights: Shape (taps, output length).
        weight_sum: The sum of each output pixel's weights.
        uniform_tap_offsets: Each tap's distance in bytes from the first tap, if there are several unweighted taps and
            those distances are the same for all output pixels. Only `get_buffer_kernels` sets it, for columns.
    """

    indices: IndexArray
    weights: _Uint16Array
    weight_sum: int
    uniform_tap_offsets: tuple[int, ...] | None = None

    @property
    def is_weighted(self) -> bool:
        """False if every weight is 1."""
        return self.weight_sum != len(self.weights)


def create_resample_kernel(source_length: int, target_length: int) -> ResampleKernel:
    """Create the kernel that resizes an axis of `source_length` pixels to `target_length` pixels."""
    centers = (np.arange(target_length) + 0.5) * source_length / target_length
    box_length = source_length // target_length
    if box_length >= 2 or source_length == target_length:
        weight_sum = tap_count = min(box_length, _MAX_WEIGHT_SUM)  # a longer box is sampled evenly
        box_starts = np.floor(centers - box_length / 2 + 0.5).astype(np.intp)
        indices = box_starts + ((2 * np.arange(tap_count) + 1) * box_length // (2 * tap_count))[:, None]
        weights = np.ones_like(indices)
    else:
        weight_sum = _MAX_WEIGHT_SUM
        fixed_point_positions = np.rint((centers - 0.5) * weight_sum).astype(np.intp)
        lower_indices, upper_weights = np.divmod(fixed_point_positions, weight_sum)
        indices = np.stack([lower_indices, lower_indices + 1])
        weights = np.stack([weight_sum - upper_weights, upper_weights])
    return ResampleKernel(indices.clip(0, source_length - 1), weights.astype(np.uint16), weight_sum)


@lru_cache(maxsize=16)
def get_buffer_kernels(
    layout: PixelLayout, frame_width: int, region: Box, size: Size
) -> tuple[ResampleKernel, ResampleKernel]:
    """Return the cached kernels that crop and resize a frame by indexing its raw buffer.

    The vertical pass runs first, and produces one row per output row and plane. The planes' rows are concatenated, and
    the horizontal pass then selects the columns and orders the channels in one gather.

    Args:
        layout: The buffer's layout.
        frame_width: The buffer's width in pixels.
        region: The part of the frame to crop.
        size: The output size (w, h).

    Returns:
        The vertical kernel, whose indices are buffer rows of shape (row taps, h, planes), and the horizontal kernel,
        whose indices are byte offsets into the concatenated rows, of shape (column taps, w, 3).
    """
    vertical = create_resample_kernel(region.height, size[1])
    horizontal = create_resample_kernel(region.width, size[0])
    buffer_rows = [
        layout.get_buffer_rows(plane_index, region.y + vertical.indices) for plane_index in range(len(layout.planes))
    ]
    byte_offsets = []
    for channel in range(3):
        plane_index = layout.get_plane_index(channel)
        offsets_in_plane = layout.planes[plane_index].get_byte_offsets(channel, region.x + horizontal.indices)
        byte_offsets.append(plane_index * frame_width * layout.depth + offsets_in_plane)
    vertical = replace(vertical, indices=np.stack(buffer_rows, -1))
    horizontal = replace(horizontal, indices=np.stack(byte_offsets, -1))
    return vertical, replace(horizontal, uniform_tap_offsets=_find_uniform_tap_offsets(horizontal))


def _find_uniform_tap_offsets(horizontal: ResampleKernel) -> tuple[int, ...] | None:
    """Compute `ResampleKernel.uniform_tap_offsets` for a kernel with indices of shape (taps, w, 3)."""
    indices = horizontal.indices
    if len(indices) == 1 or horizontal.is_weighted:
        return None
    tap_offsets = indices[:, 0, 0] - indices[0, 0, 0]
    is_uniform = (indices - tap_offsets[:, None, None] == indices[0]).all()
    return tuple(tap_offsets.tolist()) if is_uniform else None


def resize_region(pixels: Pixels, layout: PixelLayout, region: Box, size: Size, xp: ModuleType = np) -> Pixels:
    """Crop a frame, resize the crop and convert it to RGB.

    Args:
        pixels: The frame's buffer, of shape (buffer rows, width, depth).
        layout: The buffer's layout.
        region: The part of the frame to crop.
        size: The output size (w, h).
        xp: The library that `pixels` belongs to: `numpy` or `cupy`.

    Returns:
        A new array of `xp`, with shape (h, w, 3).
    """
    if size == region[2:] and layout.name == "rgb":
        return pixels[region.slices].copy(order="C")
    width, height = size
    left = region.x // 2 * 2  # crop at even columns, because two adjacent YUV pixels have one chroma sample
    pixels = pixels[:, left : (region.x + region.width + 1) // 2 * 2]
    vertical, horizontal = get_buffer_kernels(layout, pixels.shape[1], region._replace(x=region.x - left), size)
    row_taps = (pixels[xp.asarray(tap_indices)].reshape(height, -1) for tap_indices in vertical.indices)
    rows = _sum_taps(row_taps, vertical.weights[:, :, None] if vertical.is_weighted else None, xp)
    sums = _apply_horizontal_kernel(rows, horizontal, xp).reshape(height, width, 3)
    weight_sum = vertical.weight_sum * horizontal.weight_sum
    if layout.yuv:
        # Convert before rounding, because the color matrix would amplify rounding errors into visible noise.
        planes = layout.convert_to_rgb([sums[:, :, channel] / np.float32(weight_sum) for channel in range(3)], xp)
        rgb: Pixels = xp.stack([planes[0], planes[1], planes[2]], axis=-1)
        return rgb
    sums += weight_sum // 2
    sums //= weight_sum
    return sums.astype(np.uint8)


def _apply_horizontal_kernel(rows: _Uint16Array, kernel: ResampleKernel, xp: ModuleType) -> _Uint16Array:
    """Return the weighted sums of shape (h, w * 3), not yet divided by `kernel.weight_sum`."""
    if tap_offsets := kernel.uniform_tap_offsets:
        # A gather is slow, so add shifted views of the rows and gather once, instead of once per tap.
        length = rows.shape[1] - tap_offsets[-1]
        first, second, *remaining = (rows[:, offset : offset + length] for offset in tap_offsets)
        sums = _sum_taps(iter([first + second, *remaining]), None, xp)
        gathered: _Uint16Array = sums.take(xp.asarray(kernel.indices[0].ravel()), axis=1)
        return gathered
    column_taps = (rows.take(xp.asarray(tap_indices.ravel()), axis=1) for tap_indices in kernel.indices)
    return _sum_taps(column_taps, kernel.weights.repeat(3, 1) if kernel.is_weighted else None, xp)


def _sum_taps(taps: Iterator[np.ndarray], weights: _Uint16Array | None, xp: ModuleType) -> _Uint16Array:
    """Return the weighted sum of `taps`. The first tap may be overwritten, so it must not be a view."""
    if weights is not None:
        taps = (tap * xp.asarray(weight) for tap, weight in zip(taps, weights, strict=True))
    total = next(taps).astype(np.uint16, copy=False)
    for tap in taps:
        total += tap
    return total


def resize_image(pixels: Pixels, width: int, height: int) -> Pixels:
    """Return the RGB image `pixels` resized to a new array of shape (`height`, `width`, 3)."""
    bounds = Box(0, 0, pixels.shape[1], len(pixels))
    return np.asarray(resize_region(pixels, PixelLayout("rgb", bounds.height), bounds, (width, height)))


def correct_pixel_aspect(pixels: Pixels, pixel_aspect_ratio: float) -> Pixels:
    """Resize an image horizontally so that its pixels are square, as a video player does.

    Args:
        pixels: An RGB image of shape (h, w, 3).
        pixel_aspect_ratio: A stored pixel's width divided by its height.

    Returns:
        An image of the same height, which is `pixels` itself if the width does not change.

    Raises:
        FrameError: If the result would have more than `limits.MAX_PIXELS` pixels.
    """
    height, width = len(pixels), max(1, round(pixels.shape[1] * pixel_aspect_ratio))
    if width == pixels.shape[1]:
        return pixels
    validate_pixel_count(width, height)
    return resize_image(pixels, width, height)


def compute_nearest_indices(source_length: int, target_length: int) -> IndexArray:
    """Return, for each of `target_length` pixels, the index of the nearest of `source_length` pixels."""
    return (2 * np.arange(target_length) + 1) * source_length // (2 * target_length)


def resize_heatmap(heatmap: NDArray[_ScalarT], width: int, height: int, xp: ModuleType = np) -> NDArray[_ScalarT]:
    """Resize the first two axes of an array by nearest neighbor.

    Args:
        heatmap: Shape (h, w, ...), of any dtype.
        width: The output width in pixels.
        height: The output height in pixels.
        xp: The library that `heatmap` belongs to: `numpy` or `cupy`.

    Returns:
        A new array of shape (height, width, ...).
    """
    rows = compute_nearest_indices(heatmap.shape[0], height)
    columns = compute_nearest_indices(heatmap.shape[1], width)
    resized: NDArray[_ScalarT] = heatmap.take(xp.asarray(rows), axis=0).take(xp.asarray(columns), axis=1)
    return resized


def paste_heatmap(heatmap: Float32Array, region: Box, frame_size: Size, xp: ModuleType = np) -> Float32Array:
    """Map a heatmap back to the whole frame.

    Args:
        heatmap: Shape (h, w).
        region: The part of the frame that `heatmap` covers.
        frame_size: The frame's width and height.
        xp: The library that `heatmap` belongs to: `numpy` or `cupy`.

    Returns:
        Shape (frame height, frame width): `heatmap` resized to `region`, and 0 elsewhere.
    """
    width, height = frame_size
    frame_heatmap: Float32Array = xp.zeros((height, width), np.float32)
    frame_heatmap[region.slices] = resize_heatmap(heatmap, region.width, region.height, xp)
    return frame_heatmap
