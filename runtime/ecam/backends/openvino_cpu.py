"""The OpenVINO backend for the CPU."""

import copy
import hashlib
import io
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ecam.array_types import Float32Array, Pixels
from ecam.backends.base import BackendOptions
from ecam.backends.compile_cache import load_compiled_model, store_compiled_model
from ecam.errors import ModelError, UnsupportedPrecisionError, summarize_error
from ecam.file_io import hash_values
from ecam.log import logger
from ecam.model.onnx_io import read_runtime_onnx
from ecam.model.tensor_names import get_output_shapes
from ecam.optional_imports import import_optional

ov = import_optional("openvino", "cpu")

_MAX_FIXED_SHAPE_COUNT = 6  # the maximum number of fixed-shape models, apart from those for warm-up sizes
_FIXED_SHAPES_PER_WARMUP_SIZE = 3
_MIN_CALLS_FOR_EVICTION = 100  # consecutive calls at one size, after which it replaces the least recently used size

_CompileConfig = dict[str, str | int]
_InferRequest = Any  # `openvino.InferRequest`; OpenVINO has no usable type information


class _ModelVariant(NamedTuple):
    """The parameters for which a separate model is compiled.

    Attributes:
        input_shape: (1, h, w, 3), or None for the dynamic model.
        output_names: The outputs to compute.
        is_batched: True to maximize the throughput of concurrent frames, False to minimize the latency of one frame.
    """

    input_shape: tuple[int, ...] | None
    output_names: tuple[str, ...]
    is_batched: bool


