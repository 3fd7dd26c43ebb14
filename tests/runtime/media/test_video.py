"""Pixels and frame times of recorded video, compared with the source frames and with the system's FFmpeg."""

import io
import struct
from fractions import Fraction
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from ecam import VideoError, read_frames
from ecam.media.directory_scan import scan_directory
from ecam.media.video.clock import Clock, pair_with_next
from helpers.support import compute_mean_difference, encode_with_ffmpeg, run_ffmpeg, run_tool, write_video

H264_OPTIONS = "-c:v libx264 -pix_fmt yuv420p -crf 12"
MPEG2_OPTIONS = "-c:v mpeg2video -q:v 2 -bf 2"


def decode_with_ffmpeg(path, filters="null"):
    """Return the first frame as the system's FFmpeg displays it."""
    png_bytes = run_ffmpeg(
        "-i", path, "-vf", filters, "-frames:v", 1, "-pix_fmt", "rgb24", "-f", "image2pipe", "-c:v", "png", "-"
    )
    return np.asarray(Image.open(io.BytesIO(png_bytes)))


def read_first_frame(path):
    return next(read_frames(path)).pixels


def read_frame_times(path, *time_range_s):
    return [frame.time_s for frame in read_frames(path, *time_range_s)]


def compute_vertical_detail(pixels):
    return compute_mean_difference(pixels[1:], pixels[:-1])


def compute_combing(pixels):
    return compute_mean_difference(pixels[0::2], pixels[1::2])


@pytest.mark.parametrize(
    ("file_name", "options"),
    [
        ("a.vob", MPEG2_OPTIONS),
        ("a.m2t", f"{MPEG2_OPTIONS} -f mpegts"),
        ("a.m2v", MPEG2_OPTIONS),
        ("a.mxf", MPEG2_OPTIONS),
        ("a.flv", H264_OPTIONS),
        ("a.asf", "-c:v wmv2 -q:v 2"),
        ("a.h264", H264_OPTIONS),
        ("a.hevc", "-pix_fmt yuv420p -crf 12"),
        ("b-frames.avi", H264_OPTIONS),
        ("mjpeg.avi", "-c:v mjpeg -q:v 2"),
        ("a.mjpeg", "-q:v 2"),
        ("a.mov", "-c:v prores"),
        ("a.webm", "-pix_fmt yuv420p -crf 12"),
        ("ten-bits.mkv", "-c:v ffv1 -pix_fmt yuv422p10le"),
        ("A.MTS", f"{H264_OPTIONS} -f mpegts"),
        ("000017", f"{H264_OPTIONS} -f mp4"),
        ("export.dat", f"{MPEG2_OPTIONS} -f mpeg"),
    ],
)
def test_container_is_discovered_and_every_frame_is_decoded(panning_frames, tmp_path, file_name, options):
    path = encode_with_ffmpeg(tmp_path / file_name, panning_frames, options)
    assert scan_directory(tmp_path).files == [path]
    frames = list(read_frames(path))
    assert [frame.time_s for frame in frames] == pytest.approx(np.arange(12) / 25, abs=1e-3)
    for frame, expected_pixels in zip(frames, panning_frames, strict=True):
        assert compute_mean_difference(frame.pixels, expected_pixels) < 3
    assert compute_mean_difference(frames[0].pixels, decode_with_ffmpeg(path)) < 1.5
    assert read_frame_times(path, 0.19, 0.3) == pytest.approx([0.2, 0.24, 0.28], abs=1e-3)


@pytest.mark.parametrize("file_name", ["a.h264", "a.m2v", "a.ts", "a.mp4"])
def test_fractional_frame_rate_is_preserved(panning_frames, tmp_path, file_name):
    path = encode_with_ffmpeg(tmp_path / file_name, panning_frames, "-pix_fmt yuv420p", frame_rate="60000/1001")
    assert read_frame_times(path) == pytest.approx(np.arange(12) * 1001 / 60000, abs=1e-3)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_variable_frame_rate_is_preserved(frame, tmp_path, suffix):
    times_ms = [0, 40, 50, 400, 420, 1500, 4000, 4040]
    path = write_video(tmp_path / f"a{suffix}", [frame] * 8, times_ms)
    assert [1000 * time_s for time_s in read_frame_times(path)] == pytest.approx(times_ms)
    assert read_frame_times(path, 0.4, 4) == pytest.approx([0.4, 0.42, 1.5])


