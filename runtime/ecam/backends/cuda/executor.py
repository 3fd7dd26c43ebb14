"""The CUDA executor, which all GPU backends share.

For each batch it uploads the raw frames in one copy, launches one CUDA graph, and downloads the small outputs.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from ecam import limits
from ecam.backends.base import Backend, BackendOptions, HeatmapMode
from ecam.backends.cuda.buffers import BufferPool, DeviceBuffer
from ecam.backends.cuda.device import CudaDevice
from ecam.errors import BackendError, summarize_error
from ecam.graph.inputs import GraphOutputs, GraphShapes, PreprocessingInputs, TensorSpec, compute_max_shapes
from ecam.imaging.frame import Frame
from ecam.log import logger
from ecam.model.tensor_names import FRAMES, HEATMAP
from ecam.optional_imports import import_optional

_MAX_CACHED_GRAPHS = 16  # not counting those captured during warm-up
# The initial buffer sizes for a network that accepts any shape.
_DEFAULT_MAX_SHAPES = compute_max_shapes(limits.MAX_SCREEN_SIZE, (32, 32), (1024, 308), max_batch_size=16)


class BoundLaunch(NamedTuple):
    """The screen graph, bound to fixed buffer addresses and shapes.

    Attributes:
        enqueue: Enqueues one run on the device's stream. It keeps a reference to everything that the run uses.
        is_capturable: Whether the executor may capture `enqueue` in a CUDA graph. False for a library that captures
            its own graphs.
    """

    enqueue: Callable[[], object]
    is_capturable: bool


class GpuNetwork(Backend, Protocol):
    """One library's implementation of the screen graph.

    The device's context is current whenever the executor creates, uses or closes it.
    """

    @property
    def max_shapes(self) -> GraphShapes | None:
        """The largest dimensions that the network accepts, or None if there is no limit."""

    def bind(self, buffers: dict[str, DeviceBuffer], *, is_warmup: bool) -> BoundLaunch:
        """Prepare to run with fixed addresses and shapes.

        Args:
            buffers: All inputs and outputs, by name. Copies of valid inputs are already enqueued on the device's
                stream, so this method may run the network.
            is_warmup: True if no frame is waiting for the result, so that slow optimizations are worthwhile.

        Returns:
            The launch for those buffers.
        """


@dataclass
class CachedGraph:
    """An entry of the executor's LRU cache.

    Attributes:
        launch: The bound network.
        graph_exec: The `CUgraphExec` captured from `launch`, or None if the executor did not capture one.
        is_pinned: True for an entry created during warm-up, which is exempt from LRU eviction.
    """

    launch: BoundLaunch
    graph_exec: object | None
    is_pinned: bool


def log_capture_failure(error: BaseException) -> None:
    """Log a warning that a CUDA graph capture failed with `error`, and that the backend continues without the graph."""
    logger.warning(
        "CUDA graph capture failed (%s); frames of this shape run without a CUDA graph, which is slower",
        summarize_error(error),
    )


class CudaExecutor:
    """A `GraphBackend` that manages the buffers, the stream and the CUDA graphs of a `GpuNetwork`. Not thread-safe.

    Args:
        options: Selects the GPU.
        create_network: Creates the network on that GPU.

    Attributes:
        card: The network's model card.
        precision: The precision that the network runs in.
        max_batch_size: The largest number of frames that `run` accepts.

    Raises:
        BackendUnavailableError: If the GPU or its driver is absent.
        BackendError: If a CUDA call fails.
    """

    def __init__(self, options: BackendOptions, create_network: Callable[[CudaDevice], GpuNetwork]) -> None:
        self._graph_cache: OrderedDict[GraphShapes, CachedGraph] = OrderedDict()
        self._uploaded_inputs: PreprocessingInputs | None = None
        self._gpu_index = options.gpu_index or 0
        self._device = CudaDevice(self._gpu_index)
        self._buffers = BufferPool(self._device)
        with ExitStack() as cleanup:
            cleanup.callback(self._device.close)
            with self._device.make_current():
                self._network = create_network(self._device)
                cleanup.callback(self._close_network)
                self.card, self.precision = self._network.card, self._network.precision
                max_shapes = self._network.max_shapes or _DEFAULT_MAX_SHAPES
                self.max_batch_size = max_shapes.frames[0]
                # The pipeline batches only small frames, whose total size is at most that of the largest screen.
                frames_spec = TensorSpec(max_shapes.frames[1:], np.uint8)
                self._reserve_buffers(self._get_tensor_specs(max_shapes) | {FRAMES: frames_spec})
            self._cleanup = cleanup.pop_all()

    def run(
        self, frames: Sequence[Frame], inputs: PreprocessingInputs, heatmap: HeatmapMode, *, is_warmup: bool = False
    ) -> GraphOutputs:
        """Run the screen graph on a batch, and wait for the result.

        Args:
            frames: Frames of one shape, either all in host memory or all on the GPU.
            inputs: The preprocessing inputs of their field of view.
            heatmap: True for a NumPy heatmap, "device" for a CuPy heatmap, or False for None.
            is_warmup: Whether to optimize this shape further, and exempt its graph from LRU eviction.

        Returns:
            New arrays, which the caller owns.

        Raises:
            BackendError: If a CUDA call or the network fails. The executor remains usable.
            FrameError: If the working size is outside the engine's profile.
        """
        frames = [frame.synchronize() for frame in frames]
        shapes = GraphShapes.from_inputs((len(frames), *frames[0].pixels_3d.shape), inputs)
        download_specs = shapes.get_output_specs(len(self.card.classes))
        outputs: dict[str, Any] = {}
        if heatmap is not True:
            heatmap_spec = download_specs.pop(HEATMAP)
            outputs[HEATMAP] = self._allocate_cupy_array(heatmap_spec) if heatmap == "device" else None
        with self._device.make_current():
            if shapes not in self._graph_cache:
                self._reserve_buffers(self._get_tensor_specs(shapes))
            try:
                self._copy_inputs(frames, inputs)
                self._launch_graph(self._get_or_create_graph(shapes, is_warmup=is_warmup))
                staging_arrays = {name: self._buffers.download(name, spec) for name, spec in download_specs.items()}
                if heatmap == "device":
                    self._buffers.copy_to_cupy(HEATMAP, outputs[HEATMAP])
            finally:
                self._device.synchronize()
        return GraphOutputs(**outputs | {name: array.copy() for name, array in staging_arrays.items()})

    def close(self) -> None:
        """Release the graphs, the network, the buffers and the device. Further calls have no effect."""
        self._cleanup.close()

    def _allocate_cupy_array(self, spec: TensorSpec) -> Any:
        """Allocate an uninitialized CuPy array that the executor's stream may write to."""
        cupy = import_optional("cupy", "cuda")
        with cupy.cuda.Device(self._gpu_index):
            array = cupy.empty(*spec)
            # CuPy's memory pool may return a block that pending work on CuPy's stream still uses.
            cupy.cuda.get_current_stream().synchronize()
        return array

    def _copy_inputs(self, frames: Sequence[Frame], inputs: PreprocessingInputs) -> None:
        """Enqueue copies of `frames`, and of `inputs` unless the device buffers already contain them."""
        if inputs is not self._uploaded_inputs:
            self._uploaded_inputs = None  # in case an upload fails
            for name, array in inputs._asdict().items():
                self._buffers.upload(name, [array])
            self._uploaded_inputs = inputs
        if frames[0].xp is np:
            self._buffers.upload(FRAMES, [frame.pixels for frame in frames])
        else:
            self._buffers.copy_from_cupy(FRAMES, [frame.pixels for frame in frames])

    def _launch_graph(self, graph: CachedGraph) -> None:
        if graph.graph_exec is None:
            graph.launch.enqueue()
        else:
            self._device.call("cuGraphLaunch", graph.graph_exec, self._device.stream)

    def _get_or_create_graph(self, shapes: GraphShapes, *, is_warmup: bool) -> CachedGraph:
        if shapes not in self._graph_cache:
            evictable_keys = [key for key, graph in self._graph_cache.items() if not graph.is_pinned]
            if len(evictable_keys) >= _MAX_CACHED_GRAPHS:
                self._evict_graph(evictable_keys[0])
            launch = self._network.bind(self._buffers.get_buffers(self._get_tensor_specs(shapes)), is_warmup=is_warmup)
            graph_exec = self._capture_graph(launch.enqueue) if launch.is_capturable else None
            self._graph_cache[shapes] = CachedGraph(launch, graph_exec, is_pinned=is_warmup)
        self._graph_cache.move_to_end(shapes)
        return self._graph_cache[shapes]

    def _capture_graph(self, enqueue: Callable[[], object]) -> Any:
        """Capture the work of `enqueue` in a `CUgraphExec`. Return None if the capture fails."""
        device = self._device
        try:
            enqueue()  # TensorRT's first run after a change of shape does work that cannot be captured
        finally:
            device.synchronize()
        # Thread-local mode lets the host's other threads allocate memory during the capture.
        mode = device.driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        try:
            with ExitStack() as cleanup:
                device.call("cuStreamBeginCapture", device.stream, mode)
                try:
                    enqueue()
                finally:
                    graph = device.call("cuStreamEndCapture", device.stream)
                    cleanup.callback(device.call, "cuGraphDestroy", graph)
                return device.call("cuGraphInstantiate", graph, 0)
        except BackendError as error:
            log_capture_failure(error)
            return None

    def _get_tensor_specs(self, shapes: GraphShapes) -> dict[str, TensorSpec]:
        return shapes.get_input_specs() | shapes.get_output_specs(len(self.card.classes))

    def _reserve_buffers(self, specs: dict[str, TensorSpec]) -> None:
        """Grow the buffers to fit `specs`. That invalidates all cached graphs, which contain the old addresses."""
        if not self._buffers.has_capacity(specs):
            self._clear_caches()
            self._buffers.reserve(specs)

    def _evict_graph(self, shapes: GraphShapes) -> None:
        if (graph_exec := self._graph_cache[shapes].graph_exec) is not None:
            self._device.call("cuGraphExecDestroy", graph_exec)
        del self._graph_cache[shapes]

    def _clear_caches(self) -> None:
        self._uploaded_inputs = None
        for shapes in list(self._graph_cache):
            self._evict_graph(shapes)

    def _close_network(self) -> None:
        with self._device.make_current():
            self._clear_caches()
            self._network.close()