class OpenVinoBackend:
    """A `CloneableBackend` that runs an ONNX model with OpenVINO on the CPU.

    A model that is compiled for a fixed shape is faster than a dynamic one, but compiling takes as long as about 20
    frames. The first few sizes therefore get fixed-shape models. Further sizes share a dynamic model, until one of them
    occurs 100 times in a row and replaces the least recently used fixed-shape model.

    Args:
        path: The ONNX file. It is read once.
        options: The precision, the thread count and the number of warm-up sizes.

    Attributes:
        card: The model's card.
        precision: `bf16`, `fp32` or `int8`; or `fp16` for FP16 weights with FP32 arithmetic.

    Raises:
        ModelError: If the file is not a valid model.
        UnsupportedPrecisionError: If the model cannot run in the requested precision on this CPU.
    """

    def __init__(self, path: Path, options: BackendOptions) -> None:
        model, self.card = read_runtime_onnx(path)
        self._path, self._serialized_model = path, model.SerializeToString()
        self._initialize_runtime(options.threads, options.warmup_size_count)
        capabilities = self._core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        float_precisions = ("bf16", "fp32") if "BF16" in capabilities else ("fp32",)
        self.precision = options.select_precision("openvino", self.card, *float_precisions)
        if self.card.export.precision == "fp16" and options.precision == "fp32":
            raise UnsupportedPrecisionError(f"{path} has FP16 weights; export it without --fp16 to run it in fp32")
        if self.card.export.precision == "fp16" and self.precision == "fp32":
            self.precision = "fp16"  # the arithmetic is FP32, but the weights were rounded
        machine = ov.__version__, self._core.get_property("CPU", "FULL_DEVICE_NAME"), capabilities
        self._base_cache_key = hash_values(hashlib.sha256(self._serialized_model).digest(), machine)

    def run(self, frames: Pixels, output_names: tuple[str, ...]) -> dict[str, Float32Array]:
        """Return the outputs in `output_names` for a batch of `frames`. See `NetworkBackend.run`."""
        requests = self._get_infer_requests(_ModelVariant((1, *frames.shape[1:]), output_names, len(frames) > 1))
        shapes = get_output_shapes(frames.shape, self.card)
        outputs = {name: np.empty(shapes[name], np.float32) for name in output_names}

        def bind_frame(request: _InferRequest, index: int) -> _InferRequest:
            """Bind `request` to frame `index` and to its slice of each output, so that nothing is copied."""
            request.set_input_tensor(ov.Tensor(frames[index : index + 1], shared_memory=True))
            for port, output in enumerate(outputs.values()):
                request.set_output_tensor(port, ov.Tensor(output[index : index + 1], shared_memory=True))
            return request

        if len(frames) == 1:
            bind_frame(requests[0], 0).infer(share_outputs=True)
            return outputs
        # One frame per core has a higher throughput than all cores on one frame at a time.
        for start_index in range(0, len(frames), len(requests)):
            active_requests = list(map(bind_frame, requests, range(start_index, len(frames))))
            for request in active_requests:
                request.start_async()
            for request in active_requests:
                request.wait()
        return outputs

    def clone_with_threads(self, threads: int) -> "OpenVinoBackend":
        """Return a backend that shares the loaded ONNX model, and compiles its own models for `threads` CPU threads."""
        clone = copy.copy(self)
        clone._initialize_runtime(threads, warmup_size_count=0)
        return clone

    def close(self) -> None:
        """Release the compiled models."""
        self._fixed_shape_requests.clear()
        self._dynamic_requests.clear()

    def _initialize_runtime(self, threads: int | None, warmup_size_count: int) -> None:
        """Create all the state that a clone does not share."""
        self._core = ov.Core()
        self._threads = threads
        self._parsed_model: Any = None
        self._max_fixed_shape_count = _MAX_FIXED_SHAPE_COUNT + _FIXED_SHAPES_PER_WARMUP_SIZE * warmup_size_count
        self._fixed_shape_requests: OrderedDict[_ModelVariant, list[_InferRequest]] = OrderedDict()
        self._dynamic_requests: dict[_ModelVariant, list[_InferRequest]] = {}
        self._last_variant: _ModelVariant | None = None
        self._consecutive_call_count = 0

    def _get_infer_requests(self, variant: _ModelVariant) -> list[_InferRequest]:
        """Return the requests of the fixed-shape model for `variant` or, if the LRU cache is full, the dynamic one."""
        self._consecutive_call_count = self._consecutive_call_count + 1 if variant == self._last_variant else 1
        self._last_variant = variant
        cache = self._fixed_shape_requests
        if variant not in cache:
            if len(cache) >= self._max_fixed_shape_count:
                if self._consecutive_call_count < _MIN_CALLS_FOR_EVICTION:
                    return self._get_dynamic_requests(variant)
                evicted_variant, _ = cache.popitem(last=False)
                logger.debug(
                    "OpenVINO replaces its fixed-shape model for %s with one for %s",
                    evicted_variant.input_shape,
                    variant.input_shape,
                )
            cache[variant] = self._create_infer_requests(variant)
        cache.move_to_end(variant)
        return cache[variant]

    def _get_dynamic_requests(self, variant: _ModelVariant) -> list[_InferRequest]:
        dynamic_variant = variant._replace(input_shape=None)
        if dynamic_variant not in self._dynamic_requests:
            logger.debug(
                "OpenVINO has reached its limit of %d fixed-shape models; input shape %s and further new shapes use "
                "the slower dynamic model, unless they are listed in `sizes`",
                self._max_fixed_shape_count,
                variant.input_shape,
            )
            self._dynamic_requests[dynamic_variant] = self._create_infer_requests(dynamic_variant)
        return self._dynamic_requests[dynamic_variant]

    def _create_infer_requests(self, variant: _ModelVariant) -> list[_InferRequest]:
        """Load the compiled model from the disk cache or compile it, and create one request per inference stream."""
        config = self._build_compile_config(variant)
        cache_key = hash_values(self._base_cache_key, variant.input_shape, variant.output_names, config)
        compiled_model = self._import_cached_model(cache_key, config)
        if compiled_model is None:
            compiled_model = self._compile_model(variant, config)
            store_compiled_model(cache_key, compiled_model.export_model().getvalue())
        request_count = compiled_model.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS")
        return [compiled_model.create_infer_request() for _ in range(request_count)]

    def _build_compile_config(self, variant: _ModelVariant) -> _CompileConfig:
        config: _CompileConfig = {
            "INFERENCE_PRECISION_HINT": "bf16" if self.precision == "bf16" else "f32",
            "ENABLE_CPU_PINNING": False,  # the host's threads and other classifiers use the same cores
            "CPU_RUNTIME_CACHE_CAPACITY": 400,  # otherwise the dynamic model retains kernels for every input size
            "INFERENCE_NUM_THREADS": self._threads or 0,
            "PERFORMANCE_HINT": "THROUGHPUT" if variant.is_batched else "LATENCY",
        }
        if variant.is_batched:
            config["NUM_STREAMS"] = str(self._threads or self._core.get_property("CPU", "RANGE_FOR_STREAMS")[1])
        return config

    def _import_cached_model(self, cache_key: str, config: _CompileConfig) -> Any:
        """Return the `openvino.CompiledModel` in the disk cache, or None if there is no usable one."""
        if not (content := load_compiled_model(cache_key)):
            return None
        try:
            return self._core.import_model(io.BytesIO(content), "CPU", config)
        except RuntimeError as error:
            logger.warning(
                "OpenVINO cannot import the compile cache entry %s (%s); compiling the model again",
                cache_key,
                summarize_error(error),
            )
            return None

    def _compile_model(self, variant: _ModelVariant, config: _CompileConfig) -> Any:
        """Compile the subgraph that `variant` needs, and return the `openvino.CompiledModel`."""
        full_model = self._get_parsed_model().clone()
        output_nodes = [full_model.output(name).get_node() for name in variant.output_names]
        model = ov.Model(output_nodes, full_model.get_parameters())
        if variant.input_shape:
            model.reshape(list(variant.input_shape))
        try:
            return self._core.compile_model(model, "CPU", config)
        except RuntimeError as error:
            raise ModelError(
                f"OpenVINO cannot compile {self._path}; export it again, or use the onnxruntime backend"
            ) from error

    def _get_parsed_model(self) -> Any:
        """Return the `openvino.Model`. It is parsed on first use, because a hit in the disk cache does not need it."""
        if self._parsed_model is None:
            try:
                self._parsed_model = self._core.read_model(self._serialized_model)
            except RuntimeError as error:
                raise ModelError(
                    f"OpenVINO cannot read {self._path} ({summarize_error(error)}); export it again"
                ) from error
        return self._parsed_model
