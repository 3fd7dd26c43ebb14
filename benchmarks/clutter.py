"""Measure how much of a synthetic inset or text over real tissue is scored, and how much tissue is excluded with it."""

import argparse
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from ecam import Box, Field
from ecam.array_types import Mask, Pixels, Size
from ecam.imaging.field_detection.detector import detect_frame_field
from ecam.imaging.frame import Frame
from ecam.imaging.resize import resize_image
from ecam_training.data.dataset import Sample, open_dataset
from ecam_training.data.degradations import apply_image_codec
from harness.measuring import create_argument_parser, print_table, run_benchmark, write_results

_SCREEN_SIZES = (720, 576), (1280, 720), (1920, 1080)
_INSET_COLORS = (40, 180, 140), (0, 0, 170), (200, 200, 200), (60, 60, 70)
_TEXT_COLORS = {"white text": (235, 235, 235), "green text": (0, 230, 0)}
_TEXTS = "Name: SURNAME Given\nID: 0004471\n01/01/2000", "SURNAME, Given 01.02.1960", "Given Surname\n0048213"
_CLUTTER_TYPES = "panel", "banner", "picture-in-picture", *_TEXT_COLORS, "no clutter"
_MAX_SCORED_CLUTTER_FRACTION = 0.01


def create_cluttered_screen(
    clutter_type: str, samples: Sequence[Sample], rng: np.random.Generator
) -> tuple[Pixels, Mask, Mask]:
    """Compose a screen with a random size and field shape, and draw clutter on it.

    Args:
        clutter_type: "panel", "banner", "picture-in-picture", "white text", "green text" or "no clutter".
        samples: The source of the tissue.
        rng: The source of every random choice.

    Returns:
        The (H, W, 3) screen after JPEG compression at quality 85, and (H, W) masks of the clutter and of the tissue
        that remains visible.
    """
    width, height = _SCREEN_SIZES[rng.integers(len(_SCREEN_SIZES))]
    field_box = Box(width * 3 // 10, height // 50, width * 68 // 100, height * 96 // 100)
    create_field = (Field.octagon, Field.round, Field.rectangle)[rng.integers(3)]
    tissue_mask = create_field(*field_box).render_mask(Box(0, 0, width, height), width, height)
    screen, clutter_mask = np.zeros((height, width, 3), np.uint8), np.zeros((height, width), np.bool_)
    screen[field_box.slices] = _sample_tissue(samples, field_box, rng)
    screen *= tissue_mask[..., None]
    if clutter_type in _TEXT_COLORS:
        screen, clutter_mask = _draw_text(screen, _TEXT_COLORS[clutter_type], rng)
    elif clutter_type != "no clutter":
        inset_box = _sample_inset_box(clutter_type, (width, height), field_box, rng)
        if clutter_type == "picture-in-picture":
            screen[inset_box.slices] = _sample_tissue(samples, inset_box, rng)
        else:
            screen[inset_box.slices] = _INSET_COLORS[rng.integers(len(_INSET_COLORS))]
        clutter_mask[inset_box.slices] = True
    return apply_image_codec(screen, "JPEG", 85), clutter_mask, tissue_mask & ~clutter_mask


def _sample_tissue(samples: Sequence[Sample], box: Box, rng: np.random.Generator) -> Pixels:
    """Return a random sample's field of view, resized to `box`."""
    pixels = samples[int(rng.integers(len(samples)))].preprocess(None).pixels
    return np.asarray(resize_image(pixels, box.width, box.height))


def _sample_inset_box(clutter_type: str, screen_size: Size, field_box: Box, rng: np.random.Generator) -> Box:
    """Return a random box that touches or overlaps the field's columns."""
    min_fractions, max_fractions = ((0.3, 0.06), (0.5, 0.12)) if clutter_type == "banner" else ((0.2, 0.25), (0.3, 0.4))
    width, height = (rng.uniform(min_fractions, max_fractions) * screen_size).astype(int).tolist()
    x = int(rng.integers(max(0, field_box.x - width), screen_size[0] - width))
    y = int(rng.integers(screen_size[1] - height))
    return Box(x, y, width, height)


def _draw_text(screen: Pixels, color: tuple[int, int, int], rng: np.random.Generator) -> tuple[Pixels, Mask]:
    """Return a copy of `screen` with fake patient details at a random position, and the mask of the text."""
    height, width = screen.shape[:2]
    position = rng.uniform(0.3, 0.55) * width, rng.uniform(0.2, 0.7) * height
    text = _TEXTS[rng.integers(len(_TEXTS))]
    alpha = Image.new("L", (width, height))
    ImageDraw.Draw(alpha).text(position, text, 255, font_size=rng.uniform(0.025, 0.045) * height)
    image = Image.fromarray(screen)
    image.paste(color, mask=alpha)
    return np.array(image), np.asarray(alpha) > 100


def main(options: argparse.Namespace) -> None:
    """Run the benchmark with the parsed `options`."""
    rng, measurements = np.random.default_rng(options.seed), defaultdict(list)
    with open_dataset(options.data) as samples:
        for clutter_type in _CLUTTER_TYPES * options.screens:
            screen, clutter_mask, tissue_mask = create_cluttered_screen(clutter_type, samples, rng)
            field, (height, width) = detect_frame_field(Frame(screen)), tissue_mask.shape
            scored_mask = (
                field.render_mask(Box(0, 0, width, height), width, height) if field else np.zeros_like(tissue_mask)
            )
            scored_clutter_count = np.count_nonzero(scored_mask & clutter_mask)
            is_excluded = scored_clutter_count <= _MAX_SCORED_CLUTTER_FRACTION * clutter_mask.sum()
            measurements[clutter_type].append((is_excluded, scored_mask[tissue_mask].mean()))
    results = {clutter_type: np.mean(rows, 0).tolist() for clutter_type, rows in measurements.items()}
    print_table(
        ("clutter", "screens with at most 1% of the clutter scored", "tissue kept"),
        [(clutter_type, *means) for clutter_type, means in results.items()],
    )
    write_results(options.json, results)


if __name__ == "__main__":
    parser = create_argument_parser(__doc__, "clutter", model=False)
    parser.add_argument("data", type=Path, help="manifest or directory of real frames")
    parser.add_argument("--screens", type=int, default=100, help="screens for each type of clutter (default: 100)")
    parser.add_argument("--seed", type=int, default=0, help="random seed (default: 0)")
    run_benchmark(parser, main)
