"""The selection and reporting of the stages of `make gpu-check`."""

import io
import json
from contextlib import redirect_stdout
from types import SimpleNamespace

import gpu_check


def test_stage_without_a_passed_key_fails(tmp_path):
    assert not gpu_check.run_stages({"empty": dict}, tmp_path / "out.json")


def test_stage_name_and_duration_are_flushed_before_the_next_stage(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "time", SimpleNamespace(monotonic=iter([0, 7, 7, 19]).__next__))
    flushed_bytes = io.BytesIO()
    flushed_texts = []

    def record_flushed_text():
        flushed_texts.append(flushed_bytes.getvalue().decode())
        return {"passed": False}

    with redirect_stdout(io.TextIOWrapper(flushed_bytes)):
        gpu_check.run_stages({"first": lambda: {"passed": True}, "second": record_flushed_text}, tmp_path / "out.json")
        assert "Stage first passed in 7 s." in flushed_texts[0]
        assert b"Stage second FAILED in 12 s." in flushed_bytes.getvalue()


def test_stages_option_runs_only_the_named_stages(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "CudaDevice", lambda _: SimpleNamespace(name="fake GPU", close=lambda: None))
    monkeypatch.setattr(gpu_check, "_STAGES", dict.fromkeys(gpu_check._STAGES, lambda _: {"passed": True}))
    parser, json_path = gpu_check.create_parser(), tmp_path / "out.json"
    assert parser.parse_args([]).stages == ["tests", "parity", "latency", "soak"]
    assert gpu_check.main(parser.parse_args(["--json", str(json_path), "--stages", "soak", "parity"])) == 0
    assert list(json.loads(json_path.read_text())) == ["machine", "soak", "parity"]
