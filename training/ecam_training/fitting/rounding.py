"""Rounding of trained weights, so that a runtime loses no accuracy when it fuses them and stores them in 16 bits."""

import torch

from ecam_training.model.fusion_analysis import find_fusible_convolutions
from ecam_training.model.network import EcamNetwork


@torch.no_grad()
def round_to_bf16(network: EcamNetwork) -> None:
    """Adjust the backbone's weights so that they are exact in bf16 once the batch norms and the input scale are fused.

    Weight rounding causes most of the error of bf16 and FP16 inference. Done before calibration, it is part of the
    model that is calibrated and tested, and every precision runs the same weights.

    Args:
        network: In evaluation mode. Modified in place.
    """
    network.mean.round_()  # an 8-bit pixel minus an integer is also exact in bf16
    for fusible in find_fusible_convolutions(network.backbone):
        conv, norm = fusible.conv, fusible.norm
        input_std = network.std[:, None, None] if fusible.absorbs_input_scale else 1
        fusion_factor = torch.ones_like(conv.weight) / input_std
        if norm is not None and norm.running_mean is not None and norm.running_var is not None:
            # `fuse_conv_bn_weights` does not return the factor, which is needed to undo the fusion. It also orders
            # the operations differently, so using it would change the last bits of the trained weights.
            norm_gain = norm.weight / (norm.running_var + norm.eps).sqrt()
            fusion_factor *= norm_gain[:, None, None, None]
            fused_bias = norm.bias + norm_gain * ((0 if conv.bias is None else conv.bias) - norm.running_mean)
            norm.bias.add_(fused_bias.bfloat16().float() - fused_bias)
        rounded_weight = (conv.weight * fusion_factor).bfloat16().float() / fusion_factor
        conv.weight.copy_(rounded_weight.where(fusion_factor.abs() > 1e-20, conv.weight))
