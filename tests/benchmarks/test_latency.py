"""The latency benchmark."""

import json
from pathlib import Path

import pytest

import latency
from harness.deployments import Deployments
from helpers.support import REPOSITORY_ROOT, run_python


@pytest.mark.slow
def test_gpu_run_includes_frames_in_gpu_memory(gpu, monkeypatch):
    monkeypatch.setattr(Deployments, "weights_path", None)
    monkeypatch.setattr("harness.measuring._CALLS_PER_BLOCK", 1)
    timings = latency.measure_latency(Deployments(Path(gpu.copy_engine())), [(458, 308)], 1, "cuda")["ms"]["458x308"]
    assert sum("1080p GPU frame" in name for name in timings) == 2


@pytest.mark.slow
def test_script_measures_the_peers_and_fails_over_budget(model, tmp_path):
    options = "--sizes", "458x308", "--runs", 1, "--budget-ms", 0, "--device", "cpu"
    process = run_python(REPOSITORY_ROOT / "benchmarks/latency.py", model, *options, cwd=tmp_path, check=False)
    assert process.returncode == 1, process.stderr
    assert "Over budget" in process.stdout, process.stderr
    assert "Skipped: torch" in process.stdout
    timings = json.loads((tmp_path / "build/latency.json").read_text())["ms"]["458x308"]
    assert {name.split()[0] for name in timings} == {"ecam", "unoptimized", "backbone"}
    assert (tmp_path / "build/latency.png").exists()
