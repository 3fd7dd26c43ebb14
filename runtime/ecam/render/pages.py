"""Self-contained HTML pages that work offline: Jinja templates with autoescaping, and images embedded as data URLs."""

import base64
import io
from pathlib import Path

import jinja2
from PIL import Image

from ecam.array_types import Pixels
from ecam.file_io import write_bytes
from ecam.render.colormap import HeatmapColormap

TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")
"""The shared templates, which any other template can extend or include."""


def render_template(template_path: Path, /, **context: object) -> str:
    """Render a Jinja template to HTML.

    Args:
        template_path: The template. It can refer to templates in its own directory and in `TEMPLATE_DIRECTORY`.
        **context: The template's variables, which are HTML-escaped.

    Returns:
        The HTML.
    """
    loader = jinja2.FileSystemLoader([template_path.parent, TEMPLATE_DIRECTORY])
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.get_template(template_path.name).render(context)


def write_page(template_path: Path, output_path: Path, /, **context: object) -> None:
    """Render `template_path` with the variables in `context`, and write the result to `output_path` as UTF-8."""
    write_bytes(output_path, render_template(template_path, **context).encode(errors="replace"))


def encode_data_url(content: bytes, mime_subtype: str) -> str:
    """Return a base64 data URL for the image file `content`, whose `mime_subtype` is e.g. "png" or "svg+xml"."""
    return f"data:image/{mime_subtype};base64,{base64.b64encode(content).decode()}"


def encode_image_url(pixels: Pixels, *, image_format: str = "jpeg", quality: int = 88) -> str:
    """Compress an image into a data URL.

    Args:
        pixels: RGB of shape (h, w, 3), or RGBA of shape (h, w, 4) for PNG.
        image_format: "jpeg" or "png".
        quality: The JPEG quality, from 0 to 100.

    Returns:
        A URL for the `src` of an `img` element.
    """
    Image.fromarray(pixels).save(encoded := io.BytesIO(), image_format, quality=quality)
    return encode_data_url(encoded.getvalue(), image_format)


def render_legend_url() -> str:
    """Return the data URL of a color bar that shows the colormap from the threshold to a probability of 1."""
    color_bar = HeatmapColormap(0, is_positive=True).build_lookup_table()[None, 1:]
    return encode_image_url(color_bar, image_format="png")
