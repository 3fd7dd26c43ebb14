"""Training and deployment with backbones other than the default."""

import numpy as np
import pytest

import ecam_export
import ecam_training
from ecam import Classifier, ModelError
from ecam_training.model import weights
from ecam_training.model.initial_weights import InitialWeights
from ecam_training.workflows import preflight
from helpers.support import run_python

pytestmark = pytest.mark.slow


def test_unverified_backbone_gets_a_trial_export_with_a_timeout(monkeypatch):
    initial_weights = InitialWeights("test_resnet", "ecam", pretrained=False)
    preflight.validate_deployable(initial_weights)
    monkeypatch.setattr(preflight, "_COMMAND_TIMEOUT_S", 0.2)
    with pytest.raises(ModelError, match="`ecam export` timed out"):
        preflight.validate_deployable(initial_weights)


@pytest.mark.usefixtures("builder")
@pytest.mark.parametrize(
    "backbone",
    [pytest.param("convnext_atto", id="four-scales"), pytest.param("tf_efficientnet_lite0", id="same-padding")],
)
def test_backbone_builds_an_engine_and_matches_pytorch_on_cpu_backends(manifest, frame, tmp_path, backbone):
    run = ecam_training.train(manifest, tmp_path, backbone=backbone, no_pretrained=True, steps=2, height=96)
    network, card = weights.load_model(run.path)
    preflight.randomize_heads(network)
    weights.save_model(network, card, run.path)
    exported = ecam_export.export(run, tmp_path / "model.onnx")
    assert ecam_export.build_engine(exported, tmp_path / "model.engine").card.engine.fp16_convolutions > 30
    for backend in ("openvino", "onnxruntime"):
        with Classifier(
            exported, backend=backend, device="cpu", precision="fp32", field="full", check_quality=False
        ) as classifier:
            for width in (128, 129, 158):
                pixels = frame[:96, :width]
                expected = weights.compute_reference_output(network, card, pixels[None])
                np.testing.assert_allclose(classifier.predict(pixels).heatmap, expected.heatmap[0], atol=5e-4)


def test_repvgg_trains_despite_its_strided_pointwise_convolution(manifest, tmp_path):
    """It runs in a subprocess, because the oneDNN bug that training works around causes a crash or a hang."""
    options = "--backbone", "repvgg_a0", "--no-pretrained", "--steps", 1, "--device", "cpu"
    run_python("-m", "ecam", "train", manifest, "--out", tmp_path, *options)
    _, card = weights.load_model(tmp_path / "model.safetensors")
    assert card.training.steps == 1
