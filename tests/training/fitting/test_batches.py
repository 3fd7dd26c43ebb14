"""Sample weights for training batches."""

import pytest

from ecam_training.fitting.batches import compute_sample_weights
from helpers.samples import create_sample


def test_sample_weights_balance_classes_and_use_square_root_of_patient_frame_count():
    samples = [create_sample(index, "a", "16 frames") for index in range(16)]
    samples += [create_sample(16, "a", "1 frame"), create_sample(17, "b", "other class")]
    weights = compute_sample_weights(samples)
    assert (weights[:16].sum(), *weights[16:]) == pytest.approx((0.4, 0.1, 0.5))
