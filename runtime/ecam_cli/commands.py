"""The subcommands' handlers, each of which calls a library function and prints its result.

Heavy modules are imported inside the handlers, so that `ecam --help` starts quickly.
"""

import csv
import os
import sys
from argparse import Namespace
from collections.abc import Iterable, Mapping
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Any, TextIO

import ecam
import ecam_export
import ecam_training
from ecam.csv_io import escape_csv_cell

if TYPE_CHECKING:
    from ecam.apps.classifier_options import ClassifierOptions


def run_train(options: Namespace) -> None:
    """Run `ecam train` with the parsed `options`, and print its summary."""
    result = ecam_training.train(**_get_keyword_arguments(options))
    if os.environ.get("RANK", "0") == "0":  # under torchrun, only the first process prints
        print(result.summary)


def run_evaluate(options: Namespace) -> None:
    """Run `ecam evaluate` with the parsed `options`, and print its summary."""
    print(ecam_training.evaluate(**_get_keyword_arguments(options)).summary)


def run_set_threshold(options: Namespace) -> None:
    """Run `ecam set-threshold` with the parsed `options`, and print its summary."""
    print(ecam_training.set_threshold(**_get_keyword_arguments(options)).summary)


def run_export(options: Namespace) -> None:
    """Run `ecam export` with the parsed `options`, and print its summary."""
    print(ecam_export.export(**_get_keyword_arguments(options)).summary)


def run_build_engine(options: Namespace) -> None:
    """Run `ecam build-engine` with the parsed `options`, and print its summary."""
    print(ecam_export.build_engine(**_get_keyword_arguments(options)).summary)


def run_predict(options: Namespace) -> int:
    """Run `ecam predict` with the parsed `options`, and return 1 if any input failed or else 0."""
    from ecam.media.sources import is_live

    printer = None if options.csv else _TablePrinter(sys.stdout)
    with redirect_stdout(sys.stderr):  # text that another library prints must not end up in the table
        if options.show or any(map(is_live, options.inputs)):
            return _run_live_prediction(options, printer)
        return _run_batch_prediction(options, printer)


def run_review(options: Namespace) -> None:
    """Run `ecam review` with the parsed `options`, and print its summary."""
    from ecam.apps.classifier_options import open_classifier
    from ecam.apps.review.page import write_review

    with open_classifier(options.model, _get_classifier_options(options)) as classifier:
        write_review(
            classifier,
            options.model,
            options.video,
            options.out,
            smoothing_s=options.smoothing,
            keep_unassessed=options.keep_unassessed,
            on_summary_line=print,
        )


def run_check(options: Namespace) -> int:
    """Run `ecam check` with the parsed `options`, print its report, and return 1 if a check failed or else 0."""
    from ecam.apps.check import check_installation

    has_passed = check_installation(
        options.model,
        print,
        backend=options.backend,
        device=options.device,
        precision=options.precision,
        threads=options.threads,
    )
    return 0 if has_passed else 1


class _TablePrinter:
    """Writes a CSV table to a stream, flushing each line so that a pipe receives it immediately."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._writer = stream, csv.writer(stream, lineterminator="\n")

    def print_cells(self, cells: Iterable[object]) -> None:
        """Write `cells` as one line, escaped and rounded as in a saved table."""
        self._writer.writerow(map(escape_csv_cell, cells))
        self._stream.flush()

    def print_row(self, row: Mapping[str, object]) -> None:
        """Write the values of `row`, whose keys are in the header's order, as one line."""
        self.print_cells(row.values())


def _run_batch_prediction(options: Namespace, printer: _TablePrinter | None) -> int:
    result = ecam.predict_files(
        **_get_keyword_arguments(options, ignored_names=("show", "reconnect")),
        on_header=printer.print_cells if printer else None,
        on_row=printer.print_row if printer else None,
        on_progress=_print_progress if options.csv and sys.stderr.isatty() else None,
    )
    return 1 if result.failed_count else 0


def _run_live_prediction(options: Namespace, printer: _TablePrinter | None) -> int:
    from ecam.apps.batch.live import predict_live

    if len(options.inputs) > 1 or options.overlay or options.scheduler or options.patients:
        raise ecam.EcamError(
            "a camera, a stream or --show requires exactly one input, "
            "and cannot be combined with --overlay, --patients or --scheduler"
        )
    failure_messages = predict_live(
        options.model,
        options.inputs[0],
        _get_classifier_options(options),
        csv_path=options.csv,
        events_path=options.events,
        smoothing_s=options.smoothing,
        reconnect_s=options.reconnect,
        show_window=options.show,
        on_header=printer.print_cells if printer else None,
        on_row=printer.print_row if printer else None,
    )
    return 1 if failure_messages else 0


def _print_progress(file_number: int, file_count: int) -> None:
    print(f"file {file_number} of {file_count}", end="\r", file=sys.stderr)


def _get_keyword_arguments(options: Namespace, *, ignored_names: Iterable[str] = ()) -> dict[str, Any]:
    """Return the options as arguments of the same names. Unset ones are omitted, so the function's defaults apply."""
    excluded_names = {"handler", "verbose", *ignored_names}
    return {name: value for name, value in vars(options).items() if name not in excluded_names and value is not None}


def _get_classifier_options(options: Namespace) -> "ClassifierOptions":
    from ecam.apps.classifier_options import parse_classifier_options

    return parse_classifier_options(
        backend=options.backend,
        device=options.device,
        precision=options.precision,
        threads=options.threads,
        threshold=options.threshold,
        distance_limit=options.distance_limit,
        field=options.field,
        exclude=options.exclude,
        no_quality_check=options.no_quality_check,
    )
