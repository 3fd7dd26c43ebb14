"""The `ecam` command: argument parsing and printing. Heavy modules are imported only when a subcommand runs."""

from ecam_cli.entry_point import main, run

__all__ = ["main", "run"]
