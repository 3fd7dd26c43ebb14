"""Field detection in single frames, on screens with borders, insets, banners, text and forms."""

import io

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from ecam import Box, Field, Stream, read_image
from ecam.apps.annotation import annotate_frame
from ecam.imaging.field_detection.detector import detect_frame_field
from ecam.imaging.frame import Frame
from ecam.imaging.synthetic import compose_screen, vessel_frame

SCREEN_BOX = Box(0, 0, 960, 540)
OCTAGON_MASK = Field.octagon(320, 20, 620, 500).render_mask(SCREEN_BOX, 960, 540)
OCTAGON_TISSUE = vessel_frame(3, 1500, 540)[0][:, :960]
FULL_SCREEN_TISSUE = vessel_frame(3, 960, 540)[0]
INSET_TISSUE = vessel_frame(4, 960, 540)[0] // 3 * 2
PATIENT_TEXT = "SURNAME, Given 01/01/2000\nID 0000417"

# For each kind of real screen: the field's bounding box, and the overlay that must be excluded, if any.
REAL_SCREEN_LAYOUTS = {
    "inset": (Box(551, 0, 1350, 1080), Box(0, 686, 549, 394)),
    "two-tone-border": (Box(670, 0, 1245, 1080), None),
    "banner": (Box(45, 13, 630, 552), Box(54, 364, 380, 40)),
    "narrow": (Box(718, 16, 1019, 1046), None),
    "plain": (Box(605, 14, 1245, 1051), None),
}


def create_octagon_screen(border_color=0):
    """Return a screen with tissue inside `OCTAGON_MASK`, and nothing else."""
    return np.where(OCTAGON_MASK[..., None], OCTAGON_TISSUE, np.uint8(border_color))


def create_cluttered_screen(field_mask, border_color=0):
    """Return a screen with tissue inside `field_mask`, and with text and an inset on the border."""
    image = Image.fromarray(np.where(field_mask[..., None], FULL_SCREEN_TISSUE, np.uint8(border_color)))
    ImageDraw.Draw(image).text((5, 40), "ID 123\nSURNAME\n1/1/2000", "white", font_size=22)
    ImageDraw.Draw(image).rectangle((10, 400, 130, 500), (200, 120, 110))
    return np.array(image)


def draw_patient_text(pixels, position, color="white", font_size=20):
    """Return a copy of `pixels` with `PATIENT_TEXT` drawn on it, and the mask of the text."""
    image, text_alpha = Image.fromarray(pixels), Image.new("L", pixels.shape[1::-1])
    ImageDraw.Draw(text_alpha).text(position, PATIENT_TEXT, 255, font_size=font_size)
    image.paste(color, mask=text_alpha)
    return np.array(image), np.asarray(text_alpha) > 0


def apply_jpeg_compression(pixels):
    Image.fromarray(pixels).save(encoded := io.BytesIO(), "jpeg", quality=85)
    return np.asarray(Image.open(encoded))


def detect_field_mask(pixels):
    height, width = pixels.shape[:2]
    return detect_frame_field(Frame(pixels)).render_mask(Box(0, 0, width, height), width, height)


def detect_bounding_box(pixels):
    frame = Frame(pixels)
    return detect_frame_field(frame).get_bounding_box(*frame.size)


def render_redacted_overlay(classifier, pixels):
    """Return the image that `ecam predict --overlay` would save."""
    return annotate_frame(pixels, Stream(classifier).push(pixels, 0), redact=True)


@given(
    st.sampled_from([Field.rectangle, Field.round, Field.octagon]),
    st.integers(170, 300),
    st.integers(0, 60),
    st.integers(380, 650),
    st.integers(350, 480),
    st.sampled_from([0, 16, (20, 30, 90)]),
)
def test_field_of_any_shape_is_detected_beside_text_and_inset(create_field, x, y, width, height, border_color):
    expected = create_field(x, y, width, height).render_mask(SCREEN_BOX, 960, 540)
    detected = detect_field_mask(create_cluttered_screen(expected, border_color))
    assert detected[expected].mean() > 0.96
    assert (detected & ~expected).sum() < 0.005 * expected.sum()


def test_field_of_borderless_frame_is_whole_frame(frame):
    assert detect_frame_field(Frame(frame)) == Field.rectangle(0, 0, 458, 308)


