"""A fake of PyTorch's CUDA support: real CPU tensors on the fake driver's memory, with graphs that record and replay.

As on a GPU, a capture modifies no buffer, and a replay runs exactly the operators that were recorded.
"""

import contextlib
import inspect
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fakes import fail_if

_SYNCHRONIZING_OPERATORS = torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default


class _OperatorRecorder(TorchDispatchMode):
    """Appends each operator call to `calls`, and skips those that modify a tensor in place."""

    def __init__(self, calls):
        super().__init__()
        self._calls = calls

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        fail_if(func in _SYNCHRONIZING_OPERATORS, f"{func} synchronizes during a capture")
        result = args[0] if func._schema.is_mutable else func(*args, **(kwargs or {}))
        if not func.is_view:
            self._calls.append((func, args, kwargs or {}, result))
        return result


class FakeTorch:
    """The `torch` module. `driver.inject_failure` accepts "torch.cuda.graph".

    Attributes:
        replay_count: The number of graph replays.
        compile_count: The number of calls of `torch.compile`.
    """

    def __init__(self, driver):
        self._driver, self.replay_count, self.compile_count = driver, 0, 0
        fake_functions = {
            "is_available": lambda: True,
            "ExternalStream": self._wrap_stream,
            "synchronize": lambda device: None,
            "empty_cache": lambda: None,
            "stream": self._use_stream,
            "CUDAGraph": self._create_graph,
            "graph": self._capture_graph,
        }
        self.cuda = SimpleNamespace(
            **{name: _enforce_signature(getattr(torch.cuda, name), fake) for name, fake in fake_functions.items()}
        )

    def __getattr__(self, name):
        return getattr(torch, name)

    def as_tensor(self, array, device):
        if not hasattr(array, "__cuda_array_interface__"):
            return torch.tensor(array)
        interface = array.__cuda_array_interface__
        address, _ = interface["data"]
        return torch.from_numpy(self._driver.get_device_array(address, interface["shape"], interface["typestr"]))

    def compile(self, function, dynamic):
        """Trace `function` with the real TorchDynamo, which fails on a graph break, but do not generate code."""
        self.compile_count += 1
        return torch.compile(function, dynamic=dynamic, backend="eager", fullgraph=True)

    def _wrap_stream(self, stream, device):
        self._driver.check_stream(stream, device.index)
        return stream

    @contextlib.contextmanager
    def _use_stream(self, stream):
        self._driver.check_stream(stream)
        self._driver.run_queued_work()  # operators in the block run immediately, so earlier work must be complete
        yield

    def _create_graph(self):
        calls = []

        @torch.no_grad()
        def replay_calls():
            self.replay_count += 1
            for operator, args, kwargs, captured_result in calls:
                result = operator(*args, **kwargs)
                if not operator._schema.is_mutable:
                    for destination, source in zip(_to_tuple(captured_result), _to_tuple(result), strict=True):
                        destination.copy_(source)

        return SimpleNamespace(calls=calls, replay=replay_calls)

    @contextlib.contextmanager
    def _capture_graph(self, graph, stream, capture_error_mode):
        self._driver.check_stream(stream)
        fail_if(capture_error_mode == "global", "the capture is in global mode")
        if self._driver.consume_failure("torch.cuda.graph"):
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        with torch.compiler.set_stance("force_eager"), _OperatorRecorder(graph.calls):
            yield


def _to_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def _enforce_signature(real_function, fake_function):
    """Wrap `fake_function` so that it raises TypeError for arguments that `real_function` would not accept."""

    def call_fake(*arguments, **options):
        inspect.signature(real_function).bind(*arguments, **options)
        return fake_function(*arguments, **options)

    return call_fake
