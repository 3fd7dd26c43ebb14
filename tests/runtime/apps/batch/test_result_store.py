"""No row, note or overlay is lost after a rerun, a mistyped path, a user's edit or a crash."""

import csv
import errno
import io
import random
import shutil
import signal
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ecam import read_frames, read_image
from ecam.apps.batch.result_store.schema import FRAME_SCHEMA, RUNNING_STATUS
from ecam.apps.batch.result_store.store import ResultStore
from ecam.apps.batch.result_store.table_file import TableFile
from ecam.file_io import atomic_write, remove_stale_temporary_files
from helpers.crashing import run_with_crash
from helpers.support import compute_mean_difference, read_table, write_video

FRAMES_PATH, EVENTS_PATH = Path("s.csv"), Path("s.events.csv")


@pytest.fixture
def command_factory(model, frame, tmp_path, monkeypatch):
    """Builds `ecam predict` command lines.

    The working directory has two patients' images with the same file name, and two videos with one event each.
    """
    monkeypatch.chdir(tmp_path)
    crop = frame[60:240, 120:360]
    for name, pixels in {"A/1.jpg": crop, "B/1.jpg": crop[::-1, :, ::-1]}.items():
        Path(name).parent.mkdir()
        Image.fromarray(pixels).save(name)
    for name, frame_count in {"c.mp4": 8, "d.mp4": 6}.items():
        frames = [np.roll(crop, frame_count * index, 1) for index in range(frame_count)]
        write_video(Path(name), frames, range(0, 200 * frame_count, 200))
    options = "--backend", "onnxruntime", "--no-quality-check", "--threshold", 1e-6, "--csv", tmp_path / FRAMES_PATH
    return lambda *arguments: ("predict", model, *options, *arguments)


def write_table(path, rows, delimiter=",", encoding="utf-8", title_text=""):
    columns = list(dict.fromkeys(column for row in rows for column in row))
    with path.open("w", newline="", encoding=encoding) as file:
        file.write(title_text)
        writer = csv.DictWriter(file, columns, delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)


def add_note(path, row_index, text):
    rows = read_table(path)
    rows[row_index]["Notes"] = text
    write_table(path, rows)


def read_results(path=FRAMES_PATH):
    return [(row["source"], row["frame"], row["label"], row["score"]) for row in read_table(path) if row["frame"]]


def is_marked_incomplete(path):
    return "error: incomplete" in "".join(read_table(path)[-1].values())


def test_mistyped_path_changes_nothing_and_new_files_are_appended(run_cli, command_factory):
    run_cli(*command_factory("c.mp4"))
    original_content = FRAMES_PATH.read_bytes()
    status, _, stderr = run_cli(*command_factory("c.mp"))
    assert (status, FRAMES_PATH.read_bytes()) == (1, original_content)
    assert "no file at c.mp" in stderr
    assert run_cli(*command_factory("d.mp4", "c.mp"))[0] == 1
    assert Counter(row["source"] for row in read_table(FRAMES_PATH)) == {"c.mp4": 8, "d.mp4": 6, "c.mp": 1}
    assert [row["source"] for row in read_table(EVENTS_PATH)] == ["c.mp4", "d.mp4"]

    original_content = FRAMES_PATH.read_bytes()
    _, _, stderr = run_cli(*command_factory(Path("c.mp4").absolute(), "./d.mp4"))
    assert "2 of 2 files were finished by an earlier run" in stderr
    assert FRAMES_PATH.read_bytes() == original_content


def test_rescoring_preserves_notes_and_row_order_and_backs_up_old_values(run_cli, command_factory):
    run_cli(*command_factory("c.mp4", "A"))
    old_rows = read_table(FRAMES_PATH)[::-1]
    old_rows[2] |= {"Notes": 'polyp, "flat"\nask again', "p_value": "0.03"}
    write_table(FRAMES_PATH, [*old_rows, {"Notes": "a row of my own"}])
    add_note(EVENTS_PATH, 0, "biopsy taken")
    original_content = FRAMES_PATH.read_bytes()
    assert run_cli(*command_factory("c.mp4", "A", "--threshold", 0.999999))[0] == 0
    *new_rows, user_row = read_table(FRAMES_PATH)
    assert [(row["source"], row["frame"]) for row in new_rows] == [(row["source"], row["frame"]) for row in old_rows]
    assert (new_rows[2]["Notes"], new_rows[2]["p_value"]) == (old_rows[2]["Notes"], "0.03")
    assert user_row["Notes"] == "a row of my own"
    assert {row["label"] for row in new_rows} == {"benign"}
    assert new_rows[0]["scored_by"] != old_rows[0]["scored_by"]
    assert Path("s.earlier-1.csv").read_bytes() == original_content
    (note_row,) = read_table(EVENTS_PATH)
    assert (note_row["Notes"], note_row["start_s"]) == ("biopsy taken", "")
    assert "c.mp4" in note_row["source"]


