"""A fake of TensorRT and TensorRT-RTX. Its engine file is the ONNX graph and the profile that the builder received."""

import json
import weakref
from enum import Enum
from types import SimpleNamespace

import numpy as np
import onnx

from ecam_export.onnx.runner import create_runner
from fakes import fail_if

VERSION = "0.fake"
ExecutionContextAllocationStrategy = Enum("ExecutionContextAllocationStrategy", ["USER_MANAGED"])
DynamicShapesKernelSpecializationStrategy = Enum("DynamicShapesKernelSpecializationStrategy", ["EAGER"])
RTX_ONLY_NAMES = {
    "is_stream_capturable",
    "create_runtime_config",
    "IRuntimeConfig",
    "IRuntimeCache",
    "DynamicShapesKernelSpecializationStrategy",
}


def build_plan(model, profile_shapes, builder):
    """Serialize `model` with `profile_shapes` in its metadata, in place of `ecam_export.engine.builder.build_plan`."""
    onnx.helper.set_model_props(model, {"profile": json.dumps(profile_shapes)})
    return model.SerializeToString()


def create_module(driver, *, is_rtx):
    """Create a fake `tensorrt_rtx` or `tensorrt` module that runs on the fake `driver`.

    Besides TensorRT's names, the module has `enums` and `classes`, which list them, and `compiled_shapes`, which lists
    the input shapes that missed the kernel cache. `driver.inject_failure` accepts the name of each method that can
    fail, and "execute_async_v3 during capture".
    """
    compiled_shapes = []

    class Logger:
        ERROR = 1

        def __init__(self, severity):
            pass

    class IExecutionContext:
        def __init__(self, engine, cache):
            self._engine, self._cache = engine, cache
            self._shapes, self._addresses, self._scratch = {}, {}, None
            self._has_run = False
            self._is_capturable = not is_rtx  # with RTX, the caller must query `is_stream_capturable` first

        def set_device_memory(self, memory, size):
            self._scratch = memory, size

        def set_input_shape(self, name, shape):
            min_shape, _, max_shape = (shapes[name] for shapes in self._engine._profile)
            is_in_profile = all(
                minimum <= length <= maximum
                for minimum, length, maximum in zip(min_shape, shape, max_shape, strict=True)
            )
            if driver.consume_failure("set_input_shape") or not is_in_profile:
                return False
            self._shapes[name], self._has_run = shape, False
            return True

        def set_tensor_address(self, name, memory):
            fail_if(memory % 256, f"the address of {name} is not aligned to 256 bytes")
            if driver.consume_failure("set_tensor_address") or name not in self._engine._dtypes:
                return False
            self._addresses[name] = memory
            return True

        def is_stream_capturable(self, stream):
            fail_if(not is_rtx, "only TensorRT-RTX has `is_stream_capturable`")
            self._is_capturable = not driver.consume_failure("is_stream_capturable")
            return self._is_capturable

        def execute_async_v3(self, stream_handle):
            engine, context_ref = self._engine, weakref.ref(self)
            has_all_shapes = self._shapes.keys() == engine._profile[0].keys()
            has_all_addresses = self._addresses.keys() == engine._dtypes.keys()
            fail_if(
                not (has_all_shapes and has_all_addresses and self._scratch),
                "the context is incomplete, because a failed call was not checked",
            )
            fail_if(driver.is_capturing and not self._has_run, "capture without a preceding run")
            fail_if(driver.is_capturing and not self._is_capturable, "capture of a context that is not capturable")
            driver.check_context()
            if driver.consume_failure("execute_async_v3 during capture" if driver.is_capturing else "execute_async_v3"):
                return False
            if self._cache and (cache_key := str(self._shapes)) not in self._cache._keys:
                self._cache._keys.append(cache_key)
                compiled_shapes.append(cache_key)
            self._has_run = True
            shapes, addresses, scratch = dict(self._shapes), dict(self._addresses), self._scratch

            def run_engine():
                context = context_ref()
                fail_if(context is None or context._shapes != shapes, "the graph's context was destroyed or modified")
                driver.get_device_bytes(*scratch)  # checks that the scratch memory is still allocated
                inputs = {
                    name: driver.get_device_array(addresses[name], shape, engine._dtypes[name])
                    for name, shape in shapes.items()
                }
                for name, output in engine._run_graph(**inputs).items():
                    driver.get_device_array(addresses[name], output.shape, output.dtype)[...] = output

            driver.enqueue_work(stream_handle, run_engine)
            return True

    class IRuntimeCache:
        def __init__(self):
            self._keys = []

        def deserialize(self, blob):
            driver.check_context()
            if is_valid := blob.startswith(b"["):
                self._keys = json.loads(blob)
            return is_valid

        def serialize(self):
            return memoryview(json.dumps(self._keys).encode())

    class IRuntimeConfig:
        __slots__ = ("_cache", "_strategy", "dynamic_shapes_kernel_specialization_strategy")

        def set_execution_context_allocation_strategy(self, strategy):
            self._strategy = strategy

        def create_runtime_cache(self):
            return IRuntimeCache()

        def set_runtime_cache(self, cache):
            self._cache = cache
            return True

    class ICudaEngine:
        device_memory_size_v2 = 4096

        def __init__(self, model):
            self._run_graph, self._profile = create_runner(model), json.loads(model.metadata_props[0].value)
            self._dtypes = {
                tensor.name: np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.type.tensor_type.elem_type))
                for tensor in (*model.graph.input, *model.graph.output)
            }

        def create_runtime_config(self):
            fail_if(not is_rtx, "only TensorRT-RTX has `create_runtime_config`")
            return IRuntimeConfig()

        def create_execution_context(self, strategy_or_config):
            strategy = getattr(strategy_or_config, "_strategy", strategy_or_config)
            fail_if(strategy.name != "USER_MANAGED", "each context would allocate its own scratch memory")
            if driver.consume_failure("create_execution_context"):
                return None
            return IExecutionContext(self, getattr(strategy_or_config, "_cache", None))

    class Runtime:
        def __init__(self, logger):
            driver.check_context()

        def deserialize_cuda_engine(self, serialized_engine):
            if driver.consume_failure("deserialize_cuda_engine"):
                return None
            return ICudaEngine(onnx.load_from_string(serialized_engine))

    enums = [ExecutionContextAllocationStrategy, DynamicShapesKernelSpecializationStrategy]
    classes = [Logger, Runtime, ICudaEngine, IRuntimeConfig, IRuntimeCache, IExecutionContext]
    members = {member.__name__: member for member in (*enums, *classes)}
    return SimpleNamespace(
        __version__=VERSION, enums=enums, classes=classes, compiled_shapes=compiled_shapes, **members
    )
