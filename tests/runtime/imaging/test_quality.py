"""The quality check."""

import numpy as np
import pytest
from PIL import Image, ImageFilter

from ecam import Field, read_image
from ecam.imaging.field_detection.detector import detect_frame_field
from ecam.imaging.frame import Frame
from ecam.imaging.geometry import get_crop_geometry
from ecam.imaging.preprocessing import preprocess_frame
from ecam.imaging.quality import get_rejection_reason, measure_frame_quality
from ecam_training.data.degradations import apply_blur, apply_video_codec


def compute_rejection_reason(frame, field):
    geometry = get_crop_geometry(field, frame.size, 308)
    return get_rejection_reason(measure_frame_quality(preprocess_frame(frame, geometry)))


def compute_rejection_rate(images, degrade_image):
    frames = [Frame(degrade_image(pixels)) for pixels in images]
    reasons = [compute_rejection_reason(frame, Field.rectangle(0, 0, *frame.size)) for frame in frames]
    return np.mean([reason is not None for reason in reasons])


def read_images(directory, *, stride=1):
    """Read every `stride`-th JPEG file under `directory`, which must have at least one."""
    paths = sorted(directory.rglob("*.jpg"))[::stride]
    assert paths, f"no JPEG files under {directory}"
    return [read_image(path) for path in paths]


def blur_frame(frame):
    return np.asarray(Image.fromarray(frame).filter(ImageFilter.GaussianBlur(12)))


def create_color_bars(_frame):
    colors = np.uint8([[191, 191, 191], [191, 191, 0], [0, 191, 191], [0, 191, 0], [191, 0, 191]])
    return np.tile(colors.repeat(90, 0), (308, 1, 1))


def create_white_noise(frame):
    return np.random.default_rng(0).integers(0, 256, frame.shape, np.uint8)


@pytest.mark.parametrize(
    ("transform_frame", "expected_reason"),
    [
        pytest.param(lambda frame: frame, None, id="unchanged"),
        pytest.param(lambda frame: frame // 2, None, id="dim"),
        pytest.param(lambda frame: frame // 10, "too dark", id="underexposed"),
        pytest.param(lambda frame: frame // 16 + 239, "washed out", id="overexposed"),
        pytest.param(blur_frame, "blurred", id="blurred"),
        pytest.param(create_color_bars, "no signal", id="color-bars"),
        pytest.param(create_white_noise, "no signal", id="white-noise"),
    ],
)
def test_rejection_reason_matches_defect(frame, transform_frame, expected_reason):
    field = Field.rectangle(0, 0, 450, 308)
    assert compute_rejection_reason(Frame(transform_frame(frame)), field) == expected_reason


@pytest.mark.parametrize("label", ["benign", "malignant"])
def test_real_frames_are_rarely_rejected(data_directory, label):
    frames = map(Frame, read_images(data_directory / "ce-nbi" / label))
    assert np.mean([compute_rejection_reason(frame, detect_frame_field(frame)) is not None for frame in frames]) <= 0.02


@pytest.fixture(scope="module")
def malignant_images(data_directory):
    """Real frames of cancers, which tend to be dim and slightly out of focus."""
    return read_images(data_directory / "ce-nbi/malignant", stride=3)


def test_real_frames_are_assessed_after_video_compression(malignant_images):
    assert compute_rejection_rate(malignant_images, lambda pixels: apply_video_codec(pixels, "libx264", 30)) <= 0.1


def test_real_frames_are_assessed_after_slight_blur(malignant_images):
    assert compute_rejection_rate(malignant_images, lambda pixels: apply_blur(pixels, 1.5)) <= 0.02


def test_real_frames_are_rejected_after_heavy_blur(malignant_images):
    assert compute_rejection_rate(malignant_images, lambda pixels: apply_blur(pixels, 10)) >= 0.95
