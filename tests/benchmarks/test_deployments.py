"""The selection of the backends that a benchmark measures."""

from pathlib import Path

import pytest

from ecam_export import REFERENCE_WEIGHTS
from ecam_export.engine.builder import EngineBuilder
from harness.deployments import Deployments


@pytest.mark.parametrize(("source", "expected_backends"), [("weights", {"torch", "onnxruntime"}), ("engine", set())])
def test_tensorrt_is_skipped_on_a_gpu_that_rtx_does_not_support(gpu, model, monkeypatch, source, expected_backends):
    gpu.driver.capability = 9, 0
    monkeypatch.setattr("harness.local_gpu.select_builder", lambda _: EngineBuilder("tensorrt_rtx", "1", ("sm_89",)))
    monkeypatch.setattr(Deployments, "_export_onnx", lambda *_, **__: model)
    deployments = Deployments(REFERENCE_WEIGHTS if source == "weights" else Path(gpu.copy_engine()))
    opened_backends = set()
    for classifier in deployments.open_classifiers("cuda"):
        classifier.close()
        opened_backends.add(classifier.backend_info.name)
    assert opened_backends == expected_backends
    assert "sm_90" in deployments.skip_reasons["tensorrt cuda fp16"]
