"""Every supported way of listing a training set gives the same rows."""

import openpyxl
import pytest
from PIL import Image

from ecam.manifests.errors import DataError
from ecam.manifests.listing import read_rows

CANONICAL_CSV = "path,label,patient\na/1.png,type A,7\na/2.png,type A,7\nb/3.png,B1,8\n"


def read_row_values(path):
    rows, problems = read_rows(path)
    assert not problems
    return [(row.path, row.label, row.patient) for row in rows]


@pytest.fixture
def canonical_rows(tmp_path):
    (path := tmp_path / "canonical.csv").write_text(CANONICAL_CSV)
    return read_row_values(path)


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(CANONICAL_CSV.replace(",", ";").replace("\n", "\r\n").encode("utf-8-sig"), id="semicolons-bom"),
        pytest.param(CANONICAL_CSV.replace(",", "\t").encode("utf-16"), id="tabs-utf16"),
        pytest.param(("Histology 2026,,\n\n" + CANONICAL_CSV.replace("\nb", "\n,,\n\nb")).encode(), id="title-rows"),
        pytest.param(
            CANONICAL_CSV.replace("path,label,patient", " File name , LABEL ,Patient ID").replace("/", "\\").encode(),
            id="column-aliases-backslashes",
        ),
        pytest.param(CANONICAL_CSV.replace("2.png,type A,7", "2.png, TYPE  a ,007").encode(), id="spelling-variants"),
    ],
)
def test_csv_variants_from_spreadsheets_give_the_same_rows(tmp_path, canonical_rows, content):
    (path := tmp_path / "exported.csv").write_bytes(content)
    assert read_row_values(path) == canonical_rows


def test_xlsx_with_extra_sheet_and_title_gives_the_same_rows(tmp_path, canonical_rows):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes on another sheet"])
    sheet = workbook.create_sheet()
    for line in ["Title", "", *CANONICAL_CSV.splitlines()]:
        sheet.append([float(cell) if cell.isdigit() else cell for cell in line.split(",")])
    workbook.save(path := tmp_path / "manifest.xlsx")
    assert read_row_values(path) == canonical_rows


@pytest.mark.parametrize(
    ("header", "message"),
    [("path,label,Patient code", "name it `patient`"), ("path,label,label", "two columns"), ("a,b", "no header")],
)
def test_ambiguous_header_error_names_the_cause(tmp_path, header, message):
    (path := tmp_path / "manifest.csv").write_text(f"{header}\na.png,x,1\n")
    with pytest.raises(DataError, match=message):
        read_rows(path)


def test_directory_names_give_labels_and_patients(tmp_path, frame):
    for name in ("Sick/p1/a.JPG", "sick/p2/deeper/a.png", "well/p3/a.png", "well/p3/._a.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(frame).save(tmp_path / name)
    assert [row[1:] for row in read_row_values(tmp_path)] == [("Sick", "p1"), ("Sick", "p2"), ("well", "p3")]
