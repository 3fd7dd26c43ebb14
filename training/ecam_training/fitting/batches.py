"""Sampling of training batches. A batch depends only on the seed and the step, so a resumed run is reproducible."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from ecam.array_types import Float64Array, Mask, Pixels
from ecam.imaging.geometry import compute_working_size
from ecam.model.model_card import ModelCard
from ecam_training.data.dataset import Sample
from ecam_training.fitting.augment import Crop, create_augmented_view, degrade_crop, sample_augmented_crop
from ecam_training.fitting.recipes import Recipe
from ecam_training.model.network import STRIDES

_Example = tuple[Pixels, Mask, int]
"""One element of a `Batch`: the pixels, the tissue mask and the class index."""


def compute_sample_weights(samples: Sequence[Sample]) -> Float64Array:
    """Weight all classes equally and, within a class, each patient by the square root of their frame count.

    A patient's frames are near duplicates: 30 frames carry more information than 3, but not 10 times as much.

    Args:
        samples: N samples.

    Returns:
        Shape (N,), with a sum of 1.
    """
    frame_counts = Counter((sample.row.label, sample.group) for sample in samples)
    weights = np.array([frame_counts[sample.row.label, sample.group] ** -0.5 for sample in samples])
    _, class_indices = np.unique([sample.row.label for sample in samples], return_inverse=True)
    weights /= np.bincount(class_indices, weights)[class_indices]
    return np.asarray(weights / weights.sum())


class Batch(NamedTuple):
    """One process's input for one step. The last V elements are the augmented views of the first V.

    Attributes:
        frames: Shape (N, H, W, 3): uint8 RGB, filled outside the tissue.
        tissue: Shape (N, H, W): True inside the field of view.
        labels: Shape (N,): class indices.
    """

    frames: Tensor
    tissue: Tensor
    labels: Tensor


class BatchDataset(Dataset[Batch]):
    """A dataset in which the item at index `step` is one process's part of that step's batch.

    Args:
        samples: The training samples.
        card: Provides the classes and the working height.
        recipe: Provides the batch size and the augmentation.
        seed: The run's seed.
        rank: This process's index.
        process_count: The number of processes. Each one's part of the batch is rounded up to whole mosaics.

    Attributes:
        augmented_view_count: The V of `Batch`: the number of crops that are repeated as an augmented view.
    """

    def __init__(
        self, samples: Sequence[Sample], card: ModelCard, recipe: Recipe, seed: int, rank: int, process_count: int
    ) -> None:
        self._samples, self._card, self._recipe, self._seed = samples, card, recipe, seed
        crops_per_mosaic = recipe.tiles_per_side**2
        local_batch_size = math.ceil(recipe.batch_size / process_count / crops_per_mosaic) * crops_per_mosaic
        self._global_batch_size = local_batch_size * process_count
        self._local_indices = range(rank * local_batch_size, (rank + 1) * local_batch_size)
        self.augmented_view_count = (
            math.ceil(recipe.augmented_view_fraction * local_batch_size / crops_per_mosaic) * crops_per_mosaic
        )
        weights, labels = compute_sample_weights(samples), np.array([sample.row.label for sample in samples])
        self._cumulative_weights_by_class = [np.cumsum(weights * (labels == name)) for name in card.classes]
        self._crop_size = min(recipe.crop_size or 0, _compute_max_crop_size(samples, card.working_height))

    def __getitem__(self, step: int) -> Batch:
        # An example's number counts through the whole run, and seeds that example.
        first_number = step * self._global_batch_size
        if self._recipe.crop_size is None:
            examples = [self._load_whole_frame(first_number + index) for index in self._local_indices]
        else:
            # Classes are assigned round-robin and then shuffled, so that no position in a mosaic predicts the class.
            permutation = np.random.default_rng([self._seed, step, 1]).permutation(self._global_batch_size)
            class_indices = (first_number + permutation) % len(self._card.classes)
            examples = self._sample_crops({first_number + index: class_indices[index] for index in self._local_indices})
        return Batch(*(torch.from_numpy(np.stack(column)) for column in zip(*examples, strict=True)))

    def _load_whole_frame(self, example_number: int) -> _Example:
        """Load an unaugmented frame. Every epoch visits each frame once, in a new random order."""
        epoch, index = divmod(example_number, len(self._samples))
        sample = self._samples[np.random.default_rng([self._seed, epoch]).permutation(len(self._samples))[index]]
        frame = sample.preprocess(self._card.working_height)
        return frame.pixels, frame.geometry.mask, self._card.classes.index(sample.row.label)

    def _sample_crops(self, class_by_example_number: dict[int, int]) -> list[_Example]:
        """Sample one crop per entry, followed by the augmented views of the first crops."""
        recipe = self._recipe
        crops: list[tuple[Crop, int]] = []
        augmented_views: list[tuple[Crop, int]] = []
        for example_number, class_index in class_by_example_number.items():
            rng = np.random.default_rng([self._seed, example_number])
            frame = self._draw_sample(class_index, rng).preprocess(self._card.working_height)
            candidate_count = recipe.crop_candidate_count if self._card.positive_mask[class_index] else 1
            crop = sample_augmented_crop(
                frame, self._crop_size, rng, recipe.color_jitter_strength, recipe.max_log_zoom, candidate_count
            )
            if len(augmented_views) < self.augmented_view_count:
                augmented_views.append((create_augmented_view(crop, rng, recipe.degradation_probability), class_index))
            else:
                crop = degrade_crop(crop, rng, recipe.degradation_probability)
            crops.append((crop, class_index))
        return [(crop.fill_background(), crop.tissue, class_index) for crop, class_index in (*crops, *augmented_views)]

    def _draw_sample(self, class_index: int, rng: np.random.Generator) -> Sample:
        """Draw a sample of one class, with the probabilities of `compute_sample_weights`."""
        cumulative_weights = self._cumulative_weights_by_class[class_index]
        index = np.searchsorted(cumulative_weights, rng.random() * cumulative_weights[-1], side="right")
        return self._samples[int(index)]


def _compute_max_crop_size(samples: Sequence[Sample], working_height: int | None) -> int:
    """Return the median shorter side of the preprocessed frames, rounded to a multiple of the largest stride."""
    side_lengths = (
        min(compute_working_size(sample.field.get_bounding_box(*sample.size), working_height))
        for sample in samples
        if sample.field
    )
    return STRIDES[-1] * max(1, round(statistics.median(side_lengths) / STRIDES[-1]))
