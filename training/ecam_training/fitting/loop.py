"""The training loop: optimizer steps, weight averaging, validation snapshots and resumable checkpoints."""

import copy
import json
import math
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.utils.data import DataLoader
from tqdm import tqdm

from ecam.errors import EcamError
from ecam.log import logger
from ecam.model.model_card import ModelCard
from ecam_training.data.dataset import Sample
from ecam_training.fitting.batches import BatchDataset, compute_sample_weights
from ecam_training.fitting.objective import Objective
from ecam_training.fitting.recipes import Recipe
from ecam_training.fitting.validation import compute_mean_logits
from ecam_training.model.network import EcamNetwork
from ecam_training.model.weights import read_tensors, write_tensors

_CHECKPOINT_INTERVAL_S = 20.0
_OPTIMIZER_KEY_PREFIX, _PROGRESS_KEY = "optimiser.", "progress"  # stored in checkpoints
_WARMUP_FRACTION = 0.1
_ADAMW_UPSAMPLING_RATE_DIVISOR = 50
"""A pooled loss gives all taps of a kernel nearly the same gradient, so large Adam steps would make the maps blocky."""


@dataclass
class Progress:
    """The state of a run besides its tensors. The attribute names are keys in checkpoints.

    Attributes:
        step: The number of completed steps.
        losses: The training loss of each step.
        snapshots: The step and the validation loss of each snapshot.
    """

    step: int = 0
    losses: list[float] = field(default_factory=list)
    snapshots: list[tuple[int, float]] = field(default_factory=list)


def create_accelerator(device: str | None) -> Accelerator:
    """Select the training device, and join the other processes if started by torchrun.

    Args:
        device: "cpu", "cuda", or None for a GPU if there is one.

    Returns:
        The accelerator. It uses bf16 mixed precision on a GPU that supports bf16 natively.

    Raises:
        EcamError: If `device` is invalid or unavailable.
    """
    if device not in (None, "cpu", "cuda"):
        raise EcamError(f"--device must be cpu or cuda, got {device!r}")
    if device == "cuda" and not torch.cuda.is_available():
        raise EcamError("--device is cuda, but PyTorch finds no GPU; check the driver, or omit --device")
    use_gpu = device != "cpu" and torch.cuda.is_available()
    use_bf16 = use_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
    return Accelerator(cpu=not use_gpu, mixed_precision="bf16" if use_bf16 else "no")


