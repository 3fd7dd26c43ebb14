"""Tracking of the field of view through a video, so that it does not change from frame to frame.

The field is detected every 0.1 s. The tracker keeps one outline until the frame size changes, or until a different
outline, the candidate, has persisted for long enough. A shadow makes the detected field smaller, but shadows move. A
smaller candidate must therefore keep its shape, whereas a larger one only has to stay larger.

Insets, text and static overlays are excluded as soon as they are detected, and until 2 s after their last detection.
"""

import math

import numpy as np

from ecam.array_types import Size
from ecam.imaging.field_detection.detector import AREA_MASK_SIZE, FieldDetection, detect_field, subtract_overlays
from ecam.imaging.field_detection.thumbnail import Thumbnail
from ecam.imaging.frame import Frame
from ecam.imaging.geometry import Box, Field
from ecam.rejection import NO_TISSUE, Rejection
from ecam.streaming.static_overlays import StaticOverlayDetector

_DETECTION_INTERVAL_S = 0.1
_GROW_DELAY_S = 0.3  # longer than a flash
_SHRINK_DELAY_S = 2.0  # longer than a shadow keeps its shape
_OVERLAY_TIMEOUT_S = 2.0  # longer than glare makes text undetectable
_OVERLAY_JITTER_PIXELS = 2  # an overlay's detected box moves by this much between frames
_MAX_DARK_SCREEN_LEVEL = 20  # the mean over the whole screen
_AREA_TOLERANCE = 0.02  # two outlines are equivalent if neither has a larger fraction of its area outside the other


class FieldTracker:
    """Tracks the field of view through one video.

    Attributes:
        last_detection: The result of `detect_field` for the last frame, or None if detection was skipped for it.
    """

    def __init__(self) -> None:
        self._reset_state((0, 0))
        self.last_detection: FieldDetection | None = None

    def _reset_state(self, frame_size: Size) -> None:
        self._frame_size = frame_size
        self._last_detection_s = -math.inf
        self._outline: Field | None = None
        self._candidate: tuple[Field, float] | None = None  # a different outline, and when it was first detected
        self._overlay_times_s: dict[Box, float] = {}  # when each overlay was last detected
        self._static_overlay_detector = StaticOverlayDetector()
        self._field: Field | None = None  # `_outline` minus the overlays

    def update(self, frame: Frame, time_s: float) -> Field | None:
        """Process the next frame.

        Args:
            frame: The frame.
            time_s: Its time in seconds.

        Returns:
            The tracked field, or None while the video shows no field. A dark frame keeps the current field.
        """
        if frame.size != self._frame_size:
            self._reset_state(frame.size)
        self.last_detection = None
        if self._field is None or abs(time_s - self._last_detection_s) >= _DETECTION_INTERVAL_S:
            self._last_detection_s = time_s
            self._field = self._run_detection(Thumbnail.from_frame(frame), time_s)
        return self._field

    def _run_detection(self, thumbnail: Thumbnail, time_s: float) -> Field | None:
        """Detect one frame's field, update the outline and the overlays with it, and return the tracked field."""
        detection = self.last_detection = detect_field(thumbnail)
        detected_outline = Field(detection.outline) if isinstance(detection, Field) else None
        if self._outline is None:
            self._outline = detected_outline
        else:
            self._update_outline(self._outline, detected_outline, time_s)
        if self._outline is None:
            return None
        if detection == Rejection(NO_TISSUE) and thumbnail.planes.mean() > _MAX_DARK_SCREEN_LEVEL:
            return None  # a menu or a form, as opposed to tissue that is too dark to detect
        if isinstance(detection, Field):
            self._static_overlay_detector.add_thumbnail(thumbnail, self._outline)
            self._update_overlays([*detection.excluded, *self._static_overlay_detector.boxes], time_s)
        region = self._outline.get_bounding_box(*self._frame_size)
        field = subtract_overlays(self._outline, region, list(self._overlay_times_s))
        return field if isinstance(field, Field) else None

    def _update_overlays(self, detected_boxes: list[Box], time_s: float) -> None:
        """Add or refresh the overlays in `detected_boxes`, and remove those that have timed out."""
        for box in detected_boxes:
            known_box = next((overlay for overlay in self._overlay_times_s if overlay.contains(box)), None)
            self._overlay_times_s[known_box or box.expand(_OVERLAY_JITTER_PIXELS)] = time_s
        self._overlay_times_s = {
            box: detected_s
            for box, detected_s in self._overlay_times_s.items()
            if abs(time_s - detected_s) < _OVERLAY_TIMEOUT_S
        }

    def _update_outline(self, current: Field, detected: Field | None, time_s: float) -> None:
        """Replace the `current` outline with `detected` if that kind of change has persisted for long enough."""
        if detected is None or self._compute_mismatch(detected, current) <= _AREA_TOLERANCE:
            self._candidate = None
            return
        is_growing = self._compute_fraction_outside(detected, current) > _AREA_TOLERANCE
        candidate, first_detected_s = self._candidate or (detected, time_s)
        was_growing = self._compute_fraction_outside(candidate, current) > _AREA_TOLERANCE
        if is_growing != was_growing or (
            not is_growing and self._compute_mismatch(detected, candidate) > _AREA_TOLERANCE / 2
        ):
            candidate, first_detected_s = detected, time_s
        self._candidate = candidate, first_detected_s
        if time_s - first_detected_s >= (_GROW_DELAY_S if is_growing else _SHRINK_DELAY_S):
            self._outline, self._candidate = detected, None

    def _compute_mismatch(self, first: Field, second: Field) -> float:
        """Return the larger of the fractions of each field that lie outside the other."""
        return max(self._compute_fraction_outside(first, second), self._compute_fraction_outside(second, first))

    def _compute_fraction_outside(self, field: Field, other: Field) -> float:
        """Return the fraction of the area of `field` that lies outside `other`."""
        screen = Box(0, 0, *self._frame_size)
        mask, other_mask = field.render_mask(screen, *AREA_MASK_SIZE), other.render_mask(screen, *AREA_MASK_SIZE)
        return int(np.count_nonzero(mask & ~other_mask)) / max(1, int(np.count_nonzero(mask)))
