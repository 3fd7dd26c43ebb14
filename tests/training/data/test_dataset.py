"""Errors and warnings when a dataset is opened."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from ecam.manifests.errors import DataError
from ecam_training.data.dataset import find_dataset_warnings, open_dataset
from helpers.samples import create_sample

FILE_PREFIXES = [
    b"",
    b"PK\3\4",  # the signature of a ZIP archive, such as xlsx
    b"path,label,patient\na/1.png,type A,7\na/2.png,type A,7\nb/3.png,B1,8\n",
    b"path,label,patient,start_s,end_s,mark\na.mp4,x,1,",
]


@given(st.sampled_from(FILE_PREFIXES), st.binary() | st.text(',;"\n\0:.1a/').map(str.encode))
def test_malformed_manifest_or_marks_file_raises_data_error(tmp_path_factory, prefix, suffix):
    (path := tmp_path_factory.getbasetemp() / "fuzzed.csv").write_bytes(prefix + suffix)
    with pytest.raises(DataError), open_dataset(path):  # even if it parses, the listed files do not exist
        pass


def test_one_error_lists_all_invalid_rows(tmp_path, frame):
    Image.fromarray(frame).save(tmp_path / "valid.png")
    (tmp_path / "corrupt.png").write_text("not an image")
    rows = "valid.png,a,1", "missing.png,a,1", "corrupt.png,b,2", "valid.png,,2", "valid.png,b,", "valid.png,#N/A,3"
    (path := tmp_path / "manifest.csv").write_text("\n".join(["path,label,patient", *rows]))
    with pytest.raises(DataError, match="5 problems") as error_info, open_dataset(path):
        pass
    assert all(f"row {row_number}:" in str(error_info.value) for row_number in (3, 4, 5, 6, 7))


def test_missing_patient_ids_and_predictive_frame_size_give_warnings():
    samples = [
        create_sample(index, "ab"[index % 2], "", size=(500 + index, 308) if index % 4 == 0 else (391, 308))
        for index in range(60)
    ]
    patient_warning, size_warning = find_dataset_warnings(samples)
    assert "inflated" in patient_warning
    assert "15 frames that are not 391x308 are a" in size_warning


def test_frame_size_that_is_independent_of_the_label_gives_no_warning():
    samples = [create_sample(index, "ab"[index % 2], "p", size=(400 + index // 30, 308)) for index in range(60)]
    assert not find_dataset_warnings(samples)
