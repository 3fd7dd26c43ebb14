"""Frame-by-frame decoding of every DICOM transfer syntax other than the video ones."""

import re
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from pydicom import uid
from pydicom.encaps import generate_frames
from pydicom.pixels import as_pixel_options, get_decoder

from ecam.media.dicom.header import DicomHeader

_PYDICOM_SYNTAXES = {
    uid.ImplicitVRLittleEndian,
    uid.ExplicitVRLittleEndian,
    uid.ExplicitVRBigEndian,
    uid.RLELossless,
    uid.JPEGBaseline8Bit,
}
_ENCAPSULATED_UNCOMPRESSED_SYNTAX, _DEFLATED_FRAME_SYNTAX = "1.2.840.10008.1.2.1.98", "1.2.840.10008.1.2.8.1"
# The keys are codec names of imagecodecs. The patterns match N in the transfer syntax UID 1.2.840.10008.1.2.4.N.
_UID_SUFFIX_PATTERN_BY_CODEC = {
    "jpeg8": r"5[1-9]|6[0-6]|70",
    "jpegls": r"8[01]",
    "jpeg2k": r"9[0-3]|20[1-3]",
    "jpegxl": r"11[0-2]",
}


class StoredFrame(NamedTuple):
    """A decompressed frame, before color conversion.

    Attributes:
        samples: An H x W or H x W x 3 integer array.
        is_ybr: Whether the channels are Y, Cb and Cr.
    """

    samples: np.ndarray
    is_ybr: bool


def decode_stored_frames(header: DicomHeader) -> Iterator[StoredFrame]:
    """Decode a file's frames lazily, with one in memory at a time.

    Args:
        header: The header, with `pixel_data` positioned at the start of the pixels.

    Returns:
        An iterator over the frames.

    Raises:
        ValueError: If the transfer syntax is unsupported.
    """
    syntax = header.transfer_syntax
    if syntax in _PYDICOM_SYNTAXES:
        frames = get_decoder(syntax).iter_array(header.pixel_data, raw=True, **_build_decoder_options(header))
        return (
            StoredFrame(samples, _is_ybr(properties["photometric_interpretation"])) for samples, properties in frames
        )
    if syntax == uid.DeflatedExplicitVRLittleEndian:
        return (
            _decode_uncompressed_frame(header.pixel_data.read(_compute_frame_byte_count(header)), header)
            for _ in range(header.frame_count)
        )
    encoded_frames = generate_frames(header.pixel_data, number_of_frames=header.frame_count)
    if syntax == _ENCAPSULATED_UNCOMPRESSED_SYNTAX:
        return (_decode_uncompressed_frame(frame, header) for frame in encoded_frames)
    if syntax == _DEFLATED_FRAME_SYNTAX:
        inflated_frames = (
            zlib.decompressobj(-zlib.MAX_WBITS).decompress(frame, _compute_frame_byte_count(header))
            for frame in encoded_frames
        )
        return (_decode_uncompressed_frame(frame, header) for frame in inflated_frames)
    for codec, suffix_pattern in _UID_SUFFIX_PATTERN_BY_CODEC.items():
        if re.fullmatch(rf"1\.2\.840\.10008\.1\.2\.4\.({suffix_pattern})", syntax):
            return (_decode_compressed_frame(frame, codec, header) for frame in encoded_frames)
    raise ValueError(f"unsupported transfer syntax {syntax.name}; export the file uncompressed")


def _build_decoder_options(header: DicomHeader) -> dict[str, Any]:
    """Return the keyword arguments for pydicom's decoders."""
    defaults = {"planar_configuration": 0, "pixel_keyword": "PixelData", "pixel_vr": header.pixel_vr}
    return defaults | as_pixel_options(header.tags, number_of_frames=header.frame_count)


def _is_ybr(photometric_interpretation: object) -> bool:
    """Return whether decoded samples are YCbCr. The JPEG 2000 decoder converts YBR_RCT and YBR_ICT to RGB itself."""
    return str(photometric_interpretation).startswith(("YBR_FULL", "YBR_PARTIAL"))


def _compute_frame_byte_count(header: DicomHeader) -> int:
    """Return the size of one uncompressed frame."""
    tags = header.tags
    if tags.SamplesPerPixel > 4 or tags.BitsAllocated > 32:
        raise ValueError(
            "SamplesPerPixel must be at most 4 and BitsAllocated at most 32, "
            f"got {tags.SamplesPerPixel} and {tags.BitsAllocated}"
        )
    samples_per_pixel = 2 if tags.PhotometricInterpretation == "YBR_FULL_422" else tags.SamplesPerPixel
    return int(tags.Rows * tags.Columns * samples_per_pixel * tags.BitsAllocated // 8)


def _decode_uncompressed_frame(frame_bytes: bytes, header: DicomHeader) -> StoredFrame:
    options: dict[str, Any] = _build_decoder_options(header) | {"number_of_frames": 1}
    samples, _ = get_decoder(uid.ExplicitVRLittleEndian).as_array(frame_bytes, raw=True, **options)
    return StoredFrame(samples, _is_ybr(header.tags.PhotometricInterpretation))


def _decode_compressed_frame(frame_bytes: bytes, codec: str, header: DicomHeader) -> StoredFrame:
    import imagecodecs

    is_ybr = _is_ybr(header.tags.PhotometricInterpretation) and codec != "jpegxl"
    options = {}
    if codec == "jpeg8" and header.tags.SamplesPerPixel == 3:  # otherwise libjpeg guesses the color space
        options = dict.fromkeys(("colorspace", "outcolorspace"), "YCBCR" if is_ybr and _is_lossy(header) else "RGB")
    # A fixed buffer makes a frame that is much larger than the header declares an error.
    output_buffer = bytearray(2 * _compute_frame_byte_count(header))
    samples = getattr(imagecodecs, f"{codec}_decode")(frame_bytes, out=output_buffer, **options)
    if samples.itemsize * 8 <= header.tags.BitsAllocated:
        return StoredFrame(samples, is_ybr)
    if codec == "jpeg8" and samples.ndim == 3 and not _is_lossy(header) and samples.max() < 512:
        return StoredFrame(_invert_color_transform(samples), is_ybr=False)
    raise ValueError(f"the frames have more bits per sample than BitsAllocated, which is {header.tags.BitsAllocated}")


def _invert_color_transform(samples: np.ndarray) -> np.ndarray:
    """Recover 8-bit RGB from FFmpeg's lossless JPEG, which stores luma, B - G and R - G in 9 bits each."""
    luma, blue_difference, red_difference = np.moveaxis(samples.astype(np.int16) - [0, 256, 256], 2, 0)
    green = luma - ((blue_difference + red_difference) >> 2)
    return np.dstack([red_difference + green, green, blue_difference + green]).astype(np.uint8)


def _is_lossy(header: DicomHeader) -> bool:
    return "Lossless" not in header.transfer_syntax.name
