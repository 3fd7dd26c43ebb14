"""The HTML that a Jupyter notebook displays for a result object."""

from collections.abc import Mapping, Sequence

from ecam.render.pages import TEMPLATE_DIRECTORY, render_template


def render_notebook_html(
    text: str, tables: Mapping[str, Sequence[Mapping[str, object]]], image_urls: Mapping[str, str] | None = None
) -> str:
    """Render text, tables and images, in that order.

    Args:
        text: Plain text, of which each line becomes a paragraph.
        tables: Each table's rows by its title. A row maps column names to values. Tables without rows are omitted.
        image_urls: Each image's URL by its caption.

    Returns:
        An HTML fragment for `_repr_html_`, in which all values are escaped.
    """
    return render_template(
        TEMPLATE_DIRECTORY / "notebook.html", lines=text.splitlines(), tables=tables, image_urls=image_urls or {}
    )
