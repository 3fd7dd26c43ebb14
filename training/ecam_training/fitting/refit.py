"""Refitting of the two deepest heads on whole frames by ridge regression, after training on crops.

A codec or a change of focus shifts the logits of all crops of a frame in the same direction. On a single crop that
shift is small compared with the noise, so the training loss barely reacts to it, but it remains in the frame's mean.
The refit finds the update of the heads' weights that minimizes the sum of three squared errors:

- consistency: the change of a frame's logits under each degradation;
- classification: the distance of a frame's logits from its class's target;
- heatmap: the change of the logit maps that the update causes.

The cost is a noisier heatmap, which is why datasets of patches are not refitted. The stride-16 map afterwards shows
mostly this correction, and explains little on its own.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ecam.model.model_card import ModelCard
from ecam_training.data.dataset import Sample, subsample
from ecam_training.fitting.augment import Crop, create_frame_views
from ecam_training.fitting.batches import compute_sample_weights
from ecam_training.model.network import EcamNetwork, ScaleHead, apply_scale_heads

_MAX_FRAMES = 240
_CELLS_PER_FRAME = 32  # approximate; for the feature covariance
_REFITTED_HEAD_COUNT = 2
_CONSISTENCY_WEIGHT, _CLASSIFICATION_WEIGHT = 30, 3  # the heatmap term has a weight of 1
_TARGET_SEPARATION_FACTOR = 1.2  # the class targets are this much farther apart than the class means
_RELATIVE_RIDGE_PENALTY = 0.02  # as a fraction of the features' mean variance


class _ViewFeatures(NamedTuple):
    """One view's outputs, in float64 on the CPU. C is the total channel count of the refitted scales.

    Attributes:
        logits: Shape (K,): the fused logits.
        mean_features: Shape (C,): the features' means over the tissue.
        cell_features: Shape (cell count, C): the features at a subset of the cells.
    """

    logits: Tensor
    mean_features: Tensor
    cell_features: Tensor


@torch.no_grad()
def refit_heads(network: EcamNetwork, card: ModelCard, samples: Sequence[Sample], seed: int) -> None:
    """Update the 1x1 convolutions of the two deepest heads.

    Args:
        network: In evaluation mode. Modified in place.
        card: Provides the working height.
        samples: The training samples, of which up to about 240 are used, each with five degraded views.
        seed: The run's seed.
    """
    samples, rng = subsample(samples, _MAX_FRAMES), np.random.default_rng([seed, 3])
    originals, logit_shifts, feature_shifts = [], [], []
    for sample in samples:
        views = create_frame_views(sample.preprocess(card.working_height), rng)
        original, *degraded = (_extract_view_features(network, view) for view in views)
        originals.append(original)
        logit_shifts.append(torch.stack([view.logits for view in degraded]) - original.logits)
        feature_shifts.append(torch.stack([view.mean_features for view in degraded]) - original.mean_features)

    weights = torch.from_numpy(compute_sample_weights(samples))
    logits = torch.stack([original.logits for original in originals])
    features = torch.stack([original.mean_features for original in originals])
    feature_mean = weights @ features
    target_logits = _compute_target_logits(samples, logits, weights)

    # The consistency and classification terms are rows of one least-squares problem: design_matrix @ update = targets.
    consistency_scales = (_CONSISTENCY_WEIGHT * weights / len(feature_shifts[0])).sqrt()[:, None, None]
    classification_scales = (_CLASSIFICATION_WEIGHT * weights).sqrt()[:, None]
    consistency_rows = (consistency_scales * torch.stack(feature_shifts)).flatten(0, 1)
    consistency_targets = (-consistency_scales * torch.stack(logit_shifts)).flatten(0, 1)
    design_matrix = torch.cat([consistency_rows, classification_scales * (features - feature_mean)])
    targets = torch.cat([consistency_targets, classification_scales * (target_logits - logits)])
    # The heatmap term is the update's quadratic form with the covariance of the cell features.
    covariance = torch.cat([original.cell_features for original in originals]).T.cov()
    ridge = (_RELATIVE_RIDGE_PENALTY * covariance.diag().mean() + 1e-12) * torch.eye(len(covariance))
    update = torch.linalg.solve(design_matrix.T @ design_matrix + covariance + ridge, design_matrix.T @ targets).T
    _apply_head_update(network, update, feature_mean)


def _compute_target_logits(samples: Sequence[Sample], logits: Tensor, weights: Tensor) -> Tensor:
    """Return (N, K) targets: the mean logits of each sample's class, moved away from the overall mean."""
    is_same_class = torch.tensor([[sample.row.label == other.row.label for other in samples] for sample in samples])
    class_weights = is_same_class * weights
    class_means, overall_mean = class_weights @ logits / class_weights.sum(1, keepdim=True), weights @ logits
    return _TARGET_SEPARATION_FACTOR * (class_means - overall_mean) + overall_mean


def _extract_view_features(network: EcamNetwork, view: Crop) -> _ViewFeatures:
    device = network.mean.device
    tissue = torch.tensor(view.tissue, device=device)[None]
    feature_maps = network.extract_features(torch.tensor(view.fill_background(), device=device)[None])
    logits = network.pool_logits(apply_scale_heads(network.scales, feature_maps), tissue)[0, -1]
    mean_features, cell_features = [], []
    for features in feature_maps[-len(_get_refitted_heads(network)) :]:
        cell_weights = functional.adaptive_avg_pool2d(tissue.float(), (features.shape[2], features.shape[3]))
        mean_features.append((features[0] * cell_weights).sum((1, 2)) / cell_weights.sum())
        cell_features.append(functional.interpolate(features, feature_maps[-1].shape[2:])[0].flatten(1))
    cell_stride = max(1, cell_features[0].shape[1] // _CELLS_PER_FRAME)
    outputs = logits, torch.cat(mean_features), torch.cat(cell_features)[:, ::cell_stride].T
    return _ViewFeatures(*(output.cpu().double() for output in outputs))


def _get_refitted_heads(network: EcamNetwork) -> list[ScaleHead]:
    return list(network.scales)[-_REFITTED_HEAD_COUNT:]


def _apply_head_update(network: EcamNetwork, update: Tensor, feature_mean: Tensor) -> None:
    """Change the heads so that the fused logits gain `update @ (features - feature_mean)`; `update` is (K, C)."""
    heads, class_count = _get_refitted_heads(network), len(update)
    channel_counts = [head.classify.in_channels for head in heads]
    fusion_weights = network.fuse.weight.flatten(1).split(class_count, 1)[-len(heads) :]
    for head, fusion_weight, head_update, head_feature_mean in zip(
        heads, fusion_weights, update.split(channel_counts, 1), feature_mean.split(channel_counts), strict=True
    ):
        # The (K, K) linear map from this head's mean low-resolution logits to the fused logits.
        gain = fusion_weight @ head.upsample.weight.sum((2, 3)).T / head.stride**2
        weight_update = torch.linalg.pinv(gain.cpu().double()) @ head_update
        weight, bias = head.classify.weight, head.classify.bias
        assert bias is not None
        weight.add_(weight_update[:, :, None, None].to(weight))
        bias.sub_((weight_update @ head_feature_mean).to(bias))
