"""Reading of a DICOM file that contains a still image, a series of frames or an encapsulated video."""

import io
from functools import partial
from pathlib import Path
from typing import BinaryIO, cast

from pydicom.uid import MPEGTransferSyntaxes

from ecam.errors import EcamError, VideoError, summarize_error
from ecam.imaging.pixel_formats import validate_pixel_count
from ecam.imaging.resize import correct_pixel_aspect
from ecam.media.decoded import DecodedFrames
from ecam.media.dicom.color import DicomColorConverter
from ecam.media.dicom.frames import decode_stored_frames
from ecam.media.dicom.header import DicomHeader
from ecam.media.dicom.video_payload import VideoPayloadReader

_SEQUENCE_DELIMITER = b"\xfe\xff\xdd\xe0\0\0\0\0"


def read_dicom(path: Path, start_s: float = 0) -> DecodedFrames:
    """Read the frames of a DICOM file.

    Args:
        path: The file.
        start_s: The time to seek to, in seconds. Earlier frames may also be yielded.

    Yields:
        Each frame's time in seconds (None for a still image), and the function that returns it as RGB.

    Raises:
        VideoError: If the file is damaged, truncated or unsupported. Frames before the damage are yielded first.
        FrameError: If the frame size exceeds the limit on pixels.
    """
    time_s = declared_duration_s = None
    try:
        with path.open("rb") as file:
            header = DicomHeader(file)
            validate_pixel_count(header.tags.Columns, header.tags.Rows)
            declared_duration_s = header.period_s and header.period_s * header.frame_count
            is_video = header.transfer_syntax in MPEGTransferSyntaxes
            frames = _read_video_frames(header, path, start_s) if is_video else _read_image_frames(header)
            for time_s, convert_to_rgb in frames:
                yield time_s, convert_to_rgb
    except EcamError:
        raise
    except Exception as error:  # pydicom and the codecs raise many exception types
        cause = " ".join(str(error).split()) or summarize_error(error)  # pydicom puts the cause after the first line
        raise VideoError(f"cannot read {path} as DICOM at {time_s or 0:.2f} s: {cause}", declared_duration_s) from error


def _read_image_frames(header: DicomHeader) -> DecodedFrames:
    color_converter, frame_count = DicomColorConverter(header), 0
    for time_s, stored_frame in zip(header.compute_frame_times(), decode_stored_frames(header), strict=False):
        yield time_s, partial(correct_pixel_aspect, color_converter.convert_to_rgb(stored_frame), header.pixel_aspect)
        frame_count += 1
    if frame_count < header.frame_count:
        raise ValueError(f"the file is truncated after {frame_count} of {header.frame_count} frames")


def _read_video_frames(header: DicomHeader, path: Path, start_s: float) -> DecodedFrames:
    from ecam.media.video.recording import read_recording

    video_file, frame_count = cast(BinaryIO, io.BufferedReader(VideoPayloadReader(header.pixel_data))), 0
    for frame in read_recording(
        video_file, str(path), start_s, default_period_s=header.period_s, default_pixel_aspect=header.pixel_aspect
    ):
        yield frame
        frame_count += 1
    # Endoscopy processors only estimate NumberOfFrames, so a lower count alone does not indicate truncation.
    if not start_s and frame_count < header.frame_count and not _has_sequence_delimiter(header.pixel_data):
        raise ValueError(f"the file is truncated after {frame_count} of {header.frame_count} frames")


def _has_sequence_delimiter(file: BinaryIO) -> bool:
    """Return whether `file` ends with the item that terminates the fragments."""
    file.seek(-len(_SEQUENCE_DELIMITER), io.SEEK_END)
    return file.read() == _SEQUENCE_DELIMITER
