"""The training loss: equations 1 and 2 of the paper, and the terms that the default recipe adds to them."""

from torch import Tensor, nn
from torch.nn import functional

from ecam_training.fitting.recipes import Recipe
from ecam_training.model.network import EcamNetwork


def compute_deep_supervision_loss(logits: Tensor, labels: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """Compute the paper's loss, averaged over the batch.

        L_s = -sum_k g_nk * log(p_nks)         (equation 1)
        L   = (L_F + sum_s L_s) / (S + 1)      (equation 2)

    g_nk is 1 if frame n has class k, and p_nks is the softmax of scale s's logits. L_F is equation 1 for the fused
    logits. Equation 2 is therefore the mean of S + 1 cross-entropies, which one call computes. In the CAM baseline,
    the fused logits equal those of the only scale, so L is a single cross-entropy.

    Args:
        logits: Shape (N, S + 1, K), from `EcamNetwork.forward`.
        labels: Shape (N,): class indices.
        label_smoothing: From 0, as in the paper, to 1.

    Returns:
        L, as a scalar.
    """
    targets = labels[:, None].expand(-1, logits.shape[1])
    return functional.cross_entropy(logits.transpose(1, 2), targets, label_smoothing=label_smoothing)


def build_mosaics(frames: Tensor, tiles_per_side: int) -> Tensor:
    """Tile each T^2 consecutive frames into one image, in row-major order.

    Args:
        frames: Shape (N, H, W, ...). For T > 1, H and W must be multiples of 32, so that cells align with the tiles.
        tiles_per_side: T.

    Returns:
        Shape (N / T^2, T * H, T * W, ...).
    """
    grid = frames.reshape(-1, tiles_per_side, tiles_per_side, *frames.shape[1:])
    return grid.transpose(2, 3).flatten(3, 4).flatten(1, 2)


class Objective(nn.Module):
    """The loss of one batch. It is a module, so that `DistributedDataParallel` can synchronize its gradients.

        loss = (1 - fused_loss_weight) * L + fused_loss_weight * L_F
             + logit_l2_weight          * (mean square of the low-resolution logits)
             + consistency_weight       * (mean squared difference of those between a crop and its augmented view)
             + fused_consistency_weight * (the same difference of the pooled, fused logits)

    The weights are attributes of `Recipe`, which gives the reason for each term. In the paper's recipe all four are 0,
    which leaves L, equation 2.

    Args:
        network: The network to train.
        recipe: Provides the weights, the label smoothing and the mosaic size.
        augmented_view_count: The number of elements at the end of a batch that are augmented views of its first ones.

    Attributes:
        network: The same.
    """

    def __init__(self, network: EcamNetwork, recipe: Recipe, augmented_view_count: int) -> None:
        super().__init__()
        self.network, self._recipe, self._view_count = network, recipe, augmented_view_count

    def forward(self, frames: Tensor, tissue: Tensor, labels: Tensor) -> Tensor:
        """Compute the scalar loss from the `frames`, `tissue` and `labels` of a `Batch`."""
        recipe = self._recipe
        scale_logits = self.network.compute_scale_logits(build_mosaics(frames, recipe.tiles_per_side))
        logits = self.network.pool_logits(scale_logits, tissue, recipe.tiles_per_side)

        loss = (1 - recipe.fused_loss_weight) * compute_deep_supervision_loss(logits, labels, recipe.label_smoothing)
        fused_loss = compute_deep_supervision_loss(logits[:, -1:], labels, recipe.label_smoothing)
        loss = loss + recipe.fused_loss_weight * fused_loss

        # Softmax ignores an offset that is common to all classes, so the remaining terms use centered logits.
        scale_count, view_mosaic_count = len(scale_logits), self._view_count // recipe.tiles_per_side**2
        view_tissue = build_mosaics(tissue, recipe.tiles_per_side)[-view_mosaic_count:].float()
        for maps in scale_logits:
            centered_maps = (maps - maps.mean(1, keepdim=True)).float()
            loss = loss + recipe.logit_l2_weight / scale_count * centered_maps.square().mean()
            if view_mosaic_count:
                cell_weights = functional.adaptive_avg_pool2d(view_tissue, (maps.shape[2], maps.shape[3]))
                errors = (centered_maps[:view_mosaic_count] - centered_maps[-view_mosaic_count:]).square().mean(1)
                error_sum = (errors * cell_weights).sum()
                loss = loss + recipe.consistency_weight / scale_count * error_sum / cell_weights.sum()
        if view_mosaic_count:
            fused_logits = logits[:, -1] - logits[:, -1].mean(1, keepdim=True)
            differences = fused_logits[: self._view_count] - fused_logits[-self._view_count :]
            loss = loss + recipe.fused_consistency_weight * differences.square().mean()
        return loss
