"""Data augmentation: random crops, color jitter, field-of-view masks and video-chain degradations.

Only a crop's position may depend on its class. Any other dependence would be a shortcut feature for the network.
"""

import math
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFilter

from ecam.array_types import Float64Array, Mask, Pixels
from ecam.imaging.geometry import Box, Field, create_full_mask
from ecam.imaging.preprocessing import PreprocessedFrame, fill_outside_tissue
from ecam_training.data.degradations import (
    add_gaussian_noise,
    apply_blur,
    apply_image_codec,
    apply_video_codec,
    reduce_resolution,
)

# Random field masks are applied to every class, so that the border of a field of view never predicts the label.
_FRAME_MASK_PROBABILITY = 0.4
_CROP_MASK_PROBABILITY = 0.3  # a crop is masked separately, because it rarely includes the frame's own border
_MIN_CROP_TISSUE_FRACTION = 0.05
_MIN_AUGMENTED_VIEW_TISSUE_FRACTION = 0.2


class Crop(NamedTuple):
    """A part of a frame, or a whole frame, whose background has not been filled yet.

    Attributes:
        pixels: Shape (H, W, 3): RGB.
        tissue: Shape (H, W): True inside the field of view.
    """

    pixels: Pixels
    tissue: Mask

    def fill_background(self) -> Pixels:
        """Return a copy of `pixels` in which everything outside the tissue is filled, as the runtime fills it."""
        pixels = self.pixels.copy()
        if not self.tissue.all():
            fill_outside_tissue(pixels, self.tissue)
        return pixels


def sample_augmented_crop(
    frame: PreprocessedFrame,
    side_length: int,
    rng: np.random.Generator,
    color_jitter_strength: float,
    max_log_zoom: float,
    candidate_count: int,
) -> Crop:
    """Sample a square crop with a random position, zoom, rotation, flip, color and field of view.

    Args:
        frame: The frame to crop.
        side_length: The crop's width and height, in pixels.
        rng: The source of randomness.
        color_jitter_strength: See `jitter_color`.
        max_log_zoom: The limit of the natural logarithm of the zoom factor, in both directions.
        candidate_count: The number of random positions to draw. The one with the most detail is used.

    Returns:
        The crop.
    """
    height, width = frame.pixels.shape[:2]
    crop_size = side_length, side_length
    frame_tissue = frame.geometry.mask
    if rng.random() < _FRAME_MASK_PROBABILITY:
        frame_tissue = frame_tissue & _sample_field_mask(width, height, rng)
    matrix = _sample_affine_matrix(frame.pixels, side_length, rng, max_log_zoom, candidate_count)
    tissue = np.asarray(Image.fromarray(frame_tissue).transform(crop_size, Image.Transform.AFFINE, matrix))
    if rng.random() < _CROP_MASK_PROBABILITY:
        tissue = tissue & _sample_field_mask(side_length, side_length, rng)
    if tissue.mean() < _MIN_CROP_TISSUE_FRACTION:  # use the whole frame instead, which always contains tissue
        tissue = create_full_mask(side_length, side_length)
        matrix = width / side_length, 0, 0, 0, height / side_length, 0
    image = Image.fromarray(frame.pixels).transform(
        crop_size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR
    )
    return Crop(jitter_color(image, rng, color_jitter_strength), tissue)


def degrade_crop(crop: Crop, rng: np.random.Generator, probability: float) -> Crop:
    """Return `crop` after each degradation of the video chain has been applied with `probability`, drawn from `rng`."""
    return Crop(_apply_degradations(crop.pixels, rng, probability), crop.tissue)


def apply_degradation_chain(pixels: Pixels, rng: np.random.Generator, probability: float) -> Pixels:
    """Apply at least one degradation of the video chain.

    Args:
        pixels: Shape (H, W, 3).
        rng: The source of randomness.
        probability: The probability of each degradation besides the one that is always applied.

    Returns:
        The degraded image.
    """
    forced_index = int(rng.choice(len(_DEGRADATION_CHAIN), p=_FORCED_DEGRADATION_PROBABILITIES))
    return _apply_degradations(pixels, rng, probability, forced_index)