@pytest.mark.parametrize(
    ("delimiter", "encoding", "title_text"),
    [(";", "utf-8-sig", ""), (";", "cp1252", "Larynx 2026\n\n"), ("\t", "utf-8", "")],
)
@pytest.mark.slow
def test_table_saved_by_a_spreadsheet_keeps_its_dialect(run_cli, command_factory, delimiter, encoding, title_text):
    def format_cell(column, text):
        return text if column in ("source", "scored_by") else text.removesuffix(".0").replace(".", ",")

    run_cli(*command_factory("c.mp4"))
    rows = [
        {column.upper(): format_cell(column, text) for column, text in row.items()} for row in read_table(FRAMES_PATH)
    ]
    rows[3]["Notes"] = "pólipo"
    write_table(FRAMES_PATH, rows, delimiter, encoding, title_text)
    Path("c.mp4").touch()
    assert run_cli(*command_factory("c.mp4", "d.mp4"))[0] == 0
    table_text = FRAMES_PATH.read_text(encoding)
    new_rows = list(csv.DictReader(io.StringIO(table_text.removeprefix(title_text)), delimiter=delimiter))
    assert table_text.startswith(title_text)
    assert (len(new_rows), new_rows[3]["Notes"]) == (14, "pólipo")
    assert new_rows[-1]["SCORE"].startswith("0,")
    assert not list(Path().glob("*earlier*"))


@pytest.mark.slow
def test_rerun_restores_deleted_rows_and_keeps_edits_to_finished_files(run_cli, command_factory):
    run_cli(*command_factory("c.mp4", "d.mp4"))
    rows = read_table(FRAMES_PATH)
    rows[0]["label"] = "corrected"
    write_table(FRAMES_PATH, rows[:-1])
    run_cli(*command_factory("c.mp4", "d.mp4"))
    assert read_table(FRAMES_PATH) == rows


def test_second_file_with_the_same_name_is_named_by_its_absolute_path(run_cli, command_factory, monkeypatch, tmp_path):
    for directory_name in ("A", "B", "A"):
        monkeypatch.chdir(tmp_path / directory_name)
        run_cli(*command_factory("1.jpg"))
    assert [row["source"] for row in read_table(tmp_path / FRAMES_PATH)] == ["1.jpg", str(tmp_path / "B/1.jpg")]


def test_replaced_image_inherits_neither_the_old_note_nor_the_old_overlay(run_cli, command_factory):
    overlay_path = Path("o/1.jpg.overlay.png")
    run_cli(*command_factory("A", "--overlay", "o"))
    add_note(FRAMES_PATH, 0, "first patient")
    old_results, old_overlay = read_results(), overlay_path.read_bytes()
    shutil.copy("B/1.jpg", "A/1.jpg")
    run_cli(*command_factory("A", "--overlay", "o"))
    new_rows = read_table(FRAMES_PATH)
    assert [(bool(row["score"]), row["Notes"]) for row in new_rows] == [(True, ""), (False, "first patient")]
    assert read_results(Path("s.earlier-1.csv")) == old_results != read_results()
    assert Path("o/1.jpg.earlier-1.overlay.png").read_bytes() == old_overlay != overlay_path.read_bytes()


def test_file_that_became_unreadable_keeps_its_rows(run_cli, command_factory):
    run_cli(*command_factory("c.mp4"))
    old_results = read_results()
    Path("c.mp4").write_bytes(b"junk")
    assert run_cli(*command_factory("c.mp4"))[0] == 1
    assert read_results() == old_results
    assert read_table(FRAMES_PATH)[-1]["reason"].startswith("error: cannot open")
    assert len(read_table(EVENTS_PATH)) == 1


@pytest.mark.parametrize("table_names", [["s.csv"] * 4, ["a.csv", "b.csv"] * 2])
@pytest.mark.slow
def test_files_with_the_same_name_get_separate_overlays(run_cli, command_factory, table_names):
    options = "--overlay", "o", "--keep-border", "--threshold", 0.999
    for directory_name, table_name in zip("ABAB", table_names, strict=True):
        assert run_cli(*command_factory(directory_name, *options, "--csv", table_name))[0] == 0
    rows = [row for table_name in sorted(set(table_names)) for row in read_table(Path(table_name))]
    assert [row["overlay"] for row in rows] == ["o/1.jpg.overlay.png", "o/B/1.jpg.overlay.png"]
    for row in rows:
        assert compute_mean_difference(read_image(row["overlay"])[:100], read_image(row["source"])[:100]) < 5


