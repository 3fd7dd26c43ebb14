"""The position of one cell's contribution to the heatmap, in the unoptimized and the optimized network."""

import numpy as np
import pytest
import torch

from ecam.imaging.synthetic import vessel_frame
from ecam_export import REFERENCE_WEIGHTS
from ecam_export.fusion.network import fuse_network
from ecam_training.model import weights
from ecam_training.model.network import STRIDES, EcamNetwork
from helpers.support import REPOSITORY_ROOT

SIDE_LENGTH = 448
CELL_ORIGIN = 224
"""The row and column of the first pixel of the cell under test."""


def compute_centroid_offset(pixel_weights):
    """Return the (y, x) centroid of `pixel_weights`, relative to `CELL_ORIGIN`."""
    normalized = pixel_weights / pixel_weights.sum()
    positions = torch.arange(SIDE_LENGTH, dtype=pixel_weights.dtype)
    return [float(normalized.sum(axis) @ positions) - CELL_ORIGIN for axis in (1, 0)]


@torch.no_grad()
def compute_impulse_response_offsets(network, card, stride):
    """Upsample one cell at `stride` in the unoptimized and the optimized network, and return both centroids."""
    scale_logits = [torch.zeros(1, 2, SIDE_LENGTH // step, SIDE_LENGTH // step) for step in STRIDES]
    scale_index = STRIDES.index(stride)
    scale_logits[scale_index][0, 1, CELL_ORIGIN // stride, CELL_ORIGIN // stride] = 1
    optimized = fuse_network(network, card).upsampler(scale_logits, scale_logits[-1], SIDE_LENGTH, SIDE_LENGTH)[0, 0]
    head = network.scales[scale_index]
    head.classify = torch.nn.Identity()
    unoptimized = head(scale_logits[scale_index], SIDE_LENGTH, SIDE_LENGTH)[0, 1]
    return compute_centroid_offset(unoptimized), compute_centroid_offset(optimized)


@pytest.mark.parametrize(("stride", "expected_offset"), [(2, 0.5), (4, 1.5), (8, 3.5), (16, 7.5), (32, 7.5)])
def test_upsampled_cell_is_offset_by_half_a_stride_up_to_8_pixels(stride, expected_offset):
    card = weights.load_model(REFERENCE_WEIGHTS)[1]
    for offset in compute_impulse_response_offsets(EcamNetwork(2, card.backbone), card, stride):
        assert offset == pytest.approx([expected_offset, expected_offset], abs=1e-3)


@pytest.mark.parametrize("stride", [16, 32])
def test_upsampled_cell_of_a_trained_model_is_centered_on_its_receptive_field(stride):
    network, card = weights.load_model(REPOSITORY_ROOT / "tests/released/format1/reference.safetensors")
    frames = np.stack([vessel_frame(seed, SIDE_LENGTH, SIDE_LENGTH, lesion=bool(seed % 2))[0] for seed in range(6)])
    pixels = torch.tensor(frames, dtype=torch.float32, requires_grad=True)
    cell_index = CELL_ORIGIN // stride
    cell_logits = network.compute_scale_logits(pixels)[STRIDES.index(stride)][:, :, cell_index, cell_index]
    (gradients,) = torch.autograd.grad((cell_logits[:, 1] - cell_logits[:, 0]).sum(), pixels)
    receptive_field_offset = np.mean([compute_centroid_offset(energy) for energy in gradients.square().sum(3)], axis=0)
    for offset in compute_impulse_response_offsets(network, card, stride):
        assert offset == pytest.approx(receptive_field_offset, abs=4)
