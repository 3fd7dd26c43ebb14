"""Runs the `ecam` command for `python -m ecam`."""

from ecam_cli import run

run()
