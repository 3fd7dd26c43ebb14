"""Files exported with `--screen`, which have a fixed screen size and field of view, and their test vectors."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest

from ecam import Classifier, Field, ModelError
from ecam.graph.inputs import build_preprocessing_inputs
from ecam.graph.pipeline import NETWORK_PREFIX
from ecam.imaging.synthetic import compose_screen
from ecam.model.onnx_io import read_onnx
from ecam_cli import main
from ecam_export.onnx.precision import convert_to_fp16, validate_fp16_graph
from ecam_export.onnx.runner import create_runner
from ecam_export.onnx.screen import FixedScreen
from ecam_export.onnx.vectors import build_verified_screen_model
from helpers.support import run_python

FIELD = Field.octagon(520, 0, 1350, 1080).exclude_boxes([(540, 800, 300, 250)])
HOST_SCRIPT = """
import json, os, sys
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules.update(dict.fromkeys(["ecam", "torch", "onnx", "PIL"]))
import numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
reasons = json.loads(session.get_modelmeta().custom_metadata_map["ecam.card"])["export"]["screen"]["reasons"]
for screen in numpy.load(sys.argv[2]):
    score, heatmap, reason = session.run(["score", "heatmap", "reason"], {"frames": screen[None]})
    print(reasons[reason[0]], score[0], heatmap.mean(), sep=",")
"""


@pytest.fixture(scope="module")
def screen_model_path(weights_path, tmp_path_factory):
    """A 1080p export with `FIELD`."""
    path = tmp_path_factory.mktemp("screen") / "screen.onnx"
    options = ["--screen", "1920x1080", "--field", "octagon:520,0,1350,1080", "--exclude", "540,800,300,250"]
    assert main(["export", str(weights_path), "--out", str(path), *options]) == 0
    return path


@pytest.mark.slow
def test_host_with_only_numpy_and_onnx_runtime_matches_the_classifier(screen_model_path, classifier, frame, tmp_path):
    field_images = frame, frame[::-1], frame // 10, frame // 16 + 239
    noise_screen = np.random.default_rng(0).integers(0, 256, (1080, 1920, 3), np.uint8)
    screens = [*(compose_screen(image, corner=0.2) for image in field_images), noise_screen]
    np.save(tmp_path / "screens.npy", screens)
    stdout = run_python("-c", HOST_SCRIPT, screen_model_path, tmp_path / "screens.npy").stdout
    rows = [line.split(",") for line in stdout.splitlines()]
    assert len({reason for reason, _, _ in rows}) == 4
    for (reason, score, heatmap_mean), screen in zip(rows, screens, strict=True):
        prediction = classifier.predict(screen, field=FIELD)
        assert reason == (prediction.reason or "assessed")
        expected = (np.nan, np.nan) if prediction.reason else (prediction.score, prediction.heatmap.mean())
        assert (float(score), float(heatmap_mean)) == pytest.approx(expected, abs=1e-5, nan_ok=True)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_vectors_match_the_model_and_cover_each_reason(screen_model_path, precision):
    directory, onnx_model = screen_model_path.with_name("screen.onnx.vectors"), onnx.load(screen_model_path)
    vectors = json.loads((directory / "vectors.json").read_text())
    tolerances = vectors["tolerance"]
    if precision == "fp16":  # the graph that an engine is built from
        onnx_model, tolerances = convert_to_fp16(onnx_model), {"score": 0.005, "heatmap": 0.05}
        assert validate_fp16_graph(onnx_model)
    run_model = create_runner(onnx_model)
    for case in vectors["cases"]:
        frames, expected_heatmap = (
            np.fromfile(directory / case[name], vectors[name]["dtype"]).reshape(vectors[name]["shape"])
            for name in ("frames", "heatmap")
        )
        expected_score = np.nan if case["reason"] else case["score"]
        actual = run_model(frames)
        assert (actual["reason"].tolist(), actual["reason"].dtype) == ([case["reason"]], np.int32)
        np.testing.assert_allclose(actual["score"], [expected_score], atol=tolerances["score"])
        np.testing.assert_allclose(actual["heatmap"], expected_heatmap, atol=tolerances["heatmap"])
    covered_reasons = {vectors["reasons"][case["reason"]] for case in vectors["cases"]}
    assert covered_reasons == set(vectors["reasons"]) - {"non-finite output"}


@pytest.mark.slow
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_network_output_is_a_rejection(screen_model_path, frame, value):
    onnx_model, card = read_onnx(screen_model_path)
    bias_name = f"{NETWORK_PREFIX}scales.4.classify.bias"
    bias = next(tensor for tensor in onnx_model.graph.initializer if tensor.name == bias_name)
    bias.raw_data = np.float32([0, value]).tobytes()
    outputs = create_runner(onnx_model)(compose_screen(frame)[None])
    assert card.export.screen.reasons[outputs["reason"][0]] == "non-finite output"
    assert np.isnan(outputs["score"][0])


def test_graph_that_differs_from_the_cpu_pipeline_fails_verification(model, monkeypatch):
    def build_bgr_inputs(geometry, layout, screen_width):
        return build_preprocessing_inputs(geometry, replace(layout, name="bgr"), screen_width)

    monkeypatch.setattr("ecam_export.onnx.screen.build_preprocessing_inputs", build_bgr_inputs)
    with pytest.raises(ModelError, match="differs from the CPU pipeline"):
        build_verified_screen_model(*read_onnx(model), FixedScreen((640, 360), Field.round(100, 0, 360, 360)))


@pytest.mark.slow
@pytest.mark.usefixtures("builder")
def test_screen_model_builds_an_engine_and_classifier_loads_neither(run_cli, screen_model_path, tmp_path):
    engine_path = tmp_path / "m.engine"
    assert run_cli("build-engine", screen_model_path, "--out", engine_path)[0] == 0
    assert (tmp_path / "m.engine.vectors/vectors.json").exists()
    for path in (screen_model_path, engine_path):
        with pytest.raises(ModelError, match="another host"):
            Classifier(path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"), [("--batch 2", "one size"), ("--screen 99x99 --field full", "without --screen")]
)
@pytest.mark.usefixtures("builder")
def test_engine_from_a_screen_model_rejects_size_options(run_cli, screen_model_path, tmp_path, options, message):
    _, _, stderr = run_cli("build-engine", screen_model_path, "--out", tmp_path / "m.engine", *options.split())
    assert message in stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--screen 640x360", "needs both"),
        ("--screen 640x360 --field auto", "cannot detect the field"),
        ("--field full", "needs both"),
        ("--screen 640x360 --field 700,0,100,100", "outside the 640x360"),
        ("--screen 640x360 --field full --exclude 0,0,640,360", "cover the whole field"),
        ("--screen 90000x9000 --field full", "over the limit"),
        ("--screen 8x8 --field full", "16 pixels"),
        ("--screen 640x360 --field full --float-input", "omit --size, --float-input"),
    ],
)
def test_invalid_screen_options_are_explained_and_write_nothing(run_cli, tmp_path, options, message):
    status, _, stderr = run_cli("export", "--out", tmp_path / "m.onnx", *options.split())
    assert status == 1
    assert message in stderr
    assert not list(tmp_path.iterdir())