@pytest.mark.parametrize(
    ("display_matrix", "transform_for_storage"),
    [
        ((-1, 0, 0, 1), np.fliplr),
        ((1, 0, 0, -1), np.flipud),
        ((-1, 0, 0, -1), lambda pixels: np.rot90(pixels, 2)),
        ((0, 1, -1, 0), np.rot90),
        ((0, -1, 1, 0), lambda pixels: np.rot90(pixels, -1)),
        ((0, 1, 1, 0), lambda pixels: pixels.transpose(1, 0, 2)),
        ((0, -1, -1, 0), lambda pixels: np.rot90(pixels, 2).transpose(1, 0, 2)),
    ],
)
def test_display_matrix_flips_and_rotates_frames(image, tmp_path, display_matrix, transform_for_storage):
    path = encode_with_ffmpeg(tmp_path / "a.mp4", [transform_for_storage(image)] * 2, H264_OPTIONS)
    content = bytearray(path.read_bytes())
    a, b, c, d = (value << 16 for value in display_matrix)  # 16.16 fixed point
    struct.pack_into(">5i", content, content.rindex(b"tkhd") + 44, a, b, 0, c, d)
    path.write_bytes(content)
    pixels = read_first_frame(path)
    assert compute_mean_difference(pixels, image) < 3
    assert compute_mean_difference(pixels, decode_with_ffmpeg(path)) < 1


def test_display_rotation_is_applied(frame, tmp_path):
    stored_frames = [np.rot90(frame, -1)] * 2
    path = write_video(
        tmp_path / "a.mp4", stored_frames, configure_stream=lambda stream: stream.set_display_rotation(90)
    )
    assert compute_mean_difference(read_first_frame(path), frame) < 3


