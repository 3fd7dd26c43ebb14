"""The heatmaps of the network's deepest scales, as in the paper's Figure 3. This module needs PyTorch."""

from pathlib import Path

import torch

from ecam.array_types import Float32Array, Pixels
from ecam_training.model import weights
from ecam_training.model.network import compute_heatmap

_SCALE_COUNT = 3


@torch.inference_mode()
def compute_scale_heatmaps(model_path: Path, pixels: Pixels) -> dict[int, Float32Array]:
    """Compute the heatmap of each of the three deepest scales on its own.

    Args:
        model_path: A safetensors file.
        pixels: Shape (h, w, 3): a preprocessed frame.

    Returns:
        Positive probabilities of shape (h, w), by stride. Empty for the `cam` baseline, which has only one head.
    """
    network, card = weights.load_model(model_path)
    if card.architecture == "cam":
        return {}
    # The last map is the fused one.
    logit_maps = network.compute_logit_maps(torch.from_numpy(pixels)[None])[0, -1 - _SCALE_COUNT : -1]
    heatmaps = compute_heatmap(logit_maps, card.calibration, torch.tensor(card.positive_mask)).numpy()
    return {scale.stride: heatmap for scale, heatmap in zip(network.scales[-_SCALE_COUNT:], heatmaps, strict=True)}
