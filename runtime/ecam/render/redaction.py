"""Redaction of everything outside the field of view before an image is saved, because patient details appear there."""

import numpy as np

from ecam.array_types import Mask, Pixels, Size
from ecam.imaging.field_detection.detector import FieldDetection, detect_field
from ecam.imaging.field_detection.thumbnail import Thumbnail
from ecam.imaging.frame import Frame
from ecam.imaging.geometry import Box, Field
from ecam.rejection import NO_TISSUE, Rejection


def redact_outside_field(pixels: Pixels, field: Field | None) -> Pixels:
    """Black out everything except the tissue.

    Args:
        pixels: An RGB frame of shape (h, w, 3).
        field: The field that the frame was scored with, or None to black out the whole frame.

    Returns:
        A copy of `pixels` that is black outside the mask from `compute_visible_mask`.
    """
    size = Frame(pixels).size
    return apply_mask(pixels, compute_visible_mask(pixels, field, Box(0, 0, *size), size))


def compute_visible_mask(
    pixels: Pixels, field: Field | None, box: Box, size: Size, detection: FieldDetection | None = None
) -> Mask:
    """Determine which pixels of a frame may be saved.

    A field that is tracked through a video lags behind the screen. Whatever is detected as border, inset or text in
    this particular frame is therefore hidden too.

    Args:
        pixels: An RGB frame of shape (h, w, 3).
        field: The field that the frame was scored with, or None to hide everything.
        box: The part of the frame that the mask covers.
        size: The mask's width and height.
        detection: The result of `detect_field` for this frame. If None, it is computed.

    Returns:
        Shape (height, width): True for the pixels that may be saved. The array may be read-only.
    """
    if field is None:
        return np.zeros(size[::-1], np.bool_)
    detection = detection or detect_field(Thumbnail.from_frame(Frame(pixels)))
    if detection == Rejection(NO_TISSUE):
        return np.zeros(size[::-1], np.bool_)
    if isinstance(detection, Field) and detection != field:
        return field.render_mask(box, *size) & detection.render_mask(box, *size)
    return field.render_mask(box, *size)  # also if the detection is ambiguous, because `field` resolves that


def apply_mask(pixels: Pixels, visible_mask: Mask) -> Pixels:
    """Return a copy of (h, w, 3) `pixels` that is black wherever the (h, w) `visible_mask` is False."""
    return pixels * visible_mask.repeat(3, 1).reshape(pixels.shape)
