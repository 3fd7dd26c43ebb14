"""Saving and loading a trained model: one safetensors file with the model card in its metadata."""

from pathlib import Path

import safetensors
import safetensors.torch
import torch
from msgspec import structs

from ecam.array_types import Mask, Pixels
from ecam.errors import ModelError, summarize_error
from ecam.file_io import write_bytes
from ecam.model.model_card import CARD_METADATA_KEY, ModelCard, validate_model_file
from ecam.model.parity import ModelOutput, create_reference_frame, summarize_output
from ecam_training.model import int8
from ecam_training.model.network import EcamNetwork, compute_heatmap


def write_tensors(path: Path, tensors: dict[str, torch.Tensor], metadata: dict[str, str]) -> None:
    """Atomically write `tensors`, from any device, and `metadata` to the safetensors file `path`."""
    cpu_tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    write_bytes(path, safetensors.torch.save(cpu_tensors, metadata))


def read_tensors(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """Read a safetensors file.

    Args:
        path: The file.

    Returns:
        Its tensors, on the CPU, and its metadata.

    Raises:
        ModelError: If the file is missing, too large, truncated or in another format.
    """
    validate_model_file(path)
    try:
        with safetensors.safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in list(file.keys())}, file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise ModelError(
            f"{path} is truncated or not safetensors ({summarize_error(error)}); copy the file again"
        ) from error


@torch.inference_mode()
def compute_reference_output(
    network: EcamNetwork, card: ModelCard, frames: Pixels, tissue: Mask | None = None
) -> ModelOutput:
    """Compute the output that every backend is compared with, using the unoptimized network.

    Args:
        network: On the CPU in evaluation mode.
        card: Provides the calibration and the positive classes.
        frames: Shape (N, H, W, 3): preprocessed RGB frames.
        tissue: Shape (H, W), for all frames. None if every pixel is tissue.

    Returns:
        Raw (N, K) logits relative to the first class, and (N, H, W) heatmaps that are 0 outside the tissue.
    """
    fused_maps = network.compute_logit_maps(torch.tensor(frames))[:, -1]
    logits = fused_maps.mean((2, 3)) if tissue is None else fused_maps[:, :, torch.tensor(tissue)].mean(2)
    if card.has_negative_class:
        heatmaps = compute_heatmap(fused_maps, card.calibration, torch.tensor(card.positive_mask)).numpy()
    else:
        probabilities = card.calibration.apply(fused_maps, is_positive=True).softmax(1)
        heatmaps = probabilities[torch.arange(len(fused_maps)), logits.argmax(1)].numpy()
    return ModelOutput((logits - logits[:, :1]).numpy(), heatmaps if tissue is None else heatmaps * tissue)


def save_model(network: EcamNetwork, card: ModelCard, path: Path) -> None:
    """Write a model file.

    Args:
        network: The network, which this function moves to the CPU and sets to evaluation mode.
        card: The card to store. Its `reference` is replaced with the network's output for the reference frame.
        path: The safetensors file to write.
    """
    reference_frame = create_reference_frame(card.working_height)
    logits, heatmaps = compute_reference_output(network.cpu().eval(), card, reference_frame[None])
    card = structs.replace(card, reference=summarize_output(ModelOutput(logits[0], heatmaps[0])))
    write_tensors(path, network.state_dict(), {CARD_METADATA_KEY: card.to_json()})


def load_model(path: Path) -> tuple[EcamNetwork, ModelCard]:
    """Load a model file, without downloading anything.

    Args:
        path: A safetensors file from `save_model`.

    Returns:
        The network, on the CPU in evaluation mode, and its card. An INT8 network has its quantizers attached.

    Raises:
        ModelError: If the file or its card is invalid, or the tensors do not match the card.
    """
    tensors, metadata = read_tensors(path)
    card = ModelCard.from_json(metadata.get(CARD_METADATA_KEY), path)
    with torch.random.fork_rng(devices=[]):  # weight initialization must not advance the caller's random state
        network = EcamNetwork(len(card.classes), card.backbone, card.architecture)
    try:
        int8.attach_quantizers(network, int8.read_quantization_map(tensors) if card.int8 else {})
        network.load_state_dict(tensors)
    except (RuntimeError, AttributeError, KeyError) as error:
        raise ModelError(
            f"the tensors in {path} do not match the model card's backbone, {card.backbone}; copy the file again"
        ) from error
    return network.eval(), card
