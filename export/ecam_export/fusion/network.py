"""The network optimized for inference. Every transformation here is exact, up to floating-point rounding.

The network is linear after the backbone, which allows three optimizations:

- The fusion weights are multiplied into the upsampling kernels, and only the differences between classes are upsampled.
- Every scale is upsampled to one shared grid, whose channels are the 8x8 pixels of a cell. The scales are summed there,
  and one pixel shuffle produces the full-size maps.
- The logits can be computed directly from the low-resolution maps.

In the backbone, batch norms and the input scaling are fused into convolutions wherever its data flow allows.
"""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_weights

from ecam.errors import ModelError
from ecam.log import logger
from ecam.model.model_card import ModelCard
from ecam.model.parity import TOLERANCES, compute_max_error, create_reference_frame
from ecam.model.tensor_names import DIRECT_LOGITS, ECAMS, HEATMAP, LOGITS, MAPS, TEXTURE
from ecam.postprocessing.scoring import compute_top_class_heatmap
from ecam_export.fusion.heads import UpsampledMean, Upsampler
from ecam_training.model import int8
from ecam_training.model.fusion_analysis import find_fusible_convolutions
from ecam_training.model.network import EcamNetwork, apply_scale_heads, compute_heatmap, compute_texture_features


class FusedNetwork(nn.Module):
    """An optimized copy of an `EcamNetwork`. Create it with `fuse_network`, which also verifies it.

    In every method, `frames` is RGB from 0 to 255, with shape (N, H, W, 3), or (N, 3, H, W) if the card has
    `export.float_input`.

    Args:
        network: The trained network, which is not modified.
        card: Its card.
        all_scales: Whether to provide the `ecams` output.
        fuse_backbone: Whether to fuse batch norms and the input scaling into the backbone's convolutions.

    Attributes:
        outputs: The names of the available outputs, from `ecam.model.tensor_names`.
        quantization: An INT8 network's quantization parameters, for the caller to attach or export. This module
            computes in floating point until they are attached.
        backbone: The timm feature extractor.
        scales: The `ScaleHead` modules, of which only the 1x1 convolutions run.
        pools: For each scale, the module that computes its term of `direct_logits`.
        upsampler: The module that computes `maps`.
        ecam_upsamplers: The modules that compute `ecams`: one for each scale, and one for their fusion.
    """

    mean: Tensor
    std: Tensor
    positive_mask: Tensor

    @torch.no_grad()
    def __init__(
        self, network: EcamNetwork, card: ModelCard, *, all_scales: bool = False, fuse_backbone: bool = True
    ) -> None:
        super().__init__()
        network = copy.deepcopy(network).eval().requires_grad_(requires_grad=False)
        self.quantization = dict(int8.detach_quantizers(network))
        rounds_size_down = _is_size_rounded_down(network)
        self.backbone = network.backbone
        self.scales = network.scales
        self._has_float_input = card.export.float_input
        self._calibration = card.calibration
        self._is_positive_class = card.positive_mask.tolist()
        self.register_buffer("positive_mask", torch.tensor(card.positive_mask, dtype=torch.float32))

        # Unlike `std`, `mean` cannot be fused: the first convolution's zero padding must represent the mean color.
        self.register_buffer("mean", network.mean[None].clone())
        self.register_buffer("std", network.std[:, None, None].clone())
        input_conv_names = _fuse_backbone(self.backbone, self.std) if fuse_backbone else []
        self._is_std_fused = bool(input_conv_names)
        for name in self.quantization.keys() & {f"backbone.{name}" for name in input_conv_names}:
            # The input of these convolutions is now in 8-bit levels.
            self.quantization[name] = self.quantization[name]._replace(scale=torch.ones(3))

        scale_kernels = [head.upsample.weight for head in self.scales]
        fusion_weights = network.fuse.weight.flatten(1).unflatten(1, (len(scale_kernels), -1))
        fused_kernels = [
            torch.einsum("icyx,oc->ioyx", kernel, fusion_weights[:, index])
            for index, kernel in enumerate(scale_kernels)
        ]
        relative_kernels = [kernel[:, 1:] - kernel[:, :1] for kernel in fused_kernels]
        ecam_kernels = [*([kernel] for kernel in scale_kernels), fused_kernels] if all_scales else []
        with torch.random.fork_rng(devices=[]):  # layer initialization must not advance the caller's random state
            self.pools = nn.ModuleList(map(UpsampledMean, relative_kernels))
            self.upsampler = Upsampler(relative_kernels, rounds_size_down=rounds_size_down)
            self.ecam_upsamplers = nn.ModuleList(
                Upsampler(kernels, rounds_size_down=rounds_size_down) for kernels in ecam_kernels
            )

        self.outputs: tuple[str, ...] = (LOGITS, MAPS, HEATMAP, DIRECT_LOGITS)
        if all_scales:
            self.outputs += (ECAMS,)
        if card.familiarity:
            self.outputs += (TEXTURE,)
        self.eval().requires_grad_(requires_grad=False)

    def cast_convolutions(self, dtype: torch.dtype) -> "FusedNetwork":
        """Cast the convolutions to `dtype` in place, and return `self`. Pooling and probabilities stay in FP32."""
        for module in (self.backbone, self.scales, self.upsampler, self.ecam_upsamplers):
            module.to(dtype)
        return self

    def compute_scale_logits(self, frames: Tensor) -> list[Tensor]:
        """Run only the backbone and the 1x1 convolutions on `frames`, and return each scale's (N, K, h, w) logits."""
        return apply_scale_heads(self.scales, self._extract_features(frames))

    def forward(self, frames: Tensor, outputs: tuple[str, ...] | None = None) -> tuple[Tensor, ...]:
        """Compute the requested outputs.

        Args:
            frames: A batch of preprocessed frames.
            outputs: Names from `self.outputs`. By default, all of them.

        Returns:
            One float32 tensor for each name, in the same order.
        """
        outputs = outputs or self.outputs
        height, width = frames.shape[2:] if self._has_float_input else frames.shape[1:3]
        feature_maps = self._extract_features(frames)
        scale_logits = apply_scale_heads(self.scales, feature_maps)
        results = {}
        if TEXTURE in outputs:
            results[TEXTURE] = compute_texture_features(feature_maps, height, width)
        if DIRECT_LOGITS in outputs:
            means = [pool(logits, height, width) for pool, logits in zip(self.pools, scale_logits, strict=True)]
            results[DIRECT_LOGITS] = sum(means[1:], means[0])
        if outputs != (DIRECT_LOGITS,):
            results[MAPS] = self.upsampler(scale_logits, scale_logits[-1], height, width)
        if LOGITS in outputs:
            results[LOGITS] = results[MAPS].mean((2, 3))
        if HEATMAP in outputs:
            results[HEATMAP] = self._compute_heatmap(results[MAPS])
        if ECAMS in outputs:
            upsampler_inputs = [*([logits] for logits in scale_logits), scale_logits]
            ecams = [
                upsampler(inputs, scale_logits[-1], height, width)
                for upsampler, inputs in zip(self.ecam_upsamplers, upsampler_inputs, strict=True)
            ]
            results[ECAMS] = torch.stack(ecams, 1)
        return tuple(results[name] for name in outputs)

    def _extract_features(self, frames: Tensor) -> list[Tensor]:
        if self._has_float_input:
            pixels = frames - self.mean[:, :, None, None]
        else:
            # Runtimes subtract a whole row of means in the same pass as the cast, and without a transposition.
            pixels = (frames.float() - self.mean.repeat(frames.shape[2], 1)).permute(0, 3, 1, 2)
        if not self._is_std_fused:
            pixels = pixels / self.std
        return list(self.backbone(pixels.to(self.scales[0].classify.weight.dtype)))

    def _compute_heatmap(self, maps: Tensor) -> Tensor:
        """Compute the (N, H, W) heatmap from (N, K - 1, H, W) logit maps that are relative to the first class."""
        if all(self._is_positive_class):
            return torch.as_tensor(compute_top_class_heatmap(maps, maps.mean((2, 3)), self._calibration, torch))
        if len(self._is_positive_class) == 2:  # the softmax of two logits is the sigmoid of their difference
            positive_maps = maps if self._is_positive_class[1] else -maps
            return torch.sigmoid(self._calibration.apply(positive_maps, is_positive=True)).squeeze(1)
        return compute_heatmap(functional.pad(maps, (0, 0, 0, 0, 1, 0)), self._calibration, self.positive_mask)


