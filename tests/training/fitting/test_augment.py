"""Random crops and their augmented views."""

import numpy as np

from ecam.imaging.geometry import CropGeometry
from ecam.imaging.preprocessing import PreprocessedFrame
from ecam_training.fitting.augment import Crop, create_augmented_view, sample_augmented_crop

SEEDS = range(40)


def sample_crops(pixels, *, side_length, max_log_zoom, candidate_count):
    """Sample one crop per seed from a 458x308 frame, without color jitter."""
    frame = PreprocessedFrame(pixels, CropGeometry(None, (458, 308), None))
    return [
        sample_augmented_crop(frame, side_length, np.random.default_rng(seed), 0, max_log_zoom, candidate_count)
        for seed in SEEDS
    ]


def test_some_crops_are_masked_and_none_has_a_black_border(frame):
    crops = sample_crops(frame, side_length=160, max_log_zoom=0.3, candidate_count=1)
    assert 5 < sum(not crop.tissue.all() for crop in crops) < 35
    assert min(crop.fill_background()[..., 0].min() for crop in crops) > 15


def test_more_crop_candidates_find_the_detailed_part_of_a_frame(frame):
    pixels = np.full_like(frame, 150)
    pixels[:, 300:] = frame[:, 300:]

    def count_detailed_crops(candidate_count):
        crops = sample_crops(pixels, side_length=96, max_log_zoom=0, candidate_count=candidate_count)
        return sum(np.ptp(crop.pixels) > 20 for crop in crops)

    assert count_detailed_crops(1) < 28 < count_detailed_crops(4)


def test_augmented_view_is_aligned_with_its_crop_and_always_degraded(frame):
    crop = Crop(frame[100:196, 200:296].copy(), np.ones((96, 96), bool))
    views = [create_augmented_view(crop, np.random.default_rng(seed), 0.3) for seed in SEEDS]
    assert all(0 < np.abs(view.pixels.astype(int) - crop.pixels).mean() < 14 for view in views)
    assert 3 < sum(not view.tissue.all() for view in views) < 25
