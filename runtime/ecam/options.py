"""Parsing of option values, which may be command-line strings or Python objects.

The command-line parser imports this module, so it must not import NumPy at module level.
"""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypeVar

from ecam.errors import EcamError

if TYPE_CHECKING:
    from ecam.imaging.geometry import Field

NumberT = TypeVar("NumberT")
ItemT = TypeVar("ItemT")
PathLike = str | os.PathLike[str]
SizeLike = str | tuple[int, int]
"""`"WIDTHxHEIGHT"` or `(width, height)`."""
BoxLike = str | tuple[int, int, int, int]
"""`"X,Y,WIDTH,HEIGHT"` or `(x, y, width, height)`."""


def parse_size(value: SizeLike) -> tuple[int, int]:
    """Parse a size in pixels.

    Args:
        value: `"WIDTHxHEIGHT"` or `(width, height)`.

    Returns:
        The width and height.

    Raises:
        EcamError: If `value` has another form.
    """
    if not (match := re.fullmatch(r"(\d+)[xX](\d+)", _format_option_value(value, "x"))):
        raise EcamError(f"a size must be WIDTHxHEIGHT, such as 696x308, got {value!r}")
    return int(match[1]), int(match[2])


def parse_box(value: object) -> tuple[int, int, int, int]:
    """Parse a rectangle in pixels.

    Args:
        value: `"X,Y,WIDTH,HEIGHT"`, or a sequence of those four integers. X and Y may be negative.

    Returns:
        The x, y, width and height.

    Raises:
        EcamError: If `value` has another form, or its width or height is not positive.
    """
    if not (match := re.fullmatch(r"(-?\d+),(-?\d+),([1-9]\d*),([1-9]\d*)", _format_option_value(value, ","))):
        raise EcamError(f"a box must be X,Y,WIDTH,HEIGHT in pixels, with a positive width and height, got {value!r}")
    return int(match[1]), int(match[2]), int(match[3]), int(match[4])


def parse_boxes(values: BoxLike | Iterable[BoxLike]) -> tuple[tuple[int, int, int, int], ...]:
    """Parse `values`, which is one box or an iterable of boxes, and return the result of `parse_box` for each."""
    items: list[object] = convert_to_list(values)
    is_single_box = bool(items) and isinstance(items[0], int)
    return (parse_box(items),) if is_single_box else tuple(map(parse_box, items))


def parse_field(value: "str | Field") -> "Field | Literal['auto', 'full']":
    """Parse the `field` option.

    Args:
        value: `"auto"`, `"full"`, a `Field`, or `"[SHAPE:]X,Y,WIDTH,HEIGHT"`. SHAPE is `rectangle` (the default),
            `round` or `octagon`.

    Returns:
        `"auto"`, `"full"` or the field of view.

    Raises:
        EcamError: If the shape or the box is invalid.
    """
    from ecam.imaging.geometry import Field

    if isinstance(value, Field):
        return value
    if value in ("auto", "full"):
        return "auto" if value == "auto" else "full"
    constructors: dict[str, Callable[[int, int, int, int], Field]] = {
        "rectangle": Field.rectangle,
        "round": Field.round,
        "octagon": Field.octagon,
    }
    shape, _, box = _format_option_value(value, ",").rpartition(":")
    if shape not in ("", *constructors):
        raise EcamError(f"the shape of `field` must be rectangle, round or octagon, got {shape!r}")
    return constructors[shape or "rectangle"](*parse_box(box))


def parse_number(option_name: str, value: object, number_type: Callable[[str], NumberT]) -> NumberT | None:
    """Parse a numeric option.

    Args:
        option_name: For the error message.
        value: A number, its text, or None.
        number_type: `int` or `float`.

    Returns:
        The number, or None if `value` is None.

    Raises:
        EcamError: If `value` is not a number of that type.
    """
    try:
        return None if value is None else number_type(str(value))
    except ValueError:
        type_description = "an integer" if number_type is int else "a number"
        raise EcamError(f"`{option_name}` must be {type_description}, got {value!r}") from None


def convert_to_list(values: str | ItemT | Iterable[str | ItemT] | None) -> list[str | ItemT]:
    """Convert the value of a repeatable option to a list.

    Args:
        values: None, a single value, or an iterable of values. A string counts as a single value.

    Returns:
        A new list, which is empty for None.
    """
    if values is None:
        return []
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]


def parse_paths(values: PathLike | Iterable[PathLike] | None) -> list[Path]:
    """Parse `values`, which is None, one path or an iterable of paths, and return `parse_path` of each."""
    return [parse_path(value) for value in convert_to_list(values)]


def parse_path(value: PathLike) -> Path:
    """Return `value` as a `Path` with `~` expanded, because no shell does that for a Python caller."""
    # `Path.expanduser` raises for a name such as Excel's `~$book.xlsx`, where `~` precedes no user name.
    return Path(os.path.expanduser(value))  # noqa: PTH111


def _format_option_value(value: object, separator: str) -> str:
    """Format a string or a sequence as it would be written on the command line, without spaces."""
    return separator.join(map(str, convert_to_list(value))).replace(" ", "")