def fuse_network(network: EcamNetwork, card: ModelCard, *, all_scales: bool = False) -> FusedNetwork:
    """Optimize a network for inference, and verify that its logit maps are unchanged.

    If fusing the backbone changes the maps, the backbone is left unfused and a warning is logged.

    Args:
        network: The trained network, on the CPU. It is not modified.
        card: Its card.
        all_scales: Whether to provide the `ecams` output.

    Returns:
        The optimized network, in FP32.

    Raises:
        ModelError: If the maps differ even with an unfused backbone.
    """
    reference_network = _get_float_eval_network(network)
    fused_network = FusedNetwork(network, card, all_scales=all_scales)
    if _has_matching_maps(fused_network, reference_network, card):
        return fused_network
    fused_network = FusedNetwork(network, card, all_scales=all_scales, fuse_backbone=False)
    if not _has_matching_maps(fused_network, reference_network, card):
        raise ModelError(
            f"the optimized network differs from the trained network for backbone {card.backbone}; try another backbone"
        )
    logger.warning(
        "fusing batch norm and input scaling changes the outputs of backbone %s, so it runs unfused, which is slower",
        card.backbone,
    )
    return fused_network


def _get_float_eval_network(network: EcamNetwork) -> EcamNetwork:
    """Return `network` in evaluation mode and without quantizers, copying it only if that requires a change."""
    if network.training or int8.read_quantization_map(network.state_dict()):
        network = copy.deepcopy(network).eval()
        int8.detach_quantizers(network)
    return network


