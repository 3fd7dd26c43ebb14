"""Generate docs/api.md from the docstrings of the public API: python tools/generate_api_reference.py."""

import importlib
import re
from pathlib import Path

import griffe
from griffe2md import ConfigDict, render_object_docs

from ecam.file_io import write_bytes

REPOSITORY_ROOT = Path(__file__).parents[1]
OUTPUT_PATH = REPOSITORY_ROOT / "docs/api.md"

_SOURCE_DIRECTORIES = {"ecam": "runtime", "ecam_training": "training", "ecam_export": "export"}
# The types that public functions return, and that a caller has no need to import.
_RESULT_TYPES = {
    "ecam": ["media.sources.TimedFrame"],
    "ecam_training": ["workflows.results.TrainingResult", "reporting.report.Report"],
}
# Members that only ecam's other modules use. A name on this page is a compatibility promise, so they are omitted.
_INTERNAL_MEMBERS = [
    *("corners", "expand", "fit_aspect_ratio", "union", "contains", "overlaps", "merge_overlapping"),
    *("exclude_boxes", "rescale", "get_bounding_box", "render_mask", "black_level", "compute_rgb_to_yuv_matrix"),
    *("settings", "clone_with_threads", "is_event_pending", "track_field", "commit_prediction"),
]
_INTRODUCTION = """# API reference

```python
import ecam, ecam_export, ecam_training
```

Every function, and every class that a caller constructs, is imported from its package. `make docs` generates this page
from the docstrings.
"""
_RENDER_OPTIONS: ConfigDict = {
    "heading_level": 3,
    "filters": ["!^_", f"!^({'|'.join(_INTERNAL_MEMBERS)})$"],
    "members_order": "source",
    "show_root_full_path": False,
    "show_root_members_full_path": False,
    "show_object_full_path": False,
    "show_signature_annotations": True,
    "show_if_no_docstring": False,
    "show_bases": False,
    "inherited_members": False,
    "summary": False,
}


def render_api_reference() -> str:
    """Return the Markdown for every class and function in each package's `__all__`."""
    sections = [_INTRODUCTION]
    for package_name, directory in _SOURCE_DIRECTORIES.items():
        package = griffe.load(package_name, search_paths=[REPOSITORY_ROOT / directory], docstring_parser="google")
        sections.append(f"## {package_name}\n")
        module = importlib.import_module(package_name)
        names = [name for name in module.__all__ if callable(getattr(module, name))]
        members = [package[name].final_target for name in names]
        members += [package[path] for path in _RESULT_TYPES.get(package_name, [])]
        sections += [render_object_docs(member, _RENDER_OPTIONS) for member in members]
    # griffe2md links every name to an anchor that only a documentation site would define.
    return re.sub(r"\[([^][]+)\]\(#[^)]*\)", r"\1", "\n".join(sections))


if __name__ == "__main__":
    write_bytes(OUTPUT_PATH, render_api_reference().encode())
