"""Conversion of trained weights to deployable files: ONNX models and TensorRT engines."""

from ecam_export.api import ExportResult, build_engine, export
from ecam_export.default_paths import DEFAULT_ENGINE, REFERENCE_WEIGHTS

__all__ = ["DEFAULT_ENGINE", "REFERENCE_WEIGHTS", "ExportResult", "build_engine", "export"]
