"""Default input and output paths of `ecam export` and `ecam build-engine`."""

from pathlib import Path

REFERENCE_WEIGHTS = Path(__file__).with_name("reference.safetensors")
"""The model that ships with ecam, trained on the larynx, for research only. Its card describes the training data."""
DEFAULT_ONNX = Path("build/model.onnx")
DEFAULT_ENGINE = Path("build/model.engine")
