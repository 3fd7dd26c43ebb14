"""The geometry of the learned upsampling, and an exact way to pool its output without computing it.

A "cell" is one position of a low-resolution map. A map at stride s is padded by one cell, upsampled by a transposed
convolution with a 2s x 2s kernel, and cropped to the frame.
"""

import torch
from torch import Tensor
from torch.nn import functional

_MAX_CELL_CENTER_OFFSET = 8  # pixels


def pad_replicate(maps: Tensor) -> Tensor:
    """Pad (N, K, h, w) `maps` by one repeated cell on each side, for the pixels beyond the outermost cell centers."""
    return functional.pad(maps, (1, 1, 1, 1), mode="replicate")


def get_upsampling_offset(stride: int) -> int:
    """Return the number of leading rows and columns to crop from a padded map after upsampling it by `stride`.

    The offset centers each cell half a stride into its block of pixels, up to 8 pixels. The backbone's padding alone
    implies a center on the block's first pixel, but pretrained backbones have learned receptive fields that are
    shifted by that much. Without the correction, the heatmap would be displaced up and to the left.
    """
    return 2 * stride - min(stride // 2, _MAX_CELL_CENTER_OFFSET)


def create_bilinear_kernel(class_count: int, stride: int) -> Tensor:
    """Create the (K, K, 2s, 2s) kernel that upsamples each of K = `class_count` maps bilinearly by s = `stride`."""
    ramp = 1 - (torch.arange(2 * stride) + 0.5 - stride).abs() / stride
    return torch.eye(class_count)[:, :, None, None] * torch.outer(ramp, ramp)


def pool_upsampled_maps(maps: Tensor, kernel: Tensor, pixel_weights: Tensor, tiles_per_side: int) -> Tensor:
    """Compute the weighted sum of upsampled maps directly from the low-resolution maps.

    Upsampling and pooling are both linear, so their order can be swapped: each kernel tap multiplies the sum of all
    cells, weighted by the pixel that this tap maps each cell to. The result and its gradients equal those of the
    explicit computation up to rounding, so training never upsamples.

    Args:
        maps: Shape (N / T^2, K, h, w): low-resolution logits of mosaics of T x T frames.
        kernel: Shape (K, K, 2s, 2s): the weight of the transposed convolution with stride s.
        pixel_weights: Shape (N, H, W): each frame's pooling weights.
        tiles_per_side: T. It is 1 for frames that are not tiled.

    Returns:
        Shape (N, K), in float32.
    """
    stride = kernel.shape[2] // 2
    maps = pad_replicate(maps).float()
    if tiles_per_side > 1:
        maps = _split_mosaics(maps, tiles_per_side)
    row_count, column_count = maps.shape[2:]

    # Divide the uncropped output into s x s blocks. Each block depends on the four cells at its corners.
    offset = get_upsampling_offset(stride)
    right_padding = (column_count + 1) * stride - offset - pixel_weights.shape[2]
    bottom_padding = (row_count + 1) * stride - offset - pixel_weights.shape[1]
    block_weights = functional.pad(pixel_weights, (offset, right_padding, offset, bottom_padding))
    block_weights = block_weights.unflatten(1, (-1, stride)).unflatten(3, (-1, stride))
    block_weights = block_weights.transpose(2, 3).flatten(3).flatten(1, 2)  # (N, block, pixel in block)
    corner_cells = [functional.pad(maps, (x, 1 - x, y, 1 - y)).flatten(2) for y in (0, 1) for x in (0, 1)]

    taps: Tensor = kernel.unflatten(2, (2, stride)).unflatten(4, (2, stride))
    taps = taps.permute(2, 4, 0, 3, 5, 1).flatten(0, 4)  # (corner * input class * pixel in block, output class)
    with torch.autocast(maps.device.type, enabled=False):
        return torch.bmm(torch.cat(corner_cells, 1), block_weights).flatten(1) @ taps


def _split_mosaics(padded_maps: Tensor, tiles_per_side: int) -> Tensor:
    """Split padded mosaic maps into one map per tile, in which adjacent tiles provide each other's padding."""
    tile_height, tile_width = ((side_length - 2) // tiles_per_side for side_length in padded_maps.shape[2:])
    tiles = padded_maps.unfold(2, tile_height + 2, tile_height).unfold(3, tile_width + 2, tile_width)
    return tiles.movedim(1, 3).flatten(0, 2)
