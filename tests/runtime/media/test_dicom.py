"""Reading of DICOM files as endoscopy processors write them. DCMTK and FFmpeg encode them where possible."""

import zlib
from itertools import pairwise

import imagecodecs
import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.encaps import encapsulate

from ecam import EcamError, VideoError, read_frames
from ecam.media.directory_scan import scan_directory
from helpers.support import compute_mean_difference, encode_with_ffmpeg, run_tool


def write_dicom(path, frames, syntax=uid.ExplicitVRLittleEndian, fragments=None, **tags):
    """Write `frames` uncompressed or, if `fragments` is given, write those bytes as encapsulated pixel data."""
    samples = np.stack(frames)
    bit_depth, samples_per_pixel = 8 * samples.itemsize, 3 if samples.ndim == 4 else 1
    dataset = pydicom.Dataset()
    dataset.update(
        {
            "SOPClassUID": uid.VLEndoscopicImageStorage,
            "SOPInstanceUID": "1.2.3",
            "PatientName": "Synthetic",
            "NumberOfFrames": len(samples),
            "Rows": samples.shape[1],
            "Columns": samples.shape[2],
            "SamplesPerPixel": samples_per_pixel,
            "PhotometricInterpretation": "RGB" if samples_per_pixel == 3 else "MONOCHROME2",
            "PlanarConfiguration": 0,
            "BitsAllocated": bit_depth,
            "BitsStored": bit_depth,
            "HighBit": tags.get("BitsStored", bit_depth) - 1,
            "PixelRepresentation": 0,
            "PixelData": encapsulate(list(map(bytes, fragments)), has_bot=False) if fragments else samples.tobytes(),
            **tags,
        }
    )
    dataset["PixelData"].is_undefined_length = bool(fragments)
    dataset.file_meta = pydicom.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.JPEGLossless if fragments else syntax
    dataset.save_as(path, enforce_file_format=True)
    if fragments:  # pydicom cannot write every transfer syntax, so the UID is replaced afterwards
        file_meta = pydicom.filereader.read_file_meta_info(path)
        dataset_bytes = path.read_bytes()[144 + file_meta.FileMetaInformationGroupLength :]
        file_meta.TransferSyntaxUID = syntax
        with path.open("wb") as file:
            file.write(bytes(128) + b"DICM")
            pydicom.filewriter.write_file_meta_info(file, file_meta)
            file.write(dataset_bytes)
    return path


def compute_max_frame_error(path, expected_frames):
    """Return the largest mean absolute difference between a decoded frame and its expected pixels."""
    frame_pairs = zip(read_frames(path), expected_frames, strict=True)
    return max(compute_mean_difference(frame.pixels, expected_pixels) for frame, expected_pixels in frame_pairs)


@pytest.mark.parametrize(
    ("command", "tolerance"),
    [
        ("dcmconv +ti", 0),
        ("dcmconv +tb", 0),
        ("dcmconv +td", 0),
        ("dcmcrle", 0),
        ("dcmcjpeg +e1", 0),
        ("dcmcjpeg +el +sv 6", 0),
        ("dcmcjpeg +e1 +fs 8", 0),
        ("dcmcjpeg +eb +q 95", 2),
        ("dcmcjpeg +eb +cr +q 95", 2),
        ("dcmcjpeg +ee +q 95", 2),
        ("dcmcjpeg +ee +be +q 95", 2),
        ("dcmcjpeg +ep +q 95", 2),
        ("dcmcjpls +el", 0),
        ("dcmcjpls +el +in", 0),
        ("dcmcjpls +el +il", 0),
        ("dcmcjpls +en", 2),
    ],
)
@pytest.mark.parametrize("frame_count", [1, 3])
def test_transfer_syntax_written_by_dcmtk_is_decoded(panning_frames, tmp_path, command, tolerance, frame_count):
    frames = panning_frames[:frame_count]
    uncompressed_path = write_dicom(tmp_path / "uncompressed", frames, FrameTime=50)
    run_tool(*command.split(), uncompressed_path, path := tmp_path / "IM0001")
    assert compute_max_frame_error(path, frames) <= tolerance
    assert [frame.time_s for frame in read_frames(path)] == ([None] if frame_count == 1 else [0, 0.05, 0.1])


