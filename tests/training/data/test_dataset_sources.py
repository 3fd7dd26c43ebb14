"""Videos, multi-page images and symbolic links in a dataset."""

import logging
import multiprocessing
import shutil
import sys
import tempfile

import numpy as np
import pytest
from PIL import Image

from ecam.manifests.errors import DataError
from ecam_training.data import splits
from ecam_training.data.dataset import Sample, open_dataset
from helpers.support import write_video


def write_manifest(directory, *lines):
    path = directory / "manifest.csv"
    path.write_text("\n".join(lines) + "\n")
    return path


@pytest.fixture
def video(frame, tmp_path):
    frames = [np.roll(frame, 9 * index, 1) for index in range(4)]
    return write_video(tmp_path / "v.mp4", frames, [0, 1000, 2000, 3000])


@pytest.fixture(params=["./v.mp4", "sub/../v.mp4", "link.mp4", "copy.mp4"])
def video_alias(request, video, tmp_path):
    """Another name for `video`, relative to its directory."""
    (tmp_path / "sub").mkdir()
    (tmp_path / "link.mp4").symlink_to(video)
    shutil.copy(video, tmp_path / "copy.mp4")
    return request.param


@pytest.fixture
def tiff_pages(frame):
    return [frame[::-1], frame[:, ::-1]]


@pytest.fixture
def class_directory(frame, tiff_pages, tmp_path):
    """Class `a` has a two-page TIFF and a text file. Class `b` is a symbolic link to a directory with one image."""
    (tmp_path / "data/a").mkdir(parents=True)
    (tmp_path / "link_target").mkdir()
    (tmp_path / "data/b").symlink_to("../link_target")
    (tmp_path / "data/a/notes.txt").write_text("notes")
    Image.fromarray(frame).save(tmp_path / "link_target/x.jp2")
    first_page, second_page = map(Image.fromarray, tiff_pages)
    first_page.save(tmp_path / "data/a/p.tif", save_all=True, append_images=[second_page])
    return tmp_path / "data"


def test_video_under_two_names_stays_in_one_fold(video_alias, tmp_path):
    path = write_manifest(tmp_path, "path,label,start,end,remark", "v.mp4,a,0,2,", f"{video_alias},a,2,4,")
    with open_dataset(path) as samples:
        assert sorted(map(len, splits.partition_by_patient(samples, 2, 0))) == [0, 4]


@pytest.mark.parametrize(("column", "message"), [("patient", "one video under two patients"), ("fold", "in two folds")])
def test_video_under_two_names_cannot_have_two_patients_or_folds(video_alias, tmp_path, column, message):
    path = write_manifest(tmp_path, f"path,label,start,end,{column}", "v.mp4,a,0,2,1", f"{video_alias},a,2,4,2")
    with open_dataset(path) as samples, pytest.raises(DataError, match=message):
        splits.validate_no_leakage(samples, tmp_path, by_fold=column == "fold")


def test_directory_includes_links_and_all_pages_and_counts_skipped_files(class_directory, tiff_pages, frame, caplog):
    with caplog.at_level(logging.INFO, "ecam"), open_dataset(class_directory) as samples:
        assert [sample.name for sample in samples] == ["a/p.tif", "a/p.tif#page=2", "b/x.jp2"]
        assert all(map(np.array_equal, map(Sample.read_pixels, samples), [*tiff_pages, frame]))
        assert samples[0].group == samples[1].group != samples[2].group
    assert caplog.messages == ["2 read, 0 failed, 1 skipped (not an image or video)"]


def test_broken_link_in_a_directory_is_an_error(class_directory):
    (class_directory / "c").symlink_to("unmounted")
    with pytest.raises(DataError, match="c: "), open_dataset(class_directory):
        pass


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no unnamed temporary files")
@pytest.mark.usefixtures("video")
def test_video_frames_are_in_an_unnamed_file_that_a_spawned_process_can_read(tmp_path, monkeypatch):
    temporary_directory = tmp_path / "temporary"
    temporary_directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))
    with open_dataset(write_manifest(tmp_path, "path,label,patient", "v.mp4,a,1")) as samples:
        assert len(samples) == 4
        assert not list(temporary_directory.iterdir())  # so that a killed process leaves no frames on disk
        process = multiprocessing.get_context("spawn").Process(target=samples[2].read_pixels)
        process.start()
        process.join()
        assert process.exitcode == 0
