"""Detection of a live feed that repeats one image, whose score says nothing about what the endoscope sees now."""

import numpy as np

from ecam.array_types import Pixels
from ecam.imaging.field_detection.thumbnail import compute_max_channel_difference
from ecam.imaging.frame import Frame
from ecam.imaging.geometry import Box

_MIN_FROZEN_DURATION_S = 1.0
_MIN_SAMPLED_ROWS = 32
_NOISE_TOLERANCE_LEVELS = 4  # a codec or a capture card alters a repeated image by this much
_MAX_CHANGED_FRACTION = 0.02  # of the samples, which allows for an on-screen clock


class FreezeDetector:
    """Compares a sparse sample of each frame with that of the last frame that changed.

    The reference is not simply the previous frame, so a slow drift accumulates and counts as a change.
    """

    def __init__(self) -> None:
        self._reference_samples: Pixels | None = None
        self._reference_time_s = 0.0

    def is_frozen(self, frame: Frame, region: Box, time_s: float) -> bool:
        """Record the next frame, and return whether the image is frozen.

        Args:
            frame: The frame.
            region: The part of it to compare, which is the field's bounding box.
            time_s: The frame's time in seconds.

        Returns:
            True if `region` has not changed for at least one second.
        """
        rows, columns = region.slices
        stride = max(1, region.height // _MIN_SAMPLED_ROWS)
        samples = frame.read_planes(slice(rows.start, rows.stop, stride), slice(columns.start, columns.stop, stride))
        if self._has_changed(samples):
            self._reference_samples, self._reference_time_s = samples, time_s
        return time_s - self._reference_time_s >= _MIN_FROZEN_DURATION_S

    def _has_changed(self, samples: Pixels) -> bool:
        reference = self._reference_samples
        if reference is None or reference.shape != samples.shape:
            return True
        changed_fraction = np.mean(compute_max_channel_difference(samples, reference) > _NOISE_TOLERANCE_LEVELS)
        return bool(changed_fraction > _MAX_CHANGED_FRACTION)
