"""`ecam train` from end to end, on small synthetic patches."""

import json
import os
import re
import shutil
import socket

import numpy as np
import pytest
import torch

import ecam_training
from ecam import Classifier, read_image
from ecam.csv_io import write_csv
from ecam.imaging.synthetic import vessel_frame, write_synthetic_dataset
from ecam.manifests.errors import DataError
from ecam_training.evaluation.stress import PIXEL_PERTURBATIONS
from ecam_training.fitting import loop
from ecam_training.model import weights
from helpers.support import read_table, run_python, write_video

pytestmark = pytest.mark.slow

FRAMES_PER_PATIENT = 4
SAVE_RANK_WEIGHTS_SCRIPT = """
import os, sys
from pathlib import Path
from ecam_cli import main
from ecam_training.fitting import loop
from ecam_training.model import weights

original_run = loop.Trainer.train_network
def run_and_save_weights(self, *arguments):
    original_run(self, *arguments)
    weights.write_tensors(Path(f"rank-{os.environ['RANK']}"), self.network.state_dict(), {})
loop.Trainer.train_network = run_and_save_weights
sys.exit(main(sys.argv[1:]))
"""


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    return write_synthetic_dataset(tmp_path_factory.mktemp("synthetic"), 12, FRAMES_PER_PATIENT, (96, 80))


@pytest.fixture(scope="module")
def study(manifest, tmp_path_factory):
    """The directory and the standard output of a two-fold study that learns its task."""
    run_directory = tmp_path_factory.mktemp("study") / "run"
    options = "--out", run_directory, "--folds", 2, "--steps", 50, "--sensitivity", 0.9
    return run_directory, run_python("-m", "ecam", "train", manifest, *options).stdout


@pytest.fixture
def study_directory(study):
    return study[0]


@pytest.fixture
def study_stdout(study):
    return study[1]


@pytest.fixture
def study_metrics(study_directory):
    return json.loads((study_directory / "metrics.json").read_text())


