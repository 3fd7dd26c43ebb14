"""Conversion of the arrays and images that a host application passes to `Frame`."""

import sys
from functools import cache
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from PIL import Image

from ecam.errors import FrameError
from ecam.imaging.frame import Frame
from ecam.imaging.gpu_arrays import wrap_gpu_array
from ecam.imaging.pixel_formats import PixelOrder, convert_pil_to_rgb
from ecam.optional_imports import import_optional

if TYPE_CHECKING:
    import av

    from ecam.array_types import SupportsArrayInterface, SupportsCudaArrayInterface, SupportsDlpack
    from ecam.media.video.decoded_frame import VideoColorConverter


FrameLike: TypeAlias = (
    "np.ndarray | memoryview | Image.Image | av.VideoFrame | Frame "
    "| SupportsDlpack | SupportsArrayInterface | SupportsCudaArrayInterface"
)
"""The types that `Classifier.predict` accepts as a frame."""


def convert_to_frame(frame: FrameLike, order: PixelOrder = "rgb", stream: int | None = None) -> Frame:
    """Wrap a host or GPU array without copying it, or convert a Pillow image or a PyAV frame to RGB.

    Args:
        frame: The array or image. A `Frame` is returned unchanged.
        order: The pixel format of an array. It is ignored for a Pillow image or a PyAV frame.
        stream: The handle of the CUDA stream on which a GPU array was written, if known.

    Returns:
        The frame. It shares the memory of an array.

    Raises:
        FrameError: If `frame` has an unsupported type, dtype or shape.
        VideoError: If FFmpeg cannot convert the pixel format of a PyAV frame.
    """
    if isinstance(frame, Frame):
        return frame
    if isinstance(frame, np.ndarray | memoryview):
        return Frame(np.asarray(frame), order)
    if isinstance(frame, Image.Image):
        return Frame(convert_pil_to_rgb(frame))
    # PyAV is slow to import, and one of its frames can only exist after the host has imported it.
    if "av" in sys.modules and isinstance(frame, sys.modules["av"].VideoFrame):
        return Frame(_get_color_converter().convert_to_rgb(frame))
    if (pixels := wrap_gpu_array(frame, stream)) is not None:
        return Frame(pixels, order, import_optional("cupy", "cuda"))
    if hasattr(frame, "__array__") or hasattr(frame, "__array_interface__"):
        return Frame(np.asarray(frame), order)
    if hasattr(frame, "__dlpack__"):
        producer: Any = frame  # NumPy's stubs require a capsule return type, which other libraries do not declare
        return Frame(np.from_dlpack(producer), order)
    raise FrameError(
        f"`frame` must be an array, a PIL image or an av.VideoFrame, got {type(frame).__name__}; "
        "to read a file, use ecam.read_image"
    )


@cache
def _get_color_converter() -> "VideoColorConverter":
    from ecam.media.video.decoded_frame import VideoColorConverter

    return VideoColorConverter()
