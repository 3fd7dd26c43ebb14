"""Black frames for warming up a pipeline, from the `sizes` and `screens` arguments of `Classifier`."""

from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral
from typing import NamedTuple

import numpy as np

from ecam.array_types import Size
from ecam.errors import EcamError, FrameError
from ecam.imaging.frame import Frame
from ecam.imaging.geometry import Field, get_crop_geometry
from ecam.imaging.pixel_formats import PixelOrder, Yuv, get_buffer_shape
from ecam.pipelines.base import InferenceRequest

ScreenOption = Size | tuple[int, int, PixelOrder]
"""`(width, height)` for RGB frames, or `(width, height, order)`."""


class ScreenFormat(NamedTuple):
    """The `width` and `height` in pixels, and the pixel `order`, of the frames that a host will pass."""

    width: int
    height: int
    order: PixelOrder = "rgb"


def parse_screen_format(value: object) -> ScreenFormat:
    """Validate one item of the `screens` argument.

    Args:
        value: A `ScreenOption`.

    Returns:
        The same values, with the default order filled in.

    Raises:
        EcamError: If `value` has another form, a side is not positive, or the order is unknown.
    """
    match tuple(value) if isinstance(value, Iterable) else value:
        case (Integral() as width, Integral() as height):
            screen = ScreenFormat(int(width), int(height))
        case (Integral() as width, Integral() as height, str() | Yuv() as order):
            screen = ScreenFormat(int(width), int(height), order)
        case _:
            raise EcamError(
                "each item of `screens` must be (width, height) or (width, height, order), "
                f"such as (1920, 1080, 'rgba'), got {value!r}"
            )
    if min(screen.width, screen.height) < 1:
        raise EcamError(f"each item of `screens` must have a positive width and height, got {value!r}")
    try:
        get_buffer_shape(screen.order, screen.width, screen.height)
    except FrameError as error:
        raise FrameError(f"invalid item {value!r} in `screens`: {error}") from None
    return screen


def create_warmup_requests(
    field_sizes: Sequence[Size], screens: Sequence[ScreenFormat], working_height: int | None
) -> Iterator[InferenceRequest]:
    """Create the requests that warm a pipeline up.

    Args:
        field_sizes: The width and height of each expected field of view, in the frame's pixels.
        screens: The formats of the frames that will contain those fields.
        working_height: The model card's.

    Yields:
        A black frame for each field in each screen that is large enough for it. A field that fits in no screen gets an
        RGB frame of its own size.

    Raises:
        FrameError: If a size is outside the limits, or is invalid for the pixel order.
    """
    for width, height in field_sizes:
        containing_screens = [screen for screen in screens if screen.width >= width and screen.height >= height]
        for screen in containing_screens or [ScreenFormat(width, height)]:
            frame = Frame(np.zeros(get_buffer_shape(screen.order, screen.width, screen.height), np.uint8), screen.order)
            field = Field.rectangle(0, 0, width, height)
            yield InferenceRequest(frame, get_crop_geometry(field, frame.size, working_height))
