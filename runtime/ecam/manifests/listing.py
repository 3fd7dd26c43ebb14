"""Merging of manifests and class directories into one validated list of rows. No image is opened here."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ecam.manifests.class_directories import read_class_directories
from ecam.manifests.errors import DataError, DataProblem
from ecam.manifests.parser import read_manifest
from ecam.manifests.rows import (
    SPLIT_PREFERENCES,
    TEST,
    DatasetListing,
    ManifestOptions,
    ManifestRow,
    index_by_normalized_name,
    normalize_name,
)

_MAX_LISTED_LABELS = 20


def read_listing(sources: Sequence[Path], options: ManifestOptions = ManifestOptions()) -> DatasetListing:
    """Read manifests and class directories, map their labels and select a split.

    Labels, patients and subgroups that are equal under `normalize_name` all get their most common spelling.

    Args:
        sources: CSV or xlsx manifests, and class directories.
        options: How to read them.

    Returns:
        The valid rows, and the problems with the others.

    Raises:
        DataError: If a whole source is missing, empty or unreadable, or if `options` does not match the data.
    """
    listings = {source: _read_source(source, options) for source in sources}
    if not listings:
        raise DataError("`data` must name at least one manifest or directory")
    _apply_label_map(list(listings.values()), options.label_map)
    for source, source_listing in listings.items():
        _filter_by_split(source_listing, options.split, source)
    listing = _merge_listings(listings) if len(listings) > 1 else listings[sources[0]]
    rows = listing.rows
    if not rows and not listing.problems:
        raise DataError("--map excludes every row")
    listing.problems += _find_missing_values(rows, "patient")
    listing.problems += _find_missing_values([row for row in rows if row.split != TEST], "fold")
    listing.rows = _unify_spellings(rows, len(options.subgroup_columns))
    return listing


def read_rows(source: Path) -> tuple[list[ManifestRow], list[DataProblem]]:
    """Return the valid rows and the problems of one manifest or directory, `source`, read with the default options."""
    listing = read_listing([source])
    return listing.rows, listing.problems


def _read_source(source: Path, options: ManifestOptions) -> DatasetListing:
    if not source.exists():
        raise DataError(f"there is no manifest or directory at {source}; check the path")
    listing = read_class_directories(source, options) if source.is_dir() else read_manifest(source, options)
    if not listing.rows and not listing.problems:
        raise DataError(f"{source} lists no images")
    listing.problems += _find_missing_values(listing.rows, "split")
    return listing


def _find_missing_values(rows: Sequence[ManifestRow], column: str) -> list[DataProblem]:
    """Report the empty cells of an optional column, unless all of its cells are empty."""
    incomplete_rows = [row for row in rows if not getattr(row, column)]
    if len(incomplete_rows) == len(rows):
        return []
    return [DataProblem(row.location, f"missing `{column}`, although other rows have one") for row in incomplete_rows]


def _apply_label_map(listings: Sequence[DatasetListing], label_map: Mapping[str, str]) -> None:
    """Replace the labels in place, and drop the rows whose label is mapped to an empty string."""
    if not label_map:
        return
    labels = index_by_normalized_name(row.label for listing in listings for row in listing.rows)
    if not labels.keys() & label_map.keys():
        label_list = ", ".join(sorted(labels.values())[:_MAX_LISTED_LABELS])
        raise DataError(f"--map matches none of the data's labels, which are {label_list}")
    if unused_labels := sorted(label_map.keys() - labels.keys()):
        listings[0].warnings.append(f"--map has labels that match no row: {', '.join(unused_labels)}")
    for listing in listings:
        mapped_rows = [(row, label_map.get(normalize_name(row.label), row.label)) for row in listing.rows]
        listing.skipped_counts += Counter("excluded by --map" for row, label in mapped_rows if row.label and not label)
        listing.rows = [replace(row, label=label) for row, label in mapped_rows if label or not row.label]


def _filter_by_split(listing: DatasetListing, split: str, source: Path) -> None:
    """Drop the rows of other splits in place. `split` is as in `ManifestOptions`."""
    available_splits = {row.split for row in listing.rows}
    if split in SPLIT_PREFERENCES:
        split = next((name for name in SPLIT_PREFERENCES[split] if name in available_splits), "all")
    if split == "all":
        return
    if split not in available_splits:
        raise DataError(f"{source} has no {split} split; pass another --split")
    if skipped_counts := Counter("in another split" for row in listing.rows if row.split != split):
        listing.warnings.append(f"only the {split} split of {source} is scored; pass --split to select another, or all")
    listing.skipped_counts += skipped_counts
    listing.rows = [row for row in listing.rows if row.split == split]


def _unify_spellings(rows: Sequence[ManifestRow], subgroup_column_count: int) -> list[ManifestRow]:
    labels = _map_to_most_common_spelling(row.label for row in rows)
    patients = _map_to_most_common_spelling(row.patient for row in rows)
    subgroup_spellings = [
        _map_to_most_common_spelling(row.subgroups[index] for row in rows) for index in range(subgroup_column_count)
    ]
    return [
        replace(
            row,
            label=labels[row.label],
            patient=patients[row.patient],
            subgroups=tuple(map(dict.__getitem__, subgroup_spellings, row.subgroups)),
        )
        for row in rows
    ]


def _map_to_most_common_spelling(names: Iterable[str]) -> dict[str, str]:
    """Map each name to the most common of those that have the same normalized form."""
    counts = Counter(names)
    most_common_spellings: dict[str, str] = {}
    for name, _ in counts.most_common():
        most_common_spellings.setdefault(normalize_name(name), name)
    return {name: most_common_spellings[normalize_name(name)] for name in counts}


def _merge_listings(listings: dict[Path, DatasetListing]) -> DatasetListing:
    """Concatenate the listings, naming each row by its full path and dropping duplicates of earlier sources' rows."""
    merged = DatasetListing()
    previous_rows: dict[Path, list[ManifestRow]] = defaultdict(list)
    for source, listing in listings.items():
        rows = [replace(row, location=f"{source}, {row.location}", name=row.path.as_posix()) for row in listing.rows]
        for row in rows:
            overlapping_rows = [
                previous
                for previous in previous_rows[row.path]
                if previous.start_s < row.end_s and row.start_s < previous.end_s
            ]
            conflicts = (
                other for other in overlapping_rows if normalize_name(other.label) != normalize_name(row.label)
            )
            if conflict := next(conflicts, None):
                message = f"the label {row.label} conflicts with the label {conflict.label} in {conflict.location}"
                merged.problems.append(DataProblem(row.location, message, (conflict.location,)))
            elif row not in (replace(other, location=row.location) for other in overlapping_rows):
                merged.rows.append(row)
        for row in rows:
            previous_rows[row.path].append(row)
        merged.problems += [replace(problem, location=f"{source}, {problem.location}") for problem in listing.problems]
        merged.skipped_counts += listing.skipped_counts
        merged.warnings += listing.warnings
    return merged
