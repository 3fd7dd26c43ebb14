import pytest

from helpers.reviews import ReviewedRecording, write_five_event_video, write_scripted_review

# This name needs escaping in a spreadsheet, in HTML, in CSV and in a URL.
VIDEO_NAME = "=<img src=x onerror=alert(1)>, 'ü' #1.mkv"


@pytest.fixture(scope="session")
def review(model, tmp_path_factory):
    """The review of a recording with five events."""
    video_path, scores = write_five_event_video(tmp_path_factory.mktemp("case") / VIDEO_NAME)
    page_path = write_scripted_review(model, video_path, scores, video_path.with_name("case #1 & ü.html"))
    return ReviewedRecording(page_path, video_path, scores)


@pytest.fixture
def page_opener(chromium):
    """A function that opens an HTML file in a new tab. A script error or a network request fails the test."""
    context = chromium.new_context(viewport={"width": 1366, "height": 650})
    context.set_default_timeout(15_000)
    script_errors, request_urls = [], []

    def open_page(path):
        page = context.new_page()
        page.on("pageerror", lambda error: script_errors.append(error))
        page.on("request", lambda request: request_urls.append(request.url))
        page.goto(path.as_uri())
        page.wait_for_selector("#frame-canvas[data-time]")
        return page

    yield open_page
    context.close()
    assert not script_errors
    assert not [url for url in request_urls if not url.startswith(("file:", "data:", "blob:"))]
