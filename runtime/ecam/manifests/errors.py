"""Errors in a dataset, and their aggregation into one message."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ecam.errors import EcamError, normalize_message

_MAX_UNCOLLAPSED_PROBLEMS = 3
_MAX_LISTED_LOCATIONS = 5
_MAX_PROBLEM_GROUPS = 20


@dataclass(frozen=True)
class DataProblem:
    """An error in one row or file of a dataset.

    Attributes:
        location: The row or file, such as "row 7".
        message: What is wrong, and how to fix it.
        variable_parts: Values in `message`, such as paths, that are ignored when similar problems are grouped.
    """

    location: str
    message: str
    variable_parts: tuple[object, ...] = ()

    def __str__(self) -> str:
        return f"{self.location}: {self.message}"


class DataError(EcamError):
    """A dataset is invalid."""

    @classmethod
    def from_problems(cls, data: Path | Sequence[Path], problems: Sequence[DataProblem]) -> "DataError":
        """Create one error that lists all problems. More than three similar problems are collapsed into one line.

        Args:
            data: The manifests or directories that have the problems.
            problems: At least one.

        Returns:
            The error, for the caller to raise.
        """
        groups: dict[str, list[DataProblem]] = defaultdict(list)
        for problem in problems:
            groups[normalize_message(problem.message, *problem.variable_parts)].append(problem)
        lines = [line for group in list(groups.values())[:_MAX_PROBLEM_GROUPS] for line in _format_problem_group(group)]
        if len(groups) > _MAX_PROBLEM_GROUPS:
            lines.append(f"and {len(groups) - _MAX_PROBLEM_GROUPS:,} more type(s) of problem")
        count_text = "1 problem" if len(problems) == 1 else f"{len(problems):,} problems"
        source = data if isinstance(data, Path) else data[0] if len(data) == 1 else "the data"
        return cls("\n  ".join([f"{source} has {count_text}:", *lines]))


class NoHeaderError(DataError):
    """A table has no header row with the required columns, so it may not be a manifest at all."""


def _format_problem_group(problems: Sequence[DataProblem]) -> Iterator[str]:
    if len(problems) <= _MAX_UNCOLLAPSED_PROBLEMS:
        yield from map(str, problems)
        return
    first, *remaining = problems
    locations = "; ".join(problem.location for problem in remaining[:_MAX_LISTED_LOCATIONS])
    ellipsis = "; ..." if len(remaining) > _MAX_LISTED_LOCATIONS else ""
    yield f"{first} (and {len(remaining):,} similar: {locations}{ellipsis})"
