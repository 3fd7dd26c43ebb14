"""Logging to standard error, and conversion of expected exceptions to a message and an exit status."""

import argparse
import logging
import os
import sys
from collections.abc import Callable

from ecam.errors import EcamError
from ecam.log import logger

_FAILURE_STATUS = 1
_INTERRUPTED_STATUS = 130  # 128 + SIGINT, as shells report it
_BROKEN_PIPE_STATUS = 141  # 128 + SIGPIPE


def run_with_error_handling(command: Callable[[argparse.Namespace], int | None], options: argparse.Namespace) -> int:
    """Run a command with the `ecam` logger writing to standard error, and report expected errors without a traceback.

    Args:
        command: Returns an exit status, or None for success.
        options: Passed to `command`. If it has a true `verbose`, the log level is DEBUG instead of INFO.

    Returns:
        The command's status; 1 after an `EcamError` or `OSError`; 130 after an interrupt; 141 after a broken pipe.
    """
    handler, previous_level = logging.StreamHandler(sys.stderr), logger.level
    handler.setFormatter(logging.Formatter("ecam: %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG if getattr(options, "verbose", False) else logging.INFO)
    try:
        return command(options) or 0
    except BrokenPipeError:  # as after `| head`
        # Python flushes standard output on exit, which would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE_STATUS
    except (EcamError, OSError) as error:
        logger.error("%s", error)
        return _FAILURE_STATUS
    except KeyboardInterrupt:
        logger.error("interrupted")
        return _INTERRUPTED_STATUS
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
