"""Creating, storing, exporting and loading marks in Chromium, and training on them."""

import re
import shutil

import pytest
from playwright.sync_api import expect

from ecam_training.data.dataset import open_dataset
from ecam_training.model import weights
from helpers.reviews import render_screens, write_scripted_review
from helpers.support import REPOSITORY_ROOT, read_table, write_video

pytestmark = pytest.mark.slow


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def mark_range(page, start_text, end_text, label):
    page.fill("#range-start", start_text)
    page.fill("#range-end", end_text)
    page.select_option("#range-label", label)
    page.click("#mark-range")


def locate_marks(page):
    return page.locator("#mark-list .link")


def export_marks(page, csv_path, patient_code):
    page.fill("#patient", patient_code)
    with page.expect_download() as download:
        page.click("#export")
    download.value.save_as(csv_path)
    return csv_path


def load_marks(page, csv_path):
    """Load a CSV file, and return the resulting status message."""
    page.set_input_files("#marks-file", csv_path)
    expect(page.locator("#status")).to_contain_text(re.compile("Loaded|not loaded"))
    return page.inner_text("#status")


def read_cells(csv_path):
    return [list(row.values()) for row in read_table(csv_path)]


def test_marks_from_two_tabs_are_merged_and_persist_after_a_reload(page_opener, review):
    first_page, second_page = page_opener(review.page_path), page_opener(review.page_path)
    first_page.bring_to_front()
    press_keys(first_page, *["a", "ArrowRight"] * 4)
    first_page.fill("#patient", "P-7")
    second_page.bring_to_front()
    press_keys(second_page, *["ArrowRight"] * 4, "d")
    for page in (first_page, second_page):
        page.reload()
        expect(page.locator("#event-list .mark-status")).to_have_text([*["Agreed: malignant"] * 4, "Disagreed: benign"])
        expect(page.locator("#patient")).to_have_value("P-7")


def test_review_with_another_threshold_has_separate_marks_and_title(page_opener, model, review, tmp_path):
    first_page = page_opener(review.page_path)
    press_keys(first_page, "a")
    second_page = page_opener(
        write_scripted_review(model, review.video_path, review.scores, tmp_path / "review.html", threshold=0.51)
    )
    expect(locate_marks(second_page)).to_have_count(0)
    press_keys(second_page, "d")
    first_page.reload()
    expect(locate_marks(first_page)).to_have_text(["0:02.0 to 0:04.0: malignant, agrees with the model"])
    assert first_page.title() != second_page.title()


def test_double_click_or_key_repeat_is_a_single_undoable_change(page_opener, review):
    page = page_opener(review.page_path)
    page.dblclick("#agree")
    press_keys(page, "ArrowRight")
    for _ in range(4):
        page.keyboard.down("d")
    page.keyboard.up("d")
    expect(locate_marks(page)).to_have_count(2)
    page.locator(".remove-mark").first.dblclick()
    expect(locate_marks(page)).to_have_text(["0:06.0 to 0:08.0: benign, disagrees with the model"])
    expect(page.locator("#undo-description")).to_have_text("removing 0:02.0 to 0:04.0")
    page.dblclick("#undo")
    expect(locate_marks(page)).to_have_count(2)
    page.reload()
    press_keys(page, "z", "z")
    expect(locate_marks(page)).to_have_count(0)
    expect(page.locator("#undo")).to_be_disabled()


def test_disagreeing_again_keeps_the_corrected_class(page_opener, review, tmp_path):
    two_classes, three_classes = '"classes": ["benign", "malignant"]', '"classes": ["benign", "malignant", "scar"]'
    (page_path := tmp_path / "review.html").write_text(review.page_path.read_text().replace(two_classes, three_classes))
    page = page_opener(page_path)
    press_keys(page, "d")
    page.select_option("#corrected-label", "scar")
    page.click("#disagree")
    expect(page.locator("#event-list .mark-status").first).to_have_text("Disagreed: scar")


def test_later_mark_splits_an_earlier_one_and_invalid_ranges_change_nothing(page_opener, review):
    page = page_opener(review.page_path)
    press_keys(page, "a", ".", ".", "s", ".", "e")
    page.select_option("#range-label", "benign")
    page.click("#mark-range")
    expect(page.locator("#event-list .mark-status").first).to_have_text("Partly marked malignant and benign")
    assert [text.split(",")[0] for text in locate_marks(page).all_text_contents()] == [
        "0:02.0 to 0:02.4: malignant",
        "0:02.4 to 0:02.8: benign",
        "0:02.8 to 0:04.0: malignant",
    ]
    for start_text, end_text, expected_message in (
        ("5", "4", "must end after"),
        ("soon", "4", "a start and an end"),
        ("30", "40", "no frame"),
    ):
        mark_range(page, start_text, end_text, "benign")
        expect(page.locator("#status")).to_contain_text(expected_message)
    expect(locate_marks(page)).to_have_count(3)


