"""Patient-level folds and the detection of data leakage."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ecam.manifests.errors import DataError
from ecam_training.data.splits import create_folds, validate_no_leakage
from helpers.samples import create_sample


@given(st.lists(st.integers(1, 30), min_size=15, max_size=40), st.integers(2, 3), st.integers(0, 99))
def test_folds_separate_patients_balance_classes_and_ignore_row_order(frame_counts, class_count, seed):
    patients = np.repeat(np.arange(len(frame_counts)), frame_counts).tolist()
    samples = [
        create_sample(index, f"c{patient % class_count}", str(patient)) for index, patient in enumerate(patients)
    ]
    folds = create_folds(samples, 5, seed)

    assert Counter(sample for split in folds.values() for sample in split.test) == Counter(samples)
    for split in folds.values():
        assert sum(len({sample.group for sample in subset}) for subset in split) == len(frame_counts)
        assert all(len({sample.row.label for sample in subset}) == class_count for subset in split)
    patient_counts = [
        len({sample.group for sample in split.test if sample.row.label == "c1"}) for split in folds.values()
    ]
    assert max(patient_counts) - min(patient_counts) <= 1
    assert create_folds(samples[::-1], 5, seed) == folds


@pytest.mark.parametrize(
    ("message", "samples"),
    [
        ("two patients", [create_sample(1, "a", "p"), create_sample(1, "a", "q")]),
        ("two labels", [create_sample(1, "a", ""), create_sample(1, "b", "")]),
        ("two folds", [create_sample(1, "a", "p", "1"), create_sample(2, "a", "p", "2")]),
        ("image in two folds", [create_sample(1, "a", "", "1"), create_sample(1, "a", "", "2")]),
    ],
)
def test_data_leakage_is_rejected(message, samples):
    with pytest.raises(DataError, match=message):
        validate_no_leakage(samples, Path("manifest.csv"), by_fold=True)
