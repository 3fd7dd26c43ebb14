"""A fake of ONNX Runtime's CUDA provider: a CPU session, with real I/O binding to the fake driver's memory."""

import threading
from unittest import mock

from ecam.optional_imports import import_optional
from fakes import fail_if

ort = import_optional("onnxruntime", "cpu")
CUDA_PROVIDER = "CUDAExecutionProvider"


def install_provider(driver, monkeypatch):
    """Patch `onnxruntime`, and return a list that records for each bound run whether it used a CUDA graph.

    `driver.inject_failure` accepts "CUDAExecutionProvider", "enable_cuda_graph" and "run_with_iobinding".
    """
    runs = []

    class FakeSession(ort.InferenceSession):
        def __init__(self, model_bytes, session_options, providers, **options):
            ((provider, provider_options),) = providers
            self._is_cuda = provider == CUDA_PROVIDER and not driver.consume_failure(CUDA_PROVIDER)
            self._uses_cuda_graph = provider_options.get("enable_cuda_graph") == "1"
            self._first_thread = None
            if provider == CUDA_PROVIDER:
                driver.check_stream(provider_options["user_compute_stream"], int(provider_options["device_id"]))
            if self._uses_cuda_graph and driver.consume_failure("enable_cuda_graph"):
                raise RuntimeError("This session cannot use the graph capture feature")
            super().__init__(model_bytes, session_options, ["CPUExecutionProvider"], **options)

        def get_providers(self):
            return [CUDA_PROVIDER] if self._is_cuda else super().get_providers()

        def run_with_iobinding(self, binding):
            self._first_thread = self._first_thread or threading.current_thread()
            if self._uses_cuda_graph:
                fail_if(self._first_thread is not threading.current_thread(), "the graph belongs to another thread")
                if driver.consume_failure("run_with_iobinding"):
                    raise RuntimeError("CUDA failure 900: operation not permitted when stream is capturing")
            driver.run_queued_work()
            runs.append(self._uses_cuda_graph)
            super().run_with_iobinding(binding)

    def redirect_to_cpu(bind_method):
        def bind_tensor(self, name, device_type, device_index, dtype, shape, address):
            fail_if(device_type != "cuda", f"tensor {name} is bound to host memory")
            fail_if(device_index not in driver.stream_devices.values(), f"tensor {name} is bound to another device")
            driver.get_device_array(address, shape, dtype)  # checks the bounds
            bind_method(self, name, "cpu", 0, dtype, shape, address)

        return bind_tensor

    monkeypatch.setattr(ort, "InferenceSession", FakeSession)
    monkeypatch.setattr(ort, "get_available_providers", lambda: [CUDA_PROVIDER])
    monkeypatch.setattr(ort, "preload_dlls", mock.create_autospec(ort.preload_dlls))
    for name in ("bind_input", "bind_output"):
        monkeypatch.setattr(ort.IOBinding, name, redirect_to_cpu(getattr(ort.IOBinding, name)))
    return runs
