"""Detection of a file's media type: image, video or DICOM."""

from enum import Enum, auto
from pathlib import Path

from PIL import Image, UnidentifiedImageError

from ecam.media.images import IMAGE_FORMATS


class MediaType(Enum):
    """The file categories that have separate readers."""

    IMAGE = auto()
    VIDEO = auto()
    DICOM = auto()


# A file with a media suffix is reported as a failure if it cannot be read, instead of being skipped. Unsupported
# formats such as HEIC are listed for that reason.
_SUFFIXES_BY_MEDIA_TYPE = {
    MediaType.IMAGE: (
        "png apng jpg jpeg jpe jfif bmp dib tif tiff webp gif ppm pgm pnm avif jp2 j2k jpx tga heic heif jxl"
    ),
    MediaType.VIDEO: (
        "mp4 m4v mov qt 3gp avi mkv webm mpg mpeg mpe m1v m2v m2p vob mod tod ts m2t mts m2ts wmv asf flv f4v "
        "mxf dv ogv y4m ivf h264 264 avc h265 265 hevc mjpg mjpeg mj2"
    ),
    MediaType.DICOM: "dcm dicom",
    None: "csv tsv txt log xml json html htm md ini yaml yml pdf rtf doc docx xls xlsx onnx safetensors engine",
}
_MEDIA_TYPE_BY_SUFFIX = {
    f".{suffix}": media_type for media_type, suffixes in _SUFFIXES_BY_MEDIA_TYPE.items() for suffix in suffixes.split()
}


def detect_media_type(path: Path) -> MediaType | None:
    """Detect a file's media type from the DICOM signature, then from its suffix, and then from its content.

    The content is probed because archives often name files by a number, without a suffix.

    Args:
        path: The file.

    Returns:
        The media type, or None if the file is not an image, a video or DICOM.

    Raises:
        OSError: If the file cannot be opened.
    """
    with path.open("rb") as file:
        if file.read(132)[128:] == b"DICM":
            return MediaType.DICOM
    if (suffix := path.suffix.lower()) in _MEDIA_TYPE_BY_SUFFIX:
        return _MEDIA_TYPE_BY_SUFFIX[suffix]
    if _has_image_signature(path):
        return MediaType.IMAGE
    from ecam.media.video.recording import has_video_stream

    return MediaType.VIDEO if has_video_stream(path) else None


def contains_images(path: Path) -> bool:
    """Return whether the file at `path` is an image or a video. A DICOM report or index is neither."""
    if (media_type := detect_media_type(path)) is MediaType.DICOM:
        from ecam.media.dicom.header import has_image_sop_class

        return has_image_sop_class(path)
    return media_type is not None


def _has_image_signature(path: Path) -> bool:
    try:
        Image.open(path, formats=IMAGE_FORMATS).close()
    except UnidentifiedImageError:
        return False
    except (OSError, ValueError, Image.DecompressionBombError):  # an invalid image: reading it reports the error
        return True
    return True
