"""Imports of optional dependencies, with their telemetry disabled and an error that names the missing extra."""

import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from ecam.errors import BackendUnavailableError, summarize_error

_TELEMETRY_OPT_OUT_VARIABLES = {
    "ORT_DISABLE_TELEMETRY": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Guard a block of imports that depend on an extra, and set the environment variables that disable telemetry.

    Args:
        extra: The name of the extra in pyproject.toml, such as `cpu`.

    Yields:
        None.

    Raises:
        BackendUnavailableError: If the block raises `ImportError`.
    """
    os.environ.update(_TELEMETRY_OPT_OUT_VARIABLES)
    try:
        yield
    except ImportError as error:
        raise BackendUnavailableError(
            f"this requires ecam's '{extra}' extra ({summarize_error(error)}); "
            f"in the checkout, run: pip install '.[{extra}]'"
        ) from error


def import_optional(module_name: str, extra: str) -> ModuleType:
    """Import a module that may not be installed.

    Args:
        module_name: The module's absolute name.
        extra: The name of the extra that provides it.

    Returns:
        The module.

    Raises:
        BackendUnavailableError: If it cannot be imported.
    """
    with require_extra(extra):
        return importlib.import_module(module_name)
