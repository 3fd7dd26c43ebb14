"""The steps from one split to one model file: training, weight rounding, head refit, calibration and the card."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch
from accelerate import Accelerator
from msgspec import structs
from sklearn.metrics import roc_auc_score

from ecam.array_types import Float64Array
from ecam.manifests.rows import normalize_name
from ecam.model.model_card import ModelCard
from ecam_training.data.dataset import Sample, count_samples_by_class, describe_group_unit, subsample
from ecam_training.data.splits import Split
from ecam_training.fitting.calibration import (
    ValidationLogits,
    compute_frame_scores,
    count_patients,
    fit_platt_scaling,
    fit_region_logit_offset,
    fit_temperature,
    fit_threshold,
    get_positive_mask,
    set_region_limit,
    set_threshold_for_sensitivity,
)
from ecam_training.fitting.config import TrainingConfig
from ecam_training.fitting.loop import Progress, Trainer
from ecam_training.fitting.ood_statistics import fit_ood_statistics
from ecam_training.fitting.quantization import generate_calibration_frames, quantize_network, requantize_weights
from ecam_training.fitting.refit import refit_heads
from ecam_training.fitting.rounding import round_to_bf16
from ecam_training.fitting.validation import compute_validation_logits
from ecam_training.model import weights
from ecam_training.model.network import EcamNetwork

_MAX_VALIDATION_FRAMES = 2000
_MAX_LEARNING_CURVE_POINTS = 100
# Values of the card's `threshold_basis`.
_FIXED_THRESHOLD_BASIS = "no data: the recipe fixes it"
_NO_NEGATIVE_CLASS_BASIS = "no data: no class is negative"


def fit_model(
    split: Split, card: ModelCard, config: TrainingConfig, accelerator: Accelerator, output_path: Path
) -> None:
    """Train and calibrate one model, unless its file already exists. Every training process must call this.

    Args:
        split: The training and validation samples. The test samples are not used.
        card: The untrained model's card.
        config: The run's configuration.
        accelerator: The result of `create_accelerator`.
        output_path: The safetensors file to write. Its stem is a key of `config.step_counts`. Until it is written, a
            file with the same stem and the suffix `.checkpoint` allows training to resume.

    Raises:
        EcamError: If the initial weights cannot be loaded, or training diverges.
    """
    is_finished = output_path.exists()
    accelerator.wait_for_everyone()
    if is_finished:
        return
    model_name, seed = output_path.stem, config.options.seed
    checkpoint_path = output_path.with_suffix(".checkpoint")
    validation_samples = subsample(split.validation, _MAX_VALIDATION_FRAMES)

    torch.manual_seed(seed)
    initial_weights = config.initial_weights.without_weights() if checkpoint_path.exists() else config.initial_weights
    network = initial_weights.build_network(len(card.classes), _find_source_class_indices(card, initial_weights.card))
    trainer = Trainer(network, card, config.recipe, accelerator)
    step_count = config.step_counts[model_name]
    trainer.train_network(split.train, validation_samples, step_count, seed, checkpoint_path, model_name)

    if accelerator.is_main_process:
        card = structs.replace(card, int8=config.options.int8)
        _finalize_weights(trainer.best_network, card, split.train, config, is_trained=step_count > 0)
        card = _fit_card(trainer.best_network, card, split, validation_samples, config)
        card = _add_training_history(card, split, config, step_count, trainer.progress)
        weights.save_model(trainer.best_network, card, output_path)
        checkpoint_path.unlink(missing_ok=True)
    accelerator.wait_for_everyone()


def _find_source_class_indices(card: ModelCard, source_card: ModelCard | None) -> list[int | None]:
    """Return each class's index in the model that is fine-tuned, or None for a class that it does not have."""
    source_classes = source_card.classes if source_card else ()
    source_indices = {normalize_name(name): index for index, name in enumerate(source_classes)}
    return [source_indices.get(normalize_name(name)) for name in card.classes]


def _finalize_weights(
    network: EcamNetwork, card: ModelCard, train_samples: Sequence[Sample], config: TrainingConfig, *, is_trained: bool
) -> None:
    """Round the weights for deployment, and refit the heads. With `--steps 0`, only INT8 quantization changes them."""
    seed = config.options.seed
    if card.int8:
        quantize_network(network, generate_calibration_frames(train_samples, card, seed))
    elif is_trained:
        round_to_bf16(network)
    if is_trained and config.recipe.use_head_refit:
        refit_heads(network, card, train_samples, seed)
        requantize_weights(network)


