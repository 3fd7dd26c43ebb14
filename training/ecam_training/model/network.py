"""The eCAM network (section 2.1 and figure 2 of the paper) and its CAM baseline.

For a frame of H x W pixels, K classes and S scales:

1. The backbone computes one feature map per scale: `EcamNetwork.extract_features`.
2. At each scale s, a 1x1 convolution gives one map per class, and a learned transposed convolution upsamples the maps
   to H x W. The result is that scale's embedded class activation map (eCAM): `ScaleHead`.
3. A 1x1 convolution fuses the S eCAMs: `EcamNetwork.compute_logit_maps`.
4. Global average pooling (GAP) of the S + 1 maps gives S + 1 logit vectors: `EcamNetwork.forward`.

The softmax of scale s's logits is p_nks in equation 1, and the fused logits give L_F in equation 2. Both equations are
in `ecam_training.fitting.objective.compute_deep_supervision_loss`.

Unlike in the paper, the backbone is a timm model, and GAP covers only the tissue.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

from ecam.errors import ModelError, summarize_error
from ecam.model.model_card import Calibration
from ecam.model.tensor_names import TEXTURE_CELL_SIZE, count_texture_cells
from ecam_training.model.upsampling import (
    create_bilinear_kernel,
    get_upsampling_offset,
    pad_replicate,
    pool_upsampled_maps,
)

STRIDES = (2, 4, 8, 16, 32)
"""The strides of the paper's S = 5 scales. A backbone must have all of them, or all except the first."""
_TEXTURE_STRIDE = 8
_MAX_TEXTURE_CHANNELS = 64


class ScaleHead(nn.Module):
    """The head that computes one scale's eCAM from its features.

    Args:
        channel_count: The number of feature channels, C.
        class_count: K.
        stride: The feature map's stride, in pixels.

    Attributes:
        stride: The same.
        classify: The 1x1 convolution from C features to K logits. Its weight starts at zero.
        upsample: The transposed convolution to the frame's size. It starts as bilinear interpolation.
    """

    def __init__(self, channel_count: int, class_count: int, stride: int) -> None:
        super().__init__()
        self.stride = stride
        self.classify = nn.Conv2d(channel_count, class_count, 1)
        self.upsample = nn.ConvTranspose2d(class_count, class_count, 2 * stride, stride, bias=False)
        nn.init.zeros_(self.classify.weight)
        self.upsample.weight.data = create_bilinear_kernel(class_count, stride)

    def forward(self, features: Tensor, height: int, width: int) -> Tensor:
        """Compute the eCAM, of shape (N, K, `height`, `width`), from (N, C, h, w) `features`."""
        ecam: Tensor = self.upsample(pad_replicate(self.classify(features)))
        offset = get_upsampling_offset(self.stride)
        return ecam[:, :, offset : offset + height, offset : offset + width]


class EcamNetwork(nn.Module):
    """A fully convolutional classifier whose logits are the spatial means of its class activation maps.

    In every method, `frames` has shape (N, H, W, 3) and RGB values from 0 to 255. H and W are arbitrary.

    Args:
        class_count: K.
        backbone: A timm model name.
        architecture: "ecam" has a head at each of the backbone's scales. "cam" is the paper's baseline: one head at
            stride 32, with fixed bilinear upsampling.
        pretrained_path: timm's safetensors file for `backbone`, or None for random weights.

    Attributes:
        backbone: The timm feature extractor.
        scales: The S `ScaleHead` modules, by increasing stride.
        fuse: The 1x1 convolution from the S * K concatenated maps to K maps.
        mean: Shape (3,): the input normalization's mean, in 8-bit levels.
        std: Shape (3,): its standard deviation.

    Raises:
        ModelError: If timm cannot create `backbone`, or its feature maps do not have the required `STRIDES`.
    """

    backbone: Any  # timm is untyped
    scales: Any  # `nn.ModuleList` cannot declare its element type
    mean: Tensor
    std: Tensor

    def __init__(
        self, class_count: int, backbone: str, architecture: str = "ecam", pretrained_path: Path | None = None
    ) -> None:
        super().__init__()
        self.backbone = _create_backbone(backbone, pretrained_path)
        for name in ("mean", "std"):
            self.register_buffer(name, 255 * torch.tensor(self.backbone.pretrained_cfg[name]))
        channel_counts, strides = self.backbone.feature_info.channels(), self.backbone.feature_info.reduction()
        if architecture != "ecam":
            channel_counts, strides = channel_counts[-1:], strides[-1:]
        self.scales = nn.ModuleList(
            ScaleHead(channel_count, class_count, stride)
            for channel_count, stride in zip(channel_counts, strides, strict=True)
        )
        self.fuse = nn.Conv2d(len(strides) * class_count, class_count, 1, bias=False)
        self.fuse.weight.data = _create_fusion_kernel(class_count, strides)
        if architecture == "cam":
            self.fuse.requires_grad_(requires_grad=False)
            self.scales[0].upsample.requires_grad_(requires_grad=False)

    def extract_features(self, frames: Tensor) -> list[Tensor]:
        """Normalize `frames`, and return the backbone's (N, C, h, w) feature maps by increasing stride."""
        normalized = ((frames.to(self.mean.dtype) - self.mean) / self.std).permute(0, 3, 1, 2)
        return list(self.backbone(normalized))

    def compute_ecams(self, frames: Tensor) -> list[Tensor]:
        """Compute the S eCAMs of `frames`, each of shape (N, K, H, W)."""
        feature_maps = self.extract_features(frames)[-len(self.scales) :]
        return [head(features, *frames.shape[1:3]) for head, features in zip(self.scales, feature_maps, strict=True)]

    def compute_logit_maps(self, frames: Tensor) -> Tensor:
        """Compute the S eCAMs of `frames` followed by their fusion, as the paper does: shape (N, S + 1, K, H, W)."""
        ecams = self.compute_ecams(frames)
        return torch.stack([*ecams, self.fuse(torch.cat(ecams, 1))], 1)

    def forward(self, frames: Tensor, tissue: Tensor | None = None) -> Tensor:
        """Compute the means of `compute_logit_maps` over the tissue, without upsampling.

        Args:
            frames: Shape (N, H, W, 3).
            tissue: Shape (N, H, W): True for the pixels to average. None averages all of them.

        Returns:
            Logits of shape (N, S + 1, K): those of each scale, followed by the fused ones.
        """
        return self.pool_logits(
            self.compute_scale_logits(frames), frames.new_ones(frames.shape[:3]) if tissue is None else tissue
        )

    def compute_scale_logits(self, frames: Tensor) -> list[Tensor]:
        """Compute each scale's logit maps of `frames` before upsampling, with shape (N, K, h, w)."""
        return apply_scale_heads(self.scales, self.extract_features(frames))

    def pool_logits(self, scale_logits: list[Tensor], tissue: Tensor, tiles_per_side: int = 1) -> Tensor:
        """Apply GAP and the fusion to low-resolution logit maps.

        Args:
            scale_logits: The result of `compute_scale_logits`, for N frames or for N / T^2 mosaics of T x T frames.
            tissue: Shape (N, H, W): True for the pixels to average in each frame.
            tiles_per_side: T.

        Returns:
            Logits of shape (N, S + 1, K), as from `forward`.
        """
        pixel_weights = tissue.float() / tissue.sum((1, 2), keepdim=True)
        logits = [
            pool_upsampled_maps(maps, head.upsample.weight, pixel_weights, tiles_per_side)
            for head, maps in zip(self.scales, scale_logits, strict=True)
        ]
        fused_logits = (torch.cat(logits, 1)[:, None] * self.fuse.weight.flatten(1)).sum(2)
        return torch.stack([*logits, fused_logits], 1)


