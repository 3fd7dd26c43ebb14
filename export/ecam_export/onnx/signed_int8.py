"""Conversion of an INT8 graph for TensorRT, which supports only signed bytes with a zero point of 0."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ecam.graph.builder import GraphBuilder, SymbolicTensor
from ecam_export.onnx.graph_editing import add_quantize_dequantize, rebuild_graph

_UINT8_TO_INT8_SHIFT = 128


def convert_to_signed_int8(source_model: onnx.ModelProto) -> onnx.ModelProto:
    """Quantize the activations to int8 instead of uint8, without changing the results.

    A signed activation only needs its zero point changed from 128 to 0. An unsigned one is shifted from [0, 255] to
    [-128, 127], and the convolution's bias compensates.

    Args:
        source_model: A graph that contains the result of `convert_to_int8`. It is not modified.

    Returns:
        The equivalent model.
    """
    model, graph = onnx.ModelProto(), GraphBuilder("signed/")
    model.CopyFrom(source_model)
    initializers = {tensor.name: tensor for tensor in model.graph.initializer}
    producers = {node.output[0]: node for node in model.graph.node}
    unsigned_sources: dict[str, str] = {}  # from an unsigned activation to the tensor that was quantized to give it
    for node in model.graph.node:
        if node.op_type == "DequantizeLinear" and node.input[0] in producers:
            zero_point = initializers[node.input[2]]
            if not numpy_helper.to_array(zero_point):
                unsigned_sources[node.output[0]] = producers[node.input[0]].input[0]
            zero_point.CopyFrom(numpy_helper.from_array(np.array(0, np.int8), zero_point.name))
        elif node.op_type == "Conv" and node.input[0] in unsigned_sources:
            weight_integers, weight_scales = (
                numpy_helper.to_array(initializers[name]) for name in producers[node.input[1]].input[:2]
            )
            bias = numpy_helper.to_array(initializers[node.input[2]]) if len(node.input) > 2 else 0
            compensated_bias = bias + _UINT8_TO_INT8_SHIFT * weight_integers.sum((1, 2, 3)) * weight_scales
            _shift_conv_input(
                node, SymbolicTensor(graph, unsigned_sources[node.input[0]], np.float32), compensated_bias
            )
        graph.proto.node.append(node)
    return rebuild_graph(model, graph.proto.node, graph.proto.initializer)


def _shift_conv_input(conv: onnx.NodeProto, activation: SymbolicTensor, compensated_bias: np.ndarray) -> None:
    """Make `conv` read `activation` shifted from [0, 255] to [-128, 127], with the same output."""
    graph = activation.graph
    attributes = {attribute.name: attribute for attribute in conv.attribute}
    if "auto_pad" in attributes and helper.get_attribute_value(attributes["auto_pad"]) != b"NOTSET":
        # This padding depends on the input size and cannot be shifted, so the shift is undone after the quantization.
        shifted = add_quantize_dequantize(activation - _UINT8_TO_INT8_SHIFT, 0, np.int8)
        conv.input[0] = (shifted + _UINT8_TO_INT8_SHIFT).name
        return
    if "pads" in attributes and any(pads := attributes["pads"].ints):
        # The zero padding must be shifted too, so it moves out of the convolution, to before the shift.
        nchw_pads = graph.add_constant([0, 0, *pads[:2], 0, 0, *pads[2:]], np.int64)
        activation = graph.add_node("Pad", [activation, nchw_pads])
        pads[:] = [0] * len(pads)
    conv.input[0] = add_quantize_dequantize(activation - _UINT8_TO_INT8_SHIFT, 0, np.int8).name
    conv.input[2:] = [graph.add_constant(compensated_bias, np.float32).name]
