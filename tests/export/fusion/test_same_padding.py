"""Export of convolutions with TensorFlow's "same" padding."""

import numpy as np
import onnx
import torch
from timm.layers import Conv2dSame

from ecam_export.fusion.same_padding import _SymbolicSameConv
from ecam_export.onnx.runner import create_runner
from ecam_export.onnx.write import trace_module


def test_same_convolution_is_traced_as_one_auto_pad_node_and_never_runs_eagerly(monkeypatch):
    export_flags, forward = [], _SymbolicSameConv.forward

    def record_export_flag(self, features):
        export_flags.append(torch.onnx.is_in_onnx_export())
        return forward(self, features)

    monkeypatch.setattr(_SymbolicSameConv, "forward", record_export_flag)
    torch.manual_seed(0)
    module = torch.nn.Sequential(Conv2dSame(3, 4, 3, stride=2)).eval()
    model = trace_module(module, torch.zeros(2, 3, 12, 20), ("features",), (0, 2, 3))
    assert set(export_flags) == {True}
    (node,) = model.graph.node
    assert onnx.helper.get_node_attr_value(node, "auto_pad") == b"SAME_UPPER"

    assert type(module[0]) is Conv2dSame
    run_model = create_runner(model)
    for height, width in ((9, 16), (10, 15)):
        pixels = torch.randn(1, 3, height, width)
        np.testing.assert_allclose(run_model(pixels.numpy())["features"], module(pixels).detach().numpy(), atol=1e-5)
