"""Training and evaluation of a three-class model that has no negative class."""

import numpy as np
import pytest
import torch
from msgspec import structs
from sklearn import metrics

import ecam_export
import ecam_training
from ecam import Classifier, Field
from ecam.csv_io import write_csv
from ecam.imaging.synthetic import write_synthetic_dataset
from ecam_training.model import weights
from helpers.support import read_table

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def training_result(tmp_path_factory):
    manifest = write_synthetic_dataset(tmp_path_factory.mktemp("multiclass"), 12, 2, (96, 80))
    rows = [
        (row["path"], ("A", "B1", "B2")[index // 2 % 3], row["patient"], "test" if index < 12 else "train")
        for index, row in enumerate(read_table(manifest))
    ]
    write_csv(manifest, ("path", "label", "patient", "split"), rows)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ecam_training.evaluation.stress.PIXEL_PERTURBATIONS", {})  # for speed
        return ecam_training.train(manifest, manifest.with_name("run"), steps=4)


def test_score_and_label_are_those_of_the_most_probable_class(training_result):
    frames = training_result.tables["predictions"].dropna(subset="score")
    probabilities = frames[["p_A", "p_B1", "p_B2"]]
    assert list(frames.score) == list(probabilities.max(axis=1))
    assert list("p_" + frames.predicted) == list(probabilities.idxmax(axis=1))


def test_multiclass_metrics_match_scikit_learn(training_result):
    frames = training_result.tables["predictions"].dropna(subset="score")
    probabilities, pooled = frames[["p_A", "p_B1", "p_B2"]], training_result.test.metrics["pooled"]
    assert pooled["macro_f1"] == pytest.approx(metrics.f1_score(frames.label, frames.predicted, average="macro"))
    assert pooled["macro_auc"] == pytest.approx(metrics.roc_auc_score(frames.label, probabilities, multi_class="ovr"))
    expected_recalls = metrics.recall_score(frames.label, frames.predicted, average=None)
    assert list(training_result.tables["classes"].recall) == pytest.approx(expected_recalls)
    assert "sensitivity" not in pooled


def test_report_has_a_roc_curve_and_a_heatmap_per_class(training_result):
    assert training_result.path.with_name("roc_by_class.svg").exists()
    page_text = training_result.test.path.read_text()
    assert all(f"Class {name}: " in page_text for name in training_result.card.classes)


@pytest.mark.usefixtures("gpu")
def test_heatmap_is_that_of_the_most_probable_class(training_result, frame, tmp_path):
    network, card = weights.load_model(training_result.path)
    card, weights_path = structs.replace(card, working_height=308), tmp_path / "model.safetensors"
    weights.save_model(network, card, weights_path)
    onnx_model, field = ecam_export.export(weights_path, tmp_path / "model.onnx"), Field.round(40, 0, 308, 308)
    with torch.no_grad():
        logit_maps = network.compute_logit_maps(torch.tensor(frame)[None])[0, -1]
    expected_heatmaps = (card.logit_scale * logit_maps).softmax(0).numpy()
    for model, device, tolerance in (
        (onnx_model, "cpu", 1e-4),
        (onnx_model, "cuda", 0.05),
        (weights_path, "cuda", 0.05),
    ):
        with Classifier(model, device=device, precision="fp32", check_quality=False) as classifier:
            full_prediction, field_prediction = classifier.predict(frame), classifier.predict(frame, field=field)
        for name, expected in zip(card.classes, expected_heatmaps, strict=True):
            assert np.abs(full_prediction.heatmap_of(name) - expected).mean() < tolerance
        for prediction in (full_prediction, field_prediction):
            probabilities = prediction.probabilities
            assert prediction.score == max(probabilities.values()) == probabilities[prediction.label]
            assert np.abs(prediction.heatmap - prediction.heatmap_of(prediction.label)).mean() < tolerance
            assert prediction.heatmap.shape == frame.shape[:2]
