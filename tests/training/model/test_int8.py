"""Simulation of INT8 convolutions in PyTorch."""

import copy

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from ecam_training.model import int8


@given(group_count=st.sampled_from([1, 2, 6]), is_signed=st.booleans(), seed=st.integers(0, 99))
def test_attached_quantizer_matches_integer_convolution_until_detached(group_count, is_signed, seed):
    torch.manual_seed(seed)
    conv = torch.nn.Conv2d(6, 12, 3, padding=1, groups=group_count, bias=False)
    network = torch.nn.Sequential(conv).requires_grad_(requires_grad=False)
    parameters, inputs = int8.QuantizationParameters(torch.rand(6) / 50 + 0.001, is_signed), torch.randn(1, 6, 5, 5)
    integer_weight, output_scales = parameters.quantize_weights(conv.weight)
    conv.weight.copy_(integer_weight * output_scales / parameters.get_weight_scales(integer_weight))
    float_output = network(inputs)

    int8.attach_quantizers(network, {"0": parameters})
    integer_inputs = (inputs / parameters.scale[:, None, None]).round().clamp(*((-128, 127) if is_signed else (0, 255)))
    expected = functional.conv2d(integer_inputs, integer_weight, padding=1, groups=group_count) * output_scales[:, 0]
    assert torch.allclose(copy.deepcopy(network)(inputs), expected, atol=1e-5)

    assert int8.detach_quantizers(network).keys() == {"0"}
    assert torch.equal(network(inputs), float_output)
