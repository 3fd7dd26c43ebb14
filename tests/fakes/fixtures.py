"""The `gpu` fixture, which replaces every GPU library with its fake. It needs `cuda-bindings`, but not TensorRT."""

import json
import shutil
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import pytest

from ecam import Classifier
from ecam_export.engine import build
from ecam_export.engine.builder import EngineBuilder
from ecam_export.engine.profile import EngineProfile
from fakes import onnxruntime_cuda, tensorrt
from fakes.cupy import FakeCupy

GPU_BACKENDS = ("tensorrt", "rtx", "onnxruntime", "torch")


class FakeGpu:
    """The fakes that are installed for one test.

    Attributes:
        cupy: The fake `cupy`.
        driver: The fake `cuda.bindings.driver`.
        rtx: The fake `tensorrt_rtx`.
        torch: The fake `torch` of the PyTorch backend.
    """

    def __init__(self, request, monkeypatch, fake_engine_path, output_directory):
        self._request, self._engine_path, self._output_directory = request, fake_engine_path, output_directory
        self.cupy = FakeCupy()
        self.driver = pytest.importorskip("fakes.driver").FakeDriver(self.cupy)
        self.rtx = tensorrt.create_module(self.driver, is_rtx=True)
        self.torch = _install_fake_torch(self.driver, monkeypatch)
        self._onnxruntime_runs = onnxruntime_cuda.install_provider(self.driver, monkeypatch)
        modules = {
            "cuda.bindings.driver": self.driver,
            "cupy": self.cupy,
            "tensorrt": tensorrt.create_module(self.driver, is_rtx=False),
            "tensorrt_rtx": self.rtx,
        }
        for name, module in modules.items():
            monkeypatch.setitem(sys.modules, name, module)

    def copy_engine(self, **engine_info):
        """Copy the fake engine, with the values `engine_info` in its card's `engine` section, and return its path."""
        card = json.loads(self._engine_path.with_suffix(".engine.json").read_text())
        card["engine"] |= engine_info
        (self._output_directory / "model.engine.json").write_text(json.dumps(card))
        return shutil.copy(self._engine_path, self._output_directory)

    def open_classifier(self, backend, *, device="cuda", **options):
        """Open the reference model on `backend`, which is one of `GPU_BACKENDS`."""
        if backend == "torch":
            return Classifier(self._request.getfixturevalue("weights_path"), device=device, precision="fp32", **options)
        if backend == "onnxruntime":
            return Classifier(self._request.getfixturevalue("model"), device=device, **options)
        builder = {"tensorrt": "tensorrt", "rtx": "tensorrt_rtx"}[backend]
        return Classifier(self.copy_engine(builder=builder), device=device, **options)

    def count_graph_launches(self):
        """Return how many CUDA graphs the executor, PyTorch and ONNX Runtime have launched in total."""
        return self.driver.calls.count("cuGraphLaunch") + self.torch.replay_count + sum(self._onnxruntime_runs)


def _install_fake_torch(driver, monkeypatch):
    if not find_spec("torch"):
        return SimpleNamespace(replay_count=0)
    from fakes.torch_cuda import FakeTorch

    monkeypatch.setattr("ecam_export.fusion.torch_backend.torch", torch := FakeTorch(driver))
    monkeypatch.setattr("ecam_export.fusion.network.FusedNetwork.to", lambda self, *_, **__: self)
    return torch


@pytest.fixture(scope="session")
def fake_engine_path(model, tmp_path_factory):
    """An engine for the fake TensorRT: the graph and profile that `ecam build-engine --batch 2` passes its builder."""
    path = tmp_path_factory.mktemp("engine") / "model.engine"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build, "select_builder", lambda _: EngineBuilder("tensorrt_rtx", tensorrt.VERSION, ("sm_89",)))
        patch.setattr(build, "build_plan", tensorrt.build_plan)
        build.write_engine(model, path, EngineProfile(max_batch_size=2))
    return path


@pytest.fixture
def gpu(request, monkeypatch, fake_engine_path, tmp_path):
    """A `FakeGpu`. The test fails if it leaks memory, a graph, a stream or a context."""
    fake_gpu = FakeGpu(request, monkeypatch, fake_engine_path, tmp_path)
    yield fake_gpu
    assert not fake_gpu.driver.leaks
