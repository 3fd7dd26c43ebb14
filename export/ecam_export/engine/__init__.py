"""Building TensorRT engines from weights or ONNX files."""