@pytest.mark.slow
def test_file_whose_overlay_was_replaced_is_scored_again(run_cli, command_factory):
    command = command_factory("c.mp4", "d.mp4", "--overlay", "o")
    run_cli(*command)
    shutil.copy("o/d.mp4.overlay.mp4", "o/c.mp4.overlay.mp4")
    assert "1 of 2 files were finished" in run_cli(*command)[2]
    assert len(list(read_frames(read_table(FRAMES_PATH)[0]["overlay"]))) == 8


def test_each_tiff_page_gets_a_row_and_an_overlay(run_cli, command_factory):
    Image.open("A/1.jpg").save("p.tif", save_all=True, append_images=[Image.open("B/1.jpg")])
    run_cli(*command_factory("p.tif", "A", "B", "--overlay", "o"))
    rows = read_table(FRAMES_PATH)
    assert [row["score"] for row in rows[:2]] == [row["score"] for row in rows[2:]]
    assert not EVENTS_PATH.exists()
    assert [(row["frame"], row["overlay"]) for row in rows[:2]] == [
        ("0", "o/p.tif.overlay.png"),
        ("1", "o/p.tif.page-2.overlay.png"),
    ]


def test_gap_in_a_video_splits_the_event_and_is_logged(run_cli, command_factory, frame):
    write_video(Path("gap.mp4"), [frame] * 10, [*range(0, 1000, 200), *range(48_800, 49_800, 200)])
    status, _, stderr = run_cli(*command_factory("gap.mp4"))
    assert [(row["start_s"], row["end_s"]) for row in read_table(EVENTS_PATH)] == [("0.0", "0.8"), ("48.8", "49.6")]
    assert status == 0
    assert "no frames for 48.0 s" in stderr


@pytest.mark.slow
@pytest.mark.parametrize("crash_signal", [signal.SIGTERM, signal.SIGKILL])
def test_terminated_run_marks_tables_incomplete_and_later_runs_recover(run_cli, command_factory, crash_signal):
    command = command_factory("c.mp4", "d.mp4", "A", "--overlay", "o")
    assert run_with_crash(*command, crash_step=11, crash_signal=crash_signal, count_frames_only=True)[0] in (130, -9)
    assert len(read_results()) == 11
    assert is_marked_incomplete(FRAMES_PATH)
    assert is_marked_incomplete(EVENTS_PATH)
    assert bool(list(Path("o").glob(".*"))) == (crash_signal == signal.SIGKILL)

    run_cli(*command_factory("B", "--overlay", "o"))
    assert [row["source"] for row in read_table(FRAMES_PATH) if "incomplete" in row["reason"]] == ["d.mp4", "A/1.jpg"]
    assert is_marked_incomplete(EVENTS_PATH)
    assert not list(Path("o").rglob(".*"))

    assert "1 of 3 files were finished" in run_cli(*command)[2]
    assert (len(read_results()), len(read_table(FRAMES_PATH)), len(read_table(EVENTS_PATH))) == (16, 16, 2)


@pytest.mark.slow
@pytest.mark.parametrize("overlay_options", [[], ["--overlay", "o"]])
def test_full_disk_gives_an_error_message_and_an_incomplete_table(run_cli, command_factory, frame, overlay_options):
    write_video(Path("long.mp4"), [np.roll(frame, 9 * index, 1) for index in range(150)])
    status, stderr = run_with_crash(*command_factory("long.mp4", "A", *overlay_options), max_file_bytes=60_000)
    assert status == 1
    assert "Traceback" not in stderr
    assert "2 not finished" in stderr
    assert 0 < len(read_results()) < 150
    assert is_marked_incomplete(FRAMES_PATH)
    assert run_cli(*command_factory("long.mp4", "A"))[0] == 0
    assert len(read_results()) == len(read_table(FRAMES_PATH)) == 151


def test_append_on_a_full_disk_restores_the_marker_as_the_last_row(tmp_path, monkeypatch):
    table = TableFile(path := tmp_path / "s.csv", FRAME_SCHEMA, ["source", "frame", "reason"])
    table.write_rows([{"source": "a", "frame": "0"}], RUNNING_STATUS)
    original_content = path.read_bytes()

    class SizeLimitedFile(io.FileIO):
        def write(self, content):
            if (free_bytes := len(original_content) + 5 - self.tell()) <= 0:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(content[:free_bytes])

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", lambda path, *_, **__: SizeLimitedFile(path, "r+"))
        with pytest.raises(OSError, match="No space"):
            table.append_rows([{"source": "a", "frame": str(index)} for index in range(1, 9)])
    assert path.read_bytes() == original_content


