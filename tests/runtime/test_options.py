"""Parsing of option values."""

from pathlib import Path

from ecam.options import parse_path


def test_parse_path_expands_the_home_directory_but_not_an_excel_lock_file(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert parse_path("~/frames") == tmp_path / "frames"
    assert parse_path("~$book.xlsx") == Path("~$book.xlsx")
