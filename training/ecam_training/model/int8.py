"""Simulation of INT8 inference in PyTorch: forward pre-hooks quantize and dequantize each convolution's input.

Each input channel has its own scale. Export multiplies those scales into the weights, so that an inference runtime
needs only per-tensor activation scales.
"""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

_MAX_QUANTIZED_WEIGHT = 63
"""Weights have 7 bits. A CPU without VNNI adds two byte products in 16 bits, which 8-bit weights would overflow."""
_SCALE_BUFFER, _SIGNED_BUFFER = "input_step", "input_signed"  # state-dict keys
_HOOK_ATTRIBUTE = "quantizer_hook"


class QuantizationParameters(NamedTuple):
    """The 8-bit quantization of one convolution's input, with a zero point of 0.

    Attributes:
        scale: Shape (input channels,): the real value of one integer step.
        is_signed: True for int8, False for uint8.
    """

    scale: Tensor
    is_signed: bool

    @property
    def integer_range(self) -> tuple[int, int]:
        """The minimum and maximum quantized value."""
        return (-128, 127) if self.is_signed else (0, 255)

    def get_weight_scales(self, weight: Tensor) -> Tensor:
        """Return the scale of the input channel that each element of `weight` multiplies, broadcastable to it."""
        return broadcast_to_weight(self.scale, weight)

    def quantize_weights(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Quantize a convolution's weights for use on its quantized input.

        Args:
            weight: Shape (output channels, input channels / groups, kernel height, kernel width).

        Returns:
            Integers from -63 to 63 with the shape and type of `weight`, and their scales, of shape
            (output channels, 1, 1, 1).
        """
        scaled_weight = weight * self.get_weight_scales(weight)
        output_scales = scaled_weight.abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-20) / _MAX_QUANTIZED_WEIGHT
        return (scaled_weight / output_scales).round(), output_scales


QuantizationMap = Mapping[str, QuantizationParameters]
"""Maps a convolution's module name to the quantization of its input."""


def broadcast_to_weight(channel_values: Tensor, weight: Tensor) -> Tensor:
    """Arrange one value per input channel to broadcast against a convolution's weight.

    Args:
        channel_values: Shape (input channels,).
        weight: The weight of a convolution with any number of groups.

    Returns:
        Shape (output channels, input channels / groups, 1, 1).
    """
    group_values = channel_values.reshape(-1, weight.shape[1])
    return group_values.repeat_interleave(len(weight) // len(group_values), 0)[:, :, None, None]


def attach_quantizers(network: nn.Module, quantization_map: QuantizationMap) -> None:
    """Make convolutions quantize their input, and add the parameters to the state dict.

    Args:
        network: Modified in place. Its weights do not change.
        quantization_map: The convolutions to quantize.
    """
    for name, parameters in quantization_map.items():
        conv = network.get_submodule(name)
        conv.register_buffer(_SCALE_BUFFER, parameters.scale.to(conv.get_parameter("weight").device, copy=True))
        conv.register_buffer(_SIGNED_BUFFER, torch.tensor(parameters.is_signed))
        hook = conv.register_forward_pre_hook(partial(_fake_quantize_input, parameters.integer_range))
        setattr(conv, _HOOK_ATTRIBUTE, hook)


def detach_quantizers(network: nn.Module) -> QuantizationMap:
    """Undo `attach_quantizers` on `network`, keeping its weights, and return the map that was attached."""
    quantization_map = read_quantization_map(network.state_dict())
    for name in quantization_map:
        conv = network.get_submodule(name)
        getattr(conv, _HOOK_ATTRIBUTE).remove()
        for attribute in (_SCALE_BUFFER, _SIGNED_BUFFER, _HOOK_ATTRIBUTE):
            delattr(conv, attribute)
    return quantization_map


def read_quantization_map(state_dict: Mapping[str, Tensor]) -> QuantizationMap:
    """Return the quantization parameters in `state_dict`. The map is empty for a floating-point network."""
    names = [key.removesuffix(f".{_SCALE_BUFFER}") for key in state_dict if key.endswith(f".{_SCALE_BUFFER}")]
    return {
        name: QuantizationParameters(
            state_dict[f"{name}.{_SCALE_BUFFER}"], is_signed=bool(state_dict[f"{name}.{_SIGNED_BUFFER}"])
        )
        for name in names
    }


def _fake_quantize_input(integer_range: tuple[int, int], conv: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    scale: Tensor = getattr(conv, _SCALE_BUFFER)[:, None, None]
    return (inputs[0] / scale).round_().clamp_(*integer_range).mul_(scale)
