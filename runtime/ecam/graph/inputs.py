"""The screen graph's inputs and outputs, and their shapes.

In shapes, N is the batch size, K the number of classes, and w x h the working size.
"""

from functools import lru_cache
from typing import Generic

import numpy as np
from typing_extensions import NamedTuple, TypeVar  # `typing.NamedTuple` cannot be generic in Python 3.10

from ecam.array_types import Size
from ecam.imaging.geometry import CropGeometry
from ecam.imaging.pixel_formats import PixelLayout
from ecam.imaging.quality import (
    PROBE_COUNT,
    QualityMetrics,
    get_inner_block_mask,
    get_inner_block_shape,
    select_probe_blocks,
)
from ecam.imaging.resize import create_resample_kernel, get_buffer_kernels
from ecam.model.tensor_names import FRAMES
from ecam.postprocessing.out_of_distribution import CELLS_PER_HALF, select_tissue_cells
from ecam.postprocessing.scoring import get_sample_positions

TensorT = TypeVar("TensorT", default=np.ndarray)
"""What represents each tensor: a NumPy array, a PyTorch tensor, a `SymbolicTensor` or a `TensorSpec`."""


class PreprocessingInputs(NamedTuple, Generic[TensorT]):
    """The graph's inputs other than `frames`, which depend on the field of view and not on the pixel values.

    The attribute names are the tensor names in an engine.

    Attributes:
        rows: int32, shape (row taps, h, planes): the rows of the screen's buffer that each output row is summed from.
        row_weights: float32, shape (row taps, h): the weights of those rows.
        columns: int32, shape (column taps, w, 3): the byte offsets in those rows that each channel of each output pixel
            is summed from. See `ecam.imaging.resize.get_buffer_kernels`.
        column_weights: float32, shape (column taps, w): the weights of those bytes.
        to_rgb: float32, shape (3, 4): the affine transform from those channels to red, green and blue.
        tissue: bool, shape (h, w): the tissue mask.
        inner: bool: the result of `ecam.imaging.quality.get_inner_block_mask`.
        probes: int32: the result of `ecam.imaging.quality.select_probe_blocks`.
        halves: int32: the result of `ecam.postprocessing.out_of_distribution.select_tissue_cells`.
    """

    rows: TensorT
    row_weights: TensorT
    columns: TensorT
    column_weights: TensorT
    to_rgb: TensorT
    tissue: TensorT
    inner: TensorT
    probes: TensorT
    halves: TensorT


class GraphOutputs(NamedTuple, Generic[TensorT]):
    """The graph's float32 outputs. The attribute names are the tensor names in an engine.

    Attributes:
        logits: Shape (N, K - 1): the means of the logit maps over the tissue.
        measurements: Shape (N, metric count): the quality metrics, in the order of `QualityMetrics`.
        distance: Shape (N,): the out-of-distribution distance, or 0 if the model card has no `familiarity`.
        samples: Shape (N, K - 1, rows, columns): the result of `ecam.postprocessing.scoring.subsample_maps`.
        heatmap: Shape (N, h, w), with 0 outside the tissue.
    """

    logits: TensorT
    measurements: TensorT
    distance: TensorT
    samples: TensorT
    heatmap: TensorT


class TensorSpec(NamedTuple):
    """The `shape` and `dtype` of a tensor."""

    shape: tuple[int, ...]
    dtype: type[np.generic]


