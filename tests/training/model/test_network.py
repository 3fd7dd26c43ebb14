"""The network's upsampling, and the equivalence of pooling with and without it."""

import pytest
import torch
from torch.nn import functional

from ecam_training.fitting.objective import build_mosaics, compute_deep_supervision_loss
from ecam_training.fitting.options import TrainingOptions
from ecam_training.model.network import EcamNetwork
from helpers.networks import create_random_network


@pytest.mark.parametrize(
    ("class_count", "architecture", "frame_shape"), [(2, "ecam", (64, 64)), (4, "ecam", (45, 99)), (2, "cam", (70, 33))]
)
def test_pooling_without_upsampling_matches_logits_and_gradients_of_full_maps(class_count, architecture, frame_shape):
    network = create_random_network(class_count, architecture=architecture)
    frames = torch.randint(256, (3, *frame_shape, 3), dtype=torch.uint8)
    tissue, labels = torch.rand(3, *frame_shape) > 0.3, torch.tensor([0, 1, 1])
    maps = network.compute_logit_maps(frames)
    assert maps.shape == (3, 6 if architecture == "ecam" else 2, class_count, *frame_shape)

    expected_logits = (maps * tissue[:, None, None]).sum((3, 4)) / tissue.sum((1, 2))[:, None, None]
    actual_logits = network(frames, tissue)
    torch.testing.assert_close(actual_logits, expected_logits, atol=1e-4, rtol=1e-4)

    trainable_parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    actual_gradients, expected_gradients = (
        torch.autograd.grad(compute_deep_supervision_loss(logits, labels), trainable_parameters)
        for logits in (actual_logits, expected_logits)
    )
    for actual, expected in zip(actual_gradients, expected_gradients, strict=True):
        assert (actual - expected).norm() <= 1e-3 * expected.norm() + 1e-4


@torch.no_grad()
def test_mosaic_tile_is_pooled_over_its_own_part_of_the_full_maps():
    network = create_random_network(3).eval()
    frames, tissue = torch.randint(256, (8, 32, 64, 3), dtype=torch.uint8), torch.rand(8, 32, 64) > 0.3
    mosaics = build_mosaics(frames, 2)
    maps = network.compute_logit_maps(mosaics)
    logits = network.pool_logits(network.compute_scale_logits(mosaics), tissue, 2)
    for index, (frame, mask) in enumerate(zip(frames, tissue, strict=True)):
        top, left = index // 2 % 2 * 32, index % 2 * 64
        rows, columns = slice(top, top + 32), slice(left, left + 64)
        assert torch.equal(mosaics[index // 4, rows, columns], frame)
        tile_maps = maps[index // 4, :, :, rows, columns]
        torch.testing.assert_close(logits[index], tile_maps[..., mask].mean(-1), atol=1e-4, rtol=1e-4)


@pytest.fixture
def stride_8_upsampler():
    """A new network's stride-8 head without its 1x1 convolution."""
    head = EcamNetwork(2, TrainingOptions.backbone).scales[2]
    head.classify = torch.nn.Identity()
    return head.requires_grad_(requires_grad=False)


def test_initial_upsampling_is_centered_bilinear_interpolation(stride_8_upsampler):
    maps = torch.rand(1, 2, 4, 5)
    expected = functional.interpolate(maps, scale_factor=8, mode="bilinear")
    torch.testing.assert_close(stride_8_upsampler(maps, 25, 33), expected[..., :25, :33])


def test_initial_upsampling_keeps_a_constant_map_constant_at_the_edges(stride_8_upsampler):
    torch.testing.assert_close(stride_8_upsampler(torch.ones(1, 2, 4, 5), 32, 40), torch.ones(1, 2, 32, 40))
