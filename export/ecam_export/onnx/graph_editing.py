"""Graph edits that the FP16 and INT8 conversions share. This module does not import PyTorch."""

from collections.abc import Iterable

import numpy as np
import onnx
from onnx import helper

from ecam.graph.builder import SymbolicTensor
from ecam.model.onnx_io import extract_subgraph


def rebuild_graph(
    model: onnx.ModelProto, nodes: Iterable[onnx.NodeProto], new_initializers: Iterable[onnx.TensorProto] = ()
) -> onnx.ModelProto:
    """Replace a model's nodes, remove whatever no output depends on, and infer and check every tensor's type again.

    Args:
        model: Provides the inputs, outputs, initializers and metadata. Its graph is overwritten.
        nodes: The new nodes, in topological order.
        new_initializers: Initializers to add to the model's.

    Returns:
        The new model.
    """
    graph = model.graph
    initializers = [*graph.initializer, *new_initializers]
    graph.CopyFrom(helper.make_graph(list(nodes), graph.name, graph.input, graph.output, initializers))
    # Only the graph is taken, because `extract_subgraph` drops the model's metadata, which holds the card.
    pruned_graph = extract_subgraph(model, tuple(output.name for output in graph.output)).graph
    pruned_graph.name = graph.name
    pruned_graph.ClearField("value_info")  # the extraction duplicates the inputs and outputs there
    graph.CopyFrom(pruned_graph)
    return onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)


def add_quantize_dequantize(tensor: SymbolicTensor, zero_point: int, dtype: type[np.generic]) -> SymbolicTensor:
    """Append a QuantizeLinear and DequantizeLinear pair with a scale of 1.

    Args:
        tensor: Float32 values that are already divided by their quantization scale.
        zero_point: The quantized value that represents 0.
        dtype: The quantized type, `np.uint8` or `np.int8`.

    Returns:
        `tensor` rounded to integers, and clipped so that they fit `dtype` after `zero_point` is added.
    """
    graph = tensor.graph
    parameters = graph.add_constant(1, np.float32), graph.add_constant(zero_point, dtype)
    return graph.add_node("DequantizeLinear", [graph.add_node("QuantizeLinear", [tensor, *parameters]), *parameters])
