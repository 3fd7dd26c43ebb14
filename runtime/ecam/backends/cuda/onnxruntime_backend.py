"""The GPU backend that runs the screen graph with ONNX Runtime's CUDA provider."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

from ecam.backends.base import BackendOptions
from ecam.backends.cuda.buffers import DeviceBuffer
from ecam.backends.cuda.device import CudaDevice
from ecam.backends.cuda.executor import BoundLaunch, CudaExecutor, log_capture_failure
from ecam.backends.onnxruntime_cpu import create_session, ort, select_stored_precision
from ecam.errors import BackendError, BackendUnavailableError, EcamError, ModelError, summarize_error
from ecam.graph.pipeline import build_screen_graph
from ecam.model.onnx_io import read_runtime_onnx

_CUDA_PROVIDER = "CUDAExecutionProvider"


def create_gpu_backend(path: Path, options: BackendOptions) -> CudaExecutor:
    """Load an ONNX model on a GPU.

    Args:
        path: The `.onnx` file.
        options: The device, the precision and the thread count.

    Returns:
        An executor, which the caller must close.

    Raises:
        BackendUnavailableError: If ONNX Runtime was built without CUDA, or the GPU or its driver is absent.
        BackendError: If the CUDA provider fails to start, or the precision is not the model's.
        ModelError: If the file is not a valid ecam model.
    """
    if _CUDA_PROVIDER not in ort.get_available_providers():
        raise BackendUnavailableError(
            "this ONNX Runtime build has no CUDA provider; uninstall onnxruntime, then install ecam's 'cuda' extra"
        )
    return CudaExecutor(options, partial(OnnxRuntimeGpuNetwork, path, options))


class OnnxRuntimeGpuNetwork:
    """A `GpuNetwork` that creates one ONNX Runtime session for each set of shapes.

    With dynamic axes, ONNX Runtime would run shape computations on the CPU, which prevents CUDA graph capture.

    Args:
        path: The `.onnx` file.
        options: The device, the precision and the thread count.
        device: The GPU, whose stream the sessions run on.

    Attributes:
        card: The model card.
        precision: The precision that the model was exported in.
        max_shapes: None, because any shape is accepted.
    """

    max_shapes = None

    def __init__(self, path: Path, options: BackendOptions, device: CudaDevice) -> None:
        network, self.card = read_runtime_onnx(path)
        self.precision = select_stored_precision(self.card, options)
        self._model = build_screen_graph(network, self.card)
        self._options = options
        self._provider_options = {
            "device_id": options.gpu_index,
            "user_compute_stream": int(device.stream),
            "cudnn_conv_algo_search": "HEURISTIC",  # the exhaustive search is slow, and repeats for each shape
            "use_tf32": 0,  # TF32 rounding exceeds the FP32 heatmap tolerance
        }
        with redirect_stdout(sys.stderr):
            ort.preload_dlls()
        try:  # detect a provider that cannot start now, instead of at the first frame
            create_session(self._model, options.threads, _CUDA_PROVIDER, self._provider_options)
        except ModelError as error:
            raise BackendError(
                f"ONNX Runtime could not start CUDA ({summarize_error(error.__cause__ or error)})"
            ) from error
        # ONNX Runtime keeps a separate CUDA graph for each calling thread, so a single thread makes all calls.
        self._session_thread = ThreadPoolExecutor(1, "ecam-onnxruntime")

    def bind(self, buffers: dict[str, DeviceBuffer], *, is_warmup: bool) -> BoundLaunch:
        """Create a session for `buffers` that captures its own CUDA graph if it can. See `GpuNetwork.bind`."""
        try:
            return self._bind_session(buffers, enable_cuda_graph=True)
        except EcamError as error:  # raised when the session is created, or by its first run, which captures the graph
            log_capture_failure(error.__cause__ or error)
            return self._bind_session(buffers, enable_cuda_graph=False)

    def close(self) -> None:
        """Stop the thread that runs the sessions."""
        self._session_thread.shutdown()

    def _bind_session(self, buffers: dict[str, DeviceBuffer], *, enable_cuda_graph: bool) -> BoundLaunch:
        """Create a session with the static shapes of `buffers`, bind it to their addresses, and run it once."""
        graph = self._model.graph
        axis_lengths = {
            dim.dim_param: length
            for tensor in graph.input
            for dim, length in zip(tensor.type.tensor_type.shape.dim, buffers[tensor.name].shape, strict=True)
            if dim.dim_param
        }
        provider_options = self._provider_options | {"enable_cuda_graph": int(enable_cuda_graph)}
        session = create_session(self._model, self._options.threads, _CUDA_PROVIDER, provider_options, axis_lengths)
        binding = session.io_binding()
        for tensors, bind_tensor in ((graph.input, binding.bind_input), (graph.output, binding.bind_output)):
            for tensor in tensors:
                buffer = buffers[tensor.name]
                bind_tensor(tensor.name, "cuda", self._options.gpu_index, buffer.dtype, buffer.shape, buffer.address)
        enqueue = partial(self._run_session, session, binding)
        enqueue()
        return BoundLaunch(enqueue, is_capturable=False)

    def _run_session(self, session: Any, binding: Any) -> None:
        try:
            self._session_thread.submit(session.run_with_iobinding, binding).result()
        except Exception as error:  # ONNX Runtime's exceptions have no common base class
            raise BackendError(f"ONNX Runtime could not run the model: {summarize_error(error)}") from error
