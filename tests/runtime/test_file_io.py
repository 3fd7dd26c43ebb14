"""Atomic replacement of files."""

import pytest

from ecam.file_io import atomic_write


def test_interrupted_atomic_write_leaves_only_the_original_file(tmp_path):
    (path := tmp_path / "a").write_text("old")

    def write_and_interrupt():
        with atomic_write(path) as temporary_path:
            temporary_path.write_text("new")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_and_interrupt()
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "old"
