"""Splits, label mapping and subgroups in manifests and class directories."""

import pytest

from ecam import EcamError
from ecam.manifests.listing import read_listing
from ecam.manifests.rows import ManifestOptions


def create_empty_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()
    return directory


def write_manifest(directory, *lines):
    path = directory / "manifest.csv"
    path.write_text("\n".join(lines))
    return path


@pytest.fixture(params=["directory", "manifest"])
def source_with_splits(request, tmp_path):
    if request.param == "directory":
        return create_empty_files(tmp_path, "Training/sick/p1/1.png", "VALID/well/p2/2.png", "test/sick/p3/3.png")
    rows = "1.png,sick,p1,TRAIN", "2.png,well,p2,dev", "3.png,sick,p3,test"
    return write_manifest(tmp_path, "path,label,patient,Split", *rows)


def test_split_aliases_are_normalized(source_with_splits):
    rows = read_listing([source_with_splits]).rows
    assert {(row.split, row.label, row.patient) for row in rows} == {
        ("train", "sick", "p1"),
        ("val", "well", "p2"),
        ("test", "sick", "p3"),
    }


@pytest.mark.parametrize(("split", "expected_patient"), [("auto", "p3"), ("tuning", "p2"), ("training", "p1")])
def test_split_option_selects_rows(source_with_splits, split, expected_patient):
    listing = read_listing([source_with_splits], ManifestOptions.from_options(split=split))
    assert [row.patient for row in listing.rows] == [expected_patient]


def test_directory_named_test_is_a_class_without_other_splits(tmp_path):
    listing = read_listing([create_empty_files(tmp_path, "test/1.png", "control/2.png")])
    assert {row.label for row in listing.rows} == {"test", "control"}


def test_file_outside_the_split_directories_is_a_problem(tmp_path):
    listing = read_listing([create_empty_files(tmp_path, "test/1.png", "control/2.png", "train/a/3.png")])
    assert "not inside a split directory" in str(listing.problems[0])


@pytest.mark.parametrize(
    "label_map", [{"scc": "malignant", "Polyp ": "benign", "other": None}, ["SCC=malignant", "polyp=Benign", "Other="]]
)
def test_labels_are_mapped_and_subgroups_keep_the_original_labels(tmp_path, label_map):
    rows = "1.png;SCC;;A", "2.png;polyp;;a", "3.png;other;;B", "4.png;benign"
    path = write_manifest(tmp_path, "file;Diagnosis;x;Site ID", *rows)
    options = ManifestOptions.from_options(subgroup_columns=["site_id", "label"], label_map=label_map)
    listing = read_listing([path], options)
    assert [(row.label.lower(), *row.subgroups) for row in listing.rows] == [
        ("malignant", "A", "SCC"),
        ("benign", "A", "polyp"),
        ("benign", "", "benign"),
    ]
    assert listing.skipped_counts == {"excluded by --map": 1}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"subgroup_columns": "sight"}, "no column 'sight'; its columns are path, label, site"),
        ({"label_map": "b=a"}, "none of the data's labels"),
        ({"label_map": "a"}, "LABEL=CLASS"),
        ({"label_map": ["a=x", "A=y"]}, "two classes"),
    ],
)
def test_invalid_option_error_names_the_cause(tmp_path, options, message):
    path = write_manifest(tmp_path, "path,label,site", "1.png,a,A")
    with pytest.raises(EcamError, match=message):
        read_listing([path], ManifestOptions.from_options(**options))
