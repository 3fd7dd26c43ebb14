"""What `ecam predict` prints, and its choice between batch and live scoring."""

import sys

import pytest
from PIL import Image


def test_progress_line_is_printed_only_on_a_terminal(run_cli, model, frame, tmp_path, monkeypatch):
    Image.fromarray(frame).save(tmp_path / "frame.png")
    command = "predict", model, tmp_path / "frame.png", "--backend", "onnxruntime"
    assert "file 1 of 1" not in run_cli(*command, "--csv", tmp_path / "piped.csv")[2]
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    _, stdout, stderr = run_cli(*command, "--csv", tmp_path / "terminal.csv")
    assert stdout == ""
    assert "file 1 of 1\r" in stderr


@pytest.mark.parametrize("arguments", [["second.mp4"], ["--overlay", "overlays"], ["--patients", "patients.csv"]])
def test_live_scoring_rejects_batch_arguments(run_cli, arguments):
    status, stdout, stderr = run_cli("predict", "model.onnx", "first.mp4", *arguments, "--show")
    assert (status, stdout) == (1, "")
    assert "requires exactly one input" in stderr
