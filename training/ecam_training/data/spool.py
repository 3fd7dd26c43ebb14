"""Temporary storage for frames that were sampled from videos and multi-page files.

The frames are uncropped and may show patient details, so they must not remain on disk after a crash.
"""

import io
import mmap
import os
import tempfile
from collections.abc import Callable
from multiprocessing import reduction
from typing import BinaryIO, NamedTuple, Protocol

import numpy as np
from PIL import Image

from ecam.array_types import Pixels


class _SharedFileDescriptor(Protocol):
    """The result of `multiprocessing.reduction.DupFd`."""

    def detach(self) -> int: ...


class FrameSpool:
    """An anonymous temporary file of PNG images. The operating system deletes it when its last process exits.

    Args:
        file: An existing spool file, in a worker process. None creates a new one.

    Attributes:
        file: The open file.
    """

    def __init__(self, file: BinaryIO | None = None) -> None:
        self.file = file or tempfile.TemporaryFile()  # noqa: SIM115 (closed by `close`)

    def append_frame(self, pixels: Pixels) -> "SpooledFrame":
        """Append (H, W, 3) RGB `pixels` to the file, and return a reference that reads them back."""
        start_offset = self.file.tell()
        Image.fromarray(pixels).save(self.file, "PNG", compress_level=1)
        self.file.flush()
        return SpooledFrame(self, start_offset, self.file.tell())

    def close(self) -> None:
        """Close the file, after which this process cannot read its frames."""
        self.file.close()

    def __reduce__(self) -> tuple[Callable[[_SharedFileDescriptor], "FrameSpool"], tuple[_SharedFileDescriptor]]:
        """Pass the open file to a `DataLoader` worker that is spawned, and therefore does not inherit it."""
        return _open_shared_spool, (reduction.DupFd(self.file.fileno()),)


def _open_shared_spool(descriptor: _SharedFileDescriptor) -> FrameSpool:
    return FrameSpool(os.fdopen(descriptor.detach(), "rb"))


class SpooledFrame(NamedTuple):
    """A reference to one frame in a `FrameSpool`.

    Attributes:
        spool: The spool that contains the frame.
        start_offset: The offset of the frame's first byte.
        end_offset: The offset after its last byte.
    """

    spool: FrameSpool
    start_offset: int
    end_offset: int

    def read_pixels(self) -> Pixels:
        """Decode the frame to (H, W, 3) RGB."""
        # Processes share the file position, so `seek` followed by `read` would be a race.
        with mmap.mmap(self.spool.file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return np.asarray(Image.open(io.BytesIO(content[self.start_offset : self.end_offset])))