@pytest.mark.parametrize(
    ("uid_suffix", "encode_frame", "photometric"),
    [
        ("4.90", lambda pixels: imagecodecs.jpeg2k_encode(pixels, codecformat="J2K"), "YBR_RCT"),
        ("4.91", lambda pixels: imagecodecs.jpeg2k_encode(pixels, codecformat="J2K", mct=False), "RGB"),
        pytest.param(
            *("4.201", lambda pixels: imagecodecs.htj2k_encode(pixels, reversible=True), "YBR_RCT"),
            marks=pytest.mark.skipif(
                not hasattr(imagecodecs, "htj2k_encode"), reason="this version of imagecodecs has no HTJ2K encoder"
            ),
        ),
        ("4.110", lambda pixels: imagecodecs.jpegxl_encode(pixels, lossless=True, effort=1), "RGB"),
        ("1.98", np.ndarray.tobytes, "RGB"),
        ("8.1", lambda pixels: zlib.compress(pixels.tobytes())[2:-4], "RGB"),
    ],
)
def test_other_lossless_transfer_syntax_is_decoded_exactly(
    panning_frames, tmp_path, uid_suffix, encode_frame, photometric
):
    frames, syntax = panning_frames[:2], f"1.2.840.10008.1.2.{uid_suffix}"
    fragments = list(map(encode_frame, frames))
    path = write_dicom(tmp_path / "a", frames, syntax, fragments, PhotometricInterpretation=photometric)
    assert compute_max_frame_error(path, frames) == 0


def test_lossless_jpeg_written_by_ffmpeg_is_decoded_exactly(image, tmp_path):
    jpeg_bytes = encode_with_ffmpeg(tmp_path / "a.ljpg", [image], "-pix_fmt bgr24").read_bytes()
    path = write_dicom(tmp_path / "a", [image], uid.JPEGLosslessSV1, [jpeg_bytes])
    assert compute_max_frame_error(path, [image]) == 0


