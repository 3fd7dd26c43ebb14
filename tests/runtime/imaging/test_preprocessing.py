"""Cropping to the field and filling outside the tissue, observed through a classifier."""

import numpy as np
import pytest
from msgspec import structs

from ecam import Classifier, Field
from ecam.imaging.synthetic import compose_screen
from ecam.render.redaction import redact_outside_field
from ecam_export import REFERENCE_WEIGHTS
from helpers.support import import_with_torch


def test_text_outside_field_does_not_affect_score_and_is_redacted(classifier, frame):
    screen = compose_screen(frame, corner=0.2)
    screen_without_text = screen.copy()
    screen_without_text[:, :250] = 0
    assert (screen_without_text != screen).any()
    prediction = classifier.predict(screen)
    assert prediction.score == classifier.predict(screen_without_text).score
    assert not redact_outside_field(screen, prediction.field)[:, :250].any()


def test_excluded_box_does_not_affect_score_and_is_redacted(classifier, frame):
    field = Field.rectangle(0, 0, 458, 308).exclude_boxes([(20, 30, 100, 40)])
    modified_frame = frame.copy()
    modified_frame[30:70, 20:120] = 255
    assert classifier.predict(modified_frame, field=field).score == classifier.predict(frame, field=field).score
    assert not redact_outside_field(modified_frame, field)[30:70, 20:120].any()


@pytest.fixture(scope="module")
def darkness_classifier(tmp_path_factory):
    """A classifier whose heatmap is high exactly where the frame is dark.

    A trained model also responds to a spot's surroundings, so the position of its peak would not be known.
    """
    torch, weights = map(import_with_torch, ("torch", "ecam_training.model.weights"))
    network, card = weights.load_model(REFERENCE_WEIGHTS)
    with torch.no_grad():
        stem, batch_norm, head = network.backbone.conv_stem, network.backbone.bn1, network.scales[0].classify
        for parameter in (stem.weight, head.weight, head.bias, network.fuse.weight):
            parameter.zero_()
        batch_norm.reset_parameters()
        stem.weight[0, 0, 1, 1] = -1
        head.weight[1, 0], head.bias[1] = 20, -10
        network.fuse.weight[1, 1] = 1
    path = tmp_path_factory.mktemp("darkness") / "model.safetensors"
    weights.save_model(network, structs.replace(card, familiarity=None, threshold=1e-3, region_limit=None), path)
    with Classifier(path, device="cpu") as classifier:
        yield classifier


@pytest.mark.slow
@pytest.mark.parametrize(
    ("x_fraction", "y_fraction"), [(0.5, 0.5), (0.15, 0.15), (0.85, 0.15), (0.15, 0.85), (0.85, 0.85)]
)
def test_overlay_peak_is_at_screen_position_of_dark_spot(darkness_classifier, frame, x_fraction, y_fraction):
    screen = compose_screen(frame, corner=0.1)
    region = darkness_classifier.predict(screen).region
    spot_x, spot_y = region.x + x_fraction * region.width, y_fraction * 1080
    spot_mask = np.hypot(np.arange(1920) - spot_x, np.arange(1080)[:, None] - spot_y) < 35
    prediction = darkness_classifier.predict(np.where(spot_mask[..., None], screen // 4, screen))
    overlay_green = prediction.overlay(np.zeros_like(screen))[..., 1]
    peak_ys, peak_xs = np.nonzero(overlay_green > 0.9 * overlay_green.max())
    assert np.hypot(peak_xs.mean() - spot_x, peak_ys.mean() - spot_y) < 7  # one cell of the finest logit map at 1080p
