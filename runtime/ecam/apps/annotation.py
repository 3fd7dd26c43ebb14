"""Drawing of a frame's heatmap, label and score, for the live viewer and for saved overlays."""

from ecam.array_types import Pixels
from ecam.imaging.frame import Frame
from ecam.render.drawing import draw_notice
from ecam.render.redaction import redact_outside_field
from ecam.streaming.stream import Result

CAPTION_VERTICAL_POSITION = 0.92
"""From 0 at the top of the captioned region to 1 at its bottom."""


def annotate_frame(pixels: Pixels, result: Result, *, redact: bool) -> Pixels:
    """Draw a frame's heatmap and a caption with its label, score and alert state.

    Args:
        pixels: Shape (H, W, 3), RGB. It is not modified.
        result: The frame's result.
        redact: Black out the pixels outside the field, where the patient's name is, and all of a rejected frame.

    Returns:
        A new image of the same shape.
    """
    prediction = result.prediction
    if redact:
        # A rejected frame may show a menu with names, or a face, even if it was rejected as dark or blurred.
        pixels = redact_outside_field(pixels, None if prediction.reason else prediction.field)
    canvas: Pixels = prediction.overlay(pixels)
    if prediction.score is not None:
        caption = f"{prediction.label}   score {prediction.score:.2f}"
        if result.alert:
            caption = f"ALERT   {caption}"
        draw_notice(Frame(canvas), prediction.region, caption, vertical_position=CAPTION_VERTICAL_POSITION)
    return canvas