def create_augmented_view(crop: Crop, rng: np.random.Generator, probability: float) -> Crop:
    """Create the degraded copy of a crop that the consistency loss compares it with.

    Args:
        crop: A square crop.
        rng: The source of randomness.
        probability: That of `apply_degradation_chain`, and also that of the border of a round field crossing the view.

    Returns:
        A view of the same position with at least one degradation.
    """
    pixels, tissue = apply_degradation_chain(crop.pixels, rng, probability), crop.tissue
    if rng.random() < probability:
        narrowed_tissue = tissue & _sample_field_border_mask(len(tissue), rng)
        if narrowed_tissue.mean() > _MIN_AUGMENTED_VIEW_TISSUE_FRACTION:
            tissue = narrowed_tissue
    return Crop(pixels, tissue)


def create_frame_views(frame: PreprocessedFrame, rng: np.random.Generator) -> list[Crop]:
    """Create six views of a whole frame, for the head refit and for INT8 calibration.

    Args:
        frame: The frame.
        rng: The source of randomness.

    Returns:
        The original, followed by five views with one change each: focus or resolution, noise, compression (twice,
        because there are several codecs), and a narrower field of view.
    """
    pixels, tissue = frame.pixels, frame.geometry.mask
    return [
        Crop(pixels, tissue),
        *(Crop(degrade(pixels, rng), tissue) for degrade in (*_DEGRADATION_CHAIN, _apply_random_codec)),
        Crop(pixels, narrow_tissue_mask(tissue, rng)),
    ]


def narrow_tissue_mask(tissue: Mask, rng: np.random.Generator) -> Mask:
    """Intersect the (H, W) mask `tissue` with a field of view drawn from `rng`, unless no tissue would remain."""
    height, width = tissue.shape
    narrowed_tissue = tissue & _sample_field_mask(width, height, rng)
    return narrowed_tissue if narrowed_tissue.any() else tissue


def jitter_color(image: Image.Image, rng: np.random.Generator, strength: float) -> Pixels:
    """Randomize the saturation, contrast, exposure and white balance, which differ between endoscopy processors.

    Args:
        image: An RGB image.
        rng: The source of randomness.
        strength: At 1, the natural logarithm of the saturation, contrast and exposure factors is within 0.35 of zero,
            and that of each channel's gain within 0.1. Both ranges are proportional to it.

    Returns:
        Shape (H, W, 3).
    """
    pixels = np.asarray(image, np.float32)
    saturation, contrast, exposure = np.exp(strength * rng.uniform(-0.35, 0.35, 3))
    channel_gains = exposure * np.exp(strength * rng.uniform(-0.1, 0.1, 3))
    color_matrix = (saturation * np.eye(3) + (1 - saturation) / 3) * channel_gains
    offset = (1 - contrast) * pixels[::8, ::8].mean((0, 1)) @ color_matrix
    pixels = pixels @ (contrast * color_matrix).astype(np.float32) + (offset + 0.5).astype(np.float32)
    return np.asarray(pixels.clip(0, 255), np.uint8)


def _apply_random_focus_change(pixels: Pixels, rng: np.random.Generator) -> Pixels:
    """Blur, rescale or sharpen the image."""
    selector = rng.random()
    if selector < 0.65:
        return apply_blur(pixels, rng.uniform(0.8, 2.2))
    if selector < 0.85:
        return reduce_resolution(pixels, rng.uniform(0.4, 0.9))
    return np.array(Image.fromarray(pixels).filter(ImageFilter.UnsharpMask(2, int(rng.integers(30, 150)), 0)))


def _add_random_noise(pixels: Pixels, rng: np.random.Generator) -> Pixels:
    return add_gaussian_noise(pixels, rng.uniform(2, 12), rng, colored=rng.random() < 0.5)