def _create_backbone(name: str, pretrained_path: Path | None) -> Any:
    """Create a timm feature extractor, and check its strides."""
    overlay = {"file": str(pretrained_path), "custom_load": False} if pretrained_path else None
    try:
        backbone = timm.create_model(name, bool(overlay), pretrained_cfg_overlay=overlay, features_only=True)
    except Exception as error:  # an unknown name, or a model without feature maps
        raise ModelError(f"cannot create the backbone {name!r}: {summarize_error(error)}") from error
    if (strides := tuple(backbone.feature_info.reduction())) not in (STRIDES, STRIDES[1:]):
        raise ModelError(
            f"the backbone must have feature maps at strides {STRIDES} or {STRIDES[1:]}, got {strides} for {name}; "
            "try resnet50 or convnext_atto"
        )
    return backbone


def _create_fusion_kernel(class_count: int, strides: Sequence[int]) -> Tensor:
    """Create a weighted mean of the scales. It favors the deep ones, which alone cover a whole vessel pattern."""
    scale_weights = torch.tensor([float(stride**2) for stride in strides])
    return torch.kron(scale_weights[None] / scale_weights.sum(), torch.eye(class_count))[:, :, None, None].contiguous()


def apply_scale_heads(heads: Sequence[ScaleHead], feature_maps: list[Tensor]) -> list[Tensor]:
    """Apply each head's 1x1 convolution to the features of its scale.

    Args:
        heads: The heads of the S deepest scales.
        feature_maps: All of the backbone's feature maps, by increasing stride.

    Returns:
        S low-resolution logit maps of shape (N, K, h, w).
    """
    return [head.classify(features) for head, features in zip(heads, feature_maps[-len(heads) :], strict=True)]


def compute_texture_features(feature_maps: list[Tensor], height: int, width: int) -> Tensor:
    """Compute the `ecam.model.tensor_names.TEXTURE` output, which is used to detect unfamiliar frames.

    Args:
        feature_maps: The result of `EcamNetwork.extract_features`.
        height: The frames' height, in pixels.
        width: Their width.

    Returns:
        Shape (N, cell count, C): the maximum in each texture cell of up to 64 channels at stride 8.
    """
    features = feature_maps[STRIDES.index(_TEXTURE_STRIDE) - len(STRIDES)]
    maxima = functional.max_pool2d(features, TEXTURE_CELL_SIZE // _TEXTURE_STRIDE, ceil_mode=True)
    maxima = maxima[:, :_MAX_TEXTURE_CHANNELS, : count_texture_cells(height), : count_texture_cells(width)]
    return maxima.float().flatten(2).transpose(1, 2)


def compute_heatmap(logit_maps: Tensor, calibration: Calibration, positive_mask: Tensor) -> Tensor:
    """Compute each pixel's calibrated probability of the positive classes.

    Args:
        logit_maps: Shape (N, K, H, W): raw logits.
        calibration: The model card's calibration.
        positive_mask: Shape (K,): True or 1 for the positive classes.

    Returns:
        Shape (N, H, W), from 0 to 1.
    """
    is_positive = positive_mask.to(logit_maps.dtype)[:, None, None]
    return (calibration.apply(logit_maps, is_positive).softmax(1) * is_positive).sum(1)
