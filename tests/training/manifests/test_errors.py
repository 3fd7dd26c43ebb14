"""Aggregation of a dataset's problems into one message."""

import pytest

from ecam.manifests.errors import DataError
from ecam_training.data.dataset import open_dataset


def test_similar_problems_are_collapsed_into_one_line(tmp_path):
    names = [f"case {chr(97 + index % 26)}{chr(97 + index // 26 % 26)}/it's ({index}).png" for index in range(1000)]
    missing_file_rows, placeholder_rows = ([f"{name},{label}" for name in names] for label in ("a", "#N/A"))
    path = tmp_path / "manifest.csv"
    path.write_text("\n".join(["path,label", *missing_file_rows, *placeholder_rows, "x.png,"]))
    with pytest.raises(DataError, match="2,001 problems") as exception_info, open_dataset(path):
        pass
    lines = str(exception_info.value).splitlines()
    assert len(lines) == 4
    assert sum("and 999 similar" in line for line in lines) == 2
    assert "row 2002: missing `label`" in lines[2]
