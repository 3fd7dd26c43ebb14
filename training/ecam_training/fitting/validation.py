"""Raw logits of a PyTorch network for whole frames, which are preprocessed as the runtime preprocesses them."""

from collections.abc import Sequence

import numpy as np
import torch

from ecam.array_types import Float32Array, Pixels
from ecam.model.model_card import ModelCard
from ecam.model.tensor_names import prepend_zero_logit
from ecam.postprocessing.scoring import pool_logit_maps, subsample_maps
from ecam_training.data.dataset import Sample
from ecam_training.fitting.calibration import ValidationLogits
from ecam_training.model.network import EcamNetwork


@torch.inference_mode()
def compute_mean_logits(network: EcamNetwork, samples: Sequence[Sample], card: ModelCard) -> Float32Array:
    """Compute only the means of the fused maps over the tissue, which requires no upsampling.

    Args:
        network: In evaluation mode, on any device.
        samples: N samples.
        card: Provides the working height.

    Returns:
        Raw logits of shape (N, K).
    """
    logits, device = [], network.mean.device
    for sample in samples:
        frame = sample.preprocess(card.working_height)
        tissue = None if frame.geometry.tissue is None else torch.tensor(frame.geometry.tissue, device=device)[None]
        logits.append(network(torch.tensor(frame.pixels, device=device)[None], tissue)[0, -1].cpu().numpy())
    return np.stack(logits)


@torch.inference_mode()
def compute_relative_maps(network: EcamNetwork, pixels: Pixels) -> Float32Array:
    """Compute the `ecam.model.tensor_names.MAPS` output for one frame with the unoptimized network.

    Args:
        network: In evaluation mode, on any device.
        pixels: Shape (H, W, 3): a preprocessed frame.

    Returns:
        Shape (1, K - 1, H, W): the fused logit maps relative to the first class.
    """
    fused_maps = network.compute_logit_maps(torch.tensor(pixels, device=network.mean.device)[None])[:, -1]
    return np.asarray((fused_maps[:, 1:] - fused_maps[:, :1]).cpu().numpy())


def compute_validation_logits(network: EcamNetwork, samples: Sequence[Sample], card: ModelCard) -> ValidationLogits:
    """Compute each frame's mean logits and those of its highest-scoring window.

    Args:
        network: In evaluation mode, on any device.
        samples: N samples.
        card: Provides the working height and the positive classes.

    Returns:
        Raw logits relative to the first class.
    """
    mean_logits, peak_logits = [], []
    for sample in samples:
        frame = sample.preprocess(card.working_height)
        maps = compute_relative_maps(network, frame.pixels)
        logits = prepend_zero_logit(frame.geometry.masked_mean(maps))[0]
        mean_logits.append(logits)
        peak_logits.append(pool_logit_maps(card, logits, subsample_maps(maps)[0], frame.geometry).peak_logits[0])
    return ValidationLogits(np.stack(mean_logits), np.stack(peak_logits))