def test_export_requires_marks_and_a_patient_code(page_opener, review):
    page = page_opener(review.page_path)
    page.click("#export")
    expect(page.locator("#status")).to_have_text("There are no marks to export.")
    press_keys(page, "a", "ArrowRight", "d")
    page.click("#export")
    expect(page.locator("#status")).to_contain_text("Enter a patient code")


def test_exported_marks_are_a_manifest_and_load_again(page_opener, review, tmp_path):
    page, video_name = page_opener(review.page_path), review.video_path.name
    press_keys(page, "a", "ArrowRight", "d")
    exported_path = export_marks(page, review.video_path.with_name("marks.csv"), "+a d")
    expect(page.locator("#status")).to_contain_text("2 marks saved in")
    assert read_cells(exported_path) == [
        [f"'{video_name}", "malignant", "'+a d", "2.000", "4.000", "agree"],
        [f"'{video_name}", "benign", "'+a d", "6.000", "8.000", "disagree"],
    ]
    with open_dataset(exported_path) as samples:
        assert [sample.row.label for sample in samples] == ["malignant"] * 4 + ["benign"] * 4

    expected_marks = locate_marks(page).all_text_contents()
    # A spreadsheet may add title rows, and change the delimiter, the decimal separator and the case.
    resaved_text = (
        "Title\n\n" + exported_path.read_text("utf-8-sig").replace('","', '";"').replace(".000", ",0").upper()
    )
    (resaved_path := tmp_path / "resaved.csv").write_text(
        resaved_text.replace("PATH,LABEL,PATIENT,START_S,END_S,", "Path;Label;Patient;Start_s;End_s;")
    )
    for csv_path in (exported_path, resaved_path):
        page.evaluate("localStorage.clear()")
        page.reload()
        assert load_marks(page, csv_path) == "Loaded 2 marks."
        assert locate_marks(page).all_text_contents() == expected_marks
        assert page.input_value("#patient").lower() == "+a d"


@pytest.mark.parametrize(
    ("row_template", "expected_message"),
    [
        ("other.mp4,benign,P-7,1,2", "are for other.mp4"),
        ("{},polyp,P-7,1,2", 'row 2 has the label "polyp"'),
        ("{},benign,P-8,1,2", "for patient P-8, not P-7"),
        ("{},benign,P-7,100,200", "row 2 holds no frame"),
    ],
)
def test_marks_that_do_not_match_the_review_are_rejected(page_opener, review, tmp_path, row_template, expected_message):
    page = page_opener(review.page_path)
    page.fill("#patient", "P-7")
    row = row_template.format(f'"{review.video_path.name}"')
    (csv_path := tmp_path / "marks.csv").write_text(f"path,label,patient,start_s,end_s\n{row}")
    assert expected_message in load_marks(page, csv_path)
    assert not locate_marks(page).count()


def test_format_1_marks_load_and_export_unchanged(page_opener, run_cli, tmp_path):
    directory, page_path = REPOSITORY_ROOT / "tests/released/format1", tmp_path / "review.html"
    assert run_cli("review", directory / "model.onnx", directory / "case.mp4", "--out", page_path)[0] == 0
    page, released_path = page_opener(page_path), directory / "case.mp4.marks.csv"
    assert load_marks(page, released_path) == "Loaded 2 marks."
    exported_path = export_marks(page, tmp_path / "exported.csv", page.input_value("#patient"))
    assert [cells[:5] for cells in read_cells(exported_path)] == [cells[:5] for cells in read_cells(released_path)]


def test_training_uses_exported_marks_once_and_rejects_contradictions(page_opener, run_cli, model, tmp_path):
    csv_paths = []
    for patient_number in (1, 2):  # endoscopy processors reuse the same file name for every patient
        (directory := tmp_path / str(patient_number)).mkdir()
        frames = render_screens(16, seed=patient_number)
        video_path = write_video(directory / "VIDEO001.mp4", frames, range(0, 8000, 500))
        page = page_opener(write_scripted_review(model, video_path, [0.1] * 16))
        mark_range(page, "0:01", "0:02.5", "malignant")
        mark_range(page, "4", "8", "benign")
        csv_paths.append(export_marks(page, directory / "marks.csv", f"P{patient_number}"))
    assert [row["mark"] for row in read_table(csv_paths[0])] == ["missed", "added"]
    duplicate_path = shutil.copy(csv_paths[0], csv_paths[0].with_name("marks (1).csv"))
    options = "--backbone", "test_efficientnet", "--no-pretrained", "--steps", 2, "--device", "cpu"
    status, _, stderr = run_cli("train", *csv_paths, duplicate_path, "--out", tmp_path / "run", *options)
    assert status == 0, stderr
    training = weights.load_model(tmp_path / "run/model.safetensors")[1].training
    expected_counts = {"benign": {"frames": 8, "patients": 1}, "malignant": {"frames": 3, "patients": 1}}
    assert training.train == expected_counts
    assert training.validation == expected_counts

    duplicate_path.write_text(csv_paths[0].read_text().replace("malignant", "benign"))
    status, _, stderr = run_cli("train", *csv_paths, duplicate_path, "--out", tmp_path / "other", *options)
    assert status == 1
    assert "the label benign conflicts with the label malignant" in stderr