class GraphShapes(NamedTuple):
    """The dimensions that determine the shapes of all the graph's inputs and, given K, of its outputs.

    Attributes:
        frames: (N, rows, columns, depth): the batch size, followed by the shape of `Frame.pixels_3d`.
        size: The working size.
        row_taps: The length of the vertical resize kernel.
        column_taps: The length of the horizontal resize kernel.
        planes: The number of planes in the pixel format: 2 for NV12, and 1 otherwise.
    """

    frames: tuple[int, ...]
    size: Size
    row_taps: int
    column_taps: int
    planes: int = 1

    @classmethod
    def from_inputs(cls, frames_shape: tuple[int, ...], inputs: PreprocessingInputs) -> "GraphShapes":
        """Return the dimensions for a batch of shape `frames_shape` that is preprocessed with `inputs`."""
        height, width = inputs.tissue.shape
        return cls(frames_shape, (width, height), len(inputs.rows), len(inputs.columns), inputs.rows.shape[2])

    def get_input_specs(self) -> dict[str, TensorSpec]:
        """Return the spec of each input by name: `frames` first, and then the `PreprocessingInputs`."""
        width, height = self.size
        specs = PreprocessingInputs(
            rows=TensorSpec((self.row_taps, height, self.planes), np.int32),
            row_weights=TensorSpec((self.row_taps, height), np.float32),
            columns=TensorSpec((self.column_taps, width, 3), np.int32),
            column_weights=TensorSpec((self.column_taps, width), np.float32),
            to_rgb=TensorSpec((3, 4), np.float32),
            tissue=TensorSpec((height, width), np.bool_),
            inner=TensorSpec(get_inner_block_shape(height, width), np.bool_),
            probes=TensorSpec((4, 2, PROBE_COUNT), np.int32),
            halves=TensorSpec((2, CELLS_PER_HALF), np.int32),
        )
        return {FRAMES: TensorSpec(self.frames, np.uint8), **specs._asdict()}

    def get_output_specs(self, class_count: int) -> dict[str, TensorSpec]:
        """Return the spec of each of the `GraphOutputs` by name, for a model with `class_count` classes."""
        batch_size, (width, height) = self.frames[0], self.size
        sample_grid_shape = len(get_sample_positions(height)), len(get_sample_positions(width))
        return GraphOutputs(
            logits=TensorSpec((batch_size, class_count - 1), np.float32),
            measurements=TensorSpec((batch_size, len(QualityMetrics._fields)), np.float32),
            distance=TensorSpec((batch_size,), np.float32),
            samples=TensorSpec((batch_size, class_count - 1, *sample_grid_shape), np.float32),
            heatmap=TensorSpec((batch_size, height, width), np.float32),
        )._asdict()


@lru_cache(maxsize=8)
def build_preprocessing_inputs(geometry: CropGeometry, layout: PixelLayout, screen_width: int) -> PreprocessingInputs:
    """Build the graph's inputs for one field of view.

    Args:
        geometry: The crop region, the working size and the tissue mask.
        layout: The screen's pixel layout.
        screen_width: The screen's width, in pixels.

    Returns:
        A cached object, which must not be modified. The executor compares it by identity to skip a repeated upload.
    """
    vertical_kernel, horizontal_kernel = get_buffer_kernels(layout, screen_width, geometry.region, geometry.size)
    return PreprocessingInputs(
        rows=vertical_kernel.indices.astype(np.int32),
        row_weights=vertical_kernel.weights.astype(np.float32),
        columns=horizontal_kernel.indices.astype(np.int32),
        column_weights=horizontal_kernel.weights.astype(np.float32),
        to_rgb=layout.rgb_matrix,
        tissue=geometry.mask,
        inner=get_inner_block_mask(geometry),
        probes=select_probe_blocks(geometry).astype(np.int32),
        halves=select_tissue_cells(geometry).astype(np.int32),
    )


def compute_max_shapes(
    screen_size: Size, min_size: Size, max_size: Size, max_batch_size: int, *, scaled: bool = True
) -> GraphShapes:
    """Compute an upper bound on the graph's dimensions, over all fields of view and pixel formats.

    Args:
        screen_size: The size of the largest screen.
        min_size: The smallest working size, which needs the longest resize kernels.
        max_size: The largest working size.
        max_batch_size: The largest number of frames in a batch.
        scaled: Whether the model resizes fields to a working height. If not, the kernels have a single tap.

    Returns:
        The maximum of each dimension.
    """
    row_taps, column_taps = (
        max(2, len(create_resample_kernel(screen_size[axis], min_size[axis]).indices)) if scaled else 1
        for axis in (1, 0)
    )
    return GraphShapes((max_batch_size, screen_size[1], screen_size[0], 4), max_size, row_taps, column_taps, planes=2)
