"""Frames in the pixel formats and array types that capture cards and other libraries deliver."""

import dataclasses

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from ecam import Classifier, FrameError, LiveStream, Stream, Yuv, read_frames, read_image
from ecam.imaging.frame import Frame
from ecam.imaging.pixel_formats import get_buffer_shape
from ecam.imaging.synthetic import compose_screen, vessel_frame
from harness.yuv import convert_to_yuv
from helpers.support import compute_mean_difference, import_with_torch, run_ffmpeg, write_video

YUV_LAYOUTS = "nv12", "uyvy", "yuy2"
parametrize_yuv_layout = pytest.mark.parametrize("layout", YUV_LAYOUTS)
basic_indices = st.integers(-20, 19) | st.slices(20)
array_indices = st.lists(st.integers(0, 19), min_size=1).map(np.array)


def convert_to_rgb(pixels, order):
    return np.moveaxis(Frame(pixels, order).read_planes(slice(None), slice(None)), 0, -1)


def assert_matches_rgb_array(classifier, rgb, frames_with_orders):
    """Assert that each equivalent frame has the score and overlay of `rgb`, and keeps an alpha value of 9."""
    expected = classifier.predict(rgb)
    saturated_prediction = dataclasses.replace(expected, heatmap=np.ones_like(expected.heatmap))
    for pixels, order in frames_with_orders:
        assert classifier.predict(pixels, order).score == expected.score
        overlay = saturated_prediction.overlay(pixels, order)
        rgb_channels = [order.index(channel) for channel in "rgb"]
        assert np.array_equal(overlay[..., rgb_channels], saturated_prediction.overlay(rgb))
        assert (overlay[..., 3:] == 9).all()


