"""Encodings, number formats and size limits of CSV and xlsx manifests."""

import openpyxl
import pytest
from PIL import Image

from ecam.manifests.errors import DataError
from ecam.manifests.listing import read_listing
from ecam_training.data.dataset import open_dataset

LEGACY_ENCODING_CASES = [
    ("cp1252", "pólipo", "Muñoz García"),
    ("cp1252", "ulcère", "Hélène"),
    ("cp1252", "sår", "Søren Åse"),
    ("cp1252", "bösartig", "Weiß"),
    ("cp1251", "полип", "Петрова"),
    ("cp932", "ポリープ", "山田"),
    ("cp949", "용종", "김민수"),
]


def write_manifest(directory, rows, encoding="utf-8", header="path,label,patient"):
    path = directory / "manifest.csv"
    path.write_text("\n".join([header, *rows]) + "\n", encoding)
    return path


@pytest.fixture
def cp1250_manifest(frame, tmp_path):
    """A manifest in an encoding that is not among those that ecam detects."""
    for name, pixels in {"a.png": frame, "b.png": frame[::-1]}.items():
        Image.fromarray(pixels).save(tmp_path / name)
    return write_manifest(tmp_path, ["a.png,benign,Wiśniewski", "b.png,malignant,Żak"], "cp1250")


@pytest.mark.parametrize(("legacy_encoding", "label", "patient"), LEGACY_ENCODING_CASES)
@pytest.mark.parametrize("row_count", [1, 100])
def test_common_encodings_are_detected(tmp_path, legacy_encoding, label, patient, row_count):
    rows = [f"{index}.png,{label},{patient}" for index in range(row_count)]
    for encoding in (legacy_encoding, "utf-8", "utf-8-sig", "utf-16"):
        listing = read_listing([write_manifest(tmp_path, rows, encoding)])
        assert {(row.label, row.patient) for row in listing.rows} == {(label, patient)}
        assert len(listing.warnings) == (encoding == legacy_encoding)
        assert all(f"read as {legacy_encoding}, as in" in warning for warning in listing.warnings)


@pytest.mark.parametrize("name", ["Åse", "Noël", "5 µm", "n°2", "Şahin", "王芳", "Nguyễn"])
@pytest.mark.parametrize("ascii_row_count", [0, 2000])
def test_utf8_is_never_detected_as_another_encoding(tmp_path, name, ascii_row_count):
    ascii_rows = [f"f/{index}.png,benign,P{index}" for index in range(ascii_row_count)]
    path = write_manifest(tmp_path, [*ascii_rows, f"0.png,benign,{name}"])
    assert read_listing([path]).rows[-1].patient == name


def test_guessed_encoding_is_logged(cp1250_manifest, caplog):
    with open_dataset(cp1250_manifest):
        assert "was read as cp" in caplog.messages[0]
        assert "--encoding" in caplog.messages[0]


@pytest.mark.parametrize(("encoding", "message"), [("utf-8", "as utf-8"), ("latin-99", "unknown encoding")])
def test_wrong_encoding_option_is_an_error(run_cli, model, cp1250_manifest, tmp_path, encoding, message):
    command = "evaluate", model, cp1250_manifest, "--backend", "onnxruntime", "--out", tmp_path / "out"
    status, _, stderr = run_cli(*command, "--encoding", encoding)
    assert status == 1
    assert message in stderr


@pytest.mark.slow
def test_encoding_option_overrides_detection(run_cli, model, cp1250_manifest, tmp_path):
    command = "evaluate", model, cp1250_manifest, "--backend", "onnxruntime", "--out", tmp_path / "out"
    status, _, stderr = run_cli(*command, "--encoding", "cp1250")
    assert status == 0
    assert "Wiśniewski" in (tmp_path / "out/patients.csv").read_text("utf-8")
    assert stderr.endswith("2 read, 0 failed, 0 skipped (not an image or video)\n")
    assert "was read as" not in stderr


def test_cp1252_sample_manifests_are_decoded(data_directory):
    expected_words = {"es": ["Muñoz", "pólipo", "García"], "fr3": ["ulcère"], "dk": ["Søren", "Åse"]}
    for name, words in expected_words.items():
        (path,) = (data_directory / "awkward").glob(f"{name}.cp1252.*.csv")
        assert all(word in str(read_listing([path]).rows) for word in words)


def test_scientific_notation_is_parsed_unless_digits_were_lost(tmp_path):
    rows = ["v.mp4,a,1.7E+01,4.000E+00,5.5 s", "v.mp4,a,12E3,0,1", "v.mp4,a,1.23457E+11,0,1"]
    listing = read_listing([write_manifest(tmp_path, rows, header="path,label,patient,start,end")])
    assert [(row.patient, row.start_s, row.end_s) for row in listing.rows] == [("17", 4, 5.5), ("12E3", 0, 1)]
    assert "rounded `patient`" in listing.problems[0].message


@pytest.mark.parametrize("file_format", ["csv", "xlsx"])
def test_row_limit_counts_only_data_rows(tmp_path, monkeypatch, file_format):
    monkeypatch.setattr("ecam.limits.MAX_MANIFEST_ROWS", 20)

    def write_rows(row_count):
        lines = ["Title", "path,label", "", *(f"{index}.png,a" for index in range(row_count))]
        if file_format == "csv":
            return write_manifest(tmp_path, lines[1:], header=lines[0])
        workbook = openpyxl.Workbook()
        for line in lines:
            workbook.active.append(line.split(","))
        workbook.save(tmp_path / "manifest.xlsx")
        return tmp_path / "manifest.xlsx"

    assert len(read_listing([write_rows(20)]).rows) == 20
    with pytest.raises(DataError, match="limit of 20 rows"):
        read_listing([write_rows(21)])
