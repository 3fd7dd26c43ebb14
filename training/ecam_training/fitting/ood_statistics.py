"""Fitting of the feature statistics and the distance limit with which the runtime rejects unfamiliar frames."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from PIL import Image, ImageDraw
from sklearn.covariance import ledoit_wolf
from sklearn.model_selection import GroupKFold

from ecam.array_types import Float64Array, Pixels
from ecam.imaging.geometry import CropGeometry
from ecam.imaging.preprocessing import PreprocessedFrame
from ecam.model.model_card import ModelCard, OodStatistics
from ecam.postprocessing.out_of_distribution import (
    FeatureStatistics,
    compute_ood_distance,
    pool_texture_features,
    select_tissue_cells,
)
from ecam_training.data.dataset import Sample, subsample
from ecam_training.fitting.augment import Crop, apply_degradation_chain, jitter_color, narrow_tissue_mask
from ecam_training.fitting.calibration import get_positive_mask
from ecam_training.model.network import EcamNetwork, compute_texture_features

_MAX_FRAMES = 600
_MAX_REJECTED_FRACTION = 0.02
"""The fraction of held-out frames that may exceed the limit, both overall and among the positive frames."""
_MAX_FOLDS = 10
_MIN_DISTANCE_LIMIT = 1.4
"""A few near-duplicate frames underestimate the variation. The fitted frames themselves have a distance of about 1."""
_ORIGINAL_VIEW, _DEGRADED_VIEW, _RESTYLED_VIEW = range(3)  # the order of `_generate_views`


def fit_ood_statistics(network: EcamNetwork, card: ModelCard, samples: Sequence[Sample], seed: int) -> OodStatistics:
    """Fit the distribution of the texture features, and the distance above which a frame is unfamiliar.

    The distribution is fitted on the original frames and on restyled views, so that it includes the variation that
    training has shown the network. The limit must hold for new patients, so it is cross-validated: a tenth of the
    patients at a time, original and degraded, is measured against the statistics of the others. It is the distance
    that 98% of those frames, and 98% of the positive ones, stay below, and at least 1.4.

    Args:
        network: In evaluation mode, on any device.
        card: Provides the working height and the positive classes.
        samples: The training and validation samples, of which up to about 600 are used.
        seed: The run's seed.

    Returns:
        The card's `familiarity` section.
    """
    samples = subsample(samples, _MAX_FRAMES)
    rng = np.random.default_rng([seed, 2])
    features = np.array(  # (sample, view, channel)
        [
            [_compute_pooled_features(network, view) for view in _generate_views(sample, samples, card, rng)]
            for sample in samples
        ]
    )
    fit_features = features[:, [_ORIGINAL_VIEW, _RESTYLED_VIEW]]
    test_features = features[:, [_ORIGINAL_VIEW, _DEGRADED_VIEW]]

    patients, distances = [sample.group for sample in samples], np.empty(test_features.shape[:2])
    for fit_indices, test_indices in GroupKFold(min(_MAX_FOLDS, len(set(patients)))).split(features, groups=patients):
        fold_statistics = _fit_feature_statistics(np.concatenate(fit_features[fit_indices]))
        fold_distances = compute_ood_distance(np.concatenate(test_features[test_indices]), fold_statistics)
        distances[test_indices] = fold_distances.reshape(-1, 2)
    positive_distances = distances[get_positive_mask(samples, card)]
    quantiles = (np.quantile(subset, 1 - _MAX_REJECTED_FRACTION) for subset in (distances, positive_distances))
    limit = max(_MIN_DISTANCE_LIMIT, *quantiles)

    statistics = _fit_feature_statistics(np.concatenate(fit_features))
    mean, whitening = np.asarray(statistics.mean), np.asarray(statistics.whitening)
    return OodStatistics(round(float(limit), 3), _round_for_card(mean), tuple(map(_round_for_card, whitening)))


def _generate_views(
    sample: Sample, all_samples: Sequence[Sample], card: ModelCard, rng: np.random.Generator
) -> Iterator[PreprocessedFrame]:
    """Yield the original frame, a degraded view, and a restyled view that also has color jitter and possibly a seam."""
    frame = sample.preprocess(card.working_height)
    yield frame
    yield _degrade_frame(frame.pixels, frame.geometry, rng)
    pixels = frame.pixels
    if rng.random() < 0.5:
        pixels = _add_seam(pixels, all_samples[int(rng.integers(len(all_samples)))].read_pixels(), rng)
    yield _degrade_frame(jitter_color(Image.fromarray(pixels), rng, 2.0), frame.geometry, rng)


def _degrade_frame(pixels: Pixels, geometry: CropGeometry, rng: np.random.Generator) -> PreprocessedFrame:
    """Apply at least one degradation, and sometimes a narrower field of view."""
    tissue = narrow_tissue_mask(geometry.mask, rng) if rng.random() < 0.25 else geometry.mask
    view = Crop(apply_degradation_chain(pixels, rng, 0.15), tissue)
    return PreprocessedFrame(view.fill_background(), CropGeometry(geometry.region, geometry.size, tissue))


def _add_seam(pixels: Pixels, other_pixels: Pixels, rng: np.random.Generator) -> Pixels:
    """Paste a random triangle of another frame, to imitate the edges between the crops of a training mosaic."""
    image = Image.fromarray(pixels)
    triangle_mask = Image.new("L", image.size)
    ImageDraw.Draw(triangle_mask).polygon(rng.uniform(0, image.size, (3, 2)).ravel().tolist(), 255)
    return np.asarray(Image.composite(Image.fromarray(other_pixels).resize(image.size), image, triangle_mask))


@torch.inference_mode()
def _compute_pooled_features(network: EcamNetwork, frame: PreprocessedFrame) -> Float64Array:
    """Return a frame's (C,) texture features, pooled as the runtime pools them."""
    frames = torch.tensor(frame.pixels, device=network.mean.device)[None]
    # Only stride 8 is needed, but timm's feature extractors have no common way to stop early.
    texture = compute_texture_features(network.extract_features(frames), *frames.shape[1:3]).cpu().numpy()
    return np.asarray(pool_texture_features(texture, select_tissue_cells(frame.geometry))[0], np.float64)


def _fit_feature_statistics(features: Float64Array) -> FeatureStatistics:
    """Fit the mean and whitening matrix of (N, C) `features`, by the Ledoit-Wolf covariance after standardization."""
    mean, std = features.mean(0), features.std(0)
    std += 0.01 * std.mean() + 1e-6  # a channel may be constant
    covariance = ledoit_wolf((features - mean) / std)[0] + 0.01 * np.eye(len(mean))
    return FeatureStatistics(mean, np.linalg.inv(np.linalg.cholesky(covariance)) / std)


def _round_for_card(values: np.ndarray) -> tuple[float, ...]:
    """Round to five significant digits, which keeps the card's JSON small."""
    return tuple(float(f"{value:.5g}") for value in values)
