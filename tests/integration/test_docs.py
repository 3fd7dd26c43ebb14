"""The documentation refers only to files, options and names that exist."""

import argparse
import re

import pytest

import ecam
from ecam_cli.parser import build_parser
from helpers.support import REPOSITORY_ROOT

PAGES = sorted([*REPOSITORY_ROOT.glob("*.md"), *REPOSITORY_ROOT.glob("docs/*.md")])
OTHER_PROGRAMS_OPTIONS = {"--nproc-per-node", "--system-site-packages"}


def find_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def find_options(texts):
    return set(re.findall(r"--[a-z][\w-]+", " ".join(texts)))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^#)]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in find_anchors(target), anchor


def test_documented_options_exist():
    (commands,) = (action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction))
    help_texts = [command.format_help() for command in commands.choices.values()]
    scripts = [path.read_text() for path in REPOSITORY_ROOT.glob("benchmarks/**/*.py")]
    documented = find_options(page.read_text() for page in PAGES)
    assert len(documented) > 30
    assert documented - find_options(help_texts + scripts) == OTHER_PROGRAMS_OPTIONS


def test_api_reference_matches_the_docstrings():
    from generate_api_reference import OUTPUT_PATH, render_api_reference

    assert OUTPUT_PATH.read_text() == render_api_reference(), "run `make docs`"


def test_every_public_name_is_in_the_api_reference():
    anchors = find_anchors(REPOSITORY_ROOT / "docs/api.md")
    assert [name for name in ecam.__all__ if name.lower() not in anchors] == []
