"""Synthetic recordings with scripted scores, so that the events of their reviews are known."""

from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ecam import Classifier
from ecam.apps.review.page import write_review
from ecam.imaging.synthetic import compose_screen, vessel_frame
from helpers.support import write_video

SENSITIVE_COLOR = 0, 0, 255
"""The color of content outside the field, which must not appear in any saved image."""


class ReviewedRecording(NamedTuple):
    """A review page, its recording, and the scripted score of each frame."""

    page_path: Path
    video_path: Path
    scores: list[float]


@cache
def _render_tissue(seed):
    return vessel_frame(seed, 384)[0]


def render_screen(frame_index=0, seed=1):
    """Render a 640x360 screen. A dark marker near the top identifies the frame by cycling through ten positions."""
    tissue = np.roll(_render_tissue(seed), 3 * frame_index, 1)
    tissue[50:90, 45 + 29 * (frame_index % 10) :][:, :29] = 70, 10, 10
    pixels = compose_screen(tissue, (640, 360), 0.2).copy()
    pixels[200:230, 10:60] = SENSITIVE_COLOR  # in the border
    pixels[2:12, 182:200] = SENSITIVE_COLOR  # in a corner of the field's bounding box
    return pixels


def render_screens(frame_count, seed=1):
    """Render the first `frame_count` screens of a recording."""
    return [render_screen(frame_index, seed) for frame_index in range(frame_count)]


def get_marker_x(frame_index):
    """Return the expected center of a frame's marker, as a fraction of the field's width."""
    return (45 + 29 * (frame_index % 10 + 0.5)) / 384


def locate_marker_and_heatmap(pixels):
    """Return the centers of the marker and the heatmap (None if absent), as fractions of the width of `pixels`."""
    height, width = pixels.shape[:2]
    marker_row, heatmap_row = (pixels[round(height * y_fraction) :][:20].mean(0) for y_fraction in (0.2, 0.66))
    marker_columns = np.flatnonzero((marker_row[:, 1] < 25) & (marker_row[:, 0] > 45))
    heatmap_columns = np.flatnonzero(heatmap_row[:, 1] > 2 * heatmap_row[:, 2] + 10)
    return np.median(marker_columns) / width, np.median(heatmap_columns) / width if heatmap_columns.size else None


class ScriptedClassifier(Classifier):
    """A classifier with real field detection and rejection, but with scripted results for assessed frames.

    A frame's score is the next one in `scores`, and its heatmap is 1 in a patch below the marker and 0 elsewhere.
    """

    def __init__(self, model_path, scores, threshold):
        super().__init__(model_path, backend="onnxruntime", device="cpu", threshold=threshold, distance_limit=np.inf)
        self._indexed_scores = enumerate(scores)

    def predict(self, frame, **options):
        frame_index, score = next(self._indexed_scores)
        prediction = super().predict(frame, **options)
        if prediction.reason:
            return prediction
        heatmap = np.zeros_like(prediction.heatmap)
        center_x = round(get_marker_x(frame_index) * heatmap.shape[1])
        heatmap[180:240, center_x - 14 : center_x + 14] = 1
        return replace(prediction, score=score, label=self.card.classes[score >= self.threshold], heatmap=heatmap)


def write_scripted_review(model_path, video_path, scores, output_path=None, *, threshold=0.5, **options):
    """Review a video with one scripted score per frame, and return the page's path (by default next to the video)."""
    output_path = output_path or video_path.with_name("review.html")
    with ScriptedClassifier(model_path, scores, threshold) as classifier:
        write_review(classifier, model_path, video_path, output_path, **options)
    return output_path


def write_five_event_video(path, seed=1):
    """Write 20 s at 5 frames per second, and return the path and the scores.

    The scores give events from 2 to 4 s, from 6 to 8 s and so on. The third event has the highest score.
    """
    scores = [(0.95 if index // 20 == 2 else 0.9) if index % 20 >= 10 else 0.05 for index in range(100)]
    return write_video(path, render_screens(100, seed), range(0, 20_000, 200)), scores
