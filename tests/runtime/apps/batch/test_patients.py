"""Manifests as inputs of batch scoring, and the patient table."""

import numpy as np
import pytest
from PIL import Image

import ecam
from ecam.imaging.synthetic import vessel_frame
from helpers.support import read_table, write_video

MANIFEST_ROWS = "a.png;=7", "b.png;=7", "dark.png;8", "v.mp4;9;0;0.07", "c.png;10", "absent.png;10"


@pytest.fixture
def data_path(tmp_path):
    """A directory with four images, a video, and the manifest `m.csv`, which has a title row."""
    frames = [vessel_frame(seed, lesion=seed % 2 == 1)[0] for seed in range(4)]
    for name, pixels in zip(("a", "b", "c", "dark"), [*frames[:3], frames[3] // 20], strict=True):
        Image.fromarray(pixels).save(tmp_path / f"{name}.png")
    write_video(tmp_path / "v.mp4", frames)
    (tmp_path / "m.csv").write_text("\n".join(["Video", "", "File;Patient ID;start;end", *MANIFEST_ROWS]))
    return tmp_path


@pytest.fixture
def patients_command(model, data_path):
    return "predict", model, data_path / "m.csv", "--backend", "onnxruntime", "--patients", data_path / "p.csv"


def test_each_patient_gets_a_row_with_no_label_after_a_failure(run_cli, patients_command, data_path):
    assert run_cli(*patients_command, "--csv", data_path / "s.csv")[0] == 1
    frame_rows = read_table(data_path / "s.csv")
    two_image_row, dark_row, video_row, failed_row = read_table(data_path / "p.csv")
    scores = [float(row["score"]) for row in frame_rows if row["score"]]
    assert [row["patient"] for row in frame_rows[:4]] == ["'=7", "'=7", "8", "9"]
    assert two_image_row["patient"] == "'=7"
    assert float(two_image_row["mean_score"]) == pytest.approx(np.mean(scores[:2]), abs=2e-6)
    assert float(two_image_row["max_score"]) == pytest.approx(max(scores[:2]), abs=2e-6)
    assert two_image_row["label"] in ("benign", "malignant")
    assert video_row["frames"] == "2"
    assert float(video_row["mean_score"]) == pytest.approx(np.mean(scores[2:4]), abs=2e-6)
    assert (dark_row["label"], dark_row["reason"]) == ("", "no frame could be assessed")
    assert (failed_row["label"], failed_row["assessed"], failed_row["reason"][:6]) == ("", "1", "error:")


def test_rerun_gives_the_same_patient_table_and_backs_up_an_edited_one(run_cli, patients_command, data_path):
    patients_path = data_path / "p.csv"
    run_cli(*patients_command, "--csv", data_path / "s.csv")
    first_text = patients_path.read_text()
    assert "5 of 6 files were finished" in run_cli(*patients_command, "--csv", data_path / "s.csv")[2]
    assert patients_path.read_text() == first_text
    assert not list(data_path.glob("p.earlier*"))

    patients_path.write_text(f"{first_text}my note")
    run_cli(*patients_command)  # without a frame table
    assert patients_path.read_text() == first_text
    assert (data_path / "p.earlier-1.csv").read_text() == f"{first_text}my note"


def test_predict_files_writes_the_same_patient_table_as_the_command(run_cli, patients_command, model, data_path):
    run_cli(*patients_command)
    result = ecam.predict_files(model, data_path / "m.csv", patients=data_path / "python.csv", backend="onnxruntime")
    assert (result.scored_count, result.failed_count) == (5, 1)
    assert result.patients_path.read_bytes() == (data_path / "p.csv").read_bytes()


@pytest.mark.parametrize(
    ("input_name", "output_name", "message"),
    [
        ("a.png", "p.csv", "needs a manifest"),
        ("duplicate.csv", "p.csv", "two patients"),
        ("notes.csv", "p.csv", "no header"),
        ("m.csv", "notes.csv", "not an ecam patients table"),
    ],
)
def test_invalid_patients_request_fails_before_scoring(run_cli, model, data_path, input_name, output_name, message):
    (data_path / "duplicate.csv").write_text("path,patient\na.png,1\n./a.png,2")
    (data_path / "notes.csv").write_text("mine")
    status, stdout, stderr = run_cli("predict", model, data_path / input_name, "--patients", data_path / output_name)
    assert (status, stdout) == (1, "")
    assert message in stderr


def test_frame_table_cannot_overwrite_the_manifest(run_cli, model, data_path):
    assert "is an input" in run_cli("predict", model, data_path / "m.csv", "--csv", data_path / "m.csv")[2]


def test_table_without_a_header_among_other_inputs_is_a_failed_file(run_cli, model, data_path):
    (data_path / "notes.csv").write_text("mine")
    assert "1 read, 1 failed" in run_cli("predict", model, data_path / "a.png", data_path / "notes.csv")[2]


def test_similar_failures_each_get_a_row_but_only_three_are_logged(run_cli, model, tmp_path):
    absent_paths = (f"{chr(ord('a') + index % 26)}/{index}.png" for index in range(1000))
    (tmp_path / "m.csv").write_text("\n".join(["path", *absent_paths]))
    status, stdout, stderr = run_cli("predict", model, tmp_path / "m.csv")
    assert (status, stdout.count("error:"), stderr.count("\n")) == (1, 1000, 5)
    assert "997 more" in stderr
