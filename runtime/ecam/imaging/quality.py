"""The quality check, which decides whether a frame can be assessed: its metrics and their thresholds.

The thresholds are lenient on purpose. Cancers are often recorded dim and slightly out of focus, so a stricter check
would reject exactly the frames that matter.

Exposure is measured on the sparse `ColorSampleGrid`. Detail is measured on the green channel in blocks of 4x4 pixels,
which average out most sensor noise. Contrast is measured with probes: at each of `PROBE_COUNT` positions, a small and a
large square have one block at each corner, and the contrast is the absolute difference between the sums of the two
diagonals. That difference is zero for a linear gradient, so smooth shading does not contribute. Tissue has more
contrast over the large square than over the small one, and noise does not.

The CPU pipeline and the GPU graph both run this code. `xp` is `numpy`, `torch` or `ecam.graph.ops`, so functions that
take it use only operations that all three provide.
"""

from functools import lru_cache
from types import ModuleType
from typing import Generic

import numpy as np
from typing_extensions import NamedTuple, TypeVar

from ecam.array_types import Array, ArrayT, IndexArray, Mask, Size
from ecam.imaging.geometry import CropGeometry, create_full_mask
from ecam.imaging.masked_mean import ColorSampleGrid, MaskedMean
from ecam.imaging.preprocessing import PreprocessedFrame
from ecam.imaging.resize import compute_nearest_indices
from ecam.rejection import BLURRED, NO_SIGNAL, TOO_DARK, WASHED_OUT

PROBE_COUNT = 2048
"""The number of positions at which contrast is measured."""
_MIN_DISTINCT_PROBES = 900
_BLOCK_SIZE = 4  # pixels per side
_BLOCK_AREA = _BLOCK_SIZE**2
_FINE_RADIUS_BLOCKS = 1  # from a probe's center to the sides of its small square
_COARSE_RADIUS_BLOCKS = 7  # and to the sides of its large square

_MetricT = TypeVar("_MetricT", bound=Array, default=np.ndarray)


class QualityMetrics(NamedTuple, Generic[_MetricT]):
    """The measurements that the quality check is based on.

    Each is float32, with shape (N,) for a batch or scalar for one frame. Differences are in 8-bit levels.

    Attributes:
        bright_fraction: The fraction of the tissue that is above level 40 in at least one channel.
        glare_fraction: The fraction of the tissue whose green channel is above level 235.
        neighbor_difference: The mean absolute difference in green between horizontally adjacent pixels.
        distant_difference: The same between pixels that are 12 columns apart.
        textured_fraction: The fraction of the blocks whose Laplacian is not zero.
        sharpness: The mean absolute Laplacian of the blocks' mean green.
        fine_contrast: The probes' mean contrast over a square of 8 pixels per side.
        coarse_contrast: The same over a square of 56 pixels per side.
    """

    bright_fraction: _MetricT
    glare_fraction: _MetricT
    neighbor_difference: _MetricT
    distant_difference: _MetricT
    textured_fraction: _MetricT
    sharpness: _MetricT
    fine_contrast: _MetricT
    coarse_contrast: _MetricT


def evaluate_quality_rules(metrics: QualityMetrics[ArrayT]) -> list[tuple[str, ArrayT]]:
    """Apply every rejection rule.

    Args:
        metrics: The metrics of one frame or of a batch.

    Returns:
        Each rule's rejection reason, and a boolean per frame that is True if the rule rejects it. The rules are in
        order of priority, so a frame's reason is that of the first rule that rejects it.
    """
    is_soft = (metrics.sharpness < 1.65) & (metrics.sharpness < 0.16 * (metrics.distant_difference + 5.5))
    return [
        (TOO_DARK, metrics.bright_fraction <= 0.1),
        (WASHED_OUT, metrics.glare_fraction > 0.7),
        # Strong white noise: adjacent pixels differ almost as much as distant ones.
        (
            NO_SIGNAL,
            (metrics.neighbor_difference > 12) & (metrics.neighbor_difference > 0.7 * metrics.distant_difference),
        ),
        # A uniform screen, a menu or color bars.
        (NO_SIGNAL, metrics.textured_fraction <= 0.3),
        # Sensor noise alone: its contrast does not increase with distance, as that of tissue does.
        (NO_SIGNAL, metrics.coarse_contrast < 1.2 * metrics.fine_contrast),
        # Little detail relative to the contrast, because dim tissue has little of either once a codec has smoothed it.
        (BLURRED, is_soft & (metrics.fine_contrast <= 0.115 * metrics.coarse_contrast)),
        # Almost no detail, whatever the contrast.
        (BLURRED, metrics.sharpness < 0.8),
        # Weak sensor noise that a codec has reduced to banding.
        (NO_SIGNAL, (metrics.coarse_contrast > 0) & (metrics.coarse_contrast < 1.8)),
    ]


