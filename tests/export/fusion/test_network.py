"""The optimized network gives the outputs of the trained network."""

import copy
import logging

import pytest
import torch
from torch import nn

from ecam import Classifier, ModelError
from ecam.model.model_card import ModelCard
from ecam_export import REFERENCE_WEIGHTS
from ecam_export.fusion import network as network_module
from ecam_export.fusion.heads import Upsampler
from ecam_export.fusion.network import FusedNetwork, fuse_network
from ecam_training.fitting.options import TrainingOptions
from ecam_training.model import int8
from ecam_training.model.fusion_analysis import FusibleConvolution, find_fusible_convolutions
from ecam_training.model.weights import compute_reference_output, load_model, save_model
from helpers.networks import FOUR_CLASS_CARD, create_random_network


def save_random_model(backbone, directory):
    network = create_random_network(2, backbone).eval()
    card, path = ModelCard(("a", "b"), ("b",), "ecam", backbone, None), directory / "m.safetensors"
    save_model(network, card, path)
    return network, card, path


def is_backbone_fusion_exact(network, card):
    return network_module._has_matching_maps(FusedNetwork(network, card, fuse_backbone=True), network, card)


def get_warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


@pytest.mark.parametrize(
    "card",
    [
        FOUR_CLASS_CARD,
        ModelCard(("a", "b"), ("a",), "ecam", TrainingOptions.backbone, 308, logit_shift=1),
        ModelCard(("a", "b"), ("b",), "cam", "resnet18", 308),
    ],
)
def test_every_output_matches_the_unoptimized_network(card, caplog):
    network = create_random_network(len(card.classes), card.backbone, card.architecture).eval()
    fused_network = fuse_network(network, card, all_scales=True)
    assert not any(isinstance(module, nn.BatchNorm2d) for module in fused_network.modules())
    assert not get_warnings(caplog)
    for height, width in ((16, 16), (33, 95), (64, 41)):
        frames = torch.randint(256, (2, height, width, 3), dtype=torch.uint8)
        with torch.no_grad():
            ecams = network.compute_logit_maps(frames)
        logits, heatmaps = map(torch.from_numpy, compute_reference_output(network, card, frames.numpy()))
        expected_outputs = logits[:, 1:], ecams[:, -1, 1:] - ecams[:, -1, :1], heatmaps, logits[:, 1:], ecams
        for actual, expected in zip(fused_network(frames), expected_outputs, strict=True):
            torch.testing.assert_close(actual, expected, atol=2e-3, rtol=1e-3)


def test_fused_weights_of_a_trained_backbone_are_representable_in_bf16():
    for name, weight in fuse_network(*load_model(REFERENCE_WEIGHTS)).backbone.named_parameters():
        torch.testing.assert_close(weight.bfloat16().float(), weight, rtol=1e-5, atol=2e-6, msg=name)


@pytest.mark.slow
@pytest.mark.parametrize(
    "backbone",
    [
        *("mobileone_s0", "repvgg_a0"),  # several convolutions read the input
        "test_nfnet",  # its convolutions standardize their weights
        "resnetv2_18",  # a batch norm shares its input with a shortcut
        "test_efficientnet_gn",  # it has no batch norm
        "ese_vovnet19b_dw",  # it rounds feature map sizes down
    ],
)
def test_backbone_with_unusual_data_flow_gives_the_unoptimized_logits(backbone, frame, tmp_path):
    network, card, path = save_random_model(backbone, tmp_path)
    assert is_backbone_fusion_exact(network, card)
    crop = frame[:95, :126]
    with Classifier(path, device="cpu", field="full") as classifier:
        actual = classifier.predict(crop).logits
    assert actual == pytest.approx(compute_reference_output(network, card, crop[None]).logits[0], rel=1e-3, abs=1e-3)


def test_only_tensors_with_one_consumer_are_fused():
    class BranchingBackbone(nn.Module):
        def __init__(self):
            super().__init__()
            self.convs = nn.ModuleList(nn.Conv2d(3, 3, 1) for _ in range(5))
            self.norms = nn.ModuleList(nn.BatchNorm2d(3) for _ in range(5))

        def forward(self, x):
            convs, norms = self.convs, self.norms
            x = x + norms[0](convs[0](x))  # the input also bypasses the convolution
            x = norms[1](convs[1](x).relu_())
            x = norms[2](shared_output := convs[2](x)) + shared_output
            x = norms[3](convs[3](convs[3](x)))
            return [feature_map := convs[4](x), norms[4](feature_map)]

    backbone = BranchingBackbone().eval()
    assert find_fusible_convolutions(backbone) == [
        FusibleConvolution(backbone.convs[0], backbone.norms[0], absorbs_input_scale=False),
        *(FusibleConvolution(backbone.convs[index], None, absorbs_input_scale=False) for index in (1, 2, 4)),
    ]


@pytest.mark.parametrize("is_quantized", [False, True])
@pytest.mark.parametrize("is_training", [False, True])
def test_fusion_does_not_modify_the_network(is_quantized, is_training):
    network, card = load_model(REFERENCE_WEIGHTS)
    network.train(is_training)
    if is_quantized:
        parameters = int8.QuantizationParameters(torch.full((3,), 0.5), is_signed=True)
        int8.attach_quantizers(network, {"backbone.conv_stem": parameters})
    expected_state = copy.deepcopy(network.state_dict())
    assert bool(fuse_network(network, card).quantization) == is_quantized
    torch.testing.assert_close(network.state_dict(), expected_state, rtol=0, atol=0)
    assert network.training == is_training


@pytest.fixture
def wrongly_fused_model(tmp_path, monkeypatch):
    """A model in which the input scaling is fused into only one of the convolutions that read the input."""

    def find_with_one_scaled_convolution(backbone):
        return [
            FusibleConvolution(fusible.conv, fusible.norm, absorbs_input_scale=index == 0)
            for index, fusible in enumerate(find_fusible_convolutions(backbone))
        ]

    monkeypatch.setattr(network_module, "find_fusible_convolutions", find_with_one_scaled_convolution)
    return save_random_model("mobileone_s0", tmp_path)


@pytest.mark.slow
def test_wrong_backbone_fusion_falls_back_to_the_unfused_backbone_with_a_warning(wrongly_fused_model, frame, caplog):
    network, card, path = wrongly_fused_model
    expected = compute_reference_output(network, card, frame[None]).logits[0]
    assert not is_backbone_fusion_exact(network, card)
    with Classifier(path, device="cpu") as classifier:
        assert classifier.predict(frame).logits == pytest.approx(expected, rel=1e-3, abs=1e-3)
    (warning,) = get_warnings(caplog)
    assert "mobileone_s0, so it runs unfused" in warning


@pytest.mark.slow
def test_wrong_upsampling_is_an_error_when_weights_are_loaded(wrongly_fused_model, monkeypatch):
    *_, path = wrongly_fused_model
    upsample = Upsampler.forward
    monkeypatch.setattr(Upsampler, "forward", lambda *arguments: upsample(*arguments).roll(1, 3))
    with pytest.raises(ModelError, match="differs from the trained network"):
        Classifier(path, device="cpu")
