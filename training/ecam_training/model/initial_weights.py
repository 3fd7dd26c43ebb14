"""A network's initial weights: random, timm's, a user's backbone checkpoint, or an ecam model to fine-tune."""

import logging
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from ecam.errors import ModelError
from ecam.file_io import compute_sha256
from ecam.model.model_card import CARD_METADATA_KEY, ModelCard
from ecam_training.model import int8, weights
from ecam_training.model.checkpoints import BackboneCheckpoint, find_checkpoint, get_timm_weights
from ecam_training.model.network import EcamNetwork


@dataclass(frozen=True)
class InitialWeights:
    """A description of the network that training starts from.

    Attributes:
        backbone: A timm name without a prefix.
        architecture: "ecam" or "cam".
        pretrained: False for random weights.
        checkpoint: The user's backbone weights, if any.
        model_path: The ecam model to fine-tune, if any.
        card: That model's card.
    """

    backbone: str
    architecture: str
    pretrained: bool
    checkpoint: BackboneCheckpoint | None = None
    model_path: Path | None = None
    card: ModelCard | None = None

    @classmethod
    def from_backbone(cls, backbone_spec: str, architecture: str, *, pretrained: bool) -> "InitialWeights":
        """Start from a backbone, with new heads.

        Args:
            backbone_spec: The value of `--backbone`; see `find_checkpoint`.
            architecture: "ecam" or "cam".
            pretrained: False for random backbone weights.

        Returns:
            The initial weights.

        Raises:
            ModelError: If `backbone_spec` is invalid, or names a checkpoint although `pretrained` is False.
        """
        if (checkpoint := find_checkpoint(backbone_spec)) is None:
            return cls(backbone_spec, architecture, pretrained=pretrained)
        if not pretrained:
            raise ModelError(
                f"--no-pretrained would ignore the weights of --backbone {backbone_spec}; omit one of the two"
            )
        return cls(checkpoint.backbone, architecture, pretrained=True, checkpoint=checkpoint)

    @classmethod
    def from_model(cls, model_path: Path) -> "InitialWeights":
        """Start from a trained ecam model.

        Args:
            model_path: The value of `--init`: a safetensors file, or a run directory with a `model.safetensors`.

        Returns:
            The initial weights.

        Raises:
            ModelError: If the file is not an ecam model in safetensors format.
        """
        if model_path.is_dir():
            model_path /= "model.safetensors"
        if model_path.suffix.lower() != ".safetensors":
            raise ModelError(
                f"--init must be a .safetensors file, got {model_path}; pass the file that it was exported from"
            )
        _, card = weights.load_model(model_path)
        return cls(card.backbone, card.architecture, pretrained=True, model_path=model_path, card=card)

    @cached_property
    def sha256(self) -> str | None:
        """The hex SHA-256 of the user's checkpoint or model file; None for timm's or random weights."""
        path = self.checkpoint.path if self.checkpoint else self.model_path
        return compute_sha256(path) if path else None

    def without_weights(self) -> "InitialWeights":
        """Return the same architecture with random weights, which can be built without reading any file."""
        return InitialWeights(self.backbone, self.architecture, pretrained=False)

    def build_network(self, class_count: int, source_class_indices: Sequence[int | None] = ()) -> EcamNetwork:
        """Create the network and load the weights into it.

        Args:
            class_count: The new network's number of classes.
            source_class_indices: For each class, its index in the model at `model_path`, or None for a new class.

        Returns:
            The network, on the CPU in training mode.

        Raises:
            ModelError: If the backbone is unsupported, or the weights are unavailable or do not match it.
        """
        logging.getLogger("timm").setLevel(logging.ERROR)  # timm warns that the ImageNet classifier is unused
        has_timm_weights = self.pretrained and not (self.checkpoint or self.model_path)
        pretrained_path = get_timm_weights(self.backbone) if has_timm_weights else None
        network = EcamNetwork(class_count, self.backbone, self.architecture, pretrained_path)
        if self.checkpoint:
            _load_backbone_checkpoint(network, self.checkpoint)
        if self.model_path:
            _transfer_weights(weights.load_model(self.model_path)[0], network, source_class_indices)
        return network


