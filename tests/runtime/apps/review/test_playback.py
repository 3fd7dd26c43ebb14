"""Playback, layout and printing of the review page, in Chromium."""

import io
import re
from datetime import date

import numpy as np
import pytest
from PIL import Image, ImageFilter

from ecam import VideoError
from helpers.reviews import (
    get_marker_x,
    locate_marker_and_heatmap,
    render_screen,
    render_screens,
    write_scripted_review,
)
from helpers.support import run_tool, write_video

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.slow


def enter_time(page, text):
    page.fill("#time", text)
    page.press("#time", "Enter")


def capture_frame(page, time_ms=None):
    """Return a screenshot of the frame without its black margins, after waiting for the one at `time_ms`, if given."""
    if time_ms is not None:
        page.wait_for_selector(f'#frame-canvas[data-time="{time_ms}"]')
    viewport_box = page.locator("#viewport").bounding_box()
    width = viewport_box["height"] * page.evaluate("reviewData.imageSize[0] / reviewData.imageSize[1]")
    clip_box = viewport_box | {"x": viewport_box["x"] + (viewport_box["width"] - width) / 2, "width": width}
    return np.asarray(Image.open(io.BytesIO(page.screenshot(clip=clip_box))).convert("RGB")).astype(int)


def test_each_navigation_control_shows_the_target_frame_with_its_heatmap(page_opener, review):
    page = page_opener(review.page_path)

    def assert_frame_is_shown(frame_index):
        expect(page.locator("#frame-result")).to_contain_text(f"(frame {frame_index})")
        actual_positions = locate_marker_and_heatmap(capture_frame(page, 200 * frame_index))
        assert actual_positions == pytest.approx([get_marker_x(frame_index)] * 2, abs=0.02)

    assert_frame_is_shown(10)
    enter_time(page, "0:07,3")
    assert_frame_is_shown(36)
    for key, frame_index in ((".", 37), (".", 38), (",", 37), ("ArrowRight", 50)):
        page.keyboard.press(key)
        assert_frame_is_shown(frame_index)
    chart_box = page.locator("#chart").bounding_box()
    page.mouse.click(chart_box["x"] + chart_box["width"] * 14.9 / 20, chart_box["y"] + 40)
    assert_frame_is_shown(74)
    enter_time(page, "19.9")
    assert_frame_is_shown(99)


def test_heatmap_stays_synchronized_while_an_event_plays(page_opener, review):
    page = page_opener(review.page_path)
    page.select_option("#speed", "0.25")  # slow enough to capture several frames on a loaded machine
    page.click("#play-event")
    marker_positions = set()
    while page.evaluate("player.isPlaying()"):
        marker_x, heatmap_x = locate_marker_and_heatmap(capture_frame(page))
        assert heatmap_x == pytest.approx(marker_x, abs=0.02)
        marker_positions.add(round(marker_x, 1))
    assert len(marker_positions) >= 2
    # Playback stops on the event's last frame.
    assert locate_marker_and_heatmap(capture_frame(page, 3800))[0] == pytest.approx(get_marker_x(19), abs=0.02)


def test_heatmap_toggle_opacity_and_outline_change_the_overlay(page_opener, review):
    page = page_opener(review.page_path)
    default_pixels = capture_frame(page)
    page.keyboard.press("h")
    base_pixels = capture_frame(page)
    page.keyboard.press("h")
    default_difference, relative_differences = np.abs(default_pixels - base_pixels).sum(), []
    for opacity in ("0", "0.25", "1"):
        page.locator("#opacity").fill(opacity)
        relative_differences.append(np.abs(capture_frame(page) - base_pixels).sum() / default_difference)
    assert locate_marker_and_heatmap(base_pixels)[1] is None
    assert relative_differences == pytest.approx([0, 0.5, 2], abs=0.1)
    page.keyboard.press("o")
    outline_pixel_count = (capture_frame(page) > base_pixels + 60).any(2).sum()
    assert 0 < outline_pixel_count < (default_pixels > base_pixels + 30).any(2).sum()


