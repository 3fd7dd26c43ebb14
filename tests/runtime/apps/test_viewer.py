"""Submission of a source's frames to a live stream."""

from types import SimpleNamespace

from ecam import LiveStream
from ecam.apps.viewer import FrameFeeder


def test_feeder_warms_up_before_the_first_frame_of_each_size_even_if_it_is_black(classifier, frame, monkeypatch):
    images, warmup_calls = [frame * 0, frame, frame[:, :400], frame[:, :400]], []
    frames = (SimpleNamespace(pixels=pixels, time_s=index / 100) for index, pixels in enumerate(images))
    monkeypatch.setattr("ecam.apps.viewer.read_frames", lambda *_, **__: frames)
    with LiveStream(classifier) as live_stream:

        def record_warmup(requests):
            warmup_calls.append((live_stream.submitted, requests[0].geometry.size))

        monkeypatch.setattr(classifier._pipeline, "warm_up", record_warmup)
        FrameFeeder(live_stream, "camera:0").submit_frames()
    assert warmup_calls == [(0, (458, 308)), (2, (400, 308))]
