"""Reading of the sample files in ECAM_DATA, which other software wrote."""

import numpy as np
import pytest
from PIL import Image

from ecam import read_frames, read_image
from ecam.media.directory_scan import scan_directory
from helpers.support import compute_mean_difference


def test_every_sample_file_decodes_to_8_bit_rgb(data_directory):
    paths = scan_directory(data_directory / "formats").files
    assert len(paths) > 150
    for path in paths:
        assert {(frame.pixels.dtype.name, frame.pixels.shape[2]) for frame in read_frames(path)} == {("uint8", 3)}, path


def test_every_exif_orientation_decodes_upright(data_directory):
    paths = sorted((data_directory / "formats/exif").glob("*.jpg"))
    assert len(paths) > 1
    upright_pixels = read_image(data_directory / "formats/exif/Landscape_1.jpg")
    for path in paths:
        # Each file shows a different digit, which adds up to 4 to the difference. A wrong orientation gives over 70.
        assert compute_mean_difference(read_image(path), upright_pixels) < 5, path


def test_16_bit_tiff_with_10_bit_values_is_scaled_from_10_bits(data_directory):
    path = data_directory / "formats/pillow/16bit.cropped.tif"
    assert np.array_equal(read_image(path)[..., 0], (np.asarray(Image.open(path)) / 1023 * 255).round())


def test_multi_frame_dicom_has_frame_times(data_directory):
    frames = list(read_frames(data_directory / "formats/dicom/examples_ybr_color.dcm"))
    assert len(frames) == 30
    assert frames[3].time_s == pytest.approx(0.1, abs=1e-3)


def test_ybr_422_dicom_still_is_converted_to_rgb(data_directory):
    (color_bars,) = read_frames(data_directory / "formats/dicom/SC_ybr_full_422_uncompressed.dcm")
    assert color_bars.time_s is None
    assert color_bars.pixels[5, 50].tolist() == pytest.approx([255, 0, 0], abs=3)


@pytest.mark.slow
def test_unusual_encodings_match_their_reference_image(data_directory, classifier):
    directory = data_directory / "awkward"
    reference_pixels = read_image(directory / "ref.png")
    excluded_names = {"palette-mask.png", "stereo-top-bottom.jpg", "two-streams.mkv"}  # these show other scenes
    frames_by_name = {
        path.name: list(read_frames(path))
        for path in scan_directory(directory).files
        if path.name not in excluded_names
    }
    assert len(frames_by_name) == 15
    assert len(frames_by_name.pop("multipage.tif")) == 3
    assert classifier.predict(frames_by_name.pop("grain.png")[0].pixels).label is None
    first_score, *other_scores = (classifier.predict(frame.pixels).score for frame in frames_by_name.pop("i.m2ts"))
    assert first_score == pytest.approx(np.median(other_scores), abs=0.03)
    mismatched_names = [
        name
        for name, frames in frames_by_name.items()
        if compute_mean_difference(frames[0].pixels, reference_pixels) > 3
    ]
    assert mismatched_names == []
