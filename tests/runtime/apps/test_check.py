"""`ecam check`."""

import json

import onnx


def test_valid_model_matches_on_both_cpu_backends(run_cli, model):
    status, stdout, _ = run_cli("check", model)
    assert (status, stdout.count("matches the card")) == (0, 2)


def test_output_that_differs_from_the_reference_fails(run_cli, model, tmp_path):
    onnx_model = onnx.load(model)
    card = json.loads(onnx_model.metadata_props[0].value)
    card["reference"]["logits"][1] += 0.5
    onnx_model.metadata_props[0].value = json.dumps(card)
    onnx.save(onnx_model, tmp_path / "m.onnx")
    status, stdout, _ = run_cli("check", tmp_path / "m.onnx")
    assert status == 1
    assert "DIFFERS" in stdout


def test_conflicting_onnxruntime_packages_fail_and_the_fix_is_named(run_cli, model, monkeypatch):
    monkeypatch.setattr("ecam.apps.check.get_package_versions", lambda: {"onnxruntime": "1", "onnxruntime-gpu": "1"})
    status, stdout, _ = run_cli("check", model)
    assert status == 1
    assert "pip uninstall onnxruntime onnxruntime-gpu" in stdout
