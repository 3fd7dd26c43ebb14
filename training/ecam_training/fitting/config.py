"""The fully resolved configuration of a run, which training, evaluation and `run.json` all use."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from accelerate import Accelerator
from msgspec import structs

from ecam.model.model_card import ModelCard
from ecam_training.data.dataset import select_working_height
from ecam_training.data.splits import Split
from ecam_training.fitting.options import TrainingOptions
from ecam_training.fitting.recipes import RECIPES, Recipe
from ecam_training.model.initial_weights import InitialWeights

FINAL_MODEL_NAME = "model"
"""The file stem of the model to deploy, as opposed to the models of the folds."""


@dataclass(frozen=True)
class DeviceConfig:
    """The hardware that a run trains on. The attribute names are keys of `run.json`.

    Attributes:
        device: "cpu", "cuda" or "cuda:N".
        precision: "bf16" for mixed precision, otherwise "fp32".
        processes: The number of training processes.
    """

    device: str
    precision: str
    processes: int

    @classmethod
    def from_accelerator(cls, accelerator: Accelerator) -> "DeviceConfig":
        """Describe the device, precision and process count of `accelerator`."""
        device = str(accelerator.device) if accelerator.device.type == "cuda" else "cpu"
        return cls(device, "bf16" if accelerator.mixed_precision == "bf16" else "fp32", accelerator.num_processes)


@dataclass(frozen=True)
class TrainingConfig:
    """The result of `resolve_config`.

    Attributes:
        options: The user's options, with the positive classes, the height and the final model's step count resolved.
            `backbone` is a timm name, and `init` is the SHA-256 of the user's weights file, not a path.
        initial_weights: The network that training starts from.
        recipe: The hyperparameters, adjusted to the options and the data.
        step_counts: The number of training steps by model name.
        device_config: The hardware.
    """

    options: TrainingOptions
    initial_weights: InitialWeights
    recipe: Recipe
    step_counts: dict[str, int]
    device_config: DeviceConfig


def resolve_config(
    options: TrainingOptions,
    initial_weights: InitialWeights,
    card: ModelCard,
    splits: Mapping[str, Split],
    device_config: DeviceConfig,
    recorded_recipe: Recipe | None,
) -> TrainingConfig:
    """Resolve every option that depends on the data, the initial weights or the recipe.

    Args:
        options: The user's options.
        initial_weights: The network that training starts from.
        card: The untrained model's card, which provides the positive classes and the working height.
        splits: Each model's split by model name, including `FINAL_MODEL_NAME`.
        device_config: The hardware.
        recorded_recipe: The recipe of the run that is being resumed, or None for a new run.

    Returns:
        The configuration.
    """
    recipe = recorded_recipe or RECIPES[options.recipe]
    if not options.pretrained:  # random weights have no features to preserve
        recipe = structs.replace(recipe, frozen_scale_count=0)
    if select_working_height(splits[FINAL_MODEL_NAME].train) is None:
        # A patch is no larger than a crop, so refitting on whole images would only add noise to the heatmap.
        recipe = structs.replace(recipe, use_head_refit=False)
    step_counts = {
        name: recipe.compute_step_count(len(split.train)) if options.steps is None else options.steps
        for name, split in splits.items()
    }
    resolved_options = replace(
        options,
        positive=card.positive,
        height=card.working_height or "native",
        steps=step_counts[FINAL_MODEL_NAME],
        arch=initial_weights.architecture,
        backbone=initial_weights.backbone,
        init=initial_weights.sha256,
    )
    return TrainingConfig(resolved_options, initial_weights, recipe, step_counts, device_config)