@torch.inference_mode()
def _has_matching_maps(fused_network: FusedNetwork, network: EcamNetwork, card: ModelCard) -> bool:
    """Return whether both networks give the same logit maps for one small frame, within the FP32 tolerance."""
    frames, expected_maps = _compute_reference_maps(network)
    if not expected_maps.isfinite().all():
        return True  # no comparison is possible, and every prediction will report the non-finite output
    (actual_maps,) = fused_network(frames.permute(0, 3, 1, 2).float() if card.export.float_input else frames, (MAPS,))
    error = compute_max_error(actual_maps.numpy(), (expected_maps[:, 1:] - expected_maps[:, :1]).numpy())
    return error <= TOLERANCES["fp32"].logit * max(1.0, float(expected_maps.abs().max()))


def _compute_reference_maps(network: EcamNetwork) -> tuple[Tensor, Tensor]:
    """Return a small frame and its logit maps, at a size that is not a multiple of the strides if possible."""
    try:
        frames = torch.from_numpy(create_reference_frame(70))[None]
        return frames, network.compute_logit_maps(frames)[:, -1]
    except RuntimeError as error:
        logger.debug("the backbone fails at a height of 70, so fusion is verified at a height of 64: %s", error)
        frames = torch.from_numpy(create_reference_frame(64))[None]
        return frames, network.compute_logit_maps(frames)[:, -1]


def _is_size_rounded_down(network: EcamNetwork) -> bool:
    """Return whether a feature map omits the last pixels of a side that its stride does not divide. Most round up."""
    side_length = 65
    try:
        scale_logits = network.compute_scale_logits(torch.zeros(1, side_length, side_length, 3))
    except RuntimeError:  # the backbone accepts only multiples of its stride, so it never rounds
        return False
    return any(
        logits.shape[2] * head.stride < side_length for logits, head in zip(scale_logits, network.scales, strict=True)
    )


def _fuse_backbone(backbone: nn.Module, std: Tensor) -> list[str]:
    """Fuse batch norms into convolutions in place, and the division by `std` where possible.

    Returns:
        The names of the convolutions that now include that division.
    """
    fusible_convolutions = find_fusible_convolutions(backbone)
    module_names = {module: name for name, module in backbone.named_modules()}
    for fusible in fusible_convolutions:
        conv, norm = fusible.conv, fusible.norm
        if fusible.absorbs_input_scale:
            conv.weight.div_(std)
        if norm is not None and norm.running_mean is not None and norm.running_var is not None:
            conv.weight, conv.bias = fuse_conv_bn_weights(
                conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
            )
            # timm's batch norm modules include the activation, which must remain.
            backbone.set_submodule(module_names[norm], getattr(norm, "act", nn.Identity()))
    return [module_names[fusible.conv] for fusible in fusible_convolutions if fusible.absorbs_input_scale]
