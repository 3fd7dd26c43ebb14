"""Reading of still images, animations and masks, in every supported format and bit depth."""

import struct
import zlib

import imagecodecs
import numpy as np
import pytest
from PIL import ExifTags, Image

from ecam import FrameError, read_frames, read_image
from ecam.media.directory_scan import scan_directory
from ecam.media.images import read_mask
from helpers.support import compute_mean_difference, run_ffmpeg


def encode_tiff(samples):
    return run_ffmpeg("-i", "-", "-c:v", "tiff", "-f", "image2pipe", "-", input=imagecodecs.png_encode(samples))


def test_orientation_color_mode_and_wrong_suffix_do_not_change_the_pixels(frame, tmp_path):
    pil_image, exif = Image.fromarray(frame), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    pil_image.rotate(90, expand=True).save(tmp_path / "rotated.jpg", exif=exif, quality=98)
    pil_image.convert("CMYK").save(tmp_path / "cmyk.jpg", quality=98)
    pil_image.convert("RGBA").save(tmp_path / "alpha.PNG")
    pil_image.quantize().save(tmp_path / "palette.png")
    pil_image.save(tmp_path / "喉 ü.png", "JPEG", quality=98)
    paths = scan_directory(tmp_path).files
    assert len(paths) == 5
    assert all(compute_mean_difference(read_image(path), frame) < 2.5 for path in paths)


def test_16_bit_grayscale_is_converted_to_8_bit_rgb(frame, tmp_path):
    Image.fromarray(frame[..., 0].astype(np.uint16) * 257).save(path := tmp_path / "a.png")
    assert np.array_equal(read_image(path)[..., 1], frame[..., 0])


@pytest.mark.parametrize("file_name", ["a.avif", "a.jp2", "a.j2k", "a.tga", "a.webp"])
def test_less_common_format_is_discovered_and_decoded(image, tmp_path, file_name):
    Image.fromarray(image).save(path := tmp_path / file_name, quality=95)
    assert scan_directory(tmp_path).files == [path]
    assert compute_mean_difference(read_image(path), image) < 2


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 16])
@pytest.mark.parametrize("encode_image", [encode_tiff, imagecodecs.png_encode, imagecodecs.jpeg2k_encode])
def test_16_bit_file_is_scaled_from_the_bit_depth_that_it_uses(image, tmp_path, bit_depth, encode_image):
    for pixels in (image, image[..., 0]):
        samples = (pixels / 255 * (2**bit_depth - 1)).round().astype(np.uint16)
        (path := tmp_path / "a.png").write_bytes(encode_image(samples))
        assert compute_mean_difference(read_image(path), np.broadcast_to(np.atleast_3d(pixels), image.shape)) < 0.8


def test_dark_16_bit_image_is_not_brightened(image, tmp_path):
    (path := tmp_path / "a.png").write_bytes(imagecodecs.png_encode(image // 20 * np.uint16(257)))
    assert compute_mean_difference(read_image(path), image // 20) == 0


def test_each_tiff_page_is_a_still_image(panning_frames, tmp_path):
    pages = [panning_frames[0], panning_frames[5][:100], panning_frames[9]]
    first_page, *other_pages = map(Image.fromarray, pages)
    first_page.save(path := tmp_path / "a.tif", save_all=True, append_images=other_pages)
    frames = list(read_frames(path))
    assert [(frame.index, frame.time_s) for frame in frames] == [(0, None), (1, None), (2, None)]
    assert all(np.array_equal(frame.pixels, page) for frame, page in zip(frames, pages, strict=True))


def test_tiff_orientation_is_applied(image, tmp_path):
    Image.fromarray(np.rot90(image)).save(path := tmp_path / "a.tif", tiffinfo={ExifTags.Base.Orientation: 6})
    assert np.array_equal(read_image(path), image)


def test_animation_frames_are_timed_by_their_durations(panning_frames, tmp_path):
    first_frame, *other_frames = map(Image.fromarray, panning_frames[:3])
    first_frame.save(path := tmp_path / "a.png", save_all=True, append_images=other_frames, duration=[40, 200, 40])
    assert [frame.time_s for frame in read_frames(path)] == [0, 0.04, 0.24]


def test_truncated_image_is_rejected(frame, tmp_path):
    Image.fromarray(frame).save(path := tmp_path / "a.png")
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(FrameError, match="truncated"):
        read_image(path)


def test_image_above_the_pixel_limit_is_rejected(frame, tmp_path):
    Image.fromarray(frame).save(path := tmp_path / "a.png")
    content = path.read_bytes()
    header_chunk = b"IHDR" + struct.pack(">II", 9000, 9000) + content[24:29]
    path.write_bytes(content[:12] + header_chunk + struct.pack(">I", zlib.crc32(header_chunk)) + content[33:])
    with pytest.raises(FrameError, match="limit"):
        read_image(path)


@pytest.mark.parametrize(
    ("dtype", "labels"),
    [(bool, [1]), (np.uint8, [1]), (np.uint8, [255]), (np.uint8, [1, 3]), (np.uint16, [1]), (np.uint16, [1, 65535])],
)
def test_every_nonzero_mask_label_is_foreground_at_any_bit_depth(tmp_path, dtype, labels):
    mask = np.zeros((40, 60), dtype)
    for index, label in enumerate(labels):
        mask[10:20, 20 * index : 20 * index + 10] = label
    Image.fromarray(mask).save(path := tmp_path / "mask.png")
    assert np.array_equal(read_mask(path), mask > 0)