def test_non_square_pixels_are_resampled(frame, tmp_path):
    def set_pixel_aspect(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    path = write_video(tmp_path / "a.mp4", [frame[:, :456:2]] * 2, configure_stream=set_pixel_aspect)
    assert compute_mean_difference(read_first_frame(path), frame[:, :456]) < 5


@pytest.mark.parametrize(
    ("matrix_name", "matrix_code", "height"), [("ITU601", 6, 64), ("ITU709", 1, 64), ("ITU601", 6, 720)]
)
@pytest.mark.parametrize("range_code", [1, 2])
def test_tagged_color_matrix_and_range_are_applied(tmp_path, matrix_name, matrix_code, height, range_code):
    def set_color_tags(stream):
        stream.codec_context.colorspace, stream.codec_context.color_range = matrix_code, range_code

    pixels = np.full((height, 64, 3), (220, 60, 40), np.uint8)
    path = write_video(
        tmp_path / "a.mp4",
        [pixels] * 2,
        configure_stream=set_color_tags,
        dst_colorspace=matrix_name,
        dst_color_range=range_code,
    )
    assert compute_mean_difference(read_first_frame(path), pixels) < 2


@pytest.mark.slow
@pytest.mark.parametrize("transfer", ["arib-std-b67", "smpte2084", "bt709"])
def test_hdr_and_wide_gamut_are_mapped_to_srgb(image, tmp_path, transfer):
    sdr_transfer = "iec61966-2-1" if transfer != "bt709" else transfer
    filters = f"zscale=tin={sdr_transfer}:pin=bt709:t={transfer}:p=bt2020:m=bt2020nc:r=limited:npl=203"
    color_tags = f"-color_trc {transfer} -color_primaries bt2020 -colorspace bt2020nc"
    options = f"-vf {filters},format=yuv420p10le -c:v libx265 -crf 10 {color_tags}"
    path = encode_with_ffmpeg(tmp_path / "a.mp4", [image] * 2, options)
    pixels = read_first_frame(path)
    assert compute_mean_difference(decode_with_ffmpeg(path), image) > 5  # the error without any mapping
    # zscale applies HLG's gamma to each channel, whereas the standard applies it to the luminance.
    tolerance = 4 if transfer == "arib-std-b67" else 3
    assert compute_mean_difference(pixels, image) < tolerance
    ffmpeg_pixels = decode_with_ffmpeg(path, f"zscale=t={sdr_transfer}:p=bt709:npl=203,format=gbrp")
    assert compute_mean_difference(pixels, ffmpeg_pixels) < tolerance


@pytest.mark.slow
def test_hlg_is_decoded_as_bt2100_defines_it(image, tmp_path):
    linear_rgb = np.where(image <= 10, image / 255 / 12.92, ((image / 255 + 0.055) / 1.055) ** 2.4)
    bt709_to_bt2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
    display_light = linear_rgb @ bt709_to_bt2020.T * 203 / 1000
    scene_light = display_light * (display_light @ [0.2627, 0.6780, 0.0593])[..., None] ** (1 / 1.2 - 1)
    log_segment = 0.17883277 * np.log(np.maximum(12 * scene_light, 1) - 0.28466892) + 0.55991073
    signal = (np.where(scene_light <= 1 / 12, np.sqrt(3 * scene_light), log_segment) * 255).round().astype(np.uint8)
    color_tags = "-color_trc arib-std-b67 -color_primaries bt2020 -colorspace bt2020nc"
    options = f"-vf scale=out_color_matrix=bt2020 -pix_fmt yuv420p10le -c:v libx265 -crf 10 {color_tags}"
    path = encode_with_ffmpeg(tmp_path / "a.mp4", [signal] * 2, options)
    assert compute_mean_difference(read_first_frame(path), image) < 2.5


def test_deinterlacing_removes_combing_and_keeps_every_frame(tmp_path):
    interlaced_frames = np.full((10, 128, 256, 3), 40, np.uint8)
    for index, pixels in enumerate(interlaced_frames):
        pixels[0::2, 20 * index :][:, :30] = pixels[1::2, 20 * index + 10 :][:, :30] = 220
    path = write_video(tmp_path / "a.mp4", interlaced_frames, options={"crf": "5", "x264-params": "tff=1"})
    frames = list(read_frames(path))
    assert [frame.time_s for frame in frames] == pytest.approx(np.arange(10) / 25)
    assert compute_combing(frames[5].pixels) < compute_combing(interlaced_frames[5]) / 5


@pytest.mark.parametrize(
    "options", [f"{H264_OPTIONS} -flags +ilme+ildct -top 1", f"{MPEG2_OPTIONS} -g 1 -flags +ilme+ildct -top 0"]
)
def test_deinterlacing_does_not_blur_the_first_or_last_frame(image, tmp_path, options):
    noise = np.random.default_rng(0).normal(0, 8, (*image.shape[:2], 1))
    path = encode_with_ffmpeg(tmp_path / "a.m2ts", [(image + noise).clip(0, 255).astype(np.uint8)] * 8, options)
    actual_detail = [compute_vertical_detail(frame.pixels) for frame in read_frames(path)]
    assert actual_detail == pytest.approx([compute_vertical_detail(decode_with_ffmpeg(path))] * 8, rel=0.08)


def test_concatenated_segments_may_change_size_and_pixel_aspect(image, tmp_path):
    shape_by_filters = {"scale=384:288": (288, 384), "scale=192:144": (144, 192), "scale=192:288,setsar=2": (288, 384)}
    segment_paths = []
    for index, filters in enumerate(shape_by_filters):
        interlacing_flags = "-flags +ilme+ildct" if index else ""
        options = f"-vf {filters} {H264_OPTIONS} {interlacing_flags}"
        segment_paths.append(encode_with_ffmpeg(tmp_path / f"{index}.ts", [image] * 30, options))
    (path := tmp_path / "all.ts").write_bytes(b"".join(segment_path.read_bytes() for segment_path in segment_paths))
    frames = list(read_frames(path))
    expected_shapes = [shape for shape in shape_by_filters.values() for _ in range(30)]
    assert [frame.pixels.shape[:2] for frame in frames] == expected_shapes
    assert compute_mean_difference(frames[-1].pixels, image) < 4
    # The times are continuous, although the timestamps restart in each segment.
    assert [frame.time_s for frame in frames] == pytest.approx(np.arange(90) / 25)
    assert read_frame_times(path, 2.99, 3.1) == pytest.approx([3, 3.04, 3.08])


@pytest.mark.parametrize("file_name", ["a.ts", "a.mkv", "a.mp4"])
def test_times_start_at_zero_and_preserve_a_gap(panning_frames, tmp_path, file_name):
    gap_filter = "setpts=PTS+gte(N\\,6)*48/TB"
    options = f"-vf {gap_filter} -vsync passthrough {H264_OPTIONS} -output_ts_offset 3600"
    path = encode_with_ffmpeg(tmp_path / file_name, panning_frames, options)
    ffprobe_output = run_tool("ffprobe", "-show_entries", "frame=pts_time", "-of", "default=nw=1:nk=1", path)
    timestamps_s, times_s = np.array(ffprobe_output.split(), float), read_frame_times(path)
    assert times_s == pytest.approx(timestamps_s - timestamps_s[0], abs=1e-3)
    assert times_s[6] == pytest.approx(48.24)
    assert read_frame_times(path, 48.3) == pytest.approx(times_s[8:])


def test_outlier_timestamp_does_not_shift_other_frames(image, tmp_path):
    path = write_video(tmp_path / "a.ts", [image] * 12)
    content = bytearray(path.read_bytes())
    pes_header_offsets = [offset for offset in range(len(content)) if content.startswith(b"\0\0\1\xe0\0\0", offset)]
    content[pes_header_offsets[5] + 10] ^= 0x20  # changes the timestamp by about 25 minutes
    path.write_bytes(content)
    assert read_frame_times(path) == pytest.approx(np.arange(12) / 25)


@given(st.lists(st.none() | st.floats(-1e4, 1e4).map(lambda timestamp_s: round(timestamp_s, 3)), min_size=1))
def test_clock_increases_monotonically_for_any_timestamps(timestamps_s):
    clock = Clock(None)
    # Each timestamp is wrapped in a tuple, because `pair_with_next` drops items that are None.
    pairs = pair_with_next((timestamp_s,) for timestamp_s in timestamps_s)
    times_s = [clock.advance_frame(item[0], next_item and next_item[0], 0.04) for item, next_item in pairs]
    assert times_s[0] == 0
    assert all(time_s < next_time_s for time_s, next_time_s in pairwise(times_s))


@pytest.mark.parametrize("file_name", ["a.mkv", "a.mp4", "a.flv", "a.avi"])
def test_longer_audio_track_is_not_reported_as_truncation(image, tmp_path, file_name):
    path = encode_with_ffmpeg(tmp_path / file_name, [image] * 5, f"-f lavfi -i sine=d=3 {H264_OPTIONS}")
    assert len(read_frame_times(path)) == 5


@pytest.mark.parametrize(("file_name", "codec"), [("a.mp4", "libx264"), ("a.mkv", "libx264"), ("a.avi", "mpeg4")])
@pytest.mark.parametrize("damage", ["truncated", "overwritten"])
def test_damaged_video_yields_its_frames_and_then_reports_the_time(frame, tmp_path, file_name, codec, damage):
    source_frames = [np.roll(frame, 31 * index, (0, 1)) for index in range(50)]
    path = write_video(tmp_path / file_name, source_frames, codec=codec, container_options={"movflags": "faststart"})
    assert len(list(read_frames(path))) == 50
    content = path.read_bytes()
    damage_offset, damage_size = len(content) // 2, len(content) // 10
    remainder = b"" if damage == "truncated" else b"\xff" * damage_size + content[damage_offset + damage_size :]
    path.write_bytes(content[:damage_offset] + remainder)
    decoded_frames = []
    with pytest.raises(VideoError, match=r"at [01]\.\d\d s"):
        decoded_frames.extend(read_frames(path))
    assert len(decoded_frames) >= 5


def test_playlist_is_rejected_instead_of_opening_other_files(image, tmp_path):
    write_video(tmp_path / "other.mp4", [image] * 2)
    (path := tmp_path / "a.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(VideoError, match="cannot open"):
        read_frame_times(path)
