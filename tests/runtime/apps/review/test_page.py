"""The page and the proxy video that a review writes."""

import base64
import io
import re

import numpy as np
import pytest
from PIL import Image, ImageDraw

from ecam import EcamError, read_frames
from ecam.imaging.synthetic import compose_screen
from ecam.media.directory_scan import scan_directory
from helpers.reviews import SENSITIVE_COLOR, render_screen, render_screens, write_scripted_review
from helpers.support import compute_mean_difference, encode_with_ffmpeg, run_tool, write_video


def find_proxy_video(page_path):
    (proxy_path,) = page_path.parent.glob(f"{page_path.stem}-*.review.mp4")
    return proxy_path


def read_proxy_images(page_path):
    """Return every frame of the page's proxy video, without the heatmap strip."""
    return [frame.pixels[: len(frame.pixels) * 3 // 4] for frame in read_frames(find_proxy_video(page_path))]


def count_sensitive_pixels(pixels):
    """Return the number of pixels that are close to `SENSITIVE_COLOR`."""
    return int(((pixels[..., 2] > 120) & (pixels[..., :2].max(2) < 60)).sum())


@pytest.mark.slow
def test_page_and_proxy_video_contain_no_pixels_from_outside_the_field(review):
    base64_images = re.findall(r"data:image/jpeg;base64,([\w+/=]+)", review.page_path.read_text())
    page_images = [np.asarray(Image.open(io.BytesIO(base64.b64decode(text)))) for text in base64_images]
    proxy_images = read_proxy_images(review.page_path)
    assert len(page_images) == 10
    assert count_sensitive_pixels(next(read_frames(review.video_path)).pixels) > 1500
    assert not any(map(count_sensitive_pixels, [*page_images, *proxy_images]))
    assert proxy_images[0].shape == (360, 450, 3)


@pytest.mark.slow
def test_page_and_proxy_video_do_not_disclose_the_directory(review):
    directory = review.page_path.parent
    assert str(directory) not in review.page_path.read_text()
    assert directory.name.encode() not in find_proxy_video(review.page_path).read_bytes()


@pytest.mark.parametrize("keep_unassessed", [False, True])
def test_content_that_appears_for_a_single_frame_is_redacted(model, tmp_path, keep_unassessed):
    frames = render_screens(9)
    frames[2][150:290, 330:520] = SENSITIVE_COLOR  # an inset
    patient_form = Image.new("RGB", (640, 360), SENSITIVE_COLOR)
    ImageDraw.Draw(patient_form).text((250, 150), "SURNAME, Given name", "white", font_size=24)
    frames[4], frames[7] = np.asarray(patient_form), frames[7] // 6
    video_path = write_video(tmp_path / "a.mp4", frames)
    images = read_proxy_images(write_scripted_review(model, video_path, [0.1] * 9, keep_unassessed=keep_unassessed))
    assert not any(map(count_sensitive_pixels, images))
    assert images[4].max() < 10
    assert images[2].mean() > 50
    # The dark frame is visible, but is blurred unless `keep_unassessed` is set.
    assert images[7].mean() > 8
    horizontal_detail = compute_mean_difference(images[7][100:260, 104:350], images[7][100:260, 100:346])
    assert (horizontal_detail > 0.5) == keep_unassessed


def test_unfamiliar_frame_is_black_unless_keep_unassessed_is_set(run_cli, model, tmp_path):
    video_path, page_path = write_video(tmp_path / "a.mp4", [render_screen()] * 3), tmp_path / "review.html"
    arguments = "review", model, video_path, "--out", page_path, "--backend", "onnxruntime", "--distance-limit", 0.01
    _, stdout, _ = run_cli(*arguments)
    assert stdout.startswith("0 s of 0.1 s assessed. Not assessed: 0.1 s unfamiliar.")
    assert read_proxy_images(page_path)[0].max() < 5
    run_cli(*arguments, "--keep-unassessed")
    assert read_proxy_images(page_path)[0].mean() > 50


@pytest.mark.parametrize(("file_name", "options"), [("a.avi", "-c:v mjpeg -q:v 2"), ("a.mkv", "-c:v ffv1 -s 641x361")])
def test_proxy_video_is_h264_yuv420p_and_is_skipped_by_directory_scans(model, tmp_path, file_name, options):
    video_path = encode_with_ffmpeg(tmp_path / file_name, [render_screen()] * 3, options)
    proxy_path = find_proxy_video(write_scripted_review(model, video_path, [0.1] * 3))
    ffprobe_output = run_tool("ffprobe", "-show_entries", "stream=codec_name,pix_fmt", "-of", "csv=p=0", proxy_path)
    assert ffprobe_output.split() == [b"h264,yuv420p"]
    assert scan_directory(tmp_path).files == [video_path]


def test_later_field_with_another_aspect_ratio_is_letterboxed(model, frame, tmp_path):
    wide_screen = compose_screen(np.hstack([frame, frame])[:, :520], (640, 360))
    video_path = write_video(tmp_path / "a.mp4", [render_screen()] * 2 + [wide_screen] * 4, range(0, 3000, 500))
    foreground_mask = read_proxy_images(write_scripted_review(model, video_path, [0.1] * 6))[5].max(2) > 30
    assert foreground_mask.any(0).sum() / foreground_mask.any(1).sum() == pytest.approx(520 / 308, rel=0.03)


@pytest.mark.slow
def test_size_limit_evicts_the_lowest_scoring_stills_but_no_thumbnail(model, review, tmp_path, monkeypatch):
    monkeypatch.setattr("ecam.apps.review.peak_frames._MAX_TOTAL_STILL_BYTES", 50_000)
    html = write_scripted_review(model, review.video_path, review.scores, tmp_path / "review.html").read_text()
    has_still = [value != "null" for value in re.findall(r'"stillUrl": (null|")', html)]
    assert has_still[2]
    assert sum(has_still) < 5
    assert html.count('"thumbnailUrl": "data:') == 5


def test_new_review_replaces_the_previous_proxy_video(model, tmp_path):
    video_path = write_video(tmp_path / "review.mp4", [render_screen()] * 2)
    previous_proxy_path = find_proxy_video(write_scripted_review(model, video_path, [0.1] * 2))
    page_path = write_scripted_review(model, video_path, [0.1] * 2, threshold=0.6)
    assert find_proxy_video(page_path) != previous_proxy_path
    assert video_path.exists()


def test_page_with_saved_marks_is_not_overwritten(model, tmp_path):
    video_path = write_video(tmp_path / "review.mp4", [render_screen()] * 2)
    page_path = write_scripted_review(model, video_path, [0.1] * 2, threshold=0.6)
    page_path.write_text(page_path.read_text().replace('"application/json">{}', '"application/json">{"patient":"7"}'))
    with pytest.raises(EcamError, match="contains saved marks"):
        write_scripted_review(model, video_path, [0.1] * 2)


# The reason determines whether the proxy video shows a rejected frame blurred or black.
def test_dark_tissue_is_rejected_as_too_dark(classifier, frame):
    screen = compose_screen(frame, (640, 360), 0.2)
    dark_screen_with_bright_text = np.where(screen > 250, screen, screen // 30)
    dark_frames = screen // 30, dark_screen_with_bright_text, frame // 12, frame // 40
    assert {classifier.predict(pixels).reason for pixels in dark_frames} == {"too dark"}


def test_empty_screen_is_rejected_as_no_tissue(classifier, frame):
    screen = compose_screen(frame, (640, 360), 0.2)
    empty_screens = screen * (screen > 250), np.zeros_like(screen), np.full_like(screen, 16)
    assert {classifier.predict(pixels).reason for pixels in empty_screens} == {"no tissue in view"}
