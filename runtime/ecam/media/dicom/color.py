"""Conversion of a DICOM frame's stored samples to 8-bit RGB."""

import numpy as np
from pydicom.pixels import apply_color_lut, convert_color_space

from ecam.array_types import Pixels
from ecam.imaging.pixel_formats import convert_to_uint8, estimate_bit_depth
from ecam.media.dicom.frames import StoredFrame
from ecam.media.dicom.header import DicomHeader


class DicomColorConverter:
    """Converts the frames of one file to RGB. Frames must be converted in order, as the bit depth is estimated.

    Args:
        header: The file's header.
    """

    def __init__(self, header: DicomHeader) -> None:
        tags = header.tags
        self._photometric_interpretation = str(tags.PhotometricInterpretation)
        self._declared_bit_depth, self._observed_bit_depth = int(tags.BitsStored), 8
        self._palette = None
        if self._photometric_interpretation == "PALETTE COLOR":
            index_dtype = np.uint8 if tags.BitsAllocated == 8 else np.uint16
            entries = apply_color_lut(np.arange(2 ** min(16, tags.BitsAllocated), dtype=index_dtype), tags)[:, :3]
            # 8-bit entries may be stored in 16-bit words.
            self._palette = convert_to_uint8(entries, 8 if entries.max() < 256 else 16)

    def convert_to_rgb(self, frame: StoredFrame) -> Pixels:
        """Return `frame` as an H x W x 3 RGB image."""
        if self._palette is not None:
            return np.asarray(self._palette[frame.samples])
        pixels = convert_to_uint8(frame.samples, self._update_bit_depth(frame.samples))
        if self._photometric_interpretation.startswith("YBR_PARTIAL") and frame.is_ybr:
            full_range_pixels = (pixels - np.array([16, 128, 128])) * 255 / [219, 224, 224] + [0, 128, 128]
            pixels = full_range_pixels.round().clip(0, 255).astype(np.uint8)
        if frame.is_ybr:
            pixels = convert_color_space(pixels, "YBR_FULL", "RGB")
        if self._photometric_interpretation == "MONOCHROME1":
            pixels = ~pixels
        return pixels[..., :3] if pixels.ndim == 3 else pixels[..., None].repeat(3, 2)

    def _update_bit_depth(self, samples: np.ndarray) -> int:
        """Return the bit depth from which to scale `samples`.

        Files often declare 16 bits but use fewer. The maximum depth observed so far is used for those, so that a dark
        frame is not brightened.
        """
        if self._declared_bit_depth != 16:
            return min(self._declared_bit_depth, 8 * samples.itemsize)
        if self._observed_bit_depth < 16:
            self._observed_bit_depth = max(self._observed_bit_depth, estimate_bit_depth(samples))
        return self._observed_bit_depth
