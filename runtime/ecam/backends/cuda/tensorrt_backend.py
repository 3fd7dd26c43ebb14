"""The GPU backend that runs a TensorRT or TensorRT-RTX engine. No other runtime module calls TensorRT's API."""

from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from ecam.backends.base import BackendOptions
from ecam.backends.cuda.buffers import DeviceBuffer
from ecam.backends.cuda.device import CudaDevice
from ecam.backends.cuda.engine_card import BUILDER_EXTRAS, REBUILD_HINT, read_engine_card, validate_engine_gpu
from ecam.backends.cuda.executor import BoundLaunch, CudaExecutor
from ecam.errors import BackendError, FrameError, ModelError
from ecam.file_io import write_bytes
from ecam.graph.inputs import PreprocessingInputs, compute_max_shapes
from ecam.log import logger
from ecam.model.model_card import EngineInfo, ModelCard
from ecam.model.tensor_names import FRAMES, HEATMAP
from ecam.optional_imports import import_optional


def create_gpu_backend(path: Path, options: BackendOptions) -> CudaExecutor:
    """Load a TensorRT engine on a GPU.

    Args:
        path: The engine file. Its model card must be in the same directory.
        options: The device and the precision.

    Returns:
        An executor, which the caller must close.

    Raises:
        BackendUnavailableError: If TensorRT, the GPU or its driver is absent.
        BackendError: If a CUDA call fails, or the precision is not the engine's.
        ModelError: If the engine is corrupt, or incompatible with this machine.
    """
    card, engine_info = read_engine_card(path)
    options.select_precision("tensorrt", card, card.precision)
    return CudaExecutor(options, partial(TensorRtNetwork, path, card, engine_info))


class TensorRtNetwork:
    """A `GpuNetwork` that creates one execution context for each set of shapes.

    Args:
        path: The engine file.
        card: Its model card, from `read_engine_card`.
        engine_info: The card's `engine` section.
        device: The GPU, whose stream the engine runs on.

    Attributes:
        card: As passed.
        precision: The precision that the engine was built in.
        max_shapes: The upper end of the engine's optimization profile.
    """

    def __init__(self, path: Path, card: ModelCard, engine_info: EngineInfo, device: CudaDevice) -> None:
        validate_engine_gpu(path, engine_info, device)
        assert engine_info.largest_screen is not None
        self.card = card
        self.precision = card.precision
        self.max_shapes = compute_max_shapes(
            engine_info.largest_screen,
            engine_info.min_size,
            engine_info.max_size,
            engine_info.max_batch_size,
            scaled=bool(card.working_height),
        )
        self._engine_info = engine_info
        self._device = device
        trt = import_optional(engine_info.builder, BUILDER_EXTRAS[engine_info.builder])
        self._trt_logger = trt.Logger(trt.Logger.ERROR)  # must outlive the runtime, which must outlive the engine
        self._runtime = trt.Runtime(self._trt_logger)
        self._engine = self._runtime.deserialize_cuda_engine(path.read_bytes())
        if self._engine is None:
            raise ModelError(f"TensorRT could not deserialize {path}; {REBUILD_HINT}")
        # The contexts run one at a time on one stream, so they can share their scratch memory.
        self._scratch_bytes = self._engine.device_memory_size_v2
        self._scratch_address = device.allocate(self._scratch_bytes)
        self._allocation_strategy = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        self._rtx_cache: _RtxKernelCache | None = None
        if engine_info.builder == "tensorrt_rtx":
            self._rtx_cache = _RtxKernelCache(trt, self._engine, self._allocation_strategy, path)

    def bind(self, buffers: dict[str, DeviceBuffer], *, is_warmup: bool) -> BoundLaunch:
        """Create an execution context for `buffers`. See `GpuNetwork.bind`.

        Raises:
            FrameError: If the working size is outside the engine's profile.
            BackendError: If a TensorRT call fails.
        """
        _, height, width = buffers[HEATMAP].shape
        if not self._engine_info.supports_size(width, height):
            raise FrameError(
                f"the frame's working size is {width}x{height}, outside the engine's profile of "
                f"{self._engine_info.size_range_text}; build an engine that covers it with "
                "`ecam build-engine --min WxH --max WxH`"
            )
        # A CUDA graph records its context's shapes and addresses, so each graph needs a separate context.
        context = self._engine.create_execution_context(
            self._rtx_cache.runtime_config if self._rtx_cache else self._allocation_strategy
        )
        _check_status("create an execution context", succeeded=context is not None)
        context.set_device_memory(self._scratch_address, self._scratch_bytes)
        for name in (FRAMES, *PreprocessingInputs._fields):
            _check_status(f"set the shape of `{name}`", succeeded=context.set_input_shape(name, buffers[name].shape))
        for name, buffer in buffers.items():
            _check_status(f"set the address of `{name}`", succeeded=context.set_tensor_address(name, buffer.address))
        stream = int(self._device.stream)
        is_capturable = self._rtx_cache is None or context.is_stream_capturable(stream)
        if not is_capturable:
            logger.warning(
                "TensorRT-RTX cannot capture its execution context for the working size %dx%d; "
                "frames of this shape run without a CUDA graph, which is slower",
                width,
                height,
            )

        def enqueue() -> None:
            _check_status("run the engine", succeeded=context.execute_async_v3(stream))

        return BoundLaunch(enqueue, is_capturable)

    def close(self) -> None:
        """Save TensorRT-RTX's kernel cache, and release the engine and the runtime."""
        if self._rtx_cache:
            self._rtx_cache.save()
        del self._rtx_cache, self._engine, self._runtime


