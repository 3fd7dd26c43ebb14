"""Export of convolutions with TensorFlow's "same" padding, through ONNX's `auto_pad` attribute.

timm computes that padding from the input size, and tracing the computation with dynamic sizes does not terminate.
"""

import torch
from timm.layers import Conv2dSame
from torch import Tensor, nn


class _SymbolicSameConv(nn.Module):
    """A `Conv2dSame` that is traced as one ONNX Conv node. It computes nothing outside `torch.onnx.export`."""

    def __init__(self, conv: Conv2dSame) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, features: Tensor) -> Tensor:
        conv = self.conv
        output_size = [
            (side_length - 1) // stride + 1 for side_length, stride in zip(features.shape[2:], conv.stride, strict=True)
        ]
        return torch.onnx.ops.symbolic(
            "Conv",
            [features, conv.weight, *([] if conv.bias is None else [conv.bias])],
            {
                "auto_pad": "SAME_UPPER",
                "strides": list(conv.stride),
                "dilations": list(conv.dilation),
                "group": conv.groups,
            },
            dtype=features.dtype,
            shape=[features.shape[0], conv.out_channels, *output_size],
        )


def replace_same_convolutions(network: nn.Module) -> None:
    """Replace each `Conv2dSame` of `network` in place. The result is valid only as input to `torch.onnx.export`."""
    for name, module in list(network.named_modules()):
        if type(module) is Conv2dSame:
            network.set_submodule(name, _SymbolicSameConv(module))
