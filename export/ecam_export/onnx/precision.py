"""Conversion of an ONNX graph to mixed FP16 precision. A strongly typed engine takes its precision from the graph."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from ecam.errors import ModelError
from ecam.graph.pipeline import NETWORK_PREFIX, PREPROCESSED_TENSOR
from ecam.model.tensor_names import LOGITS, MAPS
from ecam_export.onnx.graph_editing import rebuild_graph

_CONVOLUTION_OP_TYPES = ("Conv", "ConvTranspose")
_REQUIRED_FP32_TENSORS = (PREPROCESSED_TENSOR, NETWORK_PREFIX + MAPS, MAPS, LOGITS)


def convert_to_fp16(source_model: onnx.ModelProto) -> onnx.ModelProto:
    """Convert the convolutions to FP16, with every node of the network that they depend on.

    Args:
        source_model: An FP32 network or screen graph, which is not modified.

    Returns:
        A copy with the same inputs and outputs. Preprocessing, pooling and probabilities stay in FP32.
    """
    model = onnx.shape_inference.infer_shapes(source_model, strict_mode=True)
    graph = model.graph
    float_names = {
        value.name for value in (*graph.input, *graph.value_info) if _get_element_type(value) == TensorProto.FLOAT
    }
    float_names |= {tensor.name for tensor in graph.initializer if tensor.data_type == TensorProto.FLOAT}
    initializers = {tensor.name: tensor for tensor in graph.initializer}

    fp16_output_names: set[str] = set()
    converted_names: set[str] = set()
    nodes = []
    for node, is_fp16 in zip(graph.node, _select_fp16_nodes(graph), strict=True):
        for index, name in enumerate(node.input):
            if name not in float_names or is_fp16 == (name in fp16_output_names) or node.op_type == "Shape":
                continue
            node.input[index] = converted_name = f"{name}.{'fp16' if is_fp16 else 'fp32'}"
            if converted_name in converted_names:
                continue
            converted_names.add(converted_name)
            if name in initializers:
                fp16_values = numpy_helper.to_array(initializers[name]).astype(np.float16)
                graph.initializer.append(numpy_helper.from_array(fp16_values, converted_name))
            else:
                target_type = TensorProto.FLOAT16 if is_fp16 else TensorProto.FLOAT
                nodes.append(helper.make_node("Cast", [name], [converted_name], to=target_type))
        if is_fp16:
            fp16_output_names.update(float_names.intersection(node.output))
            if node.op_type == "Cast" and node.output[0] in fp16_output_names:
                next(attribute for attribute in node.attribute if attribute.name == "to").i = TensorProto.FLOAT16
        nodes.append(node)
    return rebuild_graph(model, nodes)


def _select_fp16_nodes(graph: onnx.GraphProto) -> list[bool]:
    """Return for each node whether it is a convolution, or lies between the preprocessing and a convolution."""
    upstream_names: set[str] = set()
    is_fp16 = []
    for node in reversed(graph.node):
        is_fp16.append(node.op_type in _CONVOLUTION_OP_TYPES or not upstream_names.isdisjoint(node.output))
        if is_fp16[-1]:
            upstream_names.update(set(node.input) - {PREPROCESSED_TENSOR})
    return is_fp16[::-1]


def validate_fp16_graph(model: onnx.ModelProto) -> int:
    """Check that every convolution is FP16, and that preprocessing and pooling are FP32.

    Args:
        model: A network or screen graph with inferred types.

    Returns:
        The number of convolutions.

    Raises:
        ModelError: If one of those tensors has another type.
    """
    graph = model.graph
    types = {value.name: _get_element_type(value) for value in (*graph.value_info, *graph.output)}
    convolution_types = [types[node.output[0]] for node in graph.node if node.op_type in _CONVOLUTION_OP_TYPES]
    required_fp32_types = {types[name] for name in _REQUIRED_FP32_TENSORS if name in types}
    if set(convolution_types) != {TensorProto.FLOAT16} or required_fp32_types != {TensorProto.FLOAT}:
        raise ModelError("the graph's convolutions are not all FP16, or its pooling is not FP32; export it again")
    return len(convolution_types)


def _get_element_type(value: onnx.ValueInfoProto) -> int:
    return value.type.tensor_type.elem_type
