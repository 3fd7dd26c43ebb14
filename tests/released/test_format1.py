"""Files written by release 0.1.0 still open, with the same results.

`format1` holds its files for a tiny backbone on synthetic frames, and its reference model, which `test_pinned.py`
checks. `logits.json` holds what that release computed from them. Never regenerate any of these files.
"""

import json
import shutil
from pathlib import Path

import pytest

from ecam import Classifier, Field, read_image
from ecam_training.data.dataset import open_dataset
from helpers.support import read_table

RELEASED = Path(__file__).with_name("format1")
EXPECTED_LOGITS = json.loads((RELEASED / "logits.json").read_text())
TRAIN_COMMAND = (
    "train",
    RELEASED / "data/manifest.csv",
    "--backbone",
    "test_efficientnet",
    "--no-pretrained",
    "--device",
    "cpu",
)


def compute_logits(model, backend="auto"):
    frame = read_image(RELEASED / "data/frames/00001.png")
    with Classifier(model, backend=backend, device="cpu", check_quality=False) as classifier:
        return [classifier.predict(frame, field=field).logits[1] for field in ("full", Field.round(8, 0, 80, 80))]


@pytest.mark.parametrize(
    ("name", "backend", "tolerance"),
    [
        ("study/model.safetensors", "torch", 1e-5),
        ("model.onnx", "onnxruntime", 1e-5),
        ("model-fp16.onnx", "onnxruntime", 5e-4),
    ],
)
def test_model_gives_the_released_logits(run_cli, name, backend, tolerance):
    assert compute_logits(RELEASED / name, backend) == pytest.approx(EXPECTED_LOGITS[name], abs=tolerance)
    assert run_cli("check", RELEASED / name)[0] == 0


@pytest.mark.slow
def test_finished_study_is_rescored_without_retraining(run_cli, tmp_path):
    run = shutil.copytree(RELEASED / "study", tmp_path / "study")
    command = *TRAIN_COMMAND, "--out", run, "--folds", 2, "--steps", 60, "--height", 308
    assert run_cli(*command, "--compare", RELEASED / "study")[0] == 0
    for name in ("model.safetensors", "fold-1.safetensors", "run.json"):
        assert (run / name).read_bytes() == (RELEASED / "study" / name).read_bytes()
    actual, expected = (
        [float(row["score"]) for row in read_table(path / "predictions.csv")] for path in (run, RELEASED / "study")
    )
    assert actual == pytest.approx(expected, abs=1e-5)
    assert "differs in seed" in run_cli(*command, "--seed", 1)[2]


@pytest.mark.slow
def test_interrupted_run_resumes_to_the_released_model(run_cli, tmp_path):
    run = shutil.copytree(RELEASED / "interrupted", tmp_path / "run")
    status, _, stderr = run_cli(*TRAIN_COMMAND, "--out", run, "--steps", 8)
    assert (status, "step 4 of 8" in stderr, "step 6 of 8" in stderr) == (0, False, True)
    assert compute_logits(run / "model.safetensors") == pytest.approx(EXPECTED_LOGITS["interrupted"], abs=1e-3)


def test_marks_file_is_a_valid_manifest():
    with open_dataset(RELEASED / "case.mp4.marks.csv") as samples:
        assert [(sample.row.label, sample.group) for sample in samples] == [
            (label, "synthetic-9") for label in ("lesion", "healthy") for _ in range(4)
        ]
