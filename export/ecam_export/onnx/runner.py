"""Running an ONNX model on the CPU, for verification."""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import Protocol

import numpy as np
import onnx

from ecam.array_types import Pixels
from ecam.model.model_card import ModelCard
from ecam.model.tensor_names import FRAMES
from ecam.optional_imports import import_optional


class OnnxRunner(Protocol):
    """A function that runs one model."""

    def __call__(self, frames: np.ndarray, **other_inputs: np.ndarray) -> dict[str, np.ndarray]:
        """Run the model on `frames` and any `other_inputs`, and return every output by name."""


def create_runner(model: onnx.ModelProto) -> OnnxRunner:
    """Load a model in ONNX Runtime if that is installed, and otherwise in OpenVINO.

    The TensorRT extras install OpenVINO for this purpose. They cannot install ONNX Runtime, because its CPU package
    would overwrite a host's GPU package.

    Args:
        model: A model with a `frames` input.

    Returns:
        The function that runs it.

    Raises:
        BackendError: If neither library is installed.
    """
    return next(create_all_runners(model))


def create_all_runners(model: onnx.ModelProto) -> Iterator[OnnxRunner]:
    """Yield a runner for `model` in each installed library: ONNX Runtime first, and then OpenVINO."""
    if find_spec("onnxruntime") or not find_spec("openvino"):
        yield _create_onnxruntime_runner(model)
    if find_spec("openvino"):
        yield _create_openvino_runner(model)


def _create_onnxruntime_runner(model: onnx.ModelProto) -> OnnxRunner:
    from ecam.backends.onnxruntime_cpu import create_session

    session = create_session(model)
    output_names = [output.name for output in model.graph.output]

    def run_model(frames: np.ndarray, **other_inputs: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(output_names, session.run(output_names, {FRAMES: frames, **other_inputs}), strict=True))

    return run_model


def _create_openvino_runner(model: onnx.ModelProto) -> OnnxRunner:
    core = import_optional("openvino", "cpu").Core()
    compiled_model = core.compile_model(
        core.read_model(model.SerializeToString()), "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    output_names = [output.name for output in model.graph.output]

    def run_model(frames: np.ndarray, **other_inputs: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(output_names, compiled_model({FRAMES: frames, **other_inputs}).values(), strict=True))

    return run_model


class RunnerBackend:
    """A `NetworkBackend` that runs a model with `create_runner`.

    Args:
        network: The network's graph.
        card: Its card.

    Attributes:
        card: As passed.
        precision: The card's precision.
    """

    def __init__(self, network: onnx.ModelProto, card: ModelCard) -> None:
        self.card = card
        self.precision = card.precision
        self._run_model = create_runner(network)

    def run(self, frames: Pixels, outputs: tuple[str, ...]) -> dict[str, np.ndarray]:
        """Run the network on (N, H, W, 3) `frames`, and return the `outputs` by name."""
        return {name: values for name, values in self._run_model(frames).items() if name in outputs}

    def close(self) -> None:
        """Release the loaded model."""
        del self._run_model


def convert_to_model_input(frames: Pixels, card: ModelCard) -> np.ndarray:
    """Return (N, H, W, 3) `frames` as (N, 3, H, W) float32 if `card` has `export.float_input`, and else unchanged."""
    return frames.transpose(0, 3, 1, 2).astype(np.float32, order="C") if card.export.float_input else frames
