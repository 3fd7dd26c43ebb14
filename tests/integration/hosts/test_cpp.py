"""The C++ example, compiled against the headers and libraries of OpenVINO's Python package."""

import json
from pathlib import Path

import numpy as np
import pytest

from ecam import Classifier, Field
from ecam.optional_imports import import_optional
from ecam_export import export
from helpers.support import REPOSITORY_ROOT, run_tool

pytestmark = pytest.mark.slow

FIELD = Field.octagon(200, 0, 900, 720)


@pytest.fixture(scope="module")
def executable(tmp_path_factory):
    source_directory, build_directory = REPOSITORY_ROOT / "runtime/examples/cpp_host", tmp_path_factory.mktemp("cpp")
    cmake_directory = Path(import_optional("openvino", "cpu").__file__).parent / "cmake"
    run_tool("cmake", "-S", source_directory, "-B", build_directory, f"-DOpenVINO_DIR={cmake_directory}")
    run_tool("cmake", "--build", build_directory)
    return build_directory / "ecam_host"


@pytest.fixture(scope="module")
def screen_model(weights_path, tmp_path_factory):
    return export(weights_path, tmp_path_factory.mktemp("screen") / "screen.onnx", screen=(1280, 720), field=FIELD).path


def test_cpp_host_matches_test_vectors_and_python(executable, screen_model, model, tmp_path):
    vector_directory, heatmap_path = Path(f"{screen_model}.vectors"), tmp_path / "heatmap.bin"
    vectors = json.loads((vector_directory / "vectors.json").read_text())
    tolerances = vectors["tolerance"]
    assert sum(case["reason"] == 0 for case in vectors["cases"]) >= 2
    with Classifier(model, precision="fp32", device="cpu", field=FIELD) as classifier:
        for case in vectors["cases"]:
            frame_path = vector_directory / case["frames"]
            reason_code, score = run_tool(executable, screen_model, frame_path, heatmap_path).split()
            prediction = classifier.predict(np.fromfile(frame_path, np.uint8).reshape(720, 1280, 3))
            assert int(reason_code) == case["reason"]
            assert vectors["reasons"][int(reason_code)] == (prediction.reason or "assessed")
            for expected_score in (case["score"], prediction.score):
                np.testing.assert_allclose(float(score), np.float64(expected_score), atol=tolerances["score"])
            expected_heatmap = np.fromfile(vector_directory / case["heatmap"], "<f4")
            np.testing.assert_allclose(np.fromfile(heatmap_path, "<f4"), expected_heatmap, atol=tolerances["heatmap"])


@pytest.mark.parametrize("extra_bytes", [-1, 1])
def test_cpp_host_rejects_a_frame_of_the_wrong_size(executable, screen_model, tmp_path, extra_bytes):
    expected_bytes = 720 * 1280 * 3
    (tmp_path / "frame.bin").write_bytes(bytes(expected_bytes + extra_bytes))
    with pytest.raises(AssertionError, match=f"exactly {expected_bytes} bytes"):
        run_tool(executable, screen_model, tmp_path / "frame.bin", tmp_path / "heatmap.bin")
