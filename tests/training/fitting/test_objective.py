"""The training loss."""

import pytest
import torch
from torch.nn import functional

from ecam_training.fitting.objective import compute_deep_supervision_loss


def test_deep_supervision_loss_equals_equation_2():
    logits, labels = torch.randn(5, 6, 3), torch.tensor([0, 1, 2, 1, 0])
    expected = sum(functional.cross_entropy(logits[:, scale_index], labels) for scale_index in range(6)) / 6
    assert compute_deep_supervision_loss(logits, labels) == pytest.approx(expected)