def test_black_lumen_that_touches_border_stays_in_field():
    screen = create_cluttered_screen(Field.octagon(250, 20, 600, 500).render_mask(SCREEN_BOX, 960, 540))
    screen[Field.round(450, 150, 460, 250).render_mask(SCREEN_BOX, 960, 540)] = 0
    assert detect_field_mask(screen)[160:390, 460:820].all()


@settings(max_examples=40)
@given(
    st.sampled_from([(40, 180, 140), (0, 0, 170), (230, 230, 230), "tissue"]),
    st.sampled_from([(300, 200), (220, 160), (400, 44)]),
    st.integers(20, 540),
    st.sampled_from([0, 100, 190, 320]),
)
@example((230, 230, 230), (300, 200), 24, 0)  # the inset's right side is four pixels from the field's left side
@example("tissue", (300, 200), 24, 320)
def test_inset_beside_touching_or_inside_field_is_excluded(content, size, x, y):
    screen, expected, inset = create_octagon_screen(), OCTAGON_MASK.copy(), Box(x, y, *size)
    screen[inset.slices] = INSET_TISSUE[inset.slices] if content == "tissue" else content
    expected[inset.slices] = False
    detected = detect_field_mask(apply_jpeg_compression(screen))
    assert detected[inset.slices].mean() < 0.01
    assert detected[expected].mean() > 0.95


@pytest.mark.parametrize("bar", [Box(0, 470, 960, 70), Box(0, 0, 200, 540)])
def test_bar_that_spans_borderless_screen_is_excluded(bar):
    screen, expected = OCTAGON_TISSUE.copy(), np.ones((540, 960), bool)
    screen[bar.slices], expected[bar.slices] = (20, 60, 160), False
    detected = detect_field_mask(screen)
    assert detected[bar.slices].mean() < 0.01
    assert detected[expected].mean() > 0.97


@pytest.mark.parametrize(
    ("inner_color", "outer_color", "outer_width"), [(0, 255, 2), (0, 90, 9), (42, 0, 40), (0, (0, 0, 200), 1)]
)
def test_outer_border_changes_neither_field_nor_score(classifier, inner_color, outer_color, outer_width):
    screen = draw_patient_text(create_octagon_screen(inner_color), (10, 30))[0]
    padded_screen = np.full((540 + 2 * outer_width, 960 + 2 * outer_width, 3), outer_color, np.uint8)
    screen_slices = Box(outer_width, outer_width, 960, 540).slices
    padded_screen[screen_slices] = screen
    detected = detect_field_mask(padded_screen)[screen_slices]
    assert detected[OCTAGON_MASK].mean() > 0.99
    assert detected[~OCTAGON_MASK].mean() < 0.005
    assert classifier.predict(padded_screen).score == pytest.approx(classifier.predict(screen).score, abs=0.01)


@pytest.mark.parametrize("color", ["white", (0, 230, 0)])
@pytest.mark.parametrize("position", [(450, 200), (250, 300)])
def test_text_inside_field_is_excluded_and_redacted(classifier, position, color):
    screen, text_mask = draw_patient_text(create_octagon_screen(), position, color)
    screen = apply_jpeg_compression(screen)
    detected = detect_field_mask(screen)
    assert not detected[text_mask].any()
    assert detected[OCTAGON_MASK].mean() > 0.85
    assert not render_redacted_overlay(classifier, screen)[text_mask].any()


@pytest.fixture(params=[255, 0, 128, "gradient"])
def form_and_text_mask(request):
    """A screen that shows only patient details, on each kind of background, and the mask of its text."""
    background, form = request.param, np.empty((540, 960, 3), np.uint8)
    form[...] = np.linspace((10, 30, 60), (30, 80, 160), 540)[:, None] if background == "gradient" else background
    form, text_mask = draw_patient_text(form, (200, 100), "black" if background == 255 else "white", 28)
    return apply_jpeg_compression(form), text_mask


def test_form_is_rejected_and_redacted(classifier, form_and_text_mask):
    form, text_mask = form_and_text_mask
    assert classifier.predict(form).reason == "no tissue in view"
    assert not render_redacted_overlay(classifier, form)[text_mask].any()


