"""Seeded synthetic frames of vessels, with lesion masks.

They exercise the software. Results on them say nothing about real tissue.
"""

import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from ecam.array_types import Float64Array, Mask, Pixels, Size
from ecam.csv_io import write_csv
from ecam.file_io import write_bytes
from ecam.imaging.geometry import Box, Field

_SCREEN_TEXT = "ID 0000000\nSURNAME\nGiven name\n\n01/01/2000\n12:00:00\n\nNBI  x80"


def vessel_frame(seed: int, width: int = 458, height: int = 308, *, lesion: bool = False) -> tuple[Pixels, Mask]:
    """Generate a synthetic frame of mucosa with long, thin vessels.

    The function uses no global random state, so it is thread-safe.

    Args:
        seed: A non-negative integer. The same arguments always give the same frame.
        width: The frame's width in pixels.
        height: The frame's height in pixels. Vessel lengths and widths are proportional to it.
        lesion: Whether to add a circular patch of thick, irregular vessel loops.

    Returns:
        frame: uint8 RGB pixels of shape (height, width, 3).
        lesion_mask: Shape (height, width): True inside the lesion, and all False if `lesion` is False.

    Raises:
        ValueError: If `seed` is negative.
    """
    rng = np.random.default_rng(seed)
    scale = height / 308
    vessel_image = Image.new("L", (2 * width, 2 * height))  # twice the size, so that downsampling antialiases it
    draw = ImageDraw.Draw(vessel_image)

    def draw_vessel(
        start: Float64Array, segment_count: int, segment_length: float, turn_std: float, thickness: float, opacity: int
    ) -> None:
        """Draw a random walk from `start`, whose heading changes by about `turn_std` radians per segment."""
        initial_heading = rng.uniform(0, 2 * np.pi)
        headings = initial_heading + np.cumsum(rng.normal(0, turn_std, segment_count) + rng.normal(0, turn_std))
        points = start + segment_length * scale * np.cumsum([np.cos(headings), np.sin(headings)], 1).T
        draw.line((2 * points).ravel().tolist(), opacity, max(1, round(2 * thickness * scale)), "curve")

    for _ in range(round(18 * width / height)):
        draw_vessel(rng.uniform(0, (width, height)), 40, 7, 0.04, rng.uniform(1, 4), int(rng.integers(60, 150)))
    lesion_mask = np.zeros((height, width), np.bool_)
    if lesion:
        center = rng.uniform(0.3, 0.7, 2) * (width, height)
        radius = rng.uniform(0.3, 0.4) * min(width, height)
        y, x = np.ogrid[:height, :width]
        lesion_mask = np.hypot(x - center[0], y - center[1]) < radius
        draw.ellipse([*(2 * (center - radius)), *(2 * (center + radius))], 0)
        for row_and_column in rng.permutation(np.argwhere(lesion_mask))[:45]:
            start = center + 0.9 * (row_and_column[::-1] - center)
            draw_vessel(start, 7, 3, 0.7, rng.uniform(4, 7), int(rng.integers(130, 220)))

    blurred_vessels = vessel_image.reduce(2).filter(ImageFilter.GaussianBlur(1.4 * scale))
    vessel_opacity = np.asarray(blurred_vessels, np.float32)[..., None] / 255
    coarse_illumination = Image.fromarray(rng.uniform(0.8, 1.1, (3, 4)).astype(np.float32))
    illumination = np.asarray(coarse_illumination.resize((width, height), Image.Resampling.BICUBIC))[..., None]
    mucosa_color = rng.uniform((175, 120, 105), (205, 150, 130))
    noise = rng.normal(0, 2.5, (height, width, 1))
    pixels = illumination * mucosa_color * (1 - vessel_opacity * (0.4, 0.65, 0.62)) + noise
    return pixels.clip(0, 255).astype(np.uint8), lesion_mask


def compose_screen(frame: Pixels, size: Size = (1920, 1080), corner: float = 0.0) -> Pixels:
    """Imitate the screen of an endoscopy processor: tissue on the right, and patient details on black to its left.

    Args:
        frame: RGB tissue of shape (h, w, 3), which is resized to the screen's full height.
        size: The screen's width and height in pixels.
        corner: How much of each corner of the field to cut off, as for `Field.octagon`.

    Returns:
        RGB pixels of shape (height, width, 3).
    """
    width, height = size
    field_width = min(width, round(frame.shape[1] * height / frame.shape[0]))
    field_box = Box(max(0, width - field_width - width // 50), 0, field_width, height)
    screen = Image.new("RGB", size)
    ImageDraw.Draw(screen).text((width // 100, height // 12), _SCREEN_TEXT, "white", font_size=height // 45)
    field_mask = Image.fromarray(Field.octagon(*field_box, corner).render_mask(field_box, field_width, height))
    tissue = Image.fromarray(frame).resize((field_width, height), Image.Resampling.BICUBIC)
    screen.paste(tissue, field_box[:2], field_mask)
    return np.array(screen)


def write_synthetic_dataset(
    output_directory: Path, patient_count: int = 12, frames_per_patient: int = 6, size: Size = (458, 308)
) -> Path:
    """Write a dataset of frames, lesion masks and a manifest.

    Args:
        output_directory: Receives `frames/`, `masks/` and `manifest.csv`.
        patient_count: The number of patients. Their labels alternate between `healthy` and `lesion`.
        frames_per_patient: The number of frames of each patient.
        size: The width and height of each frame in pixels.

    Returns:
        The manifest's path.
    """
    rows = []
    for frame_index in range(patient_count * frames_per_patient):
        patient_index = frame_index // frames_per_patient
        has_lesion = patient_index % 2 == 1
        pixels, lesion_mask = vessel_frame(frame_index, *size, lesion=has_lesion)
        frame_name, mask_name = f"frames/{frame_index:05}.png", f"masks/{frame_index:05}.png"
        for name, array in ((frame_name, pixels), (mask_name, lesion_mask)):
            Image.fromarray(array).save(encoded := io.BytesIO(), "PNG", compress_level=1)
            write_bytes(output_directory / name, encoded.getvalue())
        rows.append((frame_name, "lesion" if has_lesion else "healthy", f"synthetic-{patient_index}", mask_name))
    manifest_path = output_directory / "manifest.csv"
    write_csv(manifest_path, ("path", "label", "patient", "mask"), rows)
    return manifest_path
