"""Files written by release 0.2.0 still open, with the same results.

`format2` holds that release's reference model, and its files for a tiny backbone trained on the synthetic frames of
`format1/data`. `predictions.json` holds what that release computed from them. Never regenerate any of these files.
"""

import json
import math
import shutil
from pathlib import Path

import pytest

from ecam import Classifier, Field, read_image
from ecam_training.data.dataset import open_dataset
from helpers.support import read_table

RELEASED = Path(__file__).with_name("format2")
EXPECTED = json.loads((RELEASED / "predictions.json").read_text())
MANIFEST = RELEASED.with_name("format1") / "data/manifest.csv"
TRAIN_COMMAND = "train", MANIFEST, "--backbone", "test_efficientnet", "--no-pretrained", "--device", "cpu"
SCORING_OPTIONS = "--backend", "onnxruntime", "--threshold", "0.05", "--distance-limit", "inf"


def assert_released_predictions(model_path, name, tolerance):
    frame, backend = read_image(RELEASED / "frame.png"), "onnxruntime" if name.endswith(".onnx") else "torch"
    with Classifier(model_path, backend=backend, device="cpu", distance_limit=math.inf) as classifier:
        for field, expected in zip(("full", Field.round(75, 0, 308, 308)), EXPECTED[name], strict=True):
            prediction = classifier.predict(frame, field=field)
            actual = {name: getattr(prediction, name) for name in ("score", "peak", "distance")}
            actual |= {"logit": prediction.logits[1], "heatmap_mean": prediction.heatmap.mean()}
            assert actual == pytest.approx(expected, abs=tolerance)


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """The current directory, with copies of the released model and of the inputs that its tables name."""
    for name in ("model.onnx", "case.mp4", "frame.png"):
        shutil.copy(RELEASED / name, tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("name", "tolerance"),
    [
        ("reference.safetensors", 1e-4),
        ("study/model.safetensors", 1e-5),
        ("model.onnx", 1e-5),
        ("model-int8.safetensors", 5e-3),  # rounding to bytes amplifies the differences between CPUs
        ("model-int8.onnx", 5e-3),
    ],
)
def test_model_gives_the_released_predictions(run_cli, name, tolerance):
    assert_released_predictions(RELEASED / name, name, tolerance)
    assert run_cli("check", RELEASED / name)[0] == 0


@pytest.mark.slow
def test_finished_study_is_rescored_without_retraining(run_cli, tmp_path):
    released_run = RELEASED / "study"
    run = shutil.copytree(released_run, tmp_path / "study")
    assert (
        run_cli(*TRAIN_COMMAND, "--out", run, "--folds", 2, "--steps", 60, "--height", 308, "--compare", released_run)[
            0
        ]
        == 0
    )
    for name in ("model.safetensors", "fold-1.safetensors", "run.json"):
        assert (run / name).read_bytes() == (released_run / name).read_bytes()
    actual, expected = (
        [float(row["score"]) for row in read_table(path / "predictions.csv")] for path in (run, released_run)
    )
    assert actual == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_interrupted_run_resumes_to_the_released_model(run_cli, tmp_path):
    run = shutil.copytree(RELEASED / "interrupted", tmp_path / "run")
    status, _, stderr = run_cli(*TRAIN_COMMAND, "--out", run, "--steps", 8)
    assert status == 0
    assert "step 4 of 8" not in stderr
    assert "step 6 of 8" in stderr
    assert_released_predictions(run / "model.safetensors", "interrupted", 1e-3)


@pytest.mark.parametrize("name", ["table", "killed"])
def test_rerun_on_a_finished_or_killed_table_gives_the_released_rows(run_cli, working_directory, name):
    directory = shutil.copytree(RELEASED / name, working_directory / name)
    command = "predict", "model.onnx", "case.mp4", "frame.png", *SCORING_OPTIONS, "--csv", directory / "scores.csv"
    assert run_cli(*command)[0] == 0
    for file_name, score_column in (("scores.csv", "score"), ("scores.events.csv", "peak_score")):
        actual_rows, expected_rows = read_table(directory / file_name), read_table(RELEASED / "table" / file_name)
        for actual, expected in zip(actual_rows, expected_rows, strict=True):
            assert list(actual) == list(expected)
            assert float(actual[score_column]) == pytest.approx(float(expected[score_column]), abs=1e-5)
            for column in ("source", "frame", "label", "alert", "scored_by", "start_s", "end_s"):
                assert actual.get(column) == expected.get(column)


def test_marks_file_is_a_valid_manifest():
    with open_dataset(RELEASED / "case.mp4.marks.csv") as samples:
        assert [(sample.row.label, sample.group) for sample in samples] == [
            (label, "synthetic-9") for label in ("lesion", "healthy") for _ in range(3)
        ]


def test_marks_in_browser_storage_appear_in_a_regenerated_review(run_cli, chromium, working_directory):
    assert run_cli("review", "model.onnx", "case.mp4", *SCORING_OPTIONS, "--out", "review.html")[0] == 0
    with chromium.new_context() as context:
        page = context.new_page()
        page.goto((working_directory / "review.html").as_uri())
        page.evaluate(
            "items => Object.assign(localStorage, items)", json.loads((RELEASED / "browser-storage.json").read_text())
        )
        page.reload()
        with page.expect_download() as download:
            page.click("#export")
        assert read_table(Path(download.value.path())) == read_table(RELEASED / "case.mp4.marks.csv")