@pytest.mark.parametrize("height", [308, 720])
def test_channel_orders_strides_and_pil_images_match_rgb_array(classifier, height):
    rgb = vessel_frame(2, height * 5 // 4, height)[0]
    alpha = np.full((*rgb.shape[:2], 1), 9, np.uint8)
    frames_with_orders = [
        (rgb[..., ::-1], "bgr"),
        (np.concatenate([rgb, alpha], 2), "rgba"),
        (np.concatenate([rgb[..., ::-1], alpha], 2), "bgra"),
        (np.asfortranarray(rgb), "rgb"),
        (rgb.repeat(2, 1)[:, ::2], "rgb"),
        (Image.fromarray(rgb), "rgb"),
    ]
    assert_matches_rgb_array(classifier, rgb, frames_with_orders)


@pytest.mark.slow
@pytest.mark.parametrize("height", [308, 720])
def test_torch_tensor_matches_rgb_array(classifier, height):
    rgb = vessel_frame(2, height * 5 // 4, height)[0]
    assert_matches_rgb_array(classifier, rgb, [(import_with_torch("torch").tensor(rgb), "rgb")])


@pytest.mark.slow
@parametrize_yuv_layout
@pytest.mark.parametrize(("size", "matrix"), [((1920, 1080), "bt709"), ((1280, 720), "bt709"), ((720, 576), "bt601")])
def test_yuv_with_default_matrix_matches_rgb_field_and_score(classifier, frame, layout, size, matrix):
    screen = compose_screen(frame, size, corner=0.2)
    expected, actual = classifier.predict(screen), classifier.predict(convert_to_yuv(screen, layout, matrix), layout)
    assert actual.frame_size == size
    assert np.abs(np.subtract(actual.region, expected.region)).max() <= 2
    assert abs(actual.score - expected.score) < 0.02


@pytest.mark.slow
@parametrize_yuv_layout
def test_yuv_matches_rgb_score_on_real_tissue(reference_onnx, data_directory, layout):
    paths = sorted(path for path in (data_directory / "ce-nbi").rglob("*") if path.suffix in (".png", ".jpg"))[::60]
    with Classifier(reference_onnx, check_quality=False) as classifier:
        screens = [compose_screen(read_image(path), corner=0.2) for path in paths]
        score_errors = [
            classifier.predict(convert_to_yuv(screen, layout), layout).score - classifier.predict(screen).score
            for screen in screens
        ]
    assert len(score_errors) >= 10
    assert np.abs(score_errors).max() < 0.02


@parametrize_yuv_layout
@pytest.mark.parametrize("matrix", ["bt601", "bt709"])
@pytest.mark.parametrize("full_range", [False, True])
def test_only_the_matching_matrix_and_range_invert_ffmpeg_conversion(layout, matrix, full_range):
    colors = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
    yuv_pixels = convert_to_yuv(colors.repeat(16, 0).repeat(16, 1), layout, matrix, full_range=full_range)

    def compute_color_error(order):
        return np.abs(convert_to_rgb(yuv_pixels, order)[8::16, 8::16].astype(int) - colors).max()

    other_matrix = {"bt601": "bt709", "bt709": "bt601"}[matrix]
    assert compute_color_error(Yuv(layout, matrix, full_range=full_range)) <= 2
    assert compute_color_error(Yuv(layout, other_matrix, full_range=full_range)) > 10
    assert compute_color_error(Yuv(layout, matrix, full_range=not full_range)) > 10


@given(st.sampled_from([*YUV_LAYOUTS, "bgrx"]), basic_indices | array_indices, basic_indices, st.booleans())
def test_partial_read_equals_indexing_the_converted_frame(order, first_index, second_index, is_swapped):
    pixels = np.random.default_rng(0).integers(0, 256, get_buffer_shape(order, 24, 20), np.uint8)
    rows, columns = (second_index, first_index) if is_swapped else (first_index, second_index)
    expected = np.moveaxis(convert_to_rgb(pixels, order)[rows, columns], -1, 0)
    assert np.array_equal(Frame(pixels, order).read_planes(rows, columns), expected)


@pytest.mark.slow
@parametrize_yuv_layout
@pytest.mark.parametrize("brightness_divisor", [1, 20])
def test_overlay_has_the_yuv_layout_of_the_frame(classifier, frame, layout, brightness_divisor):
    yuv_pixels = convert_to_yuv(compose_screen(frame // brightness_divisor, corner=0.2), layout)
    prediction, rgb = classifier.predict(yuv_pixels, layout), convert_to_rgb(yuv_pixels, layout)
    yuv_overlay = prediction.overlay(yuv_pixels, layout)
    assert yuv_overlay.shape == yuv_pixels.shape
    assert bool(prediction.reason) == (brightness_divisor > 1)
    actual, expected = convert_to_rgb(yuv_overlay, layout), prediction.overlay(rgb)
    assert compute_mean_difference(actual, expected) < 0.25 * compute_mean_difference(rgb, expected)
    if not prediction.reason:
        region = prediction.region
        outside_mask = np.ones((1080, 1920), bool)
        outside_mask[region.slices] = ~prediction.field.render_mask(region, region.width, region.height)
        assert np.array_equal(actual[outside_mask], rgb[outside_mask])


@pytest.mark.parametrize("order", [*YUV_LAYOUTS, "rgbx"])
def test_padded_rows_match_contiguous_rows(classifier, frame, order):
    screen = compose_screen(frame, (1280, 720), corner=0.2)
    contiguous = np.dstack([screen, screen[..., 0]]) if order == "rgbx" else convert_to_yuv(screen, order)
    padded = np.concatenate([contiguous, np.full_like(contiguous[:, :64], 255)], 1)[:, :1280]
    prediction = classifier.predict(padded, order)
    assert prediction.score == classifier.predict(contiguous, order).score
    assert np.array_equal(prediction.overlay(padded, order), prediction.overlay(contiguous, order))


@pytest.mark.parametrize(("order", "channels"), [("rgbx", [0, 1, 2, 0]), ("bgrx", [2, 1, 0, 0])])
def test_fourth_channel_is_ignored_by_predict_and_preserved_by_overlay(classifier, frame, order, channels):
    four_channel_frame = frame[..., channels]
    prediction = classifier.predict(four_channel_frame, order)
    assert prediction.score == classifier.predict(frame).score
    expected_overlay = np.dstack([prediction.overlay(frame)[..., channels[:3]], frame[..., 0]])
    assert np.array_equal(prediction.overlay(four_channel_frame, order), expected_overlay)


@pytest.mark.parametrize(
    ("shape", "order", "message"),
    [
        ((100, 64), "nv12", "H\\*3/2 x W"),
        ((96, 63), "nv12", "even H and W"),
        ((96, 64, 3), "nv12", "H\\*3/2 x W"),
        ((96, 63, 2), "uyvy", "even width"),
        ((96, 128), "yuy2", "H x W x 2"),
        ((96, 64), "rgb", "nv12"),
        ((21, 64), "nv12", "at least 16x16 pixels"),
        ((96, 64), "i420", "`order` must be one of"),
    ],
)
def test_shape_that_is_invalid_for_its_order_raises_frame_error(classifier, shape, order, message):
    with pytest.raises(FrameError, match=message):
        classifier.predict(np.zeros(shape, np.uint8), order)


@pytest.mark.parametrize("arguments", [("rgb",), ("nv12", "bt2020")])
def test_unknown_yuv_layout_or_matrix_raises_frame_error(arguments):
    with pytest.raises(FrameError, match=arguments[-1]):
        Yuv(*arguments)


def test_stream_and_live_stream_accept_yuv(classifier, frame):
    yuv_pixels = convert_to_yuv(compose_screen(frame, corner=0.2), "nv12", "bt601", full_range=True)
    order = Yuv("nv12", "bt601", full_range=True)
    expected_score = classifier.predict(yuv_pixels, order).score
    assert Stream(classifier).push(yuv_pixels, 0, order).prediction.score == expected_score
    with LiveStream(classifier, max_age_s=60) as live_stream:
        live_stream.submit(yuv_pixels, 0, order)
        yuv_pixels[:] = 0
    assert live_stream.latest().prediction.score == expected_score


@pytest.mark.slow
@pytest.mark.parametrize(
    "color_options", ["", "-vf scale=out_color_matrix=bt601:out_range=pc -colorspace bt470bg -color_range pc"]
)
def test_pyav_frame_matches_frame_read_from_the_same_file(classifier, frame, tmp_path, color_options):
    source_path = write_video(tmp_path / "source.mp4", [compose_screen(frame, (1280, 720))])
    run_ffmpeg("-i", source_path, *color_options.split(), video_path := tmp_path / "transcoded.mp4")
    pixels = next(read_frames(video_path)).pixels
    with av.open(str(video_path)) as container:
        video_frame = next(container.decode(video=0))
        prediction = classifier.predict(video_frame)
    assert prediction.score is not None
    assert prediction.score == classifier.predict(pixels).score
    assert np.array_equal(prediction.overlay(video_frame), prediction.overlay(pixels))


class ArrayInterfaceWrapper:
    def __init__(self, pixels):
        self.pixels, self.__array_interface__ = pixels, pixels.__array_interface__


class DlpackWrapper:
    def __init__(self, pixels):
        self.pixels = pixels

    def __dlpack__(self, **options):
        return self.pixels.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.pixels.__dlpack_device__()


@pytest.mark.parametrize("wrapper_type", [ArrayInterfaceWrapper, DlpackWrapper])
def test_host_array_needs_only_array_interface_or_dlpack(classifier, frame, wrapper_type):
    assert classifier.predict(wrapper_type(frame.copy())).score == classifier.predict(frame).score


@parametrize_yuv_layout
def test_black_border_that_shares_chroma_samples_with_tissue_is_outside_field(classifier, frame, layout):
    screen = np.zeros((360, 640, 3), np.uint8)
    screen[21:329, 101:559] = frame
    prediction = classifier.predict(convert_to_yuv(screen, layout, "bt601"), layout)
    assert prediction.field.get_bounding_box(640, 360) == (101, 21, 458, 308)
