"""Loading of backbone weights from `--backbone`: local files, timm directories and the hub."""

import json
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import save_file

import ecam_training
from ecam import EcamError, ModelError
from ecam.file_io import compute_sha256
from ecam_training.model import checkpoints, weights
from ecam_training.model.initial_weights import InitialWeights

TIMM_CONFIG = {"architecture": "resnet18", "pretrained_cfg": {"mean": [0.6, 0.4, 0.2], "std": [0.2] * 3}}


def save_timm_model(path, backbone, key_prefix=""):
    """Save a complete timm classifier with random weights, as third-party training code would, and return it."""
    torch.manual_seed(5)
    timm_model = timm.create_model(backbone, num_classes=7).eval()
    path.parent.mkdir(exist_ok=True)
    save_file({key_prefix + name: tensor for name, tensor in timm_model.state_dict().items()}, path)
    return timm_model


@torch.no_grad()
def assert_same_features(network, timm_model):
    pixels = torch.randn(1, 3, 64, 64)
    expected = timm_model.forward_intermediates(pixels, intermediates_only=True)[-1]
    torch.testing.assert_close(network.eval().backbone(pixels)[-1], expected)


@pytest.mark.usefixtures("offline")
@pytest.mark.parametrize(
    ("backbone", "file_name", "spec_template", "key_prefix"),
    [
        ("resnet18", "RESNET18-gastro.safetensors", "{}", ""),
        ("convnext_atto", "w.safetensors", "convnext_atto:{}", "module.encoder."),
        ("tf_efficientnet_lite0", "dino_tf_efficientnet_lite0.safetensors", "{}", "backbone."),
    ],
)
def test_local_checkpoint_reproduces_the_saved_features(tmp_path, backbone, file_name, spec_template, key_prefix):
    timm_model = save_timm_model(path := tmp_path / file_name, backbone, key_prefix)
    initial_weights = InitialWeights.from_backbone(spec_template.format(path), "ecam", pretrained=True)
    assert initial_weights.backbone == backbone
    assert_same_features(initial_weights.build_network(2), timm_model)


@pytest.mark.slow
@pytest.mark.usefixtures("offline")
def test_timm_directory_trains_offline_with_its_normalization_and_is_identified_by_hash(manifest, tmp_path):
    timm_model = save_timm_model(path := tmp_path / "gastro/model.safetensors", "resnet18")
    path.with_name("config.json").write_text(json.dumps(TIMM_CONFIG))
    run = ecam_training.train(manifest, tmp_path / "run", backbone=path.parent, steps=1)

    network, card = weights.load_model(run.path)
    assert card.backbone == "resnet18"
    assert card.training.started_from == compute_sha256(path)
    assert network.mean.tolist() == [153, 102, 51]
    torch.testing.assert_close(network.backbone.conv1.weight, timm_model.conv1.weight, rtol=0.01, atol=1e-6)
    assert str(tmp_path) not in card.to_json()

    save_timm_model(path, "resnet18", "module.")
    with pytest.raises(EcamError, match="differs in init"):
        ecam_training.train(manifest, tmp_path / "run", backbone=path.parent, steps=1)


@pytest.mark.usefixtures("offline")
def test_timm_config_that_modifies_the_architecture_is_rejected(tmp_path):
    save_timm_model(tmp_path / "model.safetensors", "resnet18")
    (tmp_path / "config.json").write_text(json.dumps(TIMM_CONFIG | {"model_args": {"act_layer": "gelu"}}))
    with pytest.raises(ModelError, match="overrides `act_layer`"):
        InitialWeights.from_backbone(str(tmp_path), "ecam", pretrained=True)


@pytest.mark.parametrize("hub_name", ["hf-hub:timm/resnet18.a1_in1k", "timm/resnet18.a1_in1k"])
def test_hub_name_loads_the_same_weights_as_timm(hub_name):
    network = InitialWeights.from_backbone(hub_name, "ecam", pretrained=True).build_network(2)
    overlay = {"file": str(checkpoints.get_timm_weights("resnet18.a1_in1k")), "custom_load": False}
    timm_model = timm.create_model("resnet18.a1_in1k", pretrained=True, pretrained_cfg_overlay=overlay)
    assert_same_features(network, timm_model.eval())


def test_failed_download_does_not_create_the_run_directory(manifest, tmp_path, monkeypatch):
    def fail_download(*_args, **_kwargs):
        raise FileNotFoundError("simulated download failure")

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty-cache"))
    monkeypatch.setattr(checkpoints, "hf_hub_download", fail_download)
    with pytest.raises(ModelError, match="from the hub"):
        ecam_training.train(manifest, tmp_path / "run")
    assert not (tmp_path / "run").exists()


class PickleCanary:
    """An object that creates the file `marker_path` when it is unpickled."""

    def __init__(self, marker_path):
        self.marker_path = marker_path

    def __reduce__(self):
        return Path.touch, (self.marker_path,)


@pytest.fixture
def backbone_error_reader(offline, run_cli, manifest, tmp_path):
    """A function that checks that `ecam train` rejects a `--backbone` cleanly, and returns the error message."""

    def read_backbone_error(backbone_spec):
        status, _, stderr = run_cli("train", manifest, "--out", tmp_path / "run", "--backbone", backbone_spec)
        assert (status, stderr.count("\n")) == (1, 1), stderr
        assert not (tmp_path / "run").exists()
        return stderr

    return read_backbone_error


@pytest.mark.parametrize(
    ("file_name", "message"), [("resnet18.pth", "does not load pickles"), ("resnet18.safetensors", "not safetensors")]
)
def test_pickle_is_rejected_without_being_loaded(backbone_error_reader, tmp_path, file_name, message):
    torch.save(PickleCanary(marker_path := tmp_path / "unpickled"), tmp_path / file_name)
    assert message in backbone_error_reader(tmp_path / file_name)
    assert not marker_path.exists()


def test_checkpoint_of_an_unnamed_or_different_backbone_is_rejected(backbone_error_reader, tmp_path):
    save_timm_model(path := tmp_path / "weights.safetensors", "resnet34")
    assert "cannot infer the backbone" in backbone_error_reader(path)
    assert "unexpected tensor" in backbone_error_reader(f"resnet18:{path}")
    assert "does not match resnet50" in backbone_error_reader(f"resnet50:{path}")


def test_ecam_model_as_backbone_is_rejected_with_a_hint_to_use_init(backbone_error_reader, weights_path):
    assert "--init" in backbone_error_reader(f"resnet18:{weights_path}")


def test_unknown_backbone_name_is_rejected(backbone_error_reader):
    assert "neither a file nor a timm name" in backbone_error_reader("resnet81")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backbone", "message"),
    [
        ("vit_tiny_patch16_224", "strides"),
        ("swin_tiny_patch4_window7_224", "cannot be deployed"),
        ("dla34", "fails on an input of 105x70"),
        ("dm_nfnet_f0", "uses size-dependent padding"),
    ],
)
def test_undeployable_backbone_is_rejected_before_its_weights_are_downloaded(backbone_error_reader, backbone, message):
    assert message in backbone_error_reader(backbone)
