"""Training hyperparameters, and the reason for each default.

The defaults were selected on validation patients of CE-NBI and CVC-ClinicDB; see docs/benchmarks.md.
"""

import math
from collections.abc import Mapping

from msgspec import Struct, field, structs


class Recipe(Struct, frozen=True, kw_only=True):
    """A set of training hyperparameters. Each `name=` is the attribute's key in `run.json`, which must not change."""

    optimizer: str = field(default="adamw", name="optimiser")
    """Either "adamw" or "sgd"."""
    learning_rate: float = field(default=2e-4, name="rate")
    """The backbone's peak learning rate. A high rate destroys the pretrained features, and the heatmaps with them."""
    head_learning_rate: float = field(default=1e-3, name="head_rate")
    """The peak learning rate of each scale's 1x1 convolution."""
    fusion_learning_rate: float = field(default=2e-4, name="fusion_rate")
    """The peak learning rate of the convolution that fuses the scales."""
    use_cosine_schedule: bool = field(default=True, name="decay")
    """True for a linear warm-up followed by cosine decay, False for constant learning rates."""

    batch_size: int = field(default=24, name="batch")
    """The number of crops or frames per step, over all processes and without the augmented views."""
    crop_size: int | None = field(default=128, name="crop")
    """The side length of the augmented crops, in pixels. None trains on whole frames, unaugmented and unbalanced.

    Classifying small crops keeps the heatmap's response on the tissue that causes it.
    """
    tiles_per_side: int = field(default=2, name="tiles")
    """The backbone receives mosaics of this many crops per side, and each crop is scored on its own part of the maps.

    In a mosaic, the maps learn from more than the image borders of a small crop.
    """
    crop_candidate_count: int = field(default=4, name="tries")
    """A positive crop is the most detailed of this many random positions. A negative crop has a random position.

    Much of a positive frame is featureless tissue. Without this selection, the network learns such tissue as evidence,
    the heatmap highlights it, and small lesions are missed.
    """

    epoch_count: float = field(default=8, name="passes")
    """The number of crops or frames drawn per training frame, unless a step limit applies."""
    min_step_count: int = field(default=300, name="fewest_steps")
    max_step_count: int | None = field(default=10_000, name="most_steps")
    snapshot_interval: int | None = field(default=None, name="snapshot_every")
    """The number of steps between validations. None validates four times, in the second half of the run."""

    frozen_scale_count: int = field(default=3, name="frozen_scales")
    """The backbone is frozen up to a stride of 2 to this power, to preserve its pretrained features. 0 freezes none."""
    update_batch_statistics: bool = field(default=True, name="batch_statistics")
    """Whether the batch norms that are not frozen run in training mode."""
    averaging_fraction: float = field(default=0.25, name="averaging")
    """The window of the moving average of the weights and batch statistics, as a fraction of the steps so far.

    A few validation patients cannot select among noisy snapshots, so the noise is averaged out. 0 disables averaging.
    """

    label_smoothing: float = field(default=0.1, name="smoothing")
    fused_loss_weight: float = field(default=0.7, name="fused_share")
    """The weight of the fused output's own cross-entropy. The paper's equation 2 has 1 minus this weight.

    The frozen scales cannot learn to classify correctly alone, so they must not dominate the loss.
    """
    logit_l2_weight: float = field(default=0.08, name="calm")
    """The weight of an L2 penalty on the low-resolution logit maps.

    A loss on the maps' means does not penalize large logits of opposite signs, which appear as noise in the heatmap.
    """
    consistency_weight: float = field(default=0.3, name="steady")
    """The weight of the squared difference between the low-resolution logit maps of a crop and its augmented view.

    Without the consistency losses, a compressed or rescaled frame scores as healthier than the original.
    """
    fused_consistency_weight: float = field(default=3.0, name="steady_score")
    """The weight of the same difference in the pooled, fused logits."""

    augmented_view_fraction: float = field(default=0.66, name="twins")
    """The fraction of crops, rounded up to whole mosaics, that appear twice: undegraded, and as an augmented view.

    The other crops appear once, randomly degraded.
    """
    degradation_probability: float = field(default=0.3, name="degrade")
    """The probability of each of three degradations: a change of focus or resolution, noise, and compression.

    Cancers are often filmed in dim light, so sensor noise would become a shortcut feature, which a codec removes.
    """
    color_jitter_strength: float = field(default=2.0, name="colour")
    """See `jitter_color`. Without strong jitter the network learns each patient's lighting. It mattered most for F1."""
    max_log_zoom: float = field(default=0.35, name="zoom")
    """The limit of the natural logarithm of a crop's random zoom factor, in both directions."""

    use_head_refit: bool = field(default=True, name="refit")
    """Whether the two deepest heads are refitted on whole frames after training; see `ecam_training.fitting.refit`."""
    use_calibration: bool = field(default=True, name="calibrate")
    """Whether the calibration and the threshold are fitted. Otherwise the logits stay raw, with a threshold of 0.5."""
    use_regions: bool = field(default=True, name="regions")
    """Whether a region limit is fitted, so that one high-scoring region can make a frame positive."""

    def compute_step_count(self, frame_count: int) -> int:
        """Return the number of training steps for a training set of `frame_count` frames."""
        step_count = max(self.min_step_count, math.ceil(self.epoch_count * frame_count / self.batch_size))
        return min(step_count, self.max_step_count or step_count)

    def get_snapshot_steps(self, step_count: int) -> set[int]:
        """Return the steps after which a run of `step_count` steps is validated. They include the last step."""
        if self.snapshot_interval:
            return {*range(self.snapshot_interval, step_count, self.snapshot_interval), step_count}
        return {math.ceil(step_count * sixths / 6) for sixths in (3, 4, 5, 6)}

    def with_stored_values(self, stored_values: Mapping[str, object]) -> "Recipe":
        """Return a copy with the values from a `run.json`.

        `msgspec.convert` is not used, because it would turn a stored 8 into 8.0 and so change the file on a resume.

        Args:
            stored_values: New values by their keys in `run.json`, as `msgspec.to_builtins` writes them.

        Returns:
            The recipe. An attribute without a stored value is unchanged.

        Raises:
            KeyError: If a key is unknown.
        """
        attribute_names = {info.encode_name: info.name for info in structs.fields(self)}
        return structs.replace(self, **{attribute_names[key]: value for key, value in stored_values.items()})


RECIPES = {
    "default": Recipe(),
    # Section 2.3 of the paper.
    "paper": Recipe(
        optimizer="sgd",
        learning_rate=1e-6,
        head_learning_rate=1e-6,
        fusion_learning_rate=1e-6,
        use_cosine_schedule=False,
        batch_size=1,
        crop_size=None,
        tiles_per_side=1,
        epoch_count=4,
        min_step_count=1,
        max_step_count=None,
        snapshot_interval=200,
        frozen_scale_count=0,
        update_batch_statistics=False,
        averaging_fraction=0,
        label_smoothing=0,
        fused_loss_weight=0,
        logit_l2_weight=0,
        consistency_weight=0,
        fused_consistency_weight=0,
        augmented_view_fraction=0,
        degradation_probability=0,
        use_head_refit=False,
        use_calibration=False,
        use_regions=False,
    ),
}
"""The recipes by their value of `--recipe`."""
