"""The command's log handler and exit statuses."""

import logging
from argparse import Namespace

import pytest

from ecam import EcamError
from ecam.log import logger
from ecam_cli.exits import run_with_error_handling


def log_at_each_level(_options):
    logger.debug("diagnostic")
    logger.info("progress")
    logger.warning("problem")


@pytest.mark.parametrize(
    ("verbose", "expected_messages"), [(False, ["progress", "problem"]), (True, ["diagnostic", "progress", "problem"])]
)
def test_log_goes_to_stderr_with_debug_records_only_if_verbose(capsys, verbose, expected_messages):
    assert run_with_error_handling(log_at_each_level, Namespace(verbose=verbose)) == 0
    assert capsys.readouterr() == ("", "".join(f"ecam: {message}\n" for message in expected_messages))


def test_verbose_option_shows_a_library_diagnostic(run_cli, model, tmp_path):
    command = "predict", model, tmp_path / "absent.png", "--backend", "onnxruntime"
    _, default_stdout, default_stderr = run_cli(*command)
    _, verbose_stdout, verbose_stderr = run_cli(*command, "--verbose")
    assert "modification time" not in default_stderr
    assert "modification time" in verbose_stderr
    assert verbose_stdout == default_stdout


def test_log_handler_and_level_are_restored_afterwards():
    original_state = list(logger.handlers), logger.level
    run_with_error_handling(log_at_each_level, Namespace(verbose=True))
    assert (logger.handlers, logger.level) == original_state
    assert not logger.isEnabledFor(logging.DEBUG)


@pytest.mark.parametrize(
    ("exception", "expected_status", "expected_message"),
    [
        (EcamError("100% invalid"), 1, "100% invalid"),
        (OSError("disk is full"), 1, "disk is full"),
        (KeyboardInterrupt(), 130, "interrupted"),
    ],
)
def test_expected_exception_becomes_a_message_and_a_status(capsys, exception, expected_status, expected_message):
    def raise_exception(_options):
        raise exception

    assert run_with_error_handling(raise_exception, Namespace()) == expected_status
    assert capsys.readouterr() == ("", f"ecam: {expected_message}\n")