def get_rejection_reason(metrics: QualityMetrics) -> str | None:
    """Return why the single frame with these `metrics` cannot be assessed, or None if it can."""
    return next((reason for reason, is_rejected in evaluate_quality_rules(metrics) if is_rejected), None)


def measure_frame_quality(frame: PreprocessedFrame) -> QualityMetrics:
    """Return the scalar metrics of one preprocessed `frame`, computed on the CPU."""
    geometry = frame.geometry
    batch_metrics = compute_quality_metrics(
        frame.pixels[None],
        geometry.size,
        geometry.sample_grid,
        _get_inner_block_mean(geometry),
        select_probe_blocks(geometry),
    )
    return QualityMetrics(*(values[0] for values in batch_metrics))


def compute_quality_metrics(
    pixels: ArrayT,
    size: Size,
    sample_grid: ColorSampleGrid,
    inner_block_mean: MaskedMean,
    probe_blocks: Array,
    xp: ModuleType = np,
) -> QualityMetrics[ArrayT]:
    """Compute the metrics of a batch of frames that have the same geometry.

    Args:
        pixels: Preprocessed RGB frames of shape (N, h, w, 3), from 0 to 255.
        size: (w, h). In a graph these may be symbolic, like the lengths in `Array.shape`.
        sample_grid: The grid for the frames' tissue mask.
        inner_block_mean: The mean over the mask from `get_inner_block_mask`.
        probe_blocks: The result of `select_probe_blocks`.
        xp: `numpy`, `torch` or `ecam.graph.ops`.

    Returns:
        Metrics of shape (N,).
    """
    block_rows, block_columns = size[1] // _BLOCK_SIZE, size[0] // _BLOCK_SIZE
    block_sums = _compute_green_block_sums(pixels, block_rows, block_columns, xp)
    corners = block_sums.reshape(-1, block_rows * block_columns)[:, probe_blocks]
    diagonal_differences = xp.abs(corners[:, 0] + corners[:, 1] - corners[:, 2] - corners[:, 3])
    contrasts = xp.asarray(diagonal_differences, dtype=xp.float32).mean(axis=2) / _BLOCK_AREA
    red, green, blue = sample_grid.sample_planes(pixels)
    green_rows = xp.asarray(pixels[:, :: sample_grid.stride, :, 1], dtype=xp.float32)
    laplacian = xp.asarray(_compute_absolute_laplacian(block_sums, xp), dtype=xp.float32)
    return QualityMetrics(
        bright_fraction=sample_grid.masked_mean((red > 40) | (green > 40) | (blue > 40)),
        glare_fraction=sample_grid.masked_mean(green > 235),
        neighbor_difference=xp.abs(green_rows[:, :, 1:] - green_rows[:, :, :-1]).mean(axis=(1, 2)),
        distant_difference=xp.abs(green_rows[:, :, 12:] - green_rows[:, :, :-12]).mean(axis=(1, 2)),
        textured_fraction=inner_block_mean(laplacian > 0),
        # Clipped at 4 levels, so that a watermark or the field's outline cannot make a dirty lens look sharp.
        sharpness=inner_block_mean(xp.clip(laplacian, None, 4 * _BLOCK_AREA)) / _BLOCK_AREA,
        fine_contrast=contrasts[:, 0],
        coarse_contrast=contrasts[:, 1],
    )


