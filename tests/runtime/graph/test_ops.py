"""The symbolic counterparts of NumPy's functions."""

import numpy as np
import onnx
import pytest

from ecam.graph import ops
from ecam.graph.builder import GraphBuilder
from ecam_export.onnx.runner import create_runner


@pytest.mark.parametrize(("shape", "axis"), [((7,), 0), ((3, 7), 0), ((3, 7), 1)])
def test_argmax_matches_numpy_and_never_reduces_a_1d_tensor(shape, axis):
    values = np.random.default_rng(0).random(shape, np.float32)
    expected = values.argmax(axis)[None]
    graph = GraphBuilder()
    graph.add_output("indices", ops.argmax(graph.add_input("frames", shape, np.float32), axis)[None], expected.shape)
    model = onnx.helper.make_model(graph.proto, opset_imports=[onnx.helper.make_opsetid("", 18)], ir_version=9)
    assert np.array_equal(create_runner(model)(values)["indices"], expected)

    # TensorRT rejects ArgMax on a 1-D tensor.
    inferred_graph = onnx.shape_inference.infer_shapes(model).graph
    ranks = {tensor.name: len(tensor.type.tensor_type.shape.dim) for tensor in inferred_graph.value_info}
    (argmax_node,) = (node for node in inferred_graph.node if node.op_type == "ArgMax")
    assert ranks[argmax_node.input[0]] >= 2
