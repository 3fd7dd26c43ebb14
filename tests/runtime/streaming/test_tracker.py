"""Tracking of the field of view and its overlays through a video."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

from ecam import Box, Field, read_frames
from ecam.imaging.field_detection.detector import detect_frame_field
from ecam.imaging.frame import Frame
from ecam.imaging.synthetic import vessel_frame
from ecam.streaming.tracker import FieldTracker

SCREEN_BOX = Box(0, 0, 960, 540)


def render_screen_mask(field):
    return field.render_mask(SCREEN_BOX, SCREEN_BOX.width, SCREEN_BOX.height)


def create_cluttered_screen(tissue, field):
    """Return a screen with `tissue` inside `field`, and with text and an inset on the border."""
    image = Image.fromarray(tissue * render_screen_mask(field)[..., None])
    ImageDraw.Draw(image).text((5, 40), "ID 123\nSURNAME\n1/1/2000", "white", font_size=22)
    ImageDraw.Draw(image).rectangle((10, 400, 130, 500), (200, 120, 110))
    return np.asarray(image)


def test_outline_ignores_shadows_and_flashes_but_follows_persistent_change():
    tissue = vessel_frame(3, 960, 540)[0]
    large_field_screen = create_cluttered_screen(tissue, Field.octagon(250, 20, 600, 500))
    small_field_screen = create_cluttered_screen(tissue, Field.octagon(400, 100, 400, 350))
    tracker = FieldTracker()
    initial_field = tracker.update(Frame(large_field_screen), 0)
    for frame_index in range(1, 100):
        if frame_index in (50, 51):  # a flash that fills the screen
            screen = tissue
        elif 60 < frame_index < 70:  # black frames
            screen = np.zeros_like(tissue)
        else:  # a moving shadow
            screen = large_field_screen.copy()
            screen[:, : 300 + 5 * (frame_index % 40)] = 0
        assert tracker.update(Frame(screen), frame_index / 25) == initial_field
    for screen, start_s in ((small_field_screen, 4), (large_field_screen, 7)):
        fields = [tracker.update(Frame(screen), start_s + frame_index / 25) for frame_index in range(70)]
        assert fields[0] != fields[-1] == detect_frame_field(Frame(screen))


def test_static_logo_is_excluded_after_delay_and_banner_immediately():
    wide_tissue, field_mask = vessel_frame(3, 1500, 540)[0], render_screen_mask(Field.octagon(320, 20, 620, 500))
    logo, banner = Box(700, 300, 40, 40), Box(400, 100, 300, 44)
    tracker, tracked_masks = FieldTracker(), []
    for frame_index in range(90):
        x_offset, brightness = 5 * frame_index, 0.75 + 0.25 * np.sin(frame_index / 2)
        screen = wide_tissue[:, x_offset : x_offset + 960] * field_mask[..., None]
        image = Image.fromarray((screen * brightness).astype(np.uint8))
        ImageDraw.Draw(image).ellipse(logo.corners[::2], (240, 220, 0))
        if 50 <= frame_index < 55:
            ImageDraw.Draw(image).rectangle(banner.corners[::2], (0, 0, 170))
        tracked_masks.append(render_screen_mask(tracker.update(Frame(np.asarray(image)), frame_index / 9)))
    assert tracked_masks[0][logo.slices].all()
    assert not any(mask[logo.slices].any() for mask in tracked_masks[40:])
    assert [tracked_masks[index][banner.slices].mean().round(2) for index in (49, 50, 60, 80)] == [1, 0, 0, 1]
    assert tracked_masks[-1][field_mask].mean() > 0.95


@pytest.mark.slow
def test_outline_of_real_video_rarely_changes(data_directory):
    tracker = FieldTracker()
    frames = read_frames(data_directory / "video/colonoscopy.mp4")
    fields = [tracker.update(Frame(frame.pixels), frame.time_s) for frame in frames]
    assert len(fields) == 1809  # one of the 1810 packets has the discard flag
    assert len({field.outline for field in fields if field}) <= 4
    assert fields[-1].get_bounding_box(420, 288) == pytest.approx((28, 10, 366, 270), abs=8)