def _apply_random_codec(pixels: Pixels, rng: np.random.Generator) -> Pixels:
    selector = rng.random()
    if selector < 0.35:
        return apply_video_codec(pixels, "libx264", int(rng.integers(20, 36)))
    if selector < 0.6:
        return apply_image_codec(pixels, "JPEG", int(rng.integers(25, 90)))
    return apply_image_codec(pixels, "WEBP", int(rng.integers(5, 80)))  # WebP smooths like newer video codecs


_DEGRADATION_CHAIN = _apply_random_focus_change, _add_random_noise, _apply_random_codec
"""The stages of a video chain in physical order. HEVC and speckle noise are held out for the stress test."""
_FORCED_DEGRADATION_PROBABILITIES = 0.35, 0.35, 0.3


def _apply_degradations(
    pixels: Pixels, rng: np.random.Generator, probability: float, forced_index: int | None = None
) -> Pixels:
    """Apply the degradation at `forced_index`, if any, and each of the others with `probability`."""
    for index, degrade in enumerate(_DEGRADATION_CHAIN):
        if index == forced_index or rng.random() < probability:
            pixels = degrade(pixels, rng)
    return pixels


def _sample_field_border_mask(side_length: int, rng: np.random.Generator) -> Mask:
    """Sample the tissue mask of a crop at the border of a round field that has the size of a whole frame."""
    radius, angle = rng.uniform(120, 200), rng.uniform(0, math.tau)
    center_distance = radius - rng.uniform(0, 0.4) * side_length
    y, x = np.ogrid[-side_length // 2 : side_length // 2, -side_length // 2 : side_length // 2]
    return np.asarray(np.hypot(x - center_distance * math.cos(angle), y - center_distance * math.sin(angle)) < radius)


def _sample_field_mask(width: int, height: int, rng: np.random.Generator) -> Mask:
    """Sample the tissue mask of a centered octagonal or round field of view."""
    if rng.random() < 0.5:
        field = Field.octagon(0, 0, width, height, rng.uniform(0.1, 0.3))
    else:
        diameter = round(rng.uniform(min(width, height), max(width, height)))
        field = Field.round((width - diameter) // 2, (height - diameter) // 2, diameter, diameter)
    return field.render_mask(Box(0, 0, width, height), width, height)


def _sample_affine_matrix(
    pixels: Pixels, side_length: int, rng: np.random.Generator, max_log_zoom: float, candidate_count: int
) -> tuple[float, ...]:
    """Sample a zoom, rotation, flip and position, as Pillow's six coefficients from crop to frame coordinates."""
    scale = math.exp(rng.uniform(-max_log_zoom, max_log_zoom))
    angle = rng.uniform(0, math.tau) if rng.random() < 0.5 else rng.integers(4) * math.tau / 4
    flip_sign = rng.choice((-1, 1))
    cosine, sine = math.cos(angle), math.sin(angle)
    a, b, d, e = (scale * value for value in (flip_sign * cosine, -sine, flip_sign * sine, cosine))

    frame_size, source_side_length = np.array(pixels.shape[1::-1]), side_length * scale
    centers = frame_size / 2 + rng.uniform(-0.5, 0.5, (candidate_count, 2)) * (frame_size - source_side_length).clip(0)
    if candidate_count > 1:
        x, y = max(centers, key=lambda center: _measure_detail(pixels, center, source_side_length))
    else:
        x, y = centers[0]
    return a, b, x - (a + b) * side_length / 2, d, e, y - (d + e) * side_length / 2


def _measure_detail(pixels: Pixels, center: Float64Array, side_length: float) -> float:
    """Return a square's mean absolute Laplacian of green at vessel scale: on 4x4 means that are 8 pixels apart."""
    left, top = (center - side_length / 2).clip(0).astype(int)
    square = Image.fromarray(pixels[top : top + int(side_length), left : left + int(side_length), 1])
    green = np.asarray(square.reduce(4), np.float32)
    neighbor_sum = green[4:, 2:-2] + green[:-4, 2:-2] + green[2:-2, 4:] + green[2:-2, :-4]
    return float(np.abs(4 * green[2:-2, 2:-2] - neighbor_sum).sum() / max(1, neighbor_sum.size))