def test_events_are_listed_and_the_header_links_to_the_highest_scoring_one(page_opener, review):
    page = page_opener(review.page_path)
    expect(page.locator("h1")).to_have_text("20 s of 20 s assessed. 5 events.")
    expect(page.locator("#video-name")).to_have_text(review.video_path.name)
    expect(page.locator("#event-list li").nth(2)).to_have_text(
        "Event 3: 0:10.0 to 0:12.02.0 s, malignant, score 0.95, the worstNot marked"
    )
    is_loaded = page.eval_on_selector_all("#event-list img", "images => images.map(image => image.naturalWidth > 0)")
    assert is_loaded == [True] * 5
    page.get_by_text("Worst: event 3").click()
    expect(page.locator("#event-heading")).to_have_text("Event 3 of 5")
    assert "below 0.50, blue from there" in page.locator("#viewer .legend img").get_attribute("alt")
    assert page.title().startswith(review.video_path.name)


def test_frame_after_a_short_event_is_not_part_of_the_event(page_opener, model, tmp_path):
    video_path = write_video(tmp_path / "a.mp4", render_screens(30), range(0, 6000, 200))
    page = page_opener(write_scripted_review(model, video_path, [0.3] * 10 + [0.9, 0.99] + [0.3] * 18))
    expect(page.locator("#frame-result")).to_have_text("Called malignant, score 0.99 (frame 11)")
    page.keyboard.press(".")
    expect(page.locator("#frame-result")).to_contain_text("Called benign")
    expect(page.locator("#event-panel")).not_to_contain_text("called malignant")
    expect(page.locator("#agree")).to_be_disabled()


