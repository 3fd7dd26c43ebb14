"""`Stream`, which scores every frame synchronously."""

import pytest

from ecam import EcamError, Stream


@pytest.fixture
def alerting_stream(classifier, frame, monkeypatch):
    """A stream that has scored four positive frames, and has an active alert."""
    monkeypatch.setattr(classifier, "threshold", 1e-6)
    stream = Stream(classifier)
    assert [stream.push(frame, frame_index / 4).alert for frame_index in range(4)] == [False, False, True, True]
    return stream


def test_decreasing_time_raises_and_keeps_events(alerting_stream, frame):
    with pytest.raises(EcamError, match="reset"):
        alerting_stream.push(frame, 0)
    assert len(alerting_stream.events) == 1


def test_reset_clears_alert_and_events_and_restarts_time(alerting_stream, frame):
    alerting_stream.reset()
    assert alerting_stream.push(frame, 0).alert is False
    assert alerting_stream.events == []


@pytest.mark.parametrize("check_quality", [True, False])
def test_frozen_image_in_recording_is_assessed(classifier, frame, monkeypatch, check_quality):
    monkeypatch.setattr(classifier, "check_quality", check_quality)
    stream = Stream(classifier)
    assert all(stream.push(frame, time_s).prediction.label for time_s in (0, 2))
