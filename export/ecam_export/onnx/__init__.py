"""Tracing, converting, verifying and writing ONNX models."""
