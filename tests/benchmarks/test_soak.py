"""The soak test detects memory leaks and thread-dependent results."""

import contextlib
import json
import threading
from types import SimpleNamespace

import pytest

import gpu_check
import soak
from ecam.backends.base import BackendInfo

MEBIBYTE = 1 << 20


class FakeClassifier(contextlib.nullcontext):
    """A GPU classifier with at most one fault. It adds its leaks to `used_bytes`."""

    backend_info = SimpleNamespace(device_type="cuda")

    def __init__(self, fault, used_bytes):
        super().__init__(self)
        self._fault, self._used_bytes = fault, used_bytes
        if fault == "leak on open":
            used_bytes.host += 30 * MEBIBYTE

    def predict(self, frame):
        if self._fault == "host leak":
            self._used_bytes.host += 4 * MEBIBYTE
        if self._fault == "gpu leak":
            self._used_bytes.gpu += 4 * MEBIBYTE
        is_corrupted = self._fault == "race" and threading.current_thread() is not threading.main_thread()
        return SimpleNamespace(score=0.5, heatmap=is_corrupted)


@pytest.mark.parametrize("fault", [None, "race", "host leak", "gpu leak", "leak on open"])
def test_soak_stage_fails_on_a_leak_or_a_race(fault, monkeypatch, tmp_path):
    used_bytes = SimpleNamespace(host=500 * MEBIBYTE, gpu=0)
    process = SimpleNamespace(memory_info=lambda: SimpleNamespace(rss=used_bytes.host))
    monkeypatch.setattr(soak, "psutil", SimpleNamespace(Process=lambda: process))
    monkeypatch.setattr(soak, "gc", SimpleNamespace(collect=lambda: None))
    monkeypatch.setattr(soak, "time", SimpleNamespace(process_time=lambda: 0, sleep=lambda _: None))
    monkeypatch.setattr(soak, "_get_free_gpu_bytes", lambda: -used_bytes.gpu)
    monkeypatch.setattr(soak, "Classifier", lambda *_, **__: FakeClassifier(fault, used_bytes))
    classifier = SimpleNamespace(
        close=lambda: None, backend="fake", backend_info=BackendInfo("torch", "cuda:0", "fp16")
    )
    deployments = SimpleNamespace(open_classifiers=lambda _: [classifier], get_backend_model_path=lambda *_: None)

    stages = {"soak": lambda: soak.soak_backends(deployments, 50, 10, "cuda")}
    assert gpu_check.run_stages(stages, tmp_path / "out.json") == (fault is None)
    assert "output" not in json.loads((tmp_path / "out.json").read_text())["soak"]  # it would hold a traceback
