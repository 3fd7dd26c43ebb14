"""Reading of image files and segmentation masks, at any bit depth and EXIF orientation."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, ImageSequence, UnidentifiedImageError

from ecam.array_types import Mask, Pixels
from ecam.errors import FrameError, summarize_error
from ecam.imaging.pixel_formats import convert_pil_to_rgb, convert_to_uint8, estimate_bit_depth, validate_pixel_count

IMAGE_FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "WEBP", "GIF", "PPM", "AVIF", "JPEG2000", "DIB", "TGA")
"""Pillow's names for the supported formats."""

_DEFAULT_FRAME_DURATION_MS = 100  # what browsers use for an animation frame that has no duration
_MAX_MASK_LABELS = 16  # a mask with more distinct values has antialiased edges or compression artifacts


def read_image(path: str | Path) -> Pixels:
    """Read an image file as 8-bit RGB.

    The format is detected from the content, not from the file name. The EXIF orientation is applied, transparent
    pixels become black, and color profiles are ignored. A 16-bit file whose values all fit in 8, 10 or 12 bits is
    scaled from that depth.

    Args:
        path: A PNG, JPEG, JPEG 2000, TIFF, AVIF, WebP, BMP, GIF, PPM or TGA file. Only the first page of a TIFF, or the
            first frame of an animation, is read. For the others, and for video and DICOM, use `read_frames`.

    Returns:
        The upright image, as an H x W x 3 uint8 array in RGB order. It may be read-only.

    Raises:
        FrameError: If the file is missing or damaged, has an unsupported format, or exceeds the limit on pixels.
    """
    with _open_image(path) as image:
        return _decode_to_rgb(image, Path(path))


def read_image_sequence(path: Path) -> Iterator[tuple[float | None, Pixels]]:
    """Read every page or animation frame of an image file.

    Args:
        path: The image file.

    Yields:
        The time in seconds, and the H x W x 3 RGB image. Only an animation has times: for a single image or a page of
        a TIFF, the time is None.

    Raises:
        FrameError: As for `read_image`.
    """
    with _open_image(path) as image:
        # The additional images of an MPO (multi-picture JPEG) file are previews.
        if image.format == "MPO" or not getattr(image, "is_animated", False):
            yield None, _decode_to_rgb(image, path)
        elif image.format == "TIFF":
            for page in ImageSequence.Iterator(image):
                is_thumbnail = page.getexif().get(ExifTags.Base.NewSubfileType, 0) & 1
                if not (is_thumbnail and page.tell()):
                    yield None, _decode_to_rgb(page, path)
        else:
            time_ms = 0.0
            for frame in ImageSequence.Iterator(image):
                yield time_ms / 1000, _decode_to_rgb(frame, path)
                time_ms += frame.info.get("duration") or _DEFAULT_FRAME_DURATION_MS


def read_mask(path: Path) -> Mask:
    """Read a segmentation mask of any bit depth as a boolean array.

    Every label above the lowest, such as 1, 2 or 255, is foreground. A JPEG, or a mask with more than 16 distinct
    values, is thresholded at half its maximum instead.

    Args:
        path: The image file.

    Returns:
        An upright H x W array that is True on the foreground.

    Raises:
        FrameError: As for `read_image`.
    """
    with _open_image(path) as image:
        samples: np.ndarray | None = _decode_low_16_bit_samples(image, path)
        if samples is None:
            ImageOps.exif_transpose(image, in_place=True)
            samples = np.asarray(image) if image.mode.startswith(("I", "F")) else convert_pil_to_rgb(image)
    labels = samples if samples.ndim == 2 else samples.max(2)
    distinct_labels = np.unique(labels)
    if len(distinct_labels) > _MAX_MASK_LABELS or image.format == "JPEG":
        return np.asarray(labels > distinct_labels[-1] / 2)
    return np.asarray(labels > (distinct_labels[0] if len(distinct_labels) > 1 else 0))


@contextmanager
def _open_image(path: str | Path) -> Iterator[Image.Image]:
    """Open an image with Pillow, and convert any exception raised within the context to `FrameError`."""
    try:
        with closing(Image.open(path, formats=IMAGE_FORMATS)) as image:
            yield image
    except UnidentifiedImageError as error:
        raise FrameError(
            f"cannot read {path}: the file is damaged or has an unsupported format; save it as PNG, JPEG or TIFF"
        ) from error
    except Exception as error:  # Pillow's decoders raise many exception types
        raise FrameError(f"cannot read {path} as an image: {summarize_error(error)}") from error


def _decode_to_rgb(image: Image.Image, path: Path) -> Pixels:
    """Decode the current page of `image` to upright 8-bit RGB."""
    if (samples := _decode_low_16_bit_samples(image, path)) is not None:
        return convert_to_uint8(samples, estimate_bit_depth(samples))
    needs_transpose = image.getexif().get(ExifTags.Base.Orientation, 1) != 1
    return convert_pil_to_rgb(ImageOps.exif_transpose(image) if needs_transpose else image)


def _decode_low_16_bit_samples(image: Image.Image, path: Path) -> NDArray[np.uint16] | None:
    """Decode a 16-bit color image that uses only its low bits, which Pillow discards.

    Returns:
        The upright H x W x 3 samples, or None for any other image.
    """
    validate_pixel_count(*image.size)
    if image.mode not in ("RGB", "RGBA") or image.format not in ("TIFF", "PNG", "JPEG2000"):
        return None
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)  # loading a TIFF removes this tag
    # A subsample rules out most images without a second decode: the high byte of a 12-bit value is at most 16.
    subsample = np.asarray(image.resize((64, 64), Image.Resampling.NEAREST))
    if subsample[..., :3].max() > 16 or (image.format == "PNG" and image.tell()):
        return None
    import imagecodecs

    if image.format == "TIFF":
        samples = np.asarray(imagecodecs.tiff_decode(path.read_bytes(), index=image.tell()))
        if image.getexif().get(ExifTags.Base.PlanarConfiguration) == 2:
            samples = np.moveaxis(samples, 0, 2)
    else:
        samples = (imagecodecs.png_decode if image.format == "PNG" else imagecodecs.jpeg2k_decode)(path.read_bytes())
    if samples.dtype != np.uint16 or samples.ndim != 3 or samples.shape[2] < 3:
        return None
    planes = [Image.fromarray(samples[..., channel].copy()) for channel in range(3)]
    for plane in planes:
        plane.getexif()[ExifTags.Base.Orientation] = orientation
    return np.dstack([np.asarray(ImageOps.exif_transpose(plane)) for plane in planes])