def _compute_green_block_sums(pixels: ArrayT, block_rows: int, block_columns: int, xp: ModuleType) -> ArrayT:
    """Sum the green channel in each block, giving shape (N, block_rows, block_columns)."""
    bottom, right = block_rows * _BLOCK_SIZE, block_columns * _BLOCK_SIZE
    first_rows, *other_rows = (pixels[:, row:bottom:_BLOCK_SIZE] for row in range(_BLOCK_SIZE))
    # All three channels are summed vertically, because NumPy adds contiguous rows faster than one strided channel.
    row_sums: ArrayT = _sum_arrays(xp.asarray(first_rows, dtype=xp.int16), *other_rows)
    return _sum_arrays(*(row_sums[:, :, column:right:_BLOCK_SIZE, 1] for column in range(_BLOCK_SIZE)))


def _compute_absolute_laplacian(blocks: ArrayT, xp: ModuleType) -> ArrayT:
    """Apply the 4-neighbor Laplacian to every block except the outermost rows and columns."""
    neighbor_sums = _sum_arrays(blocks[:, 2:, 1:-1], blocks[:, :-2, 1:-1], blocks[:, 1:-1, 2:], blocks[:, 1:-1, :-2])
    laplacian: ArrayT = xp.abs(4 * blocks[:, 1:-1, 1:-1] - neighbor_sums)
    return laplacian


def _sum_arrays(first: ArrayT, second: ArrayT, *remaining: ArrayT) -> ArrayT:
    """Add arrays with a single allocation, whereas the built-in `sum` allocates once per term."""
    total = first + second
    for term in remaining:
        total += term
    return total


def get_inner_block_shape(height: int, width: int) -> tuple[int, int]:
    """Return the rows and columns of the blocks' Laplacian for a frame of `height` by `width` pixels."""
    return height // _BLOCK_SIZE - 2, width // _BLOCK_SIZE - 2


def get_inner_block_mask(geometry: CropGeometry) -> Mask:
    """Select the blocks whose Laplacian depends only on tissue.

    Args:
        geometry: Provides the working size and the tissue mask.

    Returns:
        A mask with the shape from `get_inner_block_shape`. If no block qualifies, all are selected.
    """
    width, height = geometry.size
    rows, columns = get_inner_block_shape(height, width)
    if geometry.tissue is not None:
        block_centers = slice(_BLOCK_SIZE // 2, None, _BLOCK_SIZE)
        is_tissue = geometry.tissue[block_centers, block_centers][: rows + 2, : columns + 2]
        is_inner = np.zeros((rows, columns), np.bool_)
        is_inner[1:-1, 1:-1] = is_tissue[4:, 2:-2] & is_tissue[:-4, 2:-2] & is_tissue[2:-2, 4:] & is_tissue[2:-2, :-4]
        if is_inner.any():
            return is_inner
    return create_full_mask(rows, columns)


@lru_cache(maxsize=8)
def _get_inner_block_mean(geometry: CropGeometry) -> MaskedMean:
    return MaskedMean(get_inner_block_mask(geometry))


@lru_cache(maxsize=8)
def select_probe_blocks(geometry: CropGeometry) -> IndexArray:
    """Distribute the contrast probes evenly over the tissue.

    Args:
        geometry: Provides the working size and the tissue mask.

    Returns:
        Row-major block indices of shape (4 corners, 2 squares, `PROBE_COUNT`), cached. The first two corners form one
        diagonal, and the small square comes first. If the field is too small to distinguish noise from tissue, all
        indices are 0, so both contrasts are 0.
    """
    is_inner = np.pad(get_inner_block_mask(geometry), 1)
    rows, columns = is_inner.shape
    corner_signs = (-1, -1), (1, 1), (-1, 1), (1, -1)
    radii = _FINE_RADIUS_BLOCKS, _COARSE_RADIUS_BLOCKS
    corner_offsets = np.array(
        [[radius * (y_sign * columns + x_sign) for radius in radii] for y_sign, x_sign in corner_signs]
    )[..., None]
    interior = slice(_COARSE_RADIUS_BLOCKS, -_COARSE_RADIUS_BLOCKS)
    centers = np.arange(rows * columns).reshape(rows, columns)[interior, interior].ravel()
    centers = centers[is_inner.ravel()[centers + corner_offsets].all(axis=(0, 1))]
    if len(centers) < _MIN_DISTINCT_PROBES:
        return np.zeros((4, 2, PROBE_COUNT), np.intp)
    return np.asarray(centers[compute_nearest_indices(len(centers), PROBE_COUNT)] + corner_offsets)
