"""The rows that a dataset lists, the options for reading them, and the normalization of names."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ecam.errors import EcamError
from ecam.manifests.errors import DataProblem
from ecam.options import convert_to_list

TRAIN, VALIDATION, TEST = "train", "val", "test"
SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev"), VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
}
"""Maps each accepted name of a split to its canonical name."""
SPLIT_PREFERENCES = {"auto": (TEST, VALIDATION, TRAIN), "tuning": (VALIDATION, TRAIN, TEST)}
"""The order in which splits are tried: `auto` for evaluating a model, and `tuning` for setting its threshold."""

LabelMapLike = str | Iterable[str] | Mapping[str, str | None]
"""One or several "LABEL=CLASS" strings, or a mapping from label to class. An empty or None class excludes the label."""


@dataclass(frozen=True, slots=True)
class ManifestRow:
    """One file, or one time range of a video, with its annotations. An absent text value is an empty string.

    Attributes:
        location: The manifest row or the file, for error messages.
        name: The path as the manifest spells it.
        path: The path to open.
        label: The class name.
        patient: The patient ID.
        fold: The user's cross-validation fold.
        mask: The path of a lesion mask.
        start_s: The start of the time range, in seconds.
        end_s: The exclusive end of the time range, in seconds.
        split: `TRAIN`, `VALIDATION` or `TEST`.
        subgroups: The row's value in each of `ManifestOptions.subgroup_columns`.
    """

    location: str
    name: str
    path: Path
    label: str
    patient: str = ""
    fold: str = ""
    mask: Path | None = None
    start_s: float = 0.0
    end_s: float = math.inf
    split: str = ""
    subgroups: tuple[str, ...] = ()


@dataclass
class DatasetListing:
    """The result of reading manifests or class directories.

    Attributes:
        rows: The valid rows.
        problems: The errors in individual rows or files.
        skipped_counts: The number of skipped files and rows for each reason.
        warnings: Messages for the user, such as the name of a guessed encoding.
    """

    rows: list[ManifestRow] = field(default_factory=list)
    problems: list[DataProblem] = field(default_factory=list)
    skipped_counts: Counter[str] = field(default_factory=Counter)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class ManifestOptions:
    """Options for reading manifests and class directories.

    Attributes:
        encoding: The encoding of CSV manifests, or None to detect it.
        subgroup_columns: The columns that divide the frames into subgroups.
        label_map: Maps a normalized label to its replacement, or to "" to exclude its rows.
        split: The split to read, `all`, or a key of `SPLIT_PREFERENCES` for the first split that the data has.
        require_labels: If False, the label, fold, split and mask columns are ignored.
    """

    encoding: str | None = None
    subgroup_columns: tuple[str, ...] = ()
    label_map: Mapping[str, str] = field(default_factory=dict)
    split: str = "all"
    require_labels: bool = True

    @classmethod
    def from_options(
        cls,
        *,
        encoding: str | None = None,
        subgroup_columns: str | Iterable[str] | None = None,
        label_map: LabelMapLike | None = None,
        split: str = "all",
    ) -> "ManifestOptions":
        """Parse the options as the command line or the Python API passes them.

        Args:
            encoding: The value of `--encoding`.
            subgroup_columns: The values of `--by`.
            label_map: The values of `--map`.
            split: The value of `--split`.

        Returns:
            The parsed options.

        Raises:
            EcamError: If `split` is unknown, or if `label_map` is malformed or maps a label to two classes.
        """
        if split not in ("all", *SPLIT_PREFERENCES, *SPLIT_ALIASES):
            raise EcamError(f"--split must be {TRAIN}, {VALIDATION}, {TEST} or all, got {split!r}")
        pairs = (
            label_map.items() if isinstance(label_map, Mapping) else map(_parse_label_pair, convert_to_list(label_map))
        )
        unique_columns = tuple(dict.fromkeys(convert_to_list(subgroup_columns)))
        return cls(encoding, unique_columns, _build_label_map(pairs), SPLIT_ALIASES.get(split, split))


def _parse_label_pair(text: str) -> tuple[str, str]:
    label, separator, class_name = text.rpartition("=")
    if not separator:
        raise EcamError(f"--map must be LABEL=CLASS, such as SCC=malignant, got {text!r}")
    return label, class_name


def _build_label_map(pairs: Iterable[tuple[object, object]]) -> dict[str, str]:
    label_map: dict[str, str] = {}
    for label, target in pairs:
        class_name = "" if target is None else str(target).strip()
        first_class_name = label_map.setdefault(normalize_name(str(label)), class_name)
        if normalize_name(first_class_name) != normalize_name(class_name):
            raise EcamError(
                f"--map assigns the label {label!r} to two classes, {first_class_name!r} and {class_name!r}; remove one"
            )
    return label_map


def normalize_name(text: str) -> str:
    """Return the comparison key of a label or patient ID, `text`: without case, spaces or a number's leading zeros."""
    normalized = "".join(unicodedata.normalize("NFKC", text).casefold().split())
    return (normalized.lstrip("0") or "0") if normalized.isdecimal() else normalized


def index_by_normalized_name(names: Iterable[str]) -> dict[str, str]:
    """Return a dictionary that maps `normalize_name(name)` to `name`, for each of `names`."""
    return {normalize_name(name): name for name in names}


def normalize_column_name(title: str) -> str:
    """Return the comparison key of a column's `title`: as `normalize_name`, and without punctuation."""
    return re.sub(r"[\W_]", "", normalize_name(title)) if title else ""