def test_form_that_follows_tissue_in_video_is_rejected_and_redacted(classifier, form_and_text_mask):
    form, text_mask = form_and_text_mask
    stream = Stream(classifier)
    assert stream.push(create_octagon_screen(), 0).prediction.label
    result = stream.push(form, 1)
    assert result.prediction.reason
    assert not annotate_frame(form, result, redact=True)[text_mask].any()


@pytest.mark.parametrize("screen_size", [(640, 360), (1920, 1080)])
@pytest.mark.parametrize("corner", [0, 0.2])
def test_dark_tissue_beside_text_is_too_dark_rather_than_border_or_form(classifier, frame, corner, screen_size):
    assert classifier.predict(compose_screen(frame[:, :385] // 8, screen_size, corner)).reason == "too dark"


def test_two_equally_large_images_are_rejected_unless_field_is_specified(classifier):
    screen = np.zeros((540, 960, 3), np.uint8)
    left_box, right_box = Box(20, 70, 440, 400), Box(500, 70, 440, 400)
    for box in (left_box, right_box):
        screen[box.slices] = OCTAGON_TISSUE[box.slices]
    assert classifier.predict(screen).reason == "unclear field"
    assert classifier.predict(screen, field=Field.rectangle(*left_box)).label


@pytest.mark.parametrize("file_number", [1, 2, 3])
@pytest.mark.parametrize("layout_name", list(REAL_SCREEN_LAYOUTS))
def test_field_of_real_screen_covers_tissue_and_excludes_overlay(data_directory, classifier, layout_name, file_number):
    screen = read_image(data_directory / f"screens/{layout_name}-{file_number}.jpg")
    field_box, overlay_box = REAL_SCREEN_LAYOUTS[layout_name]
    assert detect_bounding_box(screen) == pytest.approx(tuple(field_box), abs=4)
    detected, bright_tissue = detect_field_mask(screen), np.zeros(screen.shape[:2], bool)
    bright_tissue[field_box.slices] = screen[field_box.slices][..., 0] > 60
    if overlay_box:
        bright_tissue[overlay_box.slices] = False
        assert detected[overlay_box.slices].mean() < 0.01
        assert render_redacted_overlay(classifier, screen)[overlay_box.slices].any(2).mean() < 0.01
    assert detected[bright_tissue].mean() > 0.97


@pytest.mark.parametrize(("variant", "x_offset"), [("thin-frame", 0), ("pillarbox-grey", 40), ("pip-touch", 0)])
def test_clutter_around_real_tissue_does_not_change_field(data_directory, variant, x_offset):
    expected = detect_field_mask(read_image(data_directory / "screens/synthetic-plain.jpg")).copy()
    if variant == "pip-touch":
        expected[290:520, 20:330] = False
    screen = read_image(data_directory / f"screens/synthetic-{variant}.jpg")
    detected = detect_field_mask(screen)[:, x_offset : x_offset + 960]
    assert detected[expected].mean() > 0.97
    assert (detected & ~expected).sum() < 0.005 * expected.sum()


def test_real_round_field_has_expected_bounding_box(data_directory):
    screen = read_image(data_directory / "stills/round-field-no-tissue.jpg")
    assert detect_bounding_box(screen) == pytest.approx((158, 15, 980, 987), abs=12)


def test_form_images_have_no_field(data_directory):
    paths = sorted(data_directory.glob("screens/synthetic-form-*"))
    assert paths, f"no form images in {data_directory / 'screens'}"
    for path in paths:
        assert detect_frame_field(Frame(read_image(path))) is None, path


def test_real_black_inset_is_excluded(data_directory):
    assert not detect_field_mask(read_image(data_directory / "stills/black-inset.jpg"))[355:, :199].any()


def test_real_text_over_field_is_excluded(data_directory):
    assert not detect_field_mask(read_image(data_directory / "stills/text-over-field.jpg"))[145:238, :130].any()


@pytest.mark.slow
def test_real_glare_and_mucosal_folds_are_not_detected_as_text_or_insets(data_directory):
    fields = []
    for dataset_name in ("ce-nbi", "cvc-clinicdb"):
        paths = sorted((data_directory / dataset_name).rglob("*.jpg"))
        assert paths, f"no JPEG files under {data_directory / dataset_name}"
        fields += [detect_frame_field(Frame(read_image(path))) for path in paths]
    assert len(fields) > 1200
    assert all(fields)
    assert np.mean([bool(field.excluded) for field in fields]) < 0.005
