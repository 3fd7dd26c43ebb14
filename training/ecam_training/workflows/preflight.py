"""A check, before training, that a backbone can be exported and run at any input size."""

import importlib.util
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from timm.layers import Conv2dSame

from ecam.errors import ModelError, summarize_error
from ecam.log import logger
from ecam.model.model_card import ModelCard
from ecam.model.parity import create_reference_frame
from ecam_training.model import weights
from ecam_training.model.initial_weights import InitialWeights
from ecam_training.model.network import EcamNetwork

VERIFIED_BACKBONES = (
    "mobilenetv4_conv_small",
    "resnet18",
    "resnet50",
    "convnext_atto",
    "efficientnet_b0",
    "tf_efficientnet_lite0",
    "regnety_002",
    "repvgg_a0",
)
"""The backbones that `benchmarks/backbones.py` trains, exports and builds an engine from."""
# The test frames are 1.5 times as wide. These give sides that are divisible by every stride, and sides that are not.
_TEST_FRAME_HEIGHTS = 64, 70, 99
_COMMAND_TIMEOUT_S = 180
_LOG_PREFIX = "ecam: "


def validate_deployable(initial_weights: InitialWeights) -> None:
    """Check that a backbone can be deployed, without changing PyTorch's random state.

    A backbone that is not in `VERIFIED_BACKBONES` is run at several sizes, exported and checked. Every backbone's
    weights are loaded, so that a failed download is reported before the run's directory is created.

    Args:
        initial_weights: The backbone and its weights.

    Raises:
        ModelError: If the weights cannot be loaded, or if the backbone cannot be deployed.
    """
    backbone = initial_weights.backbone
    with torch.random.fork_rng(devices=[]):
        if backbone.partition(".")[0] in VERIFIED_BACKBONES:
            initial_weights.build_network(2)
        else:
            _validate_dynamic_input_size(initial_weights.without_weights().build_network(2).eval(), backbone)
            _validate_export(initial_weights.build_network(2).eval(), initial_weights)


@torch.no_grad()
def randomize_heads(network: EcamNetwork) -> None:
    """Give the heads of `network` random weights, scaled so that each scale's logits have a magnitude of about 1.

    The heads are initialized to 0, which would hide any error in the layers before them.
    """
    feature_maps = network.extract_features(torch.from_numpy(create_reference_frame(None))[None])
    for scale, features in zip(network.scales, feature_maps[-len(network.scales) :], strict=True):
        scale.classify.weight.normal_().div_(features.square().sum(1).mean().sqrt() + 1e-30)


def _create_deployment_error(backbone: str, reason: str) -> ModelError:
    return ModelError(
        f"{backbone} cannot be deployed: {reason}; verified backbones are {', '.join(VERIFIED_BACKBONES)}"
    )


@torch.no_grad()
def _validate_dynamic_input_size(network: EcamNetwork, backbone: str) -> None:
    for module in network.modules():
        module_name = type(module).__name__
        has_same_padding = module_name.endswith("Same") or getattr(module, "same_pad", False)
        if has_same_padding and type(module) is not Conv2dSame:
            reason = f"its {module_name} uses size-dependent padding that cannot be exported with dynamic shapes"
            raise _create_deployment_error(backbone, reason)
    for height in _TEST_FRAME_HEIGHTS:
        frames = torch.from_numpy(create_reference_frame(height))[None]
        try:
            network.compute_logit_maps(frames)
        except Exception as error:  # each model family raises its own exception types
            reason = f"it fails on an input of {frames.shape[2]}x{height} ({summarize_error(error)})"
            raise _create_deployment_error(backbone, reason) from error


def _validate_export(network: EcamNetwork, initial_weights: InitialWeights) -> None:
    backbone = initial_weights.backbone
    if not any(map(importlib.util.find_spec, ("onnxruntime", "openvino"))):  # an installation that only trains
        logger.warning(
            "skipping the export check of %s, because neither ONNX Runtime nor OpenVINO is installed", backbone
        )
        return
    randomize_heads(network)
    card = ModelCard(("a", "b"), ("b",), initial_weights.architecture, backbone, None)
    with tempfile.TemporaryDirectory(prefix="ecam-") as directory:
        weights_path, onnx_path = Path(directory, "trial.safetensors"), Path(directory, "trial.onnx")
        weights.save_model(network, card, weights_path)
        _run_ecam_command(backbone, "export", weights_path, "--out", onnx_path)
        _run_ecam_command(backbone, "check", onnx_path, "--device", "cpu", "--precision", "fp32")


def _run_ecam_command(backbone: str, command: str, *arguments: str | Path) -> None:
    """Run an `ecam` command in a subprocess with a timeout, because tracing never terminates for some backbones."""
    try:
        process = subprocess.run(
            [sys.executable, "-m", "ecam", command, *map(str, arguments)],
            capture_output=True,
            text=True,
            timeout=_COMMAND_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        raise _create_deployment_error(backbone, f"`ecam {command}` timed out after {_COMMAND_TIMEOUT_S} s") from None
    if process.returncode:
        reason = f"`ecam {command}` failed with exit status {process.returncode}"
        if message := _find_last_log_message(process.stderr):
            reason += f" ({message})"
        raise _create_deployment_error(backbone, reason)


def _find_last_log_message(stderr: str) -> str | None:
    """Return the first line of the last message that an `ecam` command logged. An error is always logged last."""
    messages = [line.removeprefix(_LOG_PREFIX) for line in stderr.splitlines() if line.startswith(_LOG_PREFIX)]
    return messages[-1] if messages else None