def _fit_card(
    network: EcamNetwork, card: ModelCard, split: Split, validation_samples: Sequence[Sample], config: TrainingConfig
) -> ModelCard:
    """Fit the calibration, threshold, region limit and OOD statistics to the final weights, and record the AUC."""
    logits = compute_validation_logits(network, validation_samples, card)
    card, threshold_basis = _calibrate_card(card, logits, validation_samples, split, config)
    ood_statistics = fit_ood_statistics(network, card, [*split.train, *validation_samples], config.options.seed)
    is_threshold_fitted = threshold_basis not in (_FIXED_THRESHOLD_BASIS, _NO_NEGATIVE_CLASS_BASIS)
    is_based_on_patients = is_threshold_fitted and validation_samples[0].row.patient
    training = structs.replace(
        card.training,
        threshold_basis=threshold_basis,
        threshold_positive_patients=count_patients(validation_samples, card).positive if is_based_on_patients else None,
        validation_auc=round(_compute_auc(card, logits, validation_samples), 4),
    )
    if warning := training.chance_warning:  # stored as well, for programs that read the card without ecam
        training = structs.replace(training, cautions=(warning, *training.cautions))
    return structs.replace(card, training=training, familiarity=ood_statistics)


def _calibrate_card(
    card: ModelCard,
    logits: ValidationLogits,
    validation_samples: Sequence[Sample],
    split: Split,
    config: TrainingConfig,
) -> tuple[ModelCard, str]:
    """Return the card with its calibration, threshold and region limit, and the threshold's basis."""
    recipe = config.recipe
    if recipe.use_calibration:
        fit_calibration = fit_platt_scaling if card.has_negative_class else fit_temperature
        card = fit_calibration(card, logits.mean_logits, validation_samples)
    if not card.has_negative_class:
        return card, _NO_NEGATIVE_CLASS_BASIS
    # The offset comes first, so that the threshold is selected on scores that include the regions, as at run time.
    region_logit_offset = fit_region_logit_offset(card, logits, validation_samples) if recipe.use_regions else None
    scores = compute_frame_scores(card, logits, region_logit_offset)
    card, threshold_basis = _select_threshold(card, scores, validation_samples, split, config)
    return set_region_limit(card, region_logit_offset), threshold_basis


def _select_threshold(
    card: ModelCard, scores: Float64Array, validation_samples: Sequence[Sample], split: Split, config: TrainingConfig
) -> tuple[ModelCard, str]:
    """Return the card with its threshold, and the threshold's basis."""
    unit, counts = describe_group_unit(validation_samples), count_patients(validation_samples, card)
    if sensitivity := config.options.sensitivity:
        basis = f"a sensitivity of {sensitivity:g} on the frames of {counts.positive} positive validation {unit}"
        return set_threshold_for_sensitivity(card, scores, validation_samples, sensitivity), basis
    if not config.recipe.use_calibration:
        return card, _FIXED_THRESHOLD_BASIS
    positive_fraction = float(get_positive_mask([*split.train, *split.validation], card).mean())
    basis = (
        f"the scores of {counts.positive} positive and {counts.negative} negative validation {unit}, "
        f"and the {positive_fraction:.0%} of frames that are positive"
    )
    return fit_threshold(card, scores, validation_samples, positive_fraction), basis


def _compute_auc(card: ModelCard, logits: ValidationLogits, samples: Sequence[Sample]) -> float:
    """Compute the frame-level AUC of the score or, without a negative class, the mean one-vs-rest AUC."""
    if card.has_negative_class:
        scores = compute_frame_scores(card, logits, card.region_logit_offset)
        return float(roc_auc_score(get_positive_mask(samples, card), scores))
    class_indices = [card.classes.index(sample.row.label) for sample in samples]
    return float(roc_auc_score(class_indices, card.compute_probabilities(logits.mean_logits), multi_class="ovr"))


def _add_training_history(
    card: ModelCard, split: Split, config: TrainingConfig, step_count: int, progress: Progress
) -> ModelCard:
    """Return the card with the run's options, sample counts and learning curves."""
    training = structs.replace(
        card.training,
        recipe=config.options.recipe,
        pretrained=config.options.pretrained,
        started_from=config.initial_weights.sha256,
        seed=config.options.seed,
        steps=step_count,
        best_step=min(progress.snapshots, key=lambda snapshot: snapshot[1])[0] if step_count else 0,
        train=count_samples_by_class(split.train),
        validation=count_samples_by_class(split.validation),
        target_sensitivity=config.options.sensitivity,
        training_loss=_downsample_losses(progress.losses),
        validation_loss=tuple((step, round(loss, 4)) for step, loss in progress.snapshots),
    )
    return structs.replace(card, training=training)


def _downsample_losses(losses: list[float]) -> tuple[tuple[int, float], ...]:
    """Divide the steps into up to 100 windows, and return each window's last step and mean loss."""
    window_size = max(1, math.ceil(len(losses) / _MAX_LEARNING_CURVE_POINTS))
    windows = {start: losses[start : start + window_size] for start in range(0, len(losses), window_size)}
    return tuple((start + len(window), round(sum(window) / len(window), 4)) for start, window in windows.items())
