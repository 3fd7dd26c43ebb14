"""Regions: their detection, their effect on the score and label, and the overlay."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from matplotlib.path import Path as Polygon
from msgspec import structs

from ecam import Classifier, Field, Stream, read_image
from ecam.imaging.geometry import get_crop_geometry
from ecam.imaging.synthetic import compose_screen
from ecam.model.model_card import ModelCard
from ecam.model.onnx_io import read_onnx
from ecam.postprocessing.regions import LocalScoreMap
from ecam.postprocessing.scoring import compute_frame_score, get_sample_positions, subsample_maps
from ecam_export.onnx.runner import create_runner
from ecam_export.onnx.screen import FixedScreen, build_screen_model
from helpers.support import read_table, write_video
from lesions import create_patch_alpha, paste_patch

CARD = ModelCard(("a", "b", "c"), ("b", "c"), "ecam", "resnet18", 308, threshold=0.6, region_limit=0.9)
FULL_FRAME_GEOMETRY = get_crop_geometry(Field.rectangle(0, 0, 400, 308), (400, 308), 308)
PATCH_SLICES = np.s_[80:220, 180:320]


def score_patch(card, geometry, patch_index, patch_logit):
    """Score logit maps that favor class `a`, except that class `c` has `patch_logit` at `patch_index`."""
    maps = np.full((1, 2, *geometry.mask.shape), -4, np.float32)
    maps[0, 1][patch_index] = patch_logit
    return compute_frame_score(card, np.array([0, *geometry.masked_mean(maps)[0]]), subsample_maps(maps)[0], geometry)


def test_region_makes_frame_positive_when_its_peak_reaches_region_limit():
    limit_logit = np.log(9 - np.exp(-4))
    below_limit = score_patch(CARD, FULL_FRAME_GEOMETRY, PATCH_SLICES, limit_logit - 0.01)
    above_limit = score_patch(CARD, FULL_FRAME_GEOMETRY, PATCH_SLICES, limit_logit + 0.01)
    assert below_limit.score < CARD.threshold < above_limit.score < 0.61
    assert CARD.select_label(below_limit.probabilities, CARD.threshold) == "a"
    assert CARD.select_label(above_limit.probabilities, CARD.threshold) == "c"


def test_card_without_region_limit_scores_by_mean_only():
    assert score_patch(structs.replace(CARD, region_limit=None), FULL_FRAME_GEOMETRY, PATCH_SLICES, 9).score < 0.2


def test_logits_outside_field_do_not_raise_score():
    geometry = get_crop_geometry(Field.round(0, 0, 308, 308), (400, 308), 308)
    assert score_patch(CARD, geometry, ~geometry.mask, 50).score < 0.05


def test_patch_much_smaller_than_window_is_not_a_region():
    assert score_patch(CARD, FULL_FRAME_GEOMETRY, np.s_[100:112, 100:112], 20).local_scores.max() < CARD.threshold


@given(arrays(float, (6, 8), elements=st.sampled_from([0.1, 0.45, 0.55, 0.7, 0.9])))
def test_region_outlines_enclose_every_window_above_threshold_in_frame_coordinates(scores):
    geometry = get_crop_geometry(Field.rectangle(40, 10, 256, 192), (320, 240), 96)
    regions = LocalScoreMap(scores, np.ones((6, 8), bool), geometry.region, geometry.size).find_regions(0.5)
    positive_mask = scores > 0.5
    centers = np.array([(40 + 2 * x, 10 + 2 * y) for y in get_sample_positions(96) for x in get_sample_positions(128)])
    region_masks = [Polygon(region.outline).contains_points(centers).reshape(6, 8) for region in regions]
    assert sum(region.share for region in regions) == pytest.approx(positive_mask.mean())
    assert np.array_equal(sum(region_masks, np.zeros((6, 8))).astype(bool) & positive_mask, positive_mask)
    assert [region.peak for region in regions] == sorted((region.peak for region in regions), reverse=True)
    for region, region_mask in zip(regions, region_masks, strict=True):
        assert region.peak in scores[region_mask]
        assert region.share <= region_mask.mean() + 1e-9
        assert all(40 <= x <= 296 and 10 <= y <= 202 for x, y in region.outline)


@pytest.fixture(scope="module")
def base_prediction(classifier, frame):
    return classifier.predict(frame)


@given(st.floats(0.05, 0.95), st.floats(0, 1), st.floats(0, 1))
def test_overlay_opacity_is_consistent_with_label(base_prediction, frame, threshold, score, pixel_score):
    heatmap = np.full_like(base_prediction.heatmap, pixel_score)
    prediction = dataclasses.replace(base_prediction, threshold=threshold, score=score, heatmap=heatmap)
    max_difference = np.abs(prediction.overlay(frame).astype(int) - frame).max()
    if pixel_score < threshold - 1 / 255:
        assert max_difference == 0
    elif score < threshold:
        assert max_difference <= 16
    elif pixel_score >= threshold:
        assert max_difference > 25


@pytest.fixture(scope="module")
def low_threshold_classifier(model):
    """At its own threshold the reference model misses most small patches, as benchmarks/lesions.py measures."""
    with Classifier(model, backend="onnxruntime", device="cpu", threshold=0.4) as classifier:
        yield classifier


@pytest.fixture(scope="module")
def benign_frame(data_directory):
    return read_image(min((data_directory / "ce-nbi").glob("*/P096/*")))


@pytest.fixture(scope="module")
def small_lesion_frame(data_directory, benign_frame, low_threshold_classifier):
    """The benign frame with a malignant patch that is too small to make the mean positive."""
    malignant_frame = read_image(min((data_directory / "ce-nbi").glob("*/P092/*")))
    alpha = create_patch_alpha(0.2 * 391 * 308, 0.2, 12)
    pixels = paste_patch(benign_frame, malignant_frame, alpha, np.random.default_rng(1))
    assert low_threshold_classifier.card.score(low_threshold_classifier.predict(pixels).logits) < 0.3
    return pixels


def test_small_lesion_is_labeled_positive_and_outlined(low_threshold_classifier, benign_frame, small_lesion_frame):
    assert low_threshold_classifier.predict(benign_frame).label == "benign"
    prediction = low_threshold_classifier.predict(small_lesion_frame, heatmap=False)
    assert prediction.label == "malignant"
    assert prediction.regions[0].peak == prediction.peak > prediction.score
    assert sum(region.share for region in prediction.regions) == pytest.approx(prediction.area)
    x, y = np.mean(prediction.regions[0].outline, 0).astype(int)
    assert (small_lesion_frame != benign_frame)[y, x].any()


def test_small_lesion_raises_alert(low_threshold_classifier, small_lesion_frame):
    stream = Stream(low_threshold_classifier)
    assert [stream.push(small_lesion_frame, frame_index / 10).alert for frame_index in range(10)][-1]


def test_screen_model_and_csv_include_region_score(
    run_cli, model, low_threshold_classifier, small_lesion_frame, tmp_path
):
    screen, field = compose_screen(small_lesion_frame, (960, 540)), Field.octagon(255, 0, 686, 540, 0.1)
    prediction = low_threshold_classifier.predict(screen, field=field)
    assert prediction.score > low_threshold_classifier.card.score(prediction.logits) + 0.05

    screen_model, _ = build_screen_model(*read_onnx(model), FixedScreen((960, 540), field))
    assert create_runner(screen_model)(screen[None])["score"] == pytest.approx([prediction.score], abs=1e-5)

    video_path = write_video(tmp_path / "video.mp4", [screen] * 2)
    assert run_cli("predict", model, video_path, "--csv", tmp_path / "scores.csv", "--threshold", 0.4)[0] == 0
    row = read_table(tmp_path / "scores.csv")[0]
    assert row["label"] == "malignant"
    assert float(row["peak"]) == pytest.approx(prediction.peak, abs=0.05)
    assert float(row["area"]) == pytest.approx(prediction.area, abs=0.05)