@pytest.fixture
def split_directory(tmp_path):
    """A directory of `split/class/image` with 6 training, 2 validation and 4 test images."""
    source = write_synthetic_dataset(tmp_path / "source", 12, 1, (96, 80))
    for index, row in enumerate(read_table(source)):
        split = ("train", "train", "train", "val", "test", "test")[index // 2]
        class_directory = tmp_path / "data" / split / row["label"]
        class_directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(source.parent / row["path"], class_directory)
    return tmp_path / "data"


def write_relabeled_manifest(manifest, file_name, columns, get_cells):
    """Write a manifest of the same frames, with `get_cells(patient_index, row)` as the values of `columns`."""
    rows = [
        (row["path"], *get_cells(index // FRAMES_PER_PATIENT, row)) for index, row in enumerate(read_table(manifest))
    ]
    path = manifest.with_name(file_name)
    write_csv(path, ("path", *columns), rows)
    return path


def test_study_learns_the_task(study_metrics, study_stdout):
    assert study_metrics["pooled"]["auc"] > 0.8
    assert study_metrics["heatmaps"]["masks"]["frames"] == 24
    assert study_metrics["chance_warning"] is None
    assert "CHANCE" not in study_stdout


def test_study_prints_the_basis_of_its_threshold(study_stdout):
    assert "positive validation patient" in study_stdout


def test_study_scores_each_patient_with_one_folds_model(study_directory, manifest):
    rows = read_table(study_directory / "predictions.csv")
    assert len(rows) == 48
    assert list(rows[0])[:6] == ["path", "patient", "label", "fold", "predicted", "score"]
    assert len({(row["patient"], row["fold"]) for row in rows}) == 12
    with Classifier(study_directory / f"fold-{rows[0]['fold']}.safetensors", precision="fp32") as classifier:
        score = classifier.predict(read_image(manifest.parent / rows[0]["path"])).score
    assert score == pytest.approx(float(rows[0]["score"]), abs=1e-4)


def test_study_runs_every_stress_test(study_directory, study_metrics):
    names = [row["change"] for row in read_table(study_directory / "stress.csv")]
    assert names == ["as they came", *PIXEL_PERTURBATIONS, "a round field"]
    assert study_metrics["stress"][0]["sensitivity"] == pytest.approx(study_metrics["pooled"]["sensitivity"])


def test_study_page_has_every_section(study_directory):
    page_text = (study_directory / "report.html").read_text()
    for expected in (
        "in each split",
        "8-pixel",
        "32-pixel",
        "ROC",
        "Calibration",
        "Learning",
        "Each patient",
        "Stress",
    ):
        assert expected in page_text


def test_final_card_has_the_study_results_and_no_paths(study_directory, study_metrics, manifest):
    _, card = weights.load_model(study_directory / "model.safetensors")
    assert (card.working_height, card.positive) == (None, ("lesion",))
    assert card.training.study.auc == study_metrics["pooled"]["auc"]
    assert card.region_limit > card.threshold
    assert "synthetic-" not in card.to_json()
    assert str(manifest.parent) not in card.to_json()


def test_final_model_centers_its_input_exactly_in_bf16(study_directory):
    network, _ = weights.load_model(study_directory / "model.safetensors")
    centered_levels = torch.arange(256.0)[:, None] - network.mean
    assert torch.equal(centered_levels.bfloat16().float(), centered_levels)


def test_final_model_rejects_only_unfamiliar_frames(study_directory):
    y, x = np.ogrid[:80, :96]
    checkerboard = ((y // 9 + x // 7) % 2 * 200 + 30).astype(np.uint8)[..., None].repeat(3, 2)
    with Classifier(study_directory / "model.safetensors") as classifier:
        assert classifier.predict(checkerboard, field="full").reason == "unfamiliar"
        assert not any(classifier.predict(vessel_frame(seed, 96, 80)[0]).reason for seed in range(100, 105))


def test_evaluation_against_the_study_escapes_patient_ids(run_cli, study_directory, manifest, tmp_path):
    markup_manifest = write_relabeled_manifest(
        manifest, "markup.csv", ("label", "patient"), lambda index, row: (row["label"].upper(), f"=<b>{index}")
    )
    model_path = study_directory / "model.safetensors"
    status, stdout, _ = run_cli(
        "evaluate", model_path, markup_manifest, "--out", tmp_path, "--compare", study_directory
    )
    page_text = (tmp_path / "report.html").read_text()
    assert status == 0
    assert "was not checked" in stdout
    assert "occluding the" in page_text
    assert "<b>" not in page_text
    assert read_table(tmp_path / "patients.csv")[0]["patient"] == "'=<b>0"


def test_evaluation_cannot_overwrite_a_training_run(run_cli, study_directory, manifest):
    assert run_cli("evaluate", study_directory / "model.safetensors", manifest, "--out", study_directory)[0] == 1


def test_chance_warning_comes_first_and_is_repeated_by_predict_and_review(run_cli, manifest, frame, tmp_path):
    uninformative_manifest = write_relabeled_manifest(
        manifest, "chance.csv", ("label", "patient"), lambda index, _: ("ab"[index // 2 % 2], index)
    )
    options = "--out", tmp_path, "--folds", 2, "--steps", 4, "--positive", "b"
    status, stdout, _ = run_cli("train", uninformative_manifest, *options)
    warning = stdout.splitlines()[0]
    assert status == 0
    assert warning.startswith("NO BETTER THAN CHANCE")
    model_path, page_text = tmp_path / "model.safetensors", (tmp_path / "report.html").read_text()
    assert weights.load_model(model_path)[1].training.cautions[0] == warning
    assert page_text.index(warning) < page_text.index("scored by")
    video, review_path = write_video(tmp_path / "a.mp4", [frame] * 2), tmp_path / "review.html"
    for command in (("predict", model_path, video), ("review", model_path, video, "--out", review_path)):
        assert warning in run_cli(*command)[2]
    assert warning in review_path.read_text()


def test_interrupted_run_resumes_to_the_same_weights(run_cli, manifest, tmp_path, monkeypatch):
    command = "train", manifest, "--steps", 8, "--device", "cpu", "--out"
    uninterrupted_run, interrupted_run = tmp_path / "uninterrupted", tmp_path / "interrupted"
    assert run_cli(*command, uninterrupted_run)[0] == 0
    started_steps, original_step = [], loop.Trainer._train_batch

    def interrupt_sixth_step(self, *arguments):
        started_steps.append(self.progress.step)
        if len(started_steps) == 6:
            raise KeyboardInterrupt
        original_step(self, *arguments)

    monkeypatch.setattr(loop.Trainer, "_train_batch", interrupt_sixth_step)
    assert [run_cli(*command, interrupted_run)[0] for _ in range(3)] == [130, 0, 0]
    assert started_steps == [0, 1, 2, 3, 4, 5, 4, 5, 6, 7]
    assert (interrupted_run / "model.safetensors").read_bytes() == (
        uninterrupted_run / "model.safetensors"
    ).read_bytes()
    status, _, stderr = run_cli(*command, uninterrupted_run, "--seed", 1)
    assert status == 1
    assert "differs in seed" in stderr


def test_run_record_has_resolved_options_and_folds_are_scored_on_its_device(run_cli, manifest, tmp_path, monkeypatch):
    devices = []

    def create_classifier(path, device=None, **options):
        devices.append(device)
        return Classifier(path, device=device, **options)

    monkeypatch.setattr("ecam_training.workflows.run_evaluation.Classifier", create_classifier)
    monkeypatch.setattr(
        "ecam_training.fitting.recipes.Recipe.compute_step_count", lambda _, frame_count: frame_count // 8
    )
    command = "train", manifest, "--out", tmp_path, "--folds", 2, "--no-pretrained", "--device", "cpu"
    assert run_cli(*command)[0] == 0
    record = json.loads((tmp_path / "run.json").read_text())
    assert set(devices) == {"cpu"}
    assert [record[name] for name in ("positive", "height", "device", "processes")] == [["lesion"], "native", "cpu", 1]
    assert (record["recipe_values"]["frozen_scales"], record["recipe_values"]["refit"]) == (0, False)
    step_counts = {path.stem: weights.load_model(path)[1].training.steps for path in tmp_path.glob("*.safetensors")}
    assert step_counts == record["fold_steps"] | {"model": record["steps"]}
    assert step_counts["model"] > step_counts["fold-1"]
    # The same run, with its defaults given explicitly.
    assert run_cli(*command, "--positive", "LESION", "--height", "native")[0] == 0


def test_baseline_with_paper_recipe_trains_on_four_classes_and_user_folds(run_cli, manifest, tmp_path):
    data = write_relabeled_manifest(
        manifest,
        "four_classes.csv",
        ("label", "fold"),
        lambda index, _: (("A", "B1", "B2", "B3")[index % 4], "xyz"[index // 4]),
    )
    command = "train", data, "--out", tmp_path, "--arch", "cam", "--recipe", "paper", "--no-pretrained", "--steps", 3
    assert "--positive" in run_cli(*command, "--folds", 3, "--positive", "C")[2]
    assert "--folds 3" in run_cli(*command, "--folds", 5, "--positive", "b2")[2]

    status, stdout, stderr = run_cli(*command, "--folds", 3, "--positive", "b2", "--positive", "B3")
    page_text = (tmp_path / "report.html").read_text()
    assert status == 0
    assert "patient" not in re.sub("No patient (ids|IDs).*", "", stderr + stdout + page_text.partition("<h1>")[2])
    assert "inflated" in stderr
    assert "inflated" in page_text
    actual_folds, expected_folds = (
        {row["path"]: row["fold"] for row in read_table(path)} for path in (tmp_path / "predictions.csv", data)
    )
    assert actual_folds == expected_folds
    with Classifier(tmp_path / "model.safetensors") as classifier:
        prediction = classifier.predict(read_image(manifest.parent / "frames/00000.png"))
    positive_probability = prediction.probabilities["B2"] + prediction.probabilities["B3"]
    assert prediction.score == pytest.approx(positive_probability) == classifier.card.score(prediction.logits)
    assert classifier.card.region_limit is None


def test_user_splits_are_kept_and_only_the_test_split_is_reported(run_cli, split_directory, tmp_path):
    result = ecam_training.train(str(split_directory), str(tmp_path / "run"), steps="2", by="label")
    training = result.card.training
    assert result.card.classes == ("healthy", "lesion")
    assert (training.train["lesion"], training.validation["lesion"]) == ({"frames": 3}, {"frames": 1})
    assert {path.partition("/")[0] for path in result.tables["predictions"].path} == {"test"}
    assert result.study is None
    assert training.threshold_positive_patients is None
    assert result.tables["patients"].empty

    status, _, stderr = run_cli("evaluate", result.path, split_directory, "--out", tmp_path / "evaluation")
    assert status == 0
    assert "only the test split" in stderr
    assert "8 skipped (in another split)" in stderr
    assert json.loads((tmp_path / "evaluation/metrics.json").read_text())["frames"] == 4


def test_image_in_two_splits_fails_before_writing(split_directory, tmp_path):
    shutil.copy(split_directory / "train/healthy/00000.png", split_directory / "test/healthy")
    with pytest.raises(DataError, match="in two splits"):
        ecam_training.train(split_directory, tmp_path / "run", steps=2)
    assert not (tmp_path / "run").exists()


def test_two_processes_end_with_the_same_weights(manifest, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(SAVE_RANK_WEIGHTS_SCRIPT)
    with socket.create_server(("127.0.0.1", 0)) as server:
        free_port = server.getsockname()[1]
    run_python(
        *("-m", "torch.distributed.run", "--nproc-per-node=2"),
        *("--master-addr=127.0.0.1", f"--master-port={free_port}", "--local-addr=127.0.0.1"),
        *(script, "train", manifest, "--out", "run", "--steps", 50, "--device", "cpu"),
        cwd=tmp_path,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
    )
    first_weights, second_weights = (weights.read_tensors(tmp_path / f"rank-{rank}")[0] for rank in (0, 1))
    assert all(torch.equal(first_weights[name], second_weights[name]) for name in first_weights)
    with Classifier(tmp_path / "run/model.safetensors") as classifier:
        is_correct = [
            classifier.predict(read_image(manifest.parent / row["path"])).label == row["label"]
            for row in read_table(manifest)
        ]
    assert np.mean(is_correct) > 0.85
