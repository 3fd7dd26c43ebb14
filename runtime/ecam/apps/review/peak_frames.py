"""Selection of each event's highest-scoring frame. The page embeds these, so it is usable without the proxy video."""

from dataclasses import dataclass
from typing import NamedTuple

from ecam.apps.review.frame_renderer import FrameRenderer
from ecam.inference.prediction import Prediction
from ecam.media.video.canvas import Canvas
from ecam.render.pages import encode_image_url

_MAX_TOTAL_STILL_BYTES = 12 << 20


@dataclass
class PeakFrame:
    """The highest-scoring frame of an event.

    Attributes:
        score: The frame's score, from 0 to 1.
        label: The frame's predicted class.
        thumbnail_url: A data URL of the thumbnail for the list of events.
        still_url: A data URL of the frame as the proxy video stores it. If the stills exceed 12 MB in total, it is None
            for the lowest-scoring events.
    """

    score: float
    label: str | None
    thumbnail_url: str
    still_url: str | None


class _Candidate(NamedTuple):
    prediction: Prediction
    canvas: Canvas
    renderer: FrameRenderer


class PeakFrameCollector:
    """Tracks the highest-scoring frame of the current event, and encodes it when the event ends.

    Attributes:
        peak_frames: One entry for each completed event, in order.
    """

    def __init__(self) -> None:
        self.peak_frames: list[PeakFrame] = []
        self._candidate: _Candidate | None = None
        self._total_still_bytes = 0

    def update_candidate(self, prediction: Prediction, canvas: Canvas, renderer: FrameRenderer) -> None:
        """Make `canvas`, rendered by `renderer`, the candidate if `prediction` has the highest score so far."""
        if self._candidate is None or (prediction.score or 0) > (self._candidate.prediction.score or 0):
            self._candidate = _Candidate(prediction, canvas, renderer)

    def discard_candidate(self) -> None:
        """Discard the candidate, because its frames did not become an event."""
        self._candidate = None

    def commit_candidate(self) -> None:
        """Append the candidate to `peak_frames`, and evict the lowest-scoring stills that exceed the size limit."""
        assert self._candidate is not None
        prediction, canvas, renderer = self._candidate
        self._candidate = None
        canvas_pixels = canvas.convert_to_rgb()
        still_url = encode_image_url(canvas_pixels, quality=75)
        thumbnail_url = encode_image_url(renderer.render_thumbnail(canvas_pixels), quality=80)
        self.peak_frames.append(PeakFrame(prediction.score or 0, prediction.label, thumbnail_url, still_url))
        self._total_still_bytes += len(still_url)
        while self._total_still_bytes > _MAX_TOTAL_STILL_BYTES:
            evicted_peak = min((peak for peak in self.peak_frames if peak.still_url), key=lambda peak: peak.score)
            self._total_still_bytes -= len(evicted_peak.still_url or "")
            evicted_peak.still_url = None