@pytest.mark.parametrize(
    ("syntax", "options"),
    [
        (uid.MPEG2MPML, "-c:v mpeg2video -q:v 2 -f mpeg2video"),
        (uid.MPEG2MPHLF, "-c:v mpeg2video -q:v 2 -f vob"),
        (uid.MPEG4HP41, "-c:v libx264 -pix_fmt yuv420p -crf 12 -f mp4"),
        (uid.MPEG4HP41F, "-c:v libx264 -pix_fmt yuv420p -crf 12 -f mp4"),
        (uid.MPEG4HP41BD, "-c:v libx264 -pix_fmt yuv420p -crf 12 -f mpegts"),
        (uid.MPEG4HP422D, "-c:v libx264 -pix_fmt yuv420p -crf 12 -f h264"),
        (uid.HEVCMP51, "-c:v libx265 -pix_fmt yuv420p -crf 12 -f mp4"),
        (uid.HEVCM10P51, "-c:v libx265 -pix_fmt yuv420p10le -crf 12 -f mpegts"),
    ],
)
def test_encapsulated_video_is_decoded_and_truncation_is_detected(panning_frames, tmp_path, syntax, options):
    video_bytes = encode_with_ffmpeg(tmp_path / "video", panning_frames, options).read_bytes()
    boundaries = [0, 1000, 5000, len(video_bytes)] if syntax.endswith(".1") else [0, len(video_bytes)]
    fragments = [video_bytes[start:end] for start, end in pairwise(boundaries)]
    tags = {"SOPClassUID": uid.VideoEndoscopicImageStorage, "PhotometricInterpretation": "YBR_PARTIAL_420"}
    path = write_dicom(tmp_path / "a.dcm", panning_frames, syntax, fragments, FrameTime=40, **tags)
    assert compute_max_frame_error(path, panning_frames) < 3
    assert [frame.time_s for frame in read_frames(path)] == pytest.approx(np.arange(12) / 25)
    path.write_bytes(path.read_bytes()[: -len(video_bytes) // 3])
    with pytest.raises(VideoError):
        list(read_frames(path))


@pytest.mark.parametrize("tags", [{"PixelAspectRatio": [1, 2]}, {"PixelSpacing": [0.1, 0.2]}])
def test_non_square_pixels_are_resampled(image, tmp_path, tags):
    assert compute_max_frame_error(write_dicom(tmp_path / "a", [image[:, ::2]], **tags), [image]) < 3


@pytest.mark.parametrize(("declared_bit_depth", "scale"), [(16, 1), (16, 256), (16, 257), (8, 1)])
def test_palette_with_8_or_16_bit_entries_is_applied(image, tmp_path, declared_bit_depth, scale):
    palette, tags = np.random.default_rng(0).integers(0, 256, (256, 3)), {"PhotometricInterpretation": "PALETTE COLOR"}
    for color, entries in zip(("Red", "Green", "Blue"), palette.T, strict=True):
        tags[f"{color}PaletteColorLookupTableDescriptor"] = [256, 0, declared_bit_depth]
        tags[f"{color}PaletteColorLookupTableData"] = (entries * scale).astype("<u2").tobytes()
    path = write_dicom(tmp_path / "a", [image[..., 1]], **tags)
    assert compute_max_frame_error(path, [palette[image[..., 1]]]) == 0


def test_bit_depth_planar_configuration_and_color_space_are_converted(image, tmp_path):
    samples_12_bit, gray_samples = (image / 255 * 4095).round().astype(np.uint16), image[..., 1]
    planar_samples = np.moveaxis(image, 2, 0).reshape(image.shape)
    ybr_samples = pydicom.pixels.convert_color_space(image, "RGB", "YBR_FULL")
    for stored_samples, tags, expected_pixels in (
        (samples_12_bit, {"BitsStored": 12}, image),
        (samples_12_bit, {}, image),
        (image * np.uint16(257), {}, image),
        (planar_samples, {"PlanarConfiguration": 1}, image),
        (ybr_samples, {"PhotometricInterpretation": "YBR_FULL"}, image),
        (~gray_samples, {"PhotometricInterpretation": "MONOCHROME1"}, np.dstack([gray_samples] * 3)),
    ):
        path = write_dicom(tmp_path / "a", [stored_samples], **tags)
        assert compute_max_frame_error(path, [expected_pixels]) < 0.5, tags


def test_frame_time_vector_determines_frame_times(panning_frames, tmp_path):
    path = write_dicom(tmp_path / "a", panning_frames[:3], FrameTimeVector=[0, 40, 5000])
    assert [frame.time_s for frame in read_frames(path)] == [0, 0.04, 5.04]


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian])
def test_truncated_file_yields_its_frames_and_then_reports_the_time(panning_frames, tmp_path, syntax):
    path, decoded_frames = write_dicom(tmp_path / "a.dcm", panning_frames, syntax), []
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(VideoError, match=r"at 0\.\d\d s"):
        decoded_frames.extend(read_frames(path))
    assert 3 <= len(decoded_frames) <= 6


def test_error_names_an_unsupported_transfer_syntax(image, tmp_path):
    with pytest.raises(EcamError, match=r"unsupported transfer syntax 1\.2\.3\.4; export the file uncompressed"):
        list(read_frames(write_dicom(tmp_path / "a", [image], "1.2.3.4", [b"ab"])))


def test_image_sop_classes_are_read_and_reports_are_skipped(image, tmp_path):
    image_sop_classes = [
        uid.VLEndoscopicImageStorage,
        uid.VideoEndoscopicImageStorage,
        uid.VLPhotographicImageStorage,
        uid.VideoPhotographicImageStorage,
        uid.VLMicroscopicImageStorage,
        uid.SecondaryCaptureImageStorage,
        uid.MultiFrameTrueColorSecondaryCaptureImageStorage,
    ]
    for index, sop_class in enumerate([*image_sop_classes, uid.BasicTextSRStorage, uid.EncapsulatedPDFStorage]):
        write_dicom(tmp_path / str(index), [image], SOPClassUID=sop_class)
    scan = scan_directory(tmp_path)
    assert [compute_max_frame_error(path, [image]) for path in scan.files] == [0] * 7
    assert scan.skipped_counts == {"not an image or video": 2}
