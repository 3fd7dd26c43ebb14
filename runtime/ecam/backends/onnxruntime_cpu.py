"""The ONNX Runtime backend for the CPU, and the session setup that the CUDA backend shares with it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import onnx

from ecam.array_types import Float32Array, Pixels
from ecam.backends.base import BackendOptions
from ecam.errors import BackendError, ModelError, summarize_error
from ecam.model.model_card import ModelCard
from ecam.model.onnx_io import extract_subgraph
from ecam.model.tensor_names import FRAMES
from ecam.optional_imports import import_optional

ort = import_optional("onnxruntime", "cpu")

_LOG_SEVERITY_ERROR = 3


def create_session(
    model: onnx.ModelProto,
    threads: int | None = None,
    provider: str = "CPUExecutionProvider",
    provider_options: Mapping[str, object] | None = None,
    axis_lengths: Mapping[str, int] | None = None,
) -> Any:
    """Create an inference session that runs on exactly one execution provider.

    Args:
        model: The model to run.
        threads: The number of intra-op threads; None for ONNX Runtime's default.
        provider: The name of the execution provider.
        provider_options: The provider's options. The values are converted to strings.
        axis_lengths: Fixed lengths for the model's symbolic axes, by name.

    Returns:
        An `onnxruntime.InferenceSession`.

    Raises:
        ModelError: If the session cannot be created.
        BackendError: If ONNX Runtime replaced the provider with the CPU provider.
    """
    session_options = ort.SessionOptions()
    session_options.log_severity_level = _LOG_SEVERITY_ERROR
    session_options.intra_op_num_threads = threads or 0
    session_options.enable_mem_pattern = False  # it would retain a memory plan for every input size
    # Threads spin during a run, and sleep between runs.
    session_options.add_session_config_entry("session.force_spinning_stop", "1")
    for axis_name, length in (axis_lengths or {}).items():
        session_options.add_free_dimension_override_by_name(axis_name, length)
    providers = [(provider, {name: str(value) for name, value in (provider_options or {}).items()})]
    try:
        # ONNX Runtime's fallback would retry on the CPU, and would print to standard output.
        session = ort.InferenceSession(model.SerializeToString(), session_options, providers, enable_fallback=False)
    except Exception as error:  # its exceptions have no common base class
        raise ModelError(f"ONNX Runtime cannot load the model ({summarize_error(error)}); export it again") from error
    if session.get_providers()[0] != provider:  # it can also fall back to the CPU without an exception
        raise BackendError("ONNX Runtime could not start CUDA; `ecam check` lists the driver and the libraries")
    return session


def select_stored_precision(card: ModelCard, options: BackendOptions) -> str:
    """Select the precision for ONNX Runtime, which runs a model only in the precision that it is stored in.

    Args:
        card: Provides the stored precision.
        options: Provides the requested precision.

    Returns:
        `card.precision`.

    Raises:
        UnsupportedPrecisionError: If another precision was requested.
    """
    return options.select_precision("onnxruntime", card, card.precision, hint="; `ecam export` sets the precision")


class OnnxRuntimeCpuBackend:
    """A `CloneableBackend` that runs an ONNX model with ONNX Runtime on the CPU.

    It keeps one session per set of outputs, because a session also computes the outputs that are not requested.

    Args:
        model: The network. It is not modified, so clones share it.
        card: The model's card.
        options: The precision and the thread count.

    Attributes:
        card: The model's card.
        precision: The model's stored precision.

    Raises:
        UnsupportedPrecisionError: If another precision was requested.
    """

    def __init__(self, model: onnx.ModelProto, card: ModelCard, options: BackendOptions) -> None:
        self.card, self.precision = card, select_stored_precision(card, options)
        self._model, self._options = model, options
        self._sessions: dict[tuple[str, ...], Any] = {}

    def run(self, frames: Pixels, output_names: tuple[str, ...]) -> dict[str, Float32Array]:
        """Return the outputs in `output_names` for a batch of `frames`. See `NetworkBackend.run`."""
        if output_names not in self._sessions:
            subgraph = extract_subgraph(self._model, output_names)
            self._sessions[output_names] = create_session(subgraph, self._options.threads)
        return dict(zip(output_names, self._sessions[output_names].run(output_names, {FRAMES: frames}), strict=True))

    def clone_with_threads(self, threads: int) -> "OnnxRuntimeCpuBackend":
        """Return a backend that shares the loaded model, and has its own sessions with `threads` CPU threads."""
        return OnnxRuntimeCpuBackend(self._model, self.card, replace(self._options, threads=threads))

    def close(self) -> None:
        """Release the sessions."""
        self._sessions.clear()