def test_note_saved_during_a_run_is_preserved(run_cli, command_factory, monkeypatch):
    monkeypatch.setattr("ecam.apps.batch.result_store.store._FLUSH_INTERVAL_S", -1)
    original_add_row, editor_rows = ResultStore.add_row, []

    def add_row_and_edit_table(store, source, schema, row):
        original_add_row(store, source, schema, row)
        if row.get("frame") == 2:
            editor_rows.extend(read_table(FRAMES_PATH))
        if row.get("frame") == 5:  # by now the editor's copy lacks three rows
            write_table(FRAMES_PATH, [editor_rows[0] | {"Notes": "seen"}, *editor_rows[1:]])

    monkeypatch.setattr(ResultStore, "add_row", add_row_and_edit_table)
    assert run_cli(*command_factory("c.mp4"))[0] == 0
    assert sorted((row["frame"], row["Notes"]) for row in read_table(FRAMES_PATH)) == [
        (str(index), "" if index else "seen") for index in range(8)
    ]


def test_second_run_on_a_locked_table_fails(run_cli, command_factory):
    with closing(ResultStore(FRAMES_PATH, EVENTS_PATH, ["source"])):
        status, _, stderr = run_cli(*command_factory("c.mp4"))
    assert status == 1
    assert "another run is writing" in stderr


def test_cleanup_keeps_a_temporary_file_that_is_in_use(tmp_path):
    with atomic_write(tmp_path / "a.txt") as temporary_path:
        temporary_path.write_text("new")
        remove_stale_temporary_files(tmp_path.iterdir())
    assert [path.read_text() for path in tmp_path.iterdir()] == ["new"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_random_sequence_of_runs_typos_edits_and_kills_loses_no_row_or_note(command_factory, seed):
    rng, input_names = random.Random(seed), ["c.mp4", "d.mp4", "A/1.jpg", "B/1.jpg"]
    command = command_factory("c.mp4")
    assert run_with_crash(*command)[0] == 0
    row_keys_by_note_column, past_results = {}, set()
    for step in range(20):
        past_results |= set(read_results())
        action = rng.choice(["predict", "rerun", "typo", "edit", "kill", "kill"])
        if action in ("predict", "kill"):
            selected_names = rng.sample(input_names, rng.randint(1, 3))
            command = command_factory(*selected_names, "--threshold", rng.choice([1e-6, 0.999]))
        if action == "edit":
            rows = read_table(FRAMES_PATH)
            row = rng.choice(rows)
            row[f"note {step}"] = f"text {step}"
            row_keys_by_note_column[f"note {step}"] = row["source"], row["frame"]
            write_table(FRAMES_PATH, rng.sample(rows, len(rows)) if rng.random() < 0.3 else rows)
        elif action == "typo":
            assert run_with_crash(*command_factory("c.mp", *rng.sample(input_names, rng.randint(0, 1))))[0] == 1
        elif action == "kill":
            crash_step, crash_signal = rng.randrange(70), rng.choice([signal.SIGKILL] * 2 + [signal.SIGTERM])
            run_with_crash(*command, crash_step=crash_step, crash_signal=crash_signal)
        else:
            assert run_with_crash(*command)[0] == 0

        current_results = read_results()
        row_key_counts = Counter(result[:2] for result in current_results)
        assert set(row_key_counts.values()) == {1}
        assert {result[:2] for result in past_results} <= row_key_counts.keys()
        backup_results = (result for path in Path().glob("s.earlier-*.csv") for result in read_results(path))
        assert past_results <= {*current_results, *backup_results}
        for column, row_key in row_keys_by_note_column.items():
            assert [(row["source"], row["frame"]) for row in read_table(FRAMES_PATH) if row[column]] == [row_key]

    assert run_with_crash(*command_factory(*input_names))[0] == 0
    assert run_with_crash(*command_factory(*input_names, "--csv", "fresh.csv"))[0] == 0
    assert sorted(read_results()) == sorted(read_results(Path("fresh.csv")))
    assert sorted(row["source"] for row in read_table(EVENTS_PATH)) == ["c.mp4", "d.mp4"]
    assert "error: incomplete" not in FRAMES_PATH.read_text()
    assert not list(Path().glob(".*.partial*"))
