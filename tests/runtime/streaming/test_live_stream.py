"""`LiveStream`, which scores the newest frame on a worker thread."""

import queue
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from ecam import FrameError, LiveStream
from ecam.apps.viewer import render_live_frame
from ecam.imaging.synthetic import compose_screen

TIMEOUT_S = 30


@pytest.fixture
def blocking_classifier(classifier):
    """A classifier whose `predict` releases the semaphore `call_started`, and then blocks on `call_allowed`."""
    call_started, call_allowed = threading.Semaphore(0), threading.Semaphore(0)

    def predict_when_allowed(*args, **kwargs):
        call_started.release()
        assert call_allowed.acquire(timeout=TIMEOUT_S)
        return classifier.predict(*args, **kwargs)

    return SimpleNamespace(
        predict=predict_when_allowed,
        threshold=0.5,
        field="auto",
        check_quality=True,
        call_started=call_started,
        call_allowed=call_allowed,
    )


def test_submit_copies_newest_frame_and_drops_older_ones_without_blocking(blocking_classifier, classifier, frame):
    results, capture_buffer = [], frame.copy()
    with LiveStream(blocking_classifier, on_result=results.append) as live_stream:
        live_stream.submit(capture_buffer)
        assert blocking_classifier.call_started.acquire(timeout=TIMEOUT_S)
        indices = [live_stream.submit(capture_buffer) for _ in range(60)]
        assert indices[-1] == 60
        capture_buffer[:] = 0  # a capture card reuses its buffer
        blocking_classifier.call_allowed.release(2)
    assert [result.index for result in results] == [0, 60]
    assert live_stream.dropped == 59
    assert results[1].prediction.score == classifier.predict(frame).score


def test_latest_result_expires_after_max_age(classifier, frame, monkeypatch):
    fake_time, results = SimpleNamespace(monotonic=lambda: 0.0), queue.Queue()
    monkeypatch.setattr("ecam.streaming.live_stream.time", fake_time)
    with LiveStream(classifier, on_result=results.put) as live_stream:
        live_stream.submit(frame)
        assert results.get(timeout=TIMEOUT_S) is live_stream.latest()
        fake_time.monotonic = lambda: 0.6
        assert live_stream.latest() is None


def test_viewer_draws_notice_when_there_is_no_current_result(frame):
    assert (render_live_frame(frame, None) != frame).any()


def test_reset_discards_result_of_frame_in_progress(blocking_classifier, frame):
    with LiveStream(blocking_classifier, max_age_s=1e9) as live_stream:
        live_stream.submit(frame)
        assert blocking_classifier.call_started.acquire(timeout=TIMEOUT_S)
        live_stream.reset()
        blocking_classifier.call_allowed.release()
    assert live_stream.latest() is None


@pytest.mark.parametrize(("check_quality", "frozen_reason"), [(True, "no signal"), (False, None)])
def test_frozen_image_is_rejected_if_quality_is_checked(classifier, frame, monkeypatch, check_quality, frozen_reason):
    monkeypatch.setattr(classifier, "check_quality", check_quality)
    rng, results, reasons = np.random.default_rng(0), queue.Queue(), []
    with LiveStream(classifier, on_result=results.put) as live_stream:
        for frame_index, x_offset in enumerate([0, 3, 6, 6, 6, 6, 6, 9]):
            noise = rng.integers(0, 3, (360, 640, 3), np.uint8)
            screen = compose_screen(np.roll(frame, x_offset, 1), (640, 360), 0.2) + noise
            screen[300:310, 10:40] = 30 * frame_index  # the on-screen clock keeps changing
            live_stream.submit(screen, frame_index * 0.4)
            reasons.append(results.get(timeout=TIMEOUT_S).prediction.reason)
    assert reasons == [*[None] * 5, frozen_reason, frozen_reason, None]


def test_worker_exception_is_raised_on_calling_thread(classifier):
    too_wide_frame = np.random.default_rng(0).integers(60, 255, (16, 9000, 3), np.uint8)
    with pytest.raises(FrameError, match="working size must be"), LiveStream(classifier) as live_stream:
        live_stream.submit(too_wide_frame)
