"""A file-like view of the video that is encapsulated in a DICOM file."""

import bisect
import io
import os
from itertools import accumulate
from typing import BinaryIO

from pydicom.encaps import parse_basic_offsets, parse_fragments

_ITEM_HEADER_BYTES = 8  # a tag and a length


class VideoPayloadReader(io.RawIOBase):
    """Reads the fragments of encapsulated pixel data as one seekable stream.

    The fragments are not loaded into memory, so the video may have any size.

    Args:
        file: The DICOM file, positioned at the value of the PixelData element.
    """

    def __init__(self, file: BinaryIO) -> None:
        parse_basic_offsets(file)  # skips the offset table
        self._file, self._fragment_file_offsets, fragment_sizes = file, [], []
        file_size = os.fstat(file.fileno()).st_size
        for item_offset in parse_fragments(file)[1]:
            file.seek(item_offset + 4)
            fragment_offset = item_offset + _ITEM_HEADER_BYTES
            self._fragment_file_offsets.append(fragment_offset)
            fragment_sizes.append(min(int.from_bytes(file.read(4), "little"), file_size - fragment_offset))
        # The position of each fragment in the stream, followed by the size of the stream.
        self._boundaries = list(accumulate(fragment_sizes, initial=0))
        self._position = 0

    def readable(self) -> bool:
        """Return True."""
        return True

    def seekable(self) -> bool:
        """Return True."""
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """Move to `offset` bytes relative to `whence`, and return the new position."""
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._boundaries[-1]}[whence]
        self._position = max(0, origin + offset)
        return self._position

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        """Read into `buffer`, at most to the end of the current fragment, and return the number of bytes read."""
        if self._position >= self._boundaries[-1]:
            return 0
        fragment_index = bisect.bisect_right(self._boundaries, self._position) - 1
        self._file.seek(self._fragment_file_offsets[fragment_index] + self._position - self._boundaries[fragment_index])
        chunk = self._file.read(min(len(buffer), self._boundaries[fragment_index + 1] - self._position))
        buffer[: len(chunk)] = chunk
        self._position += len(chunk)
        return len(chunk)
