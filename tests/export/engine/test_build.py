"""Real engine builds, with whichever TensorRT is installed."""

import json

import pytest
from msgspec import structs

from ecam_export import REFERENCE_WEIGHTS
from ecam_export.engine.build import write_engine
from ecam_export.engine.profile import EngineProfile
from helpers.support import REPOSITORY_ROOT, import_with_torch, run_python


def test_default_engine_is_written_with_its_card(engine, builder):
    engine_info = json.loads(engine.with_suffix(".engine.json").read_text())["engine"]
    assert engine_info["rtx_only"] == builder.is_rtx
    assert engine_info["profile"][::2] == [[1, 308, 224, 3], [1, 308, 696, 3]]
    assert engine_info["largest_screen"] == [4096, 2160]
    assert ("gpu" in engine_info) == (not builder.is_rtx)
    assert "sm_89" in engine_info["targets"] or not builder.is_rtx
    assert engine.stat().st_size > 2e6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--min 800x308", "got --min 800x308, --opt 696x308 and --max 696x308"),
        ("--min 224x224 --max 300x300", "working height of 308, got 224 to 300"),
        ("--max 9000x9000", "pixels, got 9000x9000"),
        ("--batch 0", "--batch must be at least 1, got 0"),
    ],
)
@pytest.mark.usefixtures("builder")
def test_invalid_profile_is_rejected_and_writes_nothing(run_cli, model, tmp_path, options, message):
    status, _, stderr = run_cli("build-engine", model, "--out", tmp_path / "m.engine", *options.split())
    assert status == 1
    assert message in stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_custom_profile_is_built_at_the_working_height(run_cli, model, builder, tmp_path):
    options = "--min", "300x300", "--max", "310x400", "--batch", 2
    status, stdout, _ = run_cli("build-engine", model, "--out", tmp_path / "m.engine", *options)
    assert status == 0
    assert "300x308 to 310x308" in stdout
    assert ("RTX-only" in stdout) == builder.is_rtx


@pytest.mark.slow
@pytest.mark.usefixtures("builder")
def test_native_scale_weights_get_the_native_scale_profile(tmp_path):
    weights = import_with_torch("ecam_training.model.weights")
    network, card = weights.load_model(REFERENCE_WEIGHTS)
    weights_path = tmp_path / "m.safetensors"
    weights.save_model(network, structs.replace(card, working_height=None), weights_path)
    assert write_engine(weights_path, tmp_path / "m.engine", EngineProfile()).size_range_text == "32x32 to 696x696"


@pytest.mark.slow
@pytest.mark.parametrize("options", [(), ("--screen", "720x576", "--field", "round:72,0,576,576")])
@pytest.mark.usefixtures("builder")
def test_format_1_onnx_file_builds_without_pytorch(tmp_path, options):
    script = "import sys; sys.modules['torch'] = None; from ecam_cli import main; sys.exit(main(sys.argv[1:]))"
    onnx_path = REPOSITORY_ROOT / "tests/released/format1/model.onnx"
    run_python("-c", script, "build-engine", onnx_path, "--out", tmp_path / "m.engine", *options)
    assert (tmp_path / "m.engine").exists()
    assert (tmp_path / "m.engine.vectors").exists() == bool(options)
