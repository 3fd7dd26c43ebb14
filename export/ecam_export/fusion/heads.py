"""The heads optimized for inference: upsampling through one shared grid, and pooling without upsampling.

A "cell" is one position of a low-resolution map. In shapes, K is the number of classes, D the number of output maps,
and s a scale's stride.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ecam_training.model.network import STRIDES
from ecam_training.model.upsampling import get_upsampling_offset, pad_replicate

_GRID_STRIDE = 8  # pixels


class Upsampler(nn.Module):
    """The sum of one transposed convolution per scale, computed on a shared grid at 1/8 of the frame's size.

    Each grid cell holds its 8x8 pixels as channels, so one pixel shuffle produces the full-size maps.

    Args:
        kernels: For each scale, the (K, D, 2s, 2s) weight of its transposed convolution with stride s.
        rounds_size_down: Whether the backbone rounds its feature map sizes down, so that its cells may not reach the
            frame's right and bottom edges.

    Attributes:
        strides: Each scale's stride, in pixels.
        layers: For each scale, the convolution from its cells to the grid.
    """

    def __init__(self, kernels: list[Tensor], *, rounds_size_down: bool) -> None:
        super().__init__()
        self._rounds_size_down = rounds_size_down
        self.strides = [kernel.shape[-1] // 2 for kernel in kernels]
        self.layers = nn.ModuleList(map(_create_grid_layer, kernels))

    def forward(self, scale_logits: list[Tensor], coarsest_logits: Tensor, height: int, width: int) -> Tensor:
        """Upsample and sum the scales.

        Args:
            scale_logits: One (N, K, h, w) tensor for each of the kernels.
            coarsest_logits: The logits at stride 32. Only their shape is used, which sets the grid's size.
            height: The frame's height, in pixels.
            width: Its width.

        Returns:
            Shape (N, D, `height`, `width`), in float32.
        """
        row_count, column_count = coarsest_logits.shape[2:]
        grid_sum = None
        for layer, logits, stride in reversed(list(zip(self.layers, scale_logits, self.strides, strict=True))):
            # Pad by one cell as the network does, and then to a size common to all scales. The excess is cropped below.
            ratio = STRIDES[-1] // stride
            right_padding = column_count * ratio - logits.shape[3]
            bottom_padding = row_count * ratio - logits.shape[2]
            if self._rounds_size_down:
                # Cells beyond the first padded one then contribute to the frame, and the network has no such cells.
                padded = _pad_replicate_then_zeros(logits, right_padding + ratio, bottom_padding + ratio)
            else:
                padded = functional.pad(logits, (1, right_padding + 1, 1, bottom_padding + 1), mode="replicate")
            grid = layer(padded).float()
            grid_sum = grid if grid_sum is None else grid_sum + grid
        assert grid_sum is not None
        return functional.pixel_shuffle(grid_sum, _GRID_STRIDE)[:, :, :height, :width]


def _pad_replicate_then_zeros(logits: Tensor, right_padding: int, bottom_padding: int) -> Tensor:
    """Apply `pad_replicate`, and append cells of zeros on the right and at the bottom.

    The zeros come from a mask, because OpenVINO fuses zero padding into a transposed convolution incorrectly.
    """
    mask = functional.pad(torch.ones_like(pad_replicate(logits[:, :1])), (0, right_padding, 0, bottom_padding))
    return functional.pad(logits, (1, right_padding + 1, 1, bottom_padding + 1), mode="replicate") * mask


def _create_grid_layer(kernel: Tensor) -> nn.Module:
    """Express one scale's upsampling as a convolution from its cells to the grid's D * 8 * 8 channels."""
    class_count, stride = kernel.shape[0], kernel.shape[2] // 2
    channel_count = kernel.shape[1] * _GRID_STRIDE**2
    offset = get_upsampling_offset(stride)
    layer: nn.Conv2d | nn.ConvTranspose2d
    if stride > _GRID_STRIDE:
        ratio, padding = stride // _GRID_STRIDE, offset // _GRID_STRIDE
        layer = nn.ConvTranspose2d(
            class_count,
            channel_count,
            kernel_size=2 * ratio,
            stride=ratio,
            padding=padding,
            output_padding=2 * padding - 3 * ratio,
            bias=False,
        )
        layer.weight.data = functional.pixel_unshuffle(kernel, _GRID_STRIDE).contiguous()
        return layer
    # A grid cell depends on a square of this scale's cells. The weight of each is its impulse response.
    kernel_size = _GRID_STRIDE // stride + 2
    impulses = torch.eye(class_count * kernel_size**2).reshape(-1, class_count, kernel_size, kernel_size)
    responses = functional.conv_transpose2d(impulses, kernel, stride=stride, padding=offset)
    layer = nn.Conv2d(class_count, channel_count, kernel_size, stride=kernel_size - 2, bias=False)
    layer.weight.data = responses.flatten(1).T.reshape(layer.weight.shape).contiguous()
    return layer


class UpsampledMean(nn.Module):
    """The mean over the frame of one scale's upsampled maps, computed in FP32 from its low-resolution logits.

    Args:
        kernel: Shape (K, D, 2s, 2s): the weight of the scale's transposed convolution.

    Attributes:
        stride: s, in pixels.
        kernel: The same weight, with shape (K * 2s * 2s, D).
    """

    kernel: Tensor

    def __init__(self, kernel: Tensor) -> None:
        super().__init__()
        self.stride = kernel.shape[-1] // 2
        self.register_buffer("kernel", kernel.permute(0, 2, 3, 1).flatten(0, 2).contiguous())

    def forward(self, logits: Tensor, height: int, width: int) -> Tensor:
        """Compute the (N, D) means of (N, K, h, w) `logits`, for a frame of `height` x `width` pixels."""
        logits = pad_replicate(logits)
        row_weights = self._compute_tap_weights(logits.shape[2], height)
        column_weights = self._compute_tap_weights(logits.shape[3], width)
        return (row_weights.T @ (logits.float() @ column_weights)).flatten(1) @ self.kernel

    def _compute_tap_weights(self, cell_count: int, side_length: int) -> Tensor:
        """Return a (cell, kernel tap) matrix: 1 / `side_length` where the tap's pixel is inside the frame, else 0."""
        device = self.kernel.device
        tap_offsets = torch.arange(2 * self.stride, device=device) - get_upsampling_offset(self.stride)
        positions = self.stride * torch.arange(cell_count, device=device)[:, None] + tap_offsets
        return ((positions >= 0) & (positions < side_length)).float() / side_length