@torch.no_grad()
def _load_backbone_checkpoint(network: EcamNetwork, checkpoint: BackboneCheckpoint) -> None:
    """Load every backbone weight, ignoring a classifier and a common key prefix such as `module.encoder.`."""
    file_tensors, metadata = weights.read_tensors(checkpoint.path)
    if CARD_METADATA_KEY in metadata:
        raise ModelError(f"{checkpoint.path} is an ecam model, not a backbone; pass it to --init to fine-tune it")
    state_dict = network.backbone.state_dict()
    expected, stored = _flatten_keys(state_dict), _flatten_keys(file_tensors)
    prefix = _find_key_prefix(stored, expected)
    actual = {key.removeprefix(prefix): tensor for key, tensor in stored.items() if key.startswith(prefix)}
    stage_prefixes = tuple({key.partition(".")[0] + "_" for key in state_dict})
    mismatches = [
        *(f"missing tensor {key}" for key in expected if key not in actual and "num_batches_tracked" not in key),
        *(f"wrong shape of {key}" for key in expected if key in actual and actual[key].shape != expected[key].shape),
        *(f"unexpected tensor {key}" for key in actual if key not in expected and key.startswith(stage_prefixes)),
    ]
    if mismatches:
        raise ModelError(
            f"{checkpoint.path} does not match {checkpoint.backbone} in {len(mismatches)} tensor(s), starting with: "
            f"{mismatches[0]}; prefix the path with the correct timm name, as in resnet50:{checkpoint.path}"
        )
    for key in expected.keys() & actual.keys():
        expected[key].copy_(actual[key])
    for buffer, values in ((network.mean, checkpoint.mean), (network.std, checkpoint.std)):
        if values:
            buffer.copy_(255 * torch.tensor(values))


def _flatten_keys(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Replace dots with underscores, as timm does in some module names when it builds a feature extractor."""
    return {key.replace(".", "_"): tensor for key, tensor in tensors.items()}


def _find_key_prefix(stored_keys: Collection[str], expected_keys: Collection[str]) -> str:
    """Return the prefix under which most `expected_keys` are stored. A tie goes to teacher or EMA weights."""
    counts = Counter(
        key.removesuffix(suffix) for key in stored_keys for suffix in expected_keys if key.endswith(suffix)
    )
    return max(counts, key=lambda prefix: (counts[prefix], "teacher" in prefix or "ema" in prefix), default="")


@torch.no_grad()
def _transfer_weights(source: EcamNetwork, target: EcamNetwork, source_class_indices: Sequence[int | None]) -> None:
    """Copy the backbone, and the head and fusion weights of the classes that both networks have."""
    int8.detach_quantizers(source)
    target.backbone.load_state_dict(source.backbone.state_dict())
    target.mean.copy_(source.mean)
    target.std.copy_(source.std)

    shared_classes = {new: old for new, old in enumerate(source_class_indices) if old is not None}
    target_indices = torch.tensor(list(shared_classes.keys()), dtype=torch.long)
    source_indices = torch.tensor(list(shared_classes.values()), dtype=torch.long)
    target_block = target_indices[:, None], target_indices  # selects from a class-by-class matrix
    source_block = source_indices[:, None], source_indices
    fusion_weights = (network.fuse.weight.split(network.fuse.out_channels, 1) for network in (target, source))
    for target_head, source_head, target_fusion, source_fusion in zip(
        target.scales, source.scales, *fusion_weights, strict=True
    ):
        target_head.classify.weight[target_indices] = source_head.classify.weight[source_indices]
        target_head.classify.bias[target_indices] = source_head.classify.bias[source_indices]
        target_head.upsample.weight[target_block] = source_head.upsample.weight[source_block]
        target_fusion[target_block] = source_fusion[source_block]
