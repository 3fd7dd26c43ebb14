"""The entry points of the `ecam` command."""

import io
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from ecam_cli.exits import run_with_error_handling
from ecam_cli.parser import build_parser

_STDOUT_DESCRIPTOR, _STDERR_DESCRIPTOR = 1, 2


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one subcommand. It must be called on the main thread, because it installs a SIGTERM handler.

    Args:
        arguments: The command line without the program's name. None for `sys.argv[1:]`.

    Returns:
        The exit status, as listed for `run_with_error_handling`.

    Raises:
        SystemExit: For `--help`, `--version` and usage errors.
    """
    options = build_parser().parse_args(arguments)
    # Treat SIGTERM as Ctrl-C, so that results are also saved when a job scheduler stops the process.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):  # tables are UTF-8 in a pipe too, whatever the locale
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    return run_with_error_handling(options.handler, options)


def run() -> NoReturn:
    """Run `main` and exit the process with its status.

    File descriptor 1 is redirected to standard error, so that a native library's output cannot corrupt a table on
    standard output. Only `sys.stdout` still writes to the original.
    """
    original_stdout_descriptor = os.dup(_STDOUT_DESCRIPTOR)
    os.dup2(_STDERR_DESCRIPTOR, _STDOUT_DESCRIPTOR)
    sys.stdout = os.fdopen(original_stdout_descriptor, "w")
    sys.exit(main())
