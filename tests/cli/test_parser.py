"""The command's help texts and usage errors."""

import argparse

import pytest

from ecam_cli.parser import build_parser
from helpers.support import run_python


def test_every_argument_has_a_help_text():
    root_parser = build_parser()
    (subparsers,) = (action for action in root_parser._actions if isinstance(action, argparse._SubParsersAction))
    for parser in (root_parser, *subparsers.choices.values()):
        assert [action.dest for action in parser._actions if not action.help] == [], parser.prog
        assert parser.format_help()


@pytest.mark.parametrize(
    ("option", "value"), [("--exclude", "1,2,3"), ("--field", "oval:0,0,9,9"), ("--reconnect", "soon")]
)
def test_malformed_value_is_a_usage_error_that_names_the_option(option, value, capsys):
    with pytest.raises(SystemExit) as exit_info:
        build_parser().parse_args(["predict", "model.onnx", "frame.png", option, value])
    assert exit_info.value.code == 2
    assert f"argument {option}:" in capsys.readouterr().err


def test_help_imports_no_heavy_module():
    code = """
import contextlib, sys
from ecam_cli import main
for arguments in (["--help"], ["predict", "--help"]):
    with contextlib.suppress(SystemExit):
        main(arguments)
assert not {"numpy", "PIL", "onnx", "torch"} & set(sys.modules)
"""
    assert "--verbose" in run_python("-c", code).stdout
