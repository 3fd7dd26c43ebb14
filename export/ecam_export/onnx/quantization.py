"""Conversion of an INT8 network's traced graph to ONNX's QDQ format, with QuantizeLinear and DequantizeLinear nodes."""

import numpy as np
import onnx
import torch
from onnx import numpy_helper

from ecam.errors import ModelError
from ecam.graph.builder import GraphBuilder, SymbolicTensor
from ecam_export.onnx.graph_editing import add_quantize_dequantize, rebuild_graph
from ecam_training.model.int8 import QuantizationMap, QuantizationParameters

# The second suffix is that of a convolution inside the wrapper of `ecam_export.fusion.same_padding`.
_WEIGHT_NAME_SUFFIXES = (".weight", ".conv.weight")


def convert_to_int8(source_model: onnx.ModelProto, quantization_map: QuantizationMap) -> onnx.ModelProto:
    """Quantize the inputs and weights of convolutions.

    Inputs become uint8 and weights int8, which are the operand types of a CPU's integer multiplication.

    Args:
        source_model: The traced FP32 graph of a `FusedNetwork`, which is not modified.
        quantization_map: That network's `quantization`.

    Returns:
        The quantized model.

    Raises:
        ModelError: If a convolution in `quantization_map` is not in the graph.
    """
    model, graph = onnx.ModelProto(), GraphBuilder("int8/")
    model.CopyFrom(source_model)
    nodes = model.graph.node
    initializers = {tensor.name: tensor for tensor in model.graph.initializer}
    producers = {node.output[0]: node for node in nodes}
    module_by_weight = {name + suffix: name for name in quantization_map for suffix in _WEIGHT_NAME_SUFFIXES}
    module_by_output = {node.output[0]: module_by_weight.get(node.input[1]) for node in nodes if node.op_type == "Conv"}
    if missing_names := quantization_map.keys() - module_by_output.values():
        raise ModelError(
            f"the quantized convolution {min(missing_names)} is missing from the exported graph; "
            "train this backbone without --int8"
        )

    quantized_inputs: dict[tuple[str, bytes], SymbolicTensor] = {}  # shared by convolutions with equal input and scale
    for node in nodes:
        if module_name := module_by_output.get(node.output[0]):
            parameters, input_name = quantization_map[module_name], node.input[0]
            if (key := (input_name, parameters.scale.numpy().tobytes())) not in quantized_inputs:
                quantized_inputs[key] = _add_quantized_input(graph, producers[input_name], parameters)
            weight = _add_quantized_weight(graph, initializers[node.input[1]], parameters)
            node.input[:2] = quantized_inputs[key].name, weight.name
        graph.proto.node.append(node)
    return rebuild_graph(model, graph.proto.node, graph.proto.initializer)


def _add_quantized_input(
    graph: GraphBuilder, producer: onnx.NodeProto, parameters: QuantizationParameters
) -> SymbolicTensor:
    """Append nodes that divide the output of `producer` by its per-channel scale and round it."""
    scale, zero_point = parameters.scale.numpy()[None, :, None, None], -parameters.integer_range[0]
    if producer.op_type == "Transpose" and (scale == 1).all():
        # This is the frame. If it is quantized while still channels-last, a runtime need not transpose it in memory.
        pixels = add_quantize_dequantize(SymbolicTensor(graph, producer.input[0], np.float32), zero_point, np.uint8)
        return graph.add_node("Transpose", [pixels], perm=producer.attribute[0].ints)
    scaled_input = SymbolicTensor(graph, producer.output[0], np.float32) * (1 / scale)
    return add_quantize_dequantize(scaled_input, zero_point, np.uint8)


def _add_quantized_weight(
    graph: GraphBuilder, weight: onnx.TensorProto, parameters: QuantizationParameters
) -> SymbolicTensor:
    """Append `weight` as an int8 initializer, dequantized with one scale per output channel."""
    integers, scales = parameters.quantize_weights(torch.tensor(numpy_helper.to_array(weight)))
    inputs = [
        graph.add_constant(integers.numpy(), np.int8),
        graph.add_constant(scales.flatten().numpy(), np.float32),
        graph.add_constant(np.zeros(len(scales)), np.int8),
    ]
    return graph.add_node("DequantizeLinear", inputs, np.float32, axis=0)
