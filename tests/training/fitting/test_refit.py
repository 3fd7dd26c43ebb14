"""Refitting of the deepest heads on whole frames."""

import numpy as np
import pytest
import torch
from msgspec import structs

from ecam.imaging.synthetic import vessel_frame, write_synthetic_dataset
from ecam_training.data.dataset import open_dataset
from ecam_training.data.degradations import apply_blur, apply_image_codec
from ecam_training.fitting import refit
from ecam_training.fitting.augment import Crop
from ecam_training.model import weights
from helpers.networks import create_random_network
from helpers.support import REPOSITORY_ROOT


@pytest.mark.parametrize("architecture", ["ecam", "cam"])
@torch.no_grad()
def test_head_update_changes_fused_logits_as_specified_for_any_fusion_weights(architecture):
    network = create_random_network(3, architecture=architecture).eval()
    for head in network.scales:  # the update is exact for kernels that mix classes but are spatially constant
        head.upsample.weight[:] = head.upsample.weight.mean((2, 3), keepdim=True)
    view = Crop(vessel_frame(0, 512, 512)[0], np.ones((512, 512), bool))
    before = refit._extract_view_features(network, view)
    update = torch.randn(3, len(before.mean_features)).double() / 30

    refit._apply_head_update(network, update, feature_mean=before.mean_features - 20)

    logit_change = refit._extract_view_features(network, view).logits - before.logits
    assert logit_change.tolist() == pytest.approx((20 * update.sum(1)).tolist(), abs=0.1)


@pytest.mark.slow
@torch.no_grad()
def test_refit_reduces_logit_shift_under_degradation_relative_to_class_separation(tmp_path):
    network, card = weights.load_model(REPOSITORY_ROOT / "tests/released/format1/reference.safetensors")
    test_frames = [vessel_frame(100 + seed, 192, 160, lesion=seed % 2 == 1)[0] for seed in range(10)]
    views = torch.tensor(
        np.array([[frame, apply_blur(frame, 1.5), apply_image_codec(frame, "JPEG", 50)] for frame in test_frames])
    )

    def measure_shift_and_separation():
        log_odds = network(views.flatten(0, 1))[:, -1].diff().reshape(10, 3)
        return (log_odds[:, 1:] - log_odds[:, :1]).abs().mean(), (log_odds[1::2, 0] - log_odds[::2, 0]).mean().abs()

    shift_before, separation_before = measure_shift_and_separation()
    with open_dataset(write_synthetic_dataset(tmp_path, 12, 3, (192, 160))) as samples:
        refit.refit_heads(network, structs.replace(card, working_height=None), samples, seed=0)
    shift_after, separation_after = measure_shift_and_separation()
    assert shift_after < shift_before / 2
    assert shift_after / separation_after < shift_before / separation_before / 2