class Trainer:
    """Trains one network. With several processes, all of them have the same weights after every step.

    Args:
        network: The network to train. It is moved to the accelerator's device and modified in place.
        card: Provides the classes and the working height.
        recipe: The hyperparameters.
        accelerator: The result of `create_accelerator`.

    Attributes:
        network: The network that the optimizer updates.
        best_network: The snapshot of the averaged weights with the lowest validation loss, in evaluation mode. Before
            the first snapshot, it has the initial weights.
        progress: The step and the losses so far.
    """

    def __init__(self, network: EcamNetwork, card: ModelCard, recipe: Recipe, accelerator: Accelerator) -> None:
        self._card, self._recipe, self._accelerator = card, recipe, accelerator
        self.network = network.to(accelerator.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.network.train(recipe.update_batch_statistics)
        if recipe.frozen_scale_count:
            _freeze_backbone(network, max_stride=2**recipe.frozen_scale_count)
        self._averaged_network, self.best_network = (
            copy.deepcopy(network).eval().requires_grad_(requires_grad=False) for _ in range(2)
        )
        _replace_strided_pointwise_convolutions(network)
        self._optimizer = _create_optimizer(network, recipe)
        self.progress = Progress()

    def train_network(
        self,
        train_samples: Sequence[Sample],
        validation_samples: Sequence[Sample],
        step_count: int,
        seed: int,
        checkpoint_path: Path,
        model_name: str,
    ) -> None:
        """Train the network, and leave the best snapshot in `best_network`.

        Args:
            train_samples: The samples to draw batches from.
            validation_samples: The samples that select the best snapshot.
            step_count: The total number of steps, including those before a resume.
            seed: Seeds the batches.
            checkpoint_path: Training resumes from this file if it exists. It is written after every snapshot, and
                otherwise about every 20 s.
            model_name: Labels the progress bar and the log messages.

        Raises:
            EcamError: If the loss is no longer finite.
        """
        accelerator, progress = self._accelerator, self.progress
        if checkpoint_path.exists():
            self._load_checkpoint(checkpoint_path)
        accelerator.wait_for_everyone()
        batches = BatchDataset(
            train_samples, self._card, self._recipe, seed, accelerator.process_index, accelerator.num_processes
        )
        objective = accelerator.prepare_model(Objective(self.network, self._recipe, batches.augmented_view_count))
        loader = DataLoader(
            batches,
            batch_size=None,
            sampler=range(progress.step, step_count),
            num_workers=_select_worker_count(train_samples),
        )
        snapshot_steps, last_checkpoint_time = self._recipe.get_snapshot_steps(step_count), time.monotonic()
        disable_bar = None if accelerator.is_main_process else True  # None shows the bar only on a terminal
        progress_bar = tqdm(loader, model_name, step_count, initial=progress.step, disable=disable_bar, leave=False)
        for batch in progress_bar:
            self._train_batch(objective, batch, step_count)
            progress_bar.set_postfix(loss=f"{progress.losses[-1]:.3f}", refresh=False)
            is_snapshot_step = progress.step in snapshot_steps
            if is_snapshot_step:
                self._validate_snapshot(validation_samples)
            if not accelerator.is_main_process:
                continue
            if is_snapshot_step:
                self._log_snapshot(model_name, step_count)
            if is_snapshot_step or time.monotonic() - last_checkpoint_time > _CHECKPOINT_INTERVAL_S:
                self._save_checkpoint(checkpoint_path)
                last_checkpoint_time = time.monotonic()
        accelerator.free_memory()

    def _train_batch(self, objective: nn.Module, batch: Sequence[Tensor], step_count: int) -> None:
        """Perform one optimizer step, and update the averaged weights."""
        recipe, progress = self._recipe, self.progress
        frames, tissue, labels = (tensor.to(self._accelerator.device, non_blocking=True) for tensor in batch)
        rate_factor = _compute_learning_rate_factor(progress.step, step_count) if recipe.use_cosine_schedule else 1
        for group in self._optimizer.param_groups:
            group["lr"] = group["peak_lr"] * rate_factor
        loss = objective(frames, tissue, labels)
        self._optimizer.zero_grad()
        self._accelerator.backward(loss)
        if recipe.optimizer == "adamw":
            nn.utils.clip_grad_norm_(self.network.parameters(), 1.0, foreach=True)
        self._optimizer.step()
        progress.step += 1
        progress.losses.append(self._accelerator.reduce(loss.detach(), "mean").item())
        if not math.isfinite(progress.losses[-1]):
            raise EcamError(
                f"training diverged at step {progress.step} with a loss of {progress.losses[-1]}; "
                "try another --seed or --backbone"
            )
        if self._accelerator.num_processes > 1:
            self._synchronize_batch_statistics()
        self._update_averaged_network()

    @torch.no_grad()
    def _synchronize_batch_statistics(self) -> None:
        """Average the batch norms' running statistics over the processes, each of which saw only part of the batch."""
        buffers = [buffer for name, buffer in self.network.named_buffers() if ".running_" in name]
        if buffers:
            means = self._accelerator.reduce(torch.cat(buffers), "mean").split([len(buffer) for buffer in buffers])
            for buffer, mean in zip(buffers, means, strict=True):
                buffer.copy_(mean)

    @torch.no_grad()
    def _update_averaged_network(self) -> None:
        """Update an exponential moving average whose window grows in proportion to the step."""
        update_weight = 1 / max(1.0, self._recipe.averaging_fraction * self.progress.step)
        averaged_tensors, current_tensors = map(_get_float_tensors, (self._averaged_network, self.network))
        for averaged, current in zip(averaged_tensors, current_tensors, strict=True):
            averaged.lerp_(current, update_weight)

    def _validate_snapshot(self, samples: Sequence[Sample]) -> None:
        """Record the averaged network's validation loss, and copy it to `best_network` if that loss is the lowest."""
        logits = torch.from_numpy(compute_mean_logits(self._averaged_network, samples, self._card))
        labels = torch.tensor([self._card.classes.index(sample.row.label) for sample in samples])
        frame_losses = nn.functional.cross_entropy(logits, labels, reduction="none").numpy()
        loss = float(frame_losses @ compute_sample_weights(samples))
        if all(loss < previous_loss for _, previous_loss in self.progress.snapshots):
            self.best_network.load_state_dict(self._averaged_network.state_dict())
        self.progress.snapshots.append((self.progress.step, loss))

    def _log_snapshot(self, model_name: str, step_count: int) -> None:
        step, loss = self.progress.snapshots[-1]
        with tqdm.external_write_mode(sys.stderr):  # clears the progress bar, and redraws it below the message
            logger.info("%s: step %d of %d, validation loss %.3f", model_name, step, step_count, loss)

    def _get_checkpointed_networks(self) -> nn.Module:
        return nn.ModuleDict({"network": self.network, "averaged": self._averaged_network, "best": self.best_network})

    def _save_checkpoint(self, path: Path) -> None:
        optimizer_tensors = {
            f"{_OPTIMIZER_KEY_PREFIX}{index}.{name}": tensor
            for index, parameter_state in self._optimizer.state_dict()["state"].items()
            for name, tensor in parameter_state.items()
        }
        tensors = self._get_checkpointed_networks().state_dict() | optimizer_tensors
        write_tensors(path, tensors, {_PROGRESS_KEY: json.dumps(vars(self.progress))})

    def _load_checkpoint(self, path: Path) -> None:
        tensors, metadata = read_tensors(path)
        parameters = [parameter for group in self._optimizer.param_groups for parameter in group["params"]]
        optimizer_state: dict[int, dict[str, Tensor]] = {}
        for key in [key for key in tensors if key.startswith(_OPTIMIZER_KEY_PREFIX)]:
            (_, index, name), tensor = key.split("."), tensors.pop(key)
            if tensor.ndim:  # the fused optimizer iterates in memory order, so a moment needs its parameter's strides
                tensor = torch.empty_like(parameters[int(index)]).copy_(tensor)
            optimizer_state.setdefault(int(index), {})[name] = tensor
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": optimizer_state})
        self._get_checkpointed_networks().load_state_dict(tensors)
        vars(self.progress).update(json.loads(metadata[_PROGRESS_KEY]))


def _select_worker_count(samples: Sequence[Sample]) -> int:
    """Return the number of `DataLoader` worker processes."""
    if os.name == "nt" and any(sample.recording_name for sample in samples):
        logger.debug("loading batches in the main process, because Windows cannot pass video frames to workers")
        return 0  # a `FrameSpool` is passed as a file descriptor
    return min(8, (os.cpu_count() or 1) // 4)


def _freeze_backbone(network: EcamNetwork, max_stride: int) -> None:
    """Freeze the parameters and batch statistics of every backbone module up to the feature map at `max_stride`."""
    feature_levels = network.backbone.feature_info.info
    last_stage = next(level["module"] for level in reversed(feature_levels) if level["reduction"] <= max_stride)
    # timm replaces some dots in module names with underscores, so names are compared in that form.
    prefix = f"{last_stage}.".replace(".", "_")
    modules = list(network.backbone.named_modules())[1:]
    last_index = max(
        index for index, (name, _) in enumerate(modules) if f"{name}.".replace(".", "_").startswith(prefix)
    )
    for _, module in modules[: last_index + 1]:
        for parameter in module.parameters(recurse=False):
            parameter.requires_grad = False
        module.training = False


def _create_optimizer(network: EcamNetwork, recipe: Recipe) -> torch.optim.Optimizer:
    """Create the optimizer. Checkpoints store its state by parameter index, so the order of the groups is fixed."""
    is_sgd = recipe.optimizer == "sgd"
    upsampling_rate = recipe.learning_rate if is_sgd else recipe.learning_rate / _ADAMW_UPSAMPLING_RATE_DIVISOR
    head_parameters = [parameter for head in network.scales for parameter in head.classify.parameters()]
    groups = [
        {"params": parameters, "lr": learning_rate, "peak_lr": learning_rate}
        for parameters, learning_rate in (
            (network.backbone.parameters(), recipe.learning_rate),
            (head_parameters, recipe.head_learning_rate),
            (network.fuse.parameters(), recipe.fusion_learning_rate),
            ([head.upsample.weight for head in network.scales], upsampling_rate),
        )
    ]
    if is_sgd:
        return torch.optim.SGD(groups, momentum=0.9)
    return torch.optim.AdamW(groups, weight_decay=0.01, fused=True)


def _compute_learning_rate_factor(step: int, step_count: int) -> float:
    """Return the factor, from 0 to 1, of a linear warm-up followed by cosine decay."""
    completed_fraction = (step + 0.5) / step_count
    return min(completed_fraction / _WARMUP_FRACTION, (1 + math.cos(math.pi * completed_fraction)) / 2)


def _replace_strided_pointwise_convolutions(network: EcamNetwork) -> None:
    """Turn each strided 1x1 convolution with few input channels into an equivalent slice and unstrided convolution.

    With AVX2, oneDNN's backward pass of the strided form corrupts memory. RepVGG's first block has such a convolution.
    """
    for conv in network.modules():
        if not isinstance(conv, nn.Conv2d) or conv.in_channels >= 8:
            continue
        if (conv.kernel_size, conv.stride, conv.padding) == ((1, 1), (2, 2), (0, 0)):
            conv.stride = (1, 1)
            conv.register_forward_pre_hook(lambda _, inputs: inputs[0][:, :, ::2, ::2])


def _get_float_tensors(network: EcamNetwork) -> list[Tensor]:
    return [tensor for tensor in (*network.parameters(), *network.buffers()) if tensor.is_floating_point()]
