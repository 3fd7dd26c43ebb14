"""The options that a backend is created with, and the protocols that it implements."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, runtime_checkable

from ecam.array_types import Float32Array, Pixels
from ecam.errors import UnsupportedPrecisionError
from ecam.graph.inputs import GraphOutputs, PreprocessingInputs
from ecam.imaging.frame import Frame
from ecam.model.model_card import ModelCard

HeatmapMode = bool | Literal["device"]
"""True for a heatmap in host memory, False for none, or "device" for a CuPy array on the backend's GPU."""


@dataclass(frozen=True)
class BackendOptions:
    """The options that a backend is created with.

    Attributes:
        gpu_index: The index of the CUDA device; None for the CPU.
        precision: The requested precision, or `auto`.
        threads: The number of CPU threads; None for the library's default.
        warmup_size_count: The number of field sizes that the backend will be warmed up for.
    """

    gpu_index: int | None
    precision: str
    threads: int | None
    warmup_size_count: int = 0

    @property
    def device(self) -> str:
        """`cpu` or `cuda:N`."""
        return "cpu" if self.gpu_index is None else f"cuda:{self.gpu_index}"

    def select_precision(self, backend_name: str, card: ModelCard, *float_precisions: str, hint: str = "") -> str:
        """Resolve the requested precision for one backend and model.

        Args:
            backend_name: For the error message.
            card: An INT8 model runs only in `int8`.
            *float_precisions: What the backend supports for any other model, with the default first.
            hint: Appended to the error message.

        Returns:
            The requested precision, or the default for `auto`.

        Raises:
            UnsupportedPrecisionError: If the requested precision is not supported.
        """
        supported = ("int8",) if card.int8 else float_precisions
        if self.precision not in ("auto", *supported):
            if card.int8 or self.precision == "int8":
                hint = "; a model is INT8 if, and only if, it was trained with --int8"
            raise UnsupportedPrecisionError(
                f"`precision` must be {' or '.join(supported)} for this model with {backend_name} on this machine, "
                f"got {self.precision}{hint}"
            )
        return supported[0] if self.precision == "auto" else self.precision


@dataclass(frozen=True)
class BackendInfo:
    """The backend, device and precision that were selected for a model.

    Attributes:
        name: `tensorrt`, `onnxruntime`, `openvino` or `torch`.
        device: `cpu` or `cuda:N`.
        precision: `fp32`, `fp16`, `bf16` or `int8`.
    """

    name: str
    device: str
    precision: str

    @property
    def device_type(self) -> str:
        """`cpu` or `cuda`."""
        return self.device.partition(":")[0]

    def __str__(self) -> str:
        return f"{self.name} {self.device} {self.precision}"


class Backend(Protocol):
    """A loaded model. It need not validate its input or be thread-safe, because its pipeline serializes valid calls.

    Attributes:
        card: The model's card.
        precision: The precision in which the model runs.
    """

    card: ModelCard
    precision: str

    def close(self) -> None:
        """Release the backend's resources."""


class NetworkBackend(Backend, Protocol):
    """A backend that runs only the network, on the CPU."""

    def run(self, frames: Pixels, output_names: tuple[str, ...], /) -> dict[str, Float32Array]:
        """Run the network on a batch.

        Args:
            frames: Shape (N, h, w, 3): preprocessed RGB frames, C-contiguous and writable.
            output_names: The outputs to compute, from `ecam.model.tensor_names`.

        Returns:
            A new array for each of `output_names`, owned by the caller.
        """


@runtime_checkable
class CloneableBackend(NetworkBackend, Protocol):
    """A `NetworkBackend` of which several instances can run concurrently, each on its own CPU threads."""

    def clone_with_threads(self, threads: int, /) -> "CloneableBackend":
        """Return an independent backend with `threads` CPU threads, without reading the model file again."""


class GraphBackend(Backend, Protocol):
    """A backend that runs the whole screen graph of `ecam.graph`.

    Attributes:
        max_batch_size: The maximum number of frames in one call of `run`.
    """

    max_batch_size: int

    def run(
        self, frames: Sequence[Frame], inputs: PreprocessingInputs, heatmap: HeatmapMode, /, *, is_warmup: bool = False
    ) -> GraphOutputs:
        """Run the screen graph on a batch.

        Args:
            frames: Raw screens of the same shape and pixel format.
            inputs: The inputs for the field of view that the frames share.
            heatmap: Whether and where to return the heatmap.
            is_warmup: True if no caller is waiting for the result. The backend may then spend time on optimizing these
                shapes, and should keep them cached.

        Returns:
            New arrays, owned by the caller. The heatmap is a NumPy array, a CuPy array for "device", or None for False.
        """