def test_headline_reports_the_assessed_and_unassessed_time(page_opener, run_cli, model, tmp_path):
    blurred_screen = render_screen()
    field_image = Image.fromarray(blurred_screen[:, 190:620])
    blurred_screen[:, 190:620] = np.asarray(field_image.filter(ImageFilter.GaussianBlur(9)))
    frames = [render_screen() // 30] * 50 + [render_screen()] * 2 + [blurred_screen] * 28
    video_path, page_path = write_video(tmp_path / "a.mp4", frames, range(0, 40_000, 500)), tmp_path / "review.html"
    options = "--backend", "onnxruntime", "--threshold", 0.99, "--distance-limit", "inf"
    status, stdout, _ = run_cli("review", model, video_path, "--out", page_path, *options)
    headline = "1 s of 40 s assessed. No event in that time."
    unassessed_summary = "Not assessed: 25 s too dark, 14 s blurred."
    assert (status, stdout.splitlines()[0]) == (0, f"{headline} {unassessed_summary}")
    page = page_opener(page_path)
    assert page.inner_text("body").startswith(headline)
    assert unassessed_summary in page.inner_text("#summary")
    expect(page.locator("#frame-result")).to_contain_text("Not assessed: too dark")


def test_range_without_frames_is_shown_as_a_gap(page_opener, model, tmp_path):
    times_ms = [*range(0, 4000, 200), *range(58_000, 60_000, 200)]
    video_path = write_video(tmp_path / "a.mkv", render_screens(30), times_ms)
    page = page_opener(write_scripted_review(model, video_path, [0.1] * 30))
    expect(page.locator("h1")).to_contain_text("6 s of 1 min assessed")
    expect(page.locator("#unassessed-list")).to_have_text("0:04.0 to 0:58.0: no frames")
    assert page.get_attribute(".score-line", "d").count("M") == 2
    enter_time(page, "30")
    expect(page.locator("#frame-result")).to_have_text("Not assessed: no frames")
    assert capture_frame(page, 30_000)[5:-5, 5:-5].max() < 10
    page.keyboard.press(".")
    assert locate_marker_and_heatmap(capture_frame(page, 58_000))[0] == pytest.approx(get_marker_x(20), abs=0.02)


def test_truncated_file_ends_in_an_unreadable_gap(page_opener, model, review, tmp_path):
    content = review.video_path.read_bytes()
    (video_path := tmp_path / "a.mkv").write_bytes(content[: len(content) // 2])
    with pytest.raises(VideoError):
        write_scripted_review(model, video_path, review.scores)
    page = page_opener(page_path := tmp_path / "review.html")
    headline_pattern = re.compile(r"^(9|10)[.\d]* s of (19.8|20) s assessed, of a damaged file")
    expect(page.locator("h1")).to_contain_text(headline_pattern)
    expect(page.locator("#unassessed-list")).to_contain_text("unreadable")
    assert str(tmp_path) not in page_path.read_text()


def test_long_timeline_has_minute_ticks_and_clickable_zoomable_events(page_opener, model, tmp_path):
    times_ms = [*range(0, 2000, 200), *range(400_000, 402_000, 200), *range(875_000, 877_000, 200)]
    video_path = write_video(tmp_path / "a.mp4", render_screens(30), times_ms)
    page = page_opener(write_scripted_review(model, video_path, [0.1] * 10 + [0.9] * 10 + [0.1] * 10))
    assert page.locator("#chart text").all_text_contents() == [f"{minute}:00" for minute in range(15)]
    enter_time(page, "0")
    band_box = page.locator("#event-bands button").bounding_box()
    page.mouse.click(band_box["x"] + 1, band_box["y"] + 9)  # the band's edge, which is above a gap
    assert band_box["width"] >= 12
    assert page.inner_text("#event-heading") == "Event 1 of 1"
    for _ in range(3):
        page.click("#zoom-in")
    assert page.locator("#event-bands button").bounding_box()["width"] > 100


@pytest.mark.parametrize(("width", "height"), [(1366, 650), (820, 1180), (360, 740)])
def test_layout_fits_a_laptop_screen_and_stacks_on_narrower_ones(page_opener, review, width, height):
    page = page_opener(review.page_path)
    page.set_viewport_size({"width": width, "height": height})
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    element_ids = "viewport", "frame-result", "timeline", "agree", "status"
    boxes = {element_id: page.locator(f"#{element_id}").bounding_box() for element_id in element_ids}
    if width > 1000:
        assert boxes["viewport"]["height"] > 300
        assert all(box["y"] + box["height"] <= height for box in boxes.values())
    else:
        assert [box["y"] for box in boxes.values()] == sorted(box["y"] for box in boxes.values())


def test_saved_page_shows_events_and_marks_without_the_proxy_video(page_opener, chromium, review, tmp_path):
    page = page_opener(review.page_path)
    page.keyboard.press("d")
    page.fill("#patient", "</script><b>7")
    with page.expect_download() as download:
        page.click("#save-page")
    download.value.save_as(saved_path := tmp_path / "saved.html")
    saved_page = chromium.new_page()  # a new context, with empty storage
    saved_page.goto(saved_path.as_uri())
    expect(saved_page.locator("#event-list .mark-status")).to_have_text(["Disagreed: benign", *["Not marked"] * 4])
    expect(saved_page.locator("#patient")).to_have_value("</script><b>7")
    expect(saved_page.locator("#notice")).to_contain_text("beside this page")
    saved_page.keyboard.press("ArrowRight")
    saved_page.wait_for_timeout(300)
    actual_positions = locate_marker_and_heatmap(capture_frame(saved_page, 6000))
    assert actual_positions == pytest.approx([get_marker_x(30)] * 2, abs=0.02)
    saved_page.close()


def test_printed_page_is_a_case_report(page_opener, model, review, tmp_path):
    frames = [render_screen(index) // (30 if 42 <= index < 48 else 1) for index in range(100)]
    video_path = write_video(tmp_path / "a.mp4", frames, range(0, 20_000, 200))
    page = page_opener(write_scripted_review(model, video_path, review.scores))
    for key in ("a", "ArrowRight", "d"):
        page.keyboard.press(key)
    page.fill("#patient", "P-7")
    page.pdf(path=(pdf_path := tmp_path / "a.pdf"), format="A4")
    text = " ".join(run_tool("pdftotext", pdf_path, "-").decode().split())
    assert re.findall(r"Event (\d): \d:\d\d\.\d to .*?(Agreed: \w+|Disagreed: \w+|Not marked)", text) == [
        ("1", "Agreed: malignant"),
        ("2", "Disagreed: benign"),
        *((event_number, "Not marked") for event_number in "345"),
    ]
    for expected_phrase in (
        "18.8 s of 20 s assessed",
        "0:08.4 to 0:09.6: too dark",
        model.name,
        date.today().isoformat(),
        "P-7",
        "not a resection margin",
    ):
        assert expected_phrase in text
    assert "Export" not in text
    assert run_tool("pdfimages", "-list", pdf_path).count(b"jpeg") == 5
