"""The PyTorch backends, which run a `.safetensors` model without an export step or TensorRT.

On the CPU the backend runs only the fused network. On a GPU it runs the whole screen graph on the CUDA executor.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ecam.array_types import Pixels
from ecam.backends.base import BackendOptions
from ecam.backends.cuda.buffers import DeviceBuffer
from ecam.backends.cuda.device import CudaDevice
from ecam.backends.cuda.executor import BoundLaunch, CudaExecutor, log_capture_failure
from ecam.errors import BackendUnavailableError
from ecam.graph.inputs import GraphOutputs, PreprocessingInputs
from ecam.graph.pipeline import run_screen_pipeline
from ecam.model.tensor_names import FRAMES
from ecam.postprocessing.out_of_distribution import FeatureStatistics
from ecam_export.fusion.network import fuse_network
from ecam_training.model import int8, weights

_CONVOLUTION_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16, "int8": torch.float32}
_RUNS_BEFORE_CAPTURE = 2  # compilation and the initialization of cuDNN and cuBLAS cannot be captured


def create_gpu_backend(path: Path, options: BackendOptions) -> CudaExecutor:
    """Load a model's weights on a GPU.

    Args:
        path: The `.safetensors` file.
        options: The device and the precision.

    Returns:
        An executor, which the caller must close.

    Raises:
        BackendUnavailableError: If PyTorch detects no GPU, or the requested GPU is absent.
        BackendError: If a CUDA call fails, or the precision is not supported.
        ModelError: If the file is not a valid ecam model.
    """
    if not torch.cuda.is_available():
        raise BackendUnavailableError(
            "PyTorch detects no GPU; check the NVIDIA driver, and that this is a CUDA build of PyTorch"
        )
    return CudaExecutor(options, partial(TorchGpuNetwork, path, options))


class _TorchBackendBase:
    """Loads and fuses the network, and moves it to the device. The first of `float_precisions` is the default."""

    def __init__(self, path: Path, options: BackendOptions, *float_precisions: str) -> None:
        network, self.card = weights.load_model(path)
        self.precision = options.select_precision("torch", self.card, *float_precisions)
        fused = fuse_network(network, self.card).cast_convolutions(_CONVOLUTION_DTYPES[self.precision])
        int8.attach_quantizers(fused, fused.quantization)
        self._network = fused.to(options.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def close(self) -> None:
        """Release the network."""
        del self._network


class TorchCpuBackend(_TorchBackendBase):
    """A `NetworkBackend` that runs the fused network on the CPU.

    Args:
        path: The `.safetensors` file.
        options: The precision and the thread count.

    Attributes:
        card: The model card.
        precision: `fp32` by default, `fp16` or `bf16` on request, or `int8` for an INT8 model.
    """

    def __init__(self, path: Path, options: BackendOptions) -> None:
        super().__init__(path, options, "fp32", "fp16", "bf16")
        self._thread_count = options.threads

    @torch.inference_mode()
    def run(self, frames: Pixels, output_names: tuple[str, ...]) -> dict[str, np.ndarray]:
        """Run the network on a batch. PyTorch's thread count is restored afterwards.

        Args:
            frames: Shape (N, h, w, 3): preprocessed RGB frames.
            output_names: The outputs to compute, from `ecam.model.tensor_names`.

        Returns:
            A new array for each of `output_names`.
        """
        previous_thread_count = torch.get_num_threads()
        torch.set_num_threads(self._thread_count or previous_thread_count)
        try:
            outputs = self._network(torch.from_numpy(frames), output_names)
        finally:
            torch.set_num_threads(previous_thread_count)
        return {name: output.contiguous().numpy() for name, output in zip(output_names, outputs, strict=True)}


class TorchGpuNetwork(_TorchBackendBase):
    """A `GpuNetwork` that runs the screen graph in PyTorch, on the executor's buffers and stream.

    Args:
        path: The `.safetensors` file.
        options: The device and the precision.
        device: The executor's GPU.

    Attributes:
        card: The model card.
        precision: `fp16` by default, `fp32` on request, or `int8` for an INT8 model.
        max_shapes: None, because any shape is accepted.
    """

    max_shapes = None

    def __init__(self, path: Path, options: BackendOptions, device: CudaDevice) -> None:
        super().__init__(path, options, "fp16", "fp32")
        self._device = torch.device(options.device)
        self._stream = torch.cuda.ExternalStream(int(device.stream), self._device)
        statistics = FeatureStatistics.from_card(self.card)
        self._feature_statistics = statistics and FeatureStatistics(
            *(torch.as_tensor(array, device=self._device) for array in statistics)
        )
        torch.cuda.synchronize(self._device)  # the weights were uploaded on another stream

    def bind(self, buffers: dict[str, DeviceBuffer], *, is_warmup: bool) -> BoundLaunch:
        """Capture a CUDA graph that runs on `buffers`. See `GpuNetwork.bind`.

        With `is_warmup`, the pipeline first goes through `torch.compile`, which fuses its operators.
        """
        frames = self._wrap_buffer(buffers[FRAMES])
        inputs = PreprocessingInputs(*(self._wrap_buffer(buffers[name]) for name in PreprocessingInputs._fields))
        destinations = [self._wrap_buffer(buffers[name]) for name in GraphOutputs._fields]
        run_pipeline = torch.compile(self._run_pipeline, dynamic=False) if is_warmup else self._run_pipeline

        def compute_outputs() -> None:
            with torch.no_grad(), torch.cuda.stream(self._stream), _disable_tf32():
                for destination, output in zip(destinations, run_pipeline(frames, inputs), strict=True):
                    destination.copy_(output)

        for _ in range(_RUNS_BEFORE_CAPTURE):
            compute_outputs()
        # PyTorch must do the capture itself, or its allocator would reuse the memory of the graph's intermediates.
        return BoundLaunch(self._capture_graph(compute_outputs) or compute_outputs, is_capturable=False)

    def close(self) -> None:
        """Release the network and PyTorch's cached GPU memory."""
        super().close()
        torch.cuda.empty_cache()  # blocks cached for the executor's stream would otherwise outlive that stream

    def _run_pipeline(
        self, frames: torch.Tensor, inputs: PreprocessingInputs[torch.Tensor]
    ) -> GraphOutputs[torch.Tensor]:
        return run_screen_pipeline(frames, inputs, self._network, self.card, self._feature_statistics, torch)

    def _capture_graph(self, compute_outputs: Callable[[], None]) -> Callable[[], None] | None:
        """Capture `compute_outputs` in a CUDA graph. Return a function that replays it, or None on failure."""
        graph = torch.cuda.CUDAGraph()
        try:
            # The outer context manager restores the thread's current stream, which a failed capture does not.
            with (
                torch.cuda.stream(self._stream),
                torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"),
            ):
                compute_outputs()
        except RuntimeError as error:
            log_capture_failure(error)
            return None

        def replay_graph() -> None:
            with torch.cuda.stream(self._stream):
                graph.replay()

        return replay_graph

    def _wrap_buffer(self, buffer: DeviceBuffer) -> torch.Tensor:
        """Return a tensor that shares the memory of `buffer`."""
        typestr = np.dtype(buffer.dtype).str
        interface = {"shape": buffer.shape, "typestr": typestr, "data": (buffer.address, False), "version": 2}
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=self._device)


@contextmanager
def _disable_tf32() -> Iterator[None]:
    """Make cuDNN compute FP32 convolutions in full precision, instead of its default TF32 with a 10-bit mantissa.

    A CUDA graph keeps the kernels that it was captured with, so the host's setting can be restored afterwards.
    """
    convolution_settings: Any = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    previous_precision = convolution_settings.fp32_precision
    convolution_settings.fp32_precision = "ieee"
    try:
        yield
    finally:
        convolution_settings.fp32_precision = previous_precision
