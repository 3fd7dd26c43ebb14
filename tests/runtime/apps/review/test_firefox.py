"""The review page in Firefox, which has a separate localStorage for each file, and another video decoder."""

import io
import shutil
import socket

import numpy as np
import pytest
from PIL import Image

from helpers.reviews import get_marker_x, locate_marker_and_heatmap

pytestmark = pytest.mark.slow

ARROW_RIGHT = "\ue014"  # WebDriver's key code


@pytest.fixture(scope="module")
def firefox():
    if not (firefox_path := shutil.which("firefox-esr")):
        pytest.skip("`firefox-esr` was not found on PATH")
    from marionette_driver.marionette import Marionette

    with socket.create_server(("127.0.0.1", 0)) as server:
        free_port = server.getsockname()[1]
    browser = Marionette("127.0.0.1", free_port, bin=firefox_path, headless=True, gecko_log="-")
    try:
        browser.start_session()
        browser.timeout.implicit = 20
        browser.set_window_rect(width=1366, height=740)
        yield browser
    finally:
        browser.cleanup()


def press_keys(browser, *keys):
    for key in keys:
        browser.actions.sequence("key", "keyboard").key_down(key).key_up(key).perform()


def test_marks_from_two_tabs_are_merged_and_persist_after_a_reload(firefox, review):
    tab_handles = [firefox.current_window_handle, firefox.open("tab")["handle"]]
    for tab_handle in tab_handles:
        firefox.switch_to_window(tab_handle)
        firefox.navigate(review.page_path.as_uri())
    firefox.switch_to_window(tab_handles[0])
    press_keys(firefox, *["a", ARROW_RIGHT] * 4)
    firefox.find_element("id", "patient").send_keys("P-7")
    firefox.switch_to_window(tab_handles[1])
    press_keys(firefox, *[ARROW_RIGHT] * 4, "d")
    for tab_handle in tab_handles:
        firefox.switch_to_window(tab_handle)
        firefox.refresh()
        status_elements = firefox.find_elements("css selector", ".mark-status")
        statuses = [element.get_property("textContent") for element in status_elements]
        assert statuses == [*["Agreed: malignant"] * 4, "Disagreed: benign"]
        assert firefox.find_element("id", "patient").get_property("value") == "P-7"


def test_stepping_shows_each_frame_with_its_heatmap(firefox, review):
    firefox.navigate(review.page_path.as_uri())
    for frame_index in (10, 11, 12, 13):
        canvas = firefox.find_element("css selector", f'#frame-canvas[data-time="{200 * frame_index}"]')
        assert not firefox.find_element("id", "notice").is_displayed()  # the proxy video is drawn, not a still
        pixels = np.asarray(Image.open(io.BytesIO(firefox.screenshot(canvas, format="binary"))).convert("RGB"))
        margin = round((pixels.shape[1] - len(pixels) * 450 / 360) / 2)
        actual_positions = locate_marker_and_heatmap(pixels[:, margin:-margin].astype(int))
        assert actual_positions == pytest.approx([get_marker_x(frame_index)] * 2, abs=0.02)
        press_keys(firefox, ".")
