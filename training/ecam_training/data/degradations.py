"""Image degradations that simulate a hospital's video chain: compression, blur, rescaling and noise.

Every function takes uint8 RGB `pixels` of shape (H, W, 3), and returns an array of the same shape and type.
"""

import io
from fractions import Fraction

import numpy as np
from PIL import Image, ImageFilter

from ecam.array_types import Pixels
from ecam.imaging.resize import resize_image

_ENCODER_OPTIONS = {"libx265": {"x265-params": "log-level=none:pools=none"}}  # no console output, no thread pool
_DECODER_BY_ENCODER = {"libx264": "h264", "libx265": "hevc"}


def apply_image_codec(pixels: Pixels, codec: str, quality: int) -> Pixels:
    """Encode and decode an image with Pillow.

    Args:
        pixels: Shape (H, W, 3).
        codec: "JPEG" or "WEBP".
        quality: From 0 (worst) to 100.

    Returns:
        The decoded image.
    """
    encoded = io.BytesIO()
    Image.fromarray(pixels).save(encoded, codec, quality=quality, method=0)
    return np.array(Image.open(encoded))


def apply_video_codec(pixels: Pixels, encoder_name: str, crf: int) -> Pixels:
    """Encode and decode an image as a video keyframe with 4:2:0 chroma subsampling.

    Args:
        pixels: Shape (H, W, 3).
        encoder_name: FFmpeg's "libx264" or "libx265".
        crf: The constant rate factor, from 0 to 51 (worst).

    Returns:
        The decoded image.
    """
    import av

    height, width = pixels.shape[:2]
    padded = np.pad(pixels, ((0, height % 2), (0, width % 2), (0, 0)), "edge")  # 4:2:0 requires even dimensions
    encoder = av.CodecContext.create(encoder_name, "w")
    assert isinstance(encoder, av.VideoCodecContext)
    encoder.height, encoder.width = padded.shape[:2]
    encoder.pix_fmt, encoder.time_base, encoder.thread_count = "yuv420p", Fraction(1, 25), 1
    encoder.options = {"crf": str(crf), **_ENCODER_OPTIONS.get(encoder_name, {})}
    packets = encoder.encode(av.VideoFrame.from_ndarray(padded, "rgb24")) + encoder.encode(None)

    decoder = av.CodecContext.create(_DECODER_BY_ENCODER[encoder_name], "r")
    assert isinstance(decoder, av.VideoCodecContext)
    (frame,) = (frame for packet in (*packets, None) for frame in decoder.decode(packet))
    return np.array(frame.to_ndarray(format="rgb24")[:height, :width], np.uint8)


def apply_blur(pixels: Pixels, sigma: float) -> Pixels:
    """Return `pixels` after a Gaussian blur with a standard deviation of `sigma` pixels."""
    return np.array(Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(sigma)))


def reduce_resolution(pixels: Pixels, scale_factor: float) -> Pixels:
    """Downscale an image and upscale it again, to simulate an endoscopy processor with a lower resolution.

    Args:
        pixels: Shape (H, W, 3).
        scale_factor: The intermediate size as a fraction of the original, above 0 and at most 1.

    Returns:
        The image at its original size.
    """
    height, width = pixels.shape[:2]
    downscaled = resize_image(pixels, round(width * scale_factor), round(height * scale_factor))
    return np.asarray(resize_image(downscaled, width, height))


def add_gaussian_noise(pixels: Pixels, sigma: float, rng: np.random.Generator, *, colored: bool = True) -> Pixels:
    """Add independent Gaussian noise to every pixel.

    Args:
        pixels: Shape (H, W, 3).
        sigma: The standard deviation, in 8-bit levels.
        rng: The source of the noise.
        colored: True for independent noise in each channel, False for the same noise in all three.

    Returns:
        The noisy image.
    """
    noise_shape = (*pixels.shape[:2], 3 if colored else 1)
    return _add_and_clip(pixels, sigma * rng.standard_normal(noise_shape, np.float32))


def add_speckle_noise(pixels: Pixels, relative_sigma: float, rng: np.random.Generator) -> Pixels:
    """Add multiplicative Gaussian noise that is constant in blocks of 2x2 pixels.

    Args:
        pixels: Shape (H, W, 3).
        relative_sigma: The standard deviation, as a fraction of each pixel's value.
        rng: The source of the noise.

    Returns:
        The noisy image.
    """
    height, width = pixels.shape[:2]
    block_noise = rng.standard_normal(((height + 1) // 2, (width + 1) // 2, 1), np.float32)
    return _add_and_clip(pixels, relative_sigma * pixels * block_noise.repeat(2, 0).repeat(2, 1)[:height, :width])


def _add_and_clip(pixels: Pixels, noise: np.ndarray) -> Pixels:
    return np.asarray((pixels + noise + 0.5).clip(0, 255), np.uint8)
