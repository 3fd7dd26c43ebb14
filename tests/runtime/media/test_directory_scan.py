"""Discovery of media files in a directory tree, and the counts of skipped files."""

import os
from collections import Counter
from pathlib import Path

import pytest
from PIL import Image

from ecam import FrameError, read_frames
from ecam.media.directory_scan import format_file_counts, scan_directory


def deny_locked_directory(list_directory):
    """Wrap `list_directory` to fail for a directory named "locked". File modes would not stop the root user."""

    def list_unless_locked(directory):
        if Path(directory).name == "locked":
            raise PermissionError(13, "Permission denied")
        return list_directory(directory)

    return list_unless_locked


@pytest.fixture
def archive_directory(image, tmp_path, monkeypatch):
    """A directory with images, links, an unreadable subdirectory, a FIFO and files that are not images."""
    directory = tmp_path / "archive"
    for name in ("archive/a.png", "archive/locked/b.png", "archive/.hidden.png", "elsewhere/c.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / name)
    for name, target in {"linked": "../elsewhere", "loop": ".", "broken": "unmounted"}.items():
        (directory / name).symlink_to(target)
    for name in ("notes.txt", "Thumbs.db", "phone.heic"):
        (directory / name).write_text("text")
    os.mkfifo(directory / "pipe.png")
    monkeypatch.setattr(Path, "iterdir", deny_locked_directory(Path.iterdir))
    monkeypatch.setattr(os, "scandir", deny_locked_directory(os.scandir))
    return directory


def test_every_entry_is_listed_or_counted_as_skipped(archive_directory):
    scan = scan_directory(archive_directory)
    names = [path.relative_to(archive_directory).as_posix() for path in scan.files]
    assert names == ["a.png", "broken", "linked/c.png", "locked", "phone.heic"]
    assert scan.skipped_counts == {"not an image or video": 3, "hidden": 1}


@pytest.mark.parametrize(
    ("name", "message"),
    [("broken", "broken symbolic link"), ("locked", "Permission denied"), ("phone.heic", "unsupported format")],
)
def test_reading_an_unreadable_entry_reports_the_cause(archive_directory, name, message):
    with pytest.raises(FrameError, match=message):
        next(read_frames(archive_directory / name))


def test_overlay_is_skipped_as_ecam_output(image, tmp_path):
    Image.fromarray(image).save(tmp_path / "a.png.overlay.png")
    scan = scan_directory(tmp_path)
    assert (scan.files, scan.skipped_counts) == ([], {"ecam output": 1})


def test_file_counts_give_each_skip_reason():
    assert format_file_counts(1804, 2, Counter({"hidden": 3})) == (
        "1804 read, 2 failed, 0 skipped (not an image or video), 3 skipped (hidden)"
    )
