"""Preprocessing of a frame into the network's input, shared by training and the CPU pipeline."""

from dataclasses import dataclass

import numpy as np

from ecam.array_types import Mask, Pixels
from ecam.imaging.frame import Frame
from ecam.imaging.geometry import CropGeometry
from ecam.imaging.gpu_arrays import to_numpy
from ecam.imaging.masked_mean import ColorSampleGrid


@dataclass(frozen=True)
class PreprocessedFrame:
    """The network's input for one frame.

    Attributes:
        pixels: RGB of shape (h, w, 3): the field at the working size, with the mean color outside the tissue.
        geometry: The geometry that the frame was preprocessed with.
    """

    pixels: Pixels
    geometry: CropGeometry


def preprocess_frame(frame: Frame, geometry: CropGeometry, *, allow_view: bool = False) -> PreprocessedFrame:
    """Crop a frame to its field, resize it to the working size, and fill the pixels that are not tissue.

    Args:
        frame: A frame in any pixel format, on the CPU or a GPU.
        geometry: From `get_crop_geometry`, for this frame's size.
        allow_view: Whether the result may share the frame's memory, which saves a copy if it needs no preprocessing.

    Returns:
        The preprocessed frame, on the CPU.
    """
    if allow_view and _is_already_preprocessed(frame, geometry):
        return PreprocessedFrame(frame.pixels, geometry)
    pixels = to_numpy(frame.crop_and_resize(geometry).pixels)
    if geometry.tissue is not None:
        fill_outside_tissue(pixels, geometry.tissue, geometry.sample_grid)
    return PreprocessedFrame(pixels, geometry)


def _is_already_preprocessed(frame: Frame, geometry: CropGeometry) -> bool:
    """Return whether preprocessing would change nothing, and a backend can read the buffer without copying it."""
    return (
        geometry.tissue is None
        and frame.size == geometry.size == geometry.region[2:]
        and frame.layout.name == "rgb"
        and frame.xp is np
        and frame.pixels.flags.carray
    )


def fill_outside_tissue(pixels: Pixels, tissue: Mask, sample_grid: ColorSampleGrid | None = None) -> None:
    """Set the pixels outside the tissue to the tissue's mean color, in place.

    Args:
        pixels: RGB of shape (h, w, 3), with a contiguous last axis.
        tissue: The tissue mask, of shape (h, w).
        sample_grid: The grid for `tissue`, if the caller has cached it.
    """
    fill_color = (sample_grid or ColorSampleGrid(tissue)).compute_fill_color(pixels[None])[0].astype(np.uint8)
    # Copying each pixel as one 3-byte element is faster than copying three channels.
    np.copyto(pixels.view("V3")[..., 0], fill_color.view("V3")[0], where=~tissue)