class _RtxKernelCache:
    """The kernels that TensorRT-RTX compiles for this GPU, which persist in `NAME.engine.cache` between processes.

    Attributes:
        runtime_config: The `IRuntimeConfig` that makes an execution context use the cache.
    """

    def __init__(self, trt: ModuleType, engine: Any, allocation_strategy: Any, engine_path: Path) -> None:
        self._path = engine_path.with_name(engine_path.name + ".cache")
        self._stored_content = b""
        self.runtime_config = engine.create_runtime_config()
        self.runtime_config.set_execution_context_allocation_strategy(allocation_strategy)
        # By default, the kernels for a shape are compiled in the background while slow fallback kernels run. A CUDA
        # graph would record the fallback kernels.
        self.runtime_config.dynamic_shapes_kernel_specialization_strategy = (
            trt.DynamicShapesKernelSpecializationStrategy.EAGER
        )
        self._cache = self.runtime_config.create_runtime_cache()
        self._load_file()
        _check_status("set the kernel cache", succeeded=self.runtime_config.set_runtime_cache(self._cache))

    def _load_file(self) -> None:
        try:
            self._stored_content = self._path.read_bytes()
        except FileNotFoundError:
            logger.debug("kernel cache %s does not exist yet; compiling the kernels", self._path)
        except OSError as error:
            logger.warning("cannot read kernel cache %s (%s); recompiling the kernels", self._path, error)
        else:
            if not self._cache.deserialize(self._stored_content):
                logger.warning(
                    "kernel cache %s is corrupt or from another machine; recompiling the kernels", self._path
                )

    def save(self) -> None:
        """Write the cache file if its content has changed."""
        content = self._cache.serialize()
        if content is not None and bytes(content) != self._stored_content:
            try:
                write_bytes(self._path, bytes(content))
            except OSError as error:
                logger.warning(
                    "cannot write kernel cache %s (%s); the kernels will be recompiled at the next start",
                    self._path,
                    error,
                )


def _check_status(operation: str, *, succeeded: bool) -> None:
    """Raise `BackendError` if `operation` failed. TensorRT reports failures by return value, and logs the cause."""
    if not succeeded:
        raise BackendError(f"TensorRT could not {operation}; see its log on standard error for the cause")
