"""Fine-tuning of a trained model with `--init`."""

import pytest
import torch

import ecam_training
from ecam import Classifier, read_image
from ecam.csv_io import write_csv
from ecam.file_io import compute_sha256
from ecam_training.fitting.loop import Trainer
from ecam_training.model import weights
from helpers.support import read_table

pytestmark = pytest.mark.usefixtures("offline")
ZERO_STEP_OPTIONS = "--map", "healthy=benign", "--map", "lesion=malignant", "--steps", 0


@torch.no_grad()
def compute_fused_logits(network, frame):
    return network(torch.tensor(frame)[None])[0, -1].numpy()


@pytest.fixture
def initial_logits(monkeypatch, frame):
    """A list that receives each trained network's logits for `frame` before its first step."""
    logits, original_run = [], Trainer.train_network

    def record_logits_and_run(trainer, *arguments):
        logits.append(compute_fused_logits(trainer.best_network, frame))
        original_run(trainer, *arguments)

    monkeypatch.setattr(Trainer, "train_network", record_logits_and_run)
    return logits


def write_relabeled_manifest(manifest, labels):
    """Write a copy of `manifest` whose rows cycle through `labels`, and return its path."""
    rows = [
        (row["path"], labels[index % len(labels)], row["patient"]) for index, row in enumerate(read_table(manifest))
    ]
    write_csv(path := manifest.with_name("relabeled.csv"), ("path", "label", "patient"), rows)
    return path


@pytest.mark.slow
@pytest.mark.parametrize(
    ("labels", "expected_positive", "shared_class_indices"),
    [
        (("Benign", "MALIGNANT"), ("MALIGNANT",), [0, 1]),
        (("atypia", "benign", "malignant"), ("atypia", "malignant"), [1, 2]),
    ],
)
def test_fine_tuning_starts_with_the_source_models_logits_for_shared_classes(
    initial_logits, manifest, weights_path, frame, tmp_path, labels, expected_positive, shared_class_indices
):
    relabeled_manifest = write_relabeled_manifest(manifest, labels)
    run = ecam_training.train(relabeled_manifest, tmp_path, init=weights_path, steps=1, recipe="paper")
    expected_logits = compute_fused_logits(weights.load_model(weights_path)[0], frame)
    assert initial_logits[0][shared_class_indices] == pytest.approx(expected_logits, abs=1e-5)
    assert (run.card.classes, run.card.positive, run.card.working_height) == (labels, expected_positive, 308)
    assert run.card.training.started_from == compute_sha256(weights_path)


@pytest.mark.slow
def test_zero_steps_keep_the_logits_and_refit_the_ood_statistics(run_cli, manifest, weights_path, tmp_path):
    assert run_cli("train", manifest, *ZERO_STEP_OPTIONS, "--out", tmp_path, "--init", weights_path)[0] == 0
    pixels = read_image(manifest.parent / "frames/00001.png")
    with (
        Classifier(weights_path, check_quality=False) as source,
        Classifier(tmp_path / "model.safetensors") as refitted,
    ):
        assert refitted.predict(pixels).logits == pytest.approx(source.predict(pixels).logits, abs=1e-3)
        assert refitted.card.familiarity != source.card.familiarity


def test_invalid_use_of_init_is_rejected(run_cli, manifest, weights_path, model, tmp_path):
    expected_messages = {
        (): "--steps",
        ("--init", model): ".safetensors",
        ("--init", weights_path, "--arch", "cam"): "omit --backbone and --arch",
    }
    for options, message in expected_messages.items():
        _, _, stderr = run_cli("train", manifest, *ZERO_STEP_OPTIONS, "--out", tmp_path / "run", *options)
        assert message in stderr
