"""Listing of a dataset that is laid out as `[split/]class/patient/image` or `[split/]class/image`."""

from pathlib import Path

from ecam.manifests.errors import DataError, DataProblem
from ecam.manifests.rows import (
    SPLIT_ALIASES,
    TRAIN,
    DatasetListing,
    ManifestOptions,
    ManifestRow,
    normalize_column_name,
    normalize_name,
)
from ecam.media.directory_scan import scan_directory


def read_class_directories(directory: Path, options: ManifestOptions) -> DatasetListing:
    """List the media files under a directory, with the split, label and patient that their paths imply.

    Args:
        directory: The dataset's root.
        options: Provides the subgroup columns.

    Returns:
        One row per media file, and one problem per file that is outside a split or class directory.

    Raises:
        DataError: If a subgroup column is not `label`, `patient` or `split`.
    """
    scan = scan_directory(directory)
    listing = DatasetListing(skipped_counts=scan.skipped_counts)
    top_level_splits = {
        SPLIT_ALIASES.get(normalize_name(path.relative_to(directory).parts[0]))
        for path in scan.files
        if path.parent != directory
    }
    has_splits = TRAIN in top_level_splits or None not in top_level_splits  # classes may be named `test` and `control`
    for path in scan.files:
        relative_path = path.relative_to(directory)
        name, parent_names = relative_path.as_posix(), list(relative_path.parts[:-1])
        split = SPLIT_ALIASES.get(normalize_name(parent_names.pop(0))) if has_splits and parent_names else ""
        if split is None:
            message = "not inside a split directory, although other files are; move it under train, val or test"
            listing.problems.append(DataProblem(name, message))
        elif parent_names or path.is_dir():  # the scan lists an unreadable directory, so that reading it fails later
            label, patient = (part.strip() for part in [*parent_names, "", ""][:2])
            subgroups = _select_subgroups(directory, options, {"label": label, "patient": patient, "split": split})
            listing.rows.append(ManifestRow(name, name, path, label, patient, split=split, subgroups=subgroups))
        else:
            message = "not inside a class directory; use the layout class/patient/image or class/image"
            listing.problems.append(DataProblem(name, message))
    return listing


def _select_subgroups(directory: Path, options: ManifestOptions, values_by_column: dict[str, str]) -> tuple[str, ...]:
    for column in options.subgroup_columns:
        if normalize_column_name(column) not in values_by_column:
            raise DataError(
                f"--by must be one of {', '.join(values_by_column)} for the directory {directory}, got {column!r}; "
                "use a manifest for other columns"
            )
    return tuple(values_by_column[normalize_column_name(column)] for column in options.subgroup_columns)
