"""Patient-level training, validation and test splits, and checks for data leakage between them.

"Patient" here means `Sample.group`, which is a recording or an image if the dataset has no patient IDs.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ecam.manifests.errors import DataError, DataProblem
from ecam.manifests.rows import TEST, TRAIN, VALIDATION
from ecam_training.data.dataset import Sample, describe_group_unit

_MAX_VALIDATION_PARTITIONS = 5  # one partition is used for validation: about a fifth of the patients


class Split(NamedTuple):
    """The samples for one model. No patient occurs in two subsets.

    Attributes:
        train: Used to fit the weights.
        validation: Used to select the snapshot, and to fit the calibration and the threshold.
        test: A cross-validation fold; empty for the final model.
    """

    train: list[Sample]
    validation: list[Sample]
    test: list[Sample]


def validate_no_leakage(samples: Sequence[Sample], data: Path | Sequence[Path], *, by_fold: bool) -> None:
    """Check that each image has one patient and one label, each video one patient, and each patient one split.

    Args:
        samples: The whole dataset.
        data: The sources that `samples` came from, for the error message.
        by_fold: Whether each patient outside the test split must also have one value in the `fold` column.

    Raises:
        DataError: If there is any conflict, listing all of them.
    """
    get_digest, get_group = attrgetter("digest"), attrgetter("group")
    video_samples = [sample for sample in samples if sample.recording_name]
    problems = [
        *_find_conflicts(samples, get_digest, get_group, "one image under two patients or videos"),
        *_find_conflicts(samples, get_digest, attrgetter("row.label"), "one image under two labels"),
        *_find_conflicts(video_samples, attrgetter("recording_name"), get_group, "one video under two patients"),
        *_find_conflicts(
            samples, get_group, lambda sample: sample.row.split or TRAIN, "one patient or image in two splits"
        ),
    ]
    if by_fold:
        fold_samples = [sample for sample in samples if sample.row.split != TEST]
        problems += _find_conflicts(
            fold_samples, get_group, attrgetter("row.fold"), "one patient or image in two folds"
        )
    if problems:
        raise DataError.from_problems(data, problems)


def _find_conflicts(
    samples: Sequence[Sample],
    get_key: Callable[[Sample], Hashable],
    get_value: Callable[[Sample], str],
    description: str,
) -> list[DataProblem]:
    """Return a problem for each key that has several values, which names the first sample with each value."""
    first_samples: dict[Hashable, dict[str, Sample]] = defaultdict(dict)
    for sample in samples:
        first_samples[get_key(sample)].setdefault(get_value(sample), sample)
    return [
        DataProblem(" and ".join(f"{sample.row.location} ({sample.name})" for sample in by_value.values()), description)
        for by_value in first_samples.values()
        if len(by_value) > 1
    ]


def partition_by_patient(samples: Sequence[Sample], partition_count: int, seed: int) -> list[list[Sample]]:
    """Assign whole patients to partitions, balancing each class's patient count first and its frame count second.

    Args:
        samples: The samples to partition. Their order does not affect the result.
        partition_count: The number of partitions.
        seed: Seeds the order of the patients and of the partitions.

    Returns:
        The partitions. Some are empty if there are too few patients.
    """
    samples_by_patient: dict[str, list[Sample]] = defaultdict(list)
    for sample in sorted(samples, key=lambda sample: sample.digest):
        samples_by_patient[sample.group].append(sample)
    total_patient_counts = _count_patients_by_label(samples)
    rng = np.random.default_rng(seed)
    partitions: list[list[Sample]] = [[] for _ in range(partition_count)]
    patient_counts: Counter[tuple[int, str]] = Counter()  # by partition index and label
    frame_counts: Counter[tuple[int, str]] = Counter()
    # Patients with many frames tend to come first, so that the others can balance the frame counts.
    for patient_samples in sorted(samples_by_patient.values(), key=lambda group: -len(group) * rng.random()):
        rarest_label = min(_get_labels(patient_samples), key=lambda label: (total_patient_counts[label], label))
        *_, target_index = min(
            (patient_counts[index, rarest_label], frame_counts[index, rarest_label], len(partition), index)
            for index, partition in enumerate(partitions)
        )
        partitions[target_index] += patient_samples
        patient_counts[target_index, rarest_label] += 1
        frame_counts[target_index, rarest_label] += len(patient_samples)
    return [partitions[index] for index in rng.permutation(partition_count)]


def split_off_validation(samples: Sequence[Sample], seed: int, test_samples: Sequence[Sample] = ()) -> Split:
    """Hold out about a fifth of the patients for validation.

    Args:
        samples: The samples to divide into training and validation.
        seed: Seeds the assignment of the patients.
        test_samples: The split's test fold, which is not part of `samples`.

    Returns:
        A split in which both training and validation contain every class, including those of `test_samples`.

    Raises:
        DataError: If a class has too few patients for that.
    """
    patient_counts = _count_patients_by_label(samples)
    labels = _get_labels([*samples, *test_samples])
    rarest_label = min(sorted(labels), key=lambda label: patient_counts[label])
    partition_count = min(_MAX_VALIDATION_PARTITIONS, max(2, patient_counts[rarest_label]))
    partitions = partition_by_patient(samples, partition_count, seed)
    for validation in partitions:
        train = [sample for partition in partitions if partition is not validation for sample in partition]
        if _get_labels(train) == _get_labels(validation) == labels:
            return Split(train, validation, list(test_samples))
    raise DataError(
        f"class {rarest_label!r} has {patient_counts[rarest_label]} {describe_group_unit(samples)} outside the test "
        "fold, too few to have every class in both training and validation; add data, or merge classes with --map"
    )


def create_final_split(samples: Sequence[Sample], seed: int) -> Split:
    """Create the split for the model to deploy.

    Args:
        samples: Every sample outside the user's test split.
        seed: Seeds the choice of validation patients, unless the dataset has its own validation split.

    Returns:
        A split without test samples.

    Raises:
        DataError: If training and validation cannot both contain every class.
    """
    validation = [sample for sample in samples if sample.row.split == VALIDATION]
    if not validation:
        return split_off_validation(samples, seed)
    train = [sample for sample in samples if sample.row.split != VALIDATION]
    for split_name, subset in {TRAIN: train, VALIDATION: validation}.items():
        if missing_labels := sorted(_get_labels(samples) - _get_labels(subset)):
            raise DataError(
                f"the {split_name} split has no frame of {', '.join(missing_labels)} that can be assessed; "
                "add frames of every class to it"
            )
    return Split(train, validation, [])


def create_folds(samples: Sequence[Sample], fold_count: int, seed: int) -> dict[str, Split]:
    """Create the splits of a cross-validation.

    Args:
        samples: The samples to cross-validate on. If their rows have a `fold`, it defines the test folds.
        fold_count: The number of folds.
        seed: Seeds the assignment of the patients.

    Returns:
        Each fold's split by name: the value of the `fold` column, or "1", "2" and so on.

    Raises:
        DataError: If the `fold` column does not have `fold_count` values, or there are too few patients.
    """
    fold_names = sorted({sample.row.fold for sample in samples} - {""}, key=lambda name: (len(name), name))
    if fold_names and len(fold_names) != fold_count:
        raise DataError(
            f"--folds must match the manifest's `fold` column, got {fold_count}; pass --folds {len(fold_names)}"
        )
    if fold_names:
        test_folds = {name: [sample for sample in samples if sample.row.fold == name] for name in fold_names}
    else:
        partitions = partition_by_patient(samples, fold_count, seed)
        test_folds = {str(number): partition for number, partition in enumerate(partitions, 1)}
    if not all(test_folds.values()):
        raise DataError(f"there are too few {describe_group_unit(samples)} for {fold_count} folds; reduce --folds")
    splits = {}
    for number, (name, test_fold) in enumerate(test_folds.items(), 1):
        remaining_samples = [sample for fold in test_folds.values() if fold is not test_fold for sample in fold]
        splits[name] = split_off_validation(remaining_samples, seed + number, test_fold)
    return splits


def _get_labels(samples: Sequence[Sample]) -> set[str]:
    return {sample.row.label for sample in samples}


def _count_patients_by_label(samples: Sequence[Sample]) -> Counter[str]:
    return Counter(label for label, _ in {(sample.row.label, sample.group) for sample in samples})
