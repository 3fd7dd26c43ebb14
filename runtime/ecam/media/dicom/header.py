"""Parsing of a DICOM file's header, up to the start of the pixel data, which is not loaded."""

import io
import itertools
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, cast

import pydicom
from pydicom.filereader import read_dataset, read_preamble
from pydicom.uid import UID, DeflatedExplicitVRLittleEndian, ExplicitVRBigEndian, ImplicitVRLittleEndian

from ecam import limits

_PIXEL_DATA_TAG, _FLOAT_PIXEL_DATA_TAG = 0x7FE00010, 0x7FE00008  # the latter is the lowest tag that holds pixels
_DEFAULT_PERIOD_S = 1 / 25  # for a multi-frame file without timing tags


def has_image_sop_class(path: Path) -> bool:
    """Return False if the file at `path` has a standard SOP class without images, such as a report, PDF or DICOMDIR.

    An unknown class or an unreadable header gives True, so that reading the file reports any error.
    """
    try:
        with path.open("rb") as file:
            sop_class = UID(_read_file_meta(file).get("MediaStorageSOPClassUID") or "")
    except Exception:  # pydicom raises many exception types
        return True
    return not sop_class.keyword or "Image" in sop_class.keyword


class DicomHeader:
    """The tags that precede a DICOM file's pixel data.

    Args:
        file: The file, positioned at its start. It must stay open while `pixel_data` is in use.

    Attributes:
        transfer_syntax: The UID of the file's encoding.
        tags: The data elements before the pixel data.
        pixel_data: A stream positioned at the value of the PixelData element. It inflates a deflated file.
        pixel_vr: The value representation of the PixelData element, "OB" or "OW".

    Raises:
        ValueError: If no PixelData element follows the tags.
    """

    def __init__(self, file: BinaryIO) -> None:
        self.transfer_syntax = UID(_read_file_meta(file).get("TransferSyntaxUID") or ImplicitVRLittleEndian)
        self.pixel_data = file
        if self.transfer_syntax == DeflatedExplicitVRLittleEndian:
            inflated_file = io.BufferedReader(_InflatingReader(file), limits.MAX_DEFLATED_HEADER_BYTES)
            self.pixel_data = cast(BinaryIO, inflated_file)
            header_buffer = io.BytesIO(inflated_file.peek())
            self._read_tags(header_buffer)
            self.pixel_data.read(header_buffer.tell())
        else:
            self._read_tags(file)

    def _read_tags(self, file: BinaryIO) -> None:
        """Set `tags` and `pixel_vr`, and leave `file` at the value of the PixelData element."""
        is_little_endian = self.transfer_syntax != ExplicitVRBigEndian
        self.tags = read_dataset(
            file,
            is_implicit_VR=self.transfer_syntax == ImplicitVRLittleEndian,
            is_little_endian=is_little_endian,
            stop_when=lambda tag, *_: tag >= _FLOAT_PIXEL_DATA_TAG,
        )
        self.tags.file_meta = pydicom.FileMetaDataset()
        self.tags.file_meta.TransferSyntaxUID = self.transfer_syntax
        element_header = file.read(8).ljust(8, b"\0")
        group, element, vr = struct.unpack("<HH2s2x" if is_little_endian else ">HH2s2x", element_header)
        if group << 16 | element != _PIXEL_DATA_TAG:
            raise ValueError(self._describe_missing_pixel_data())
        is_implicit_vr = self.tags.original_encoding[0]
        self.pixel_vr = "OW" if is_implicit_vr else vr.decode("latin-1")
        if not is_implicit_vr:
            file.read(4)  # the length field

    def _describe_missing_pixel_data(self) -> str:
        if "PixelDataProviderURL" in self.tags:
            return "the pixel data is on a JPIP server; export the file with its pixel data"
        if self.transfer_syntax == DeflatedExplicitVRLittleEndian:
            return f"no pixel data within the header size limit of {limits.MAX_DEFLATED_HEADER_BYTES:,} bytes"
        return "the file has no integer pixel data, or is truncated before it"

    @property
    def frame_count(self) -> int:
        """The declared number of frames."""
        return int(self.tags.get("NumberOfFrames") or 1)

    @property
    def period_s(self) -> float | None:
        """The declared interval between frames in seconds, or None if there is none."""
        frame_rate = float(self.tags.get("CineRate") or self.tags.get("RecommendedDisplayFrameRate") or 0)
        period_s = float(self.tags.get("FrameTime") or 0) / 1000
        return period_s if period_s > 0 else 1 / frame_rate if frame_rate > 0 else None

    @property
    def pixel_aspect(self) -> float:
        """The width of a pixel divided by its height."""
        for keyword in ("PixelSpacing", "PixelAspectRatio", "ImagerPixelSpacing", "NominalScannedPixelSpacing"):
            if keyword in self.tags and self.tags[keyword].VM == 2 and all(self.tags[keyword].value):
                height, width = map(float, self.tags[keyword].value)
                return abs(width / height)
        return 1

    def compute_frame_times(self) -> Iterator[float | None]:
        """Return the time of each frame in seconds, or a single None for a still image.

        An interval of FrameTimeVector that is missing or not positive is replaced by the nominal one.
        """
        if self.frame_count == 1:
            return iter([None])
        nominal_period_s = self.period_s or _DEFAULT_PERIOD_S
        if "FrameTimeVector" not in self.tags or self.tags["FrameTimeVector"].VM < 2:
            return (index * nominal_period_s for index in range(self.frame_count))
        declared_intervals_s = (float(interval_ms or 0) / 1000 for interval_ms in self.tags.FrameTimeVector[1:])
        intervals_s = itertools.chain(
            (interval_s if interval_s > 0 else nominal_period_s for interval_s in declared_intervals_s),
            itertools.repeat(nominal_period_s),
        )
        return itertools.islice(itertools.accumulate(intervals_s, initial=0.0), self.frame_count)


def _read_file_meta(file: BinaryIO) -> pydicom.Dataset:
    """Read the preamble, if any, and the file meta information (group 2)."""
    read_preamble(file, force=True)
    return read_dataset(file, is_implicit_VR=False, is_little_endian=True, stop_when=lambda tag, *_: tag.group != 2)


class _InflatingReader(io.RawIOBase):
    """Inflates a raw deflate stream on demand. pydicom inflates a whole file, which may expand 1,000-fold."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._decompressor = file, zlib.decompressobj(-zlib.MAX_WBITS)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        byte_count = 0
        while byte_count < len(buffer) and not self._decompressor.eof:
            deflated_chunk = self._decompressor.unconsumed_tail or self._file.read(1 << 16)
            inflated_chunk = self._decompressor.decompress(deflated_chunk, len(buffer) - byte_count)
            if not inflated_chunk and not deflated_chunk:
                break
            buffer[byte_count : byte_count + len(inflated_chunk)] = inflated_chunk
            byte_count += len(inflated_chunk)
        return byte_count
