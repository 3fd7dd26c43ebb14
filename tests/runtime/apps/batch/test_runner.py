"""Batch scoring, through `ecam predict` and through `ecam.predict_files`."""

import csv
import dataclasses
import inspect
import logging
import shutil
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ecam
from ecam import Classifier, EcamError, Field, Stream, read_frames, read_image
from ecam.apps.classifier_options import parse_classifier_options
from ecam.csv_io import write_csv
from ecam_cli.parser import build_parser
from helpers.support import read_table

BACKEND_OPTIONS = "--backend", "onnxruntime"


def test_directory_gives_frame_table_events_and_redacted_overlays(
    run_cli, model, classifier, input_directory, tmp_path
):
    output_directory = tmp_path / "out"
    output_options = "--csv", output_directory / "t.csv", "--overlay", output_directory
    status, *_ = run_cli("predict", model, input_directory, *output_options, "--threshold", 1e-6, *BACKEND_OPTIONS)
    rows = read_table(output_directory / "t.csv")
    assert (status, len(rows), list(rows[0])[:5]) == (0, 28, ["source", "frame", "time_s", "label", "score"])
    expected_score = classifier.predict(read_image(input_directory / "b/x.png")).score
    assert float(rows[1]["score"]) == pytest.approx(expected_score, abs=1e-6)
    assert [(row["label"], row["score"], row["reason"]) for row in (rows[2], rows[-1])] == [
        ("", "", "no tissue in view"),
        ("", "", "too dark"),
    ]
    events = read_table(output_directory / "t.events.csv")
    assert [(event["start_s"], event["end_s"]) for event in events] == [("0.0", "0.76")]

    assert read_image(input_directory / "a/x.png")[:, :80].any()
    for name in ("a/x.png", "black.png"):
        assert not read_image(output_directory / f"{name}.overlay.png")[:150, :80].any()
    overlay_frames = list(read_frames(output_directory / "clip.mp4.overlay.mp4"))
    assert [overlay_frame.time_s for overlay_frame in overlay_frames] == pytest.approx(np.arange(25) / 25)
    assert max(overlay_frame.pixels[:, :80].max() for overlay_frame in overlay_frames) < 8


@pytest.mark.slow
def test_corrupt_file_does_not_stop_others_and_rerun_scores_only_that_file(
    run_cli, model, input_directory, tmp_path, monkeypatch
):
    (input_directory / "a/bad.jpg").write_bytes(b"junk")
    command = "predict", model, input_directory, "--csv", tmp_path / "t.csv", *BACKEND_OPTIONS
    status, _, stderr = run_cli(*command)
    first_rows = read_table(tmp_path / "t.csv")
    (error_row,) = (row for row in first_rows if row["source"].endswith("bad.jpg"))
    assert (status, stderr.count("\n"), len(first_rows), error_row["label"]) == (1, 2, 29, "")
    assert stderr.endswith("4 read, 1 failed, 0 skipped (not an image or video)\n")
    assert "bad.jpg" in stderr
    assert error_row["reason"].startswith("error")

    shutil.copy(input_directory / "b/x.png", input_directory / "a/bad.jpg")
    predict_calls, original_predict = [], Classifier.predict

    def record_predict_call(*args, **kwargs):
        predict_calls.append(1)
        return original_predict(*args, **kwargs)

    monkeypatch.setattr(Classifier, "predict", record_predict_call)
    assert run_cli(*command)[0] == 0
    other_rows = [row for row in read_table(tmp_path / "t.csv") if row["source"] != error_row["source"]]
    assert (len(predict_calls), other_rows) == (1, [row for row in first_rows if row is not error_row])
    run_cli(*command, "--threshold", 0.9)
    assert len(predict_calls) > 25


def test_table_never_overwrites_an_input_or_an_unrelated_file(run_cli, model, input_directory, tmp_path):
    (manifest_path := tmp_path / "manifest.csv").write_text("path,label\n")
    for output_path in (input_directory / "clip.mp4", model, manifest_path):
        original_content = output_path.read_bytes()
        assert run_cli("predict", model, input_directory, "--csv", output_path)[0] == 1
        assert output_path.read_bytes() == original_content


def test_review_never_overwrites_its_video(run_cli, model, input_directory):
    assert run_cli("review", model, input_directory / "clip.mp4", "--out", input_directory / "a/../clip.mp4")[0] == 1


def test_file_name_that_looks_like_a_formula_is_escaped(run_cli, model, frame, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(frame).save("=1+1.png")
    _, stdout, _ = run_cli("predict", model, "=1+1.png", *BACKEND_OPTIONS)
    assert stdout.splitlines()[1].startswith("'=1+1.png,0,,")


def test_file_name_that_starts_with_a_tilde_is_scored(run_cli, model, frame, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(frame).save("~$frame.png")
    status, stdout, _ = run_cli("predict", model, "~$frame.png", *BACKEND_OPTIONS)
    assert status == 0
    assert stdout.splitlines()[1].startswith("~$frame.png,0,,")


def test_keyboard_interrupt_keeps_finished_rows(run_cli, model, input_directory, tmp_path, monkeypatch, request):
    # A shell's background job inherits an ignored SIGINT.
    inherited_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(partial(signal.signal, signal.SIGINT, inherited_handler))
    committed_results, original_commit = [], Stream.commit_prediction

    def interrupt_after_ten_frames(*args):
        if len(committed_results) == 10:
            signal.raise_signal(signal.SIGINT)
        committed_results.append(original_commit(*args))
        return committed_results[-1]

    monkeypatch.setattr(Stream, "commit_prediction", interrupt_after_ten_frames)
    output_options = "--csv", tmp_path / "t.csv", "--overlay", tmp_path / "o"
    assert run_cli("predict", model, input_directory, *output_options, *BACKEND_OPTIONS)[0] == 130
    *result_rows, last_row = read_table(tmp_path / "t.csv")
    assert [row["frame"] for row in result_rows] == ["0"] * 3 + list(map(str, range(len(result_rows) - 3)))
    assert (len(result_rows), last_row["source"], last_row["label"]) == (10, str(input_directory / "clip.mp4"), "")
    assert last_row["reason"].startswith("error: incomplete")
    assert not list(tmp_path.rglob("*partial*"))


def test_predict_files_writes_the_same_tables_as_the_command_and_shares_its_finished_files(
    run_cli, model, input_directory, tmp_path
):
    cli_options = "--field", "round:140,0,360,360", "--exclude", "300,20,40,30", "--threshold", 1e-6, "--smoothing", 1
    command = "predict", model, input_directory, *cli_options, "--no-quality-check", *BACKEND_OPTIONS
    assert run_cli(*command, "--csv", tmp_path / "command.csv")[0] == 0
    predict_into = partial(
        ecam.predict_files,
        str(model),
        str(input_directory),
        field=Field.round(140, 0, 360, 360),
        exclude=(300, 20, 40, 30),
        threshold=1e-6,
        smoothing=1,
        no_quality_check=True,
        backend="onnxruntime",
    )
    assert predict_into(csv=str(tmp_path / "python.csv")).scored_count == 4
    for suffix in (".csv", ".events.csv"):
        assert (tmp_path / f"python{suffix}").read_bytes() == (tmp_path / f"command{suffix}").read_bytes()
    rerun_result = predict_into(csv=tmp_path / "command.csv")
    assert (rerun_result.scored_count, rerun_result.previously_finished_count) == (0, 4)


def test_predict_files_returns_counts_paths_and_failures(model, input_directory, tmp_path):
    (input_directory / "clip.mp4").write_bytes(b"junk")
    (input_directory / "notes.txt").write_text("not an image")
    overlay_directory = tmp_path / "overlays"
    result = ecam.predict_files(
        model, [input_directory], csv=tmp_path / "t.csv", overlay=overlay_directory, backend="onnxruntime"
    )
    (failure_message,) = result.failure_messages
    assert "clip.mp4" in failure_message
    assert result == ecam.BatchResult(
        scored_count=3,
        previously_finished_count=0,
        failed_count=1,
        skipped_count=1,
        csv_path=tmp_path / "t.csv",
        events_path=None,
        patients_path=None,
        overlay_paths=tuple(overlay_directory / f"{name}.overlay.png" for name in ("a/x.png", "b/x.png", "black.png")),
        failure_messages=(failure_message,),
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.failed_count = 0


def test_predict_files_callbacks_receive_the_table_that_the_command_prints(run_cli, model, input_directory, tmp_path):
    inputs = [input_directory / "a/x.png", input_directory / "absent.png", input_directory / "black.png"]
    headers, rows, progress_calls = [], [], []
    result = ecam.predict_files(
        model,
        inputs,
        backend="onnxruntime",
        on_header=headers.append,
        on_row=rows.append,
        on_progress=lambda *args: progress_calls.append(args),
    )
    assert (result.csv_path, result.events_path) == (None, None)
    assert progress_calls == [(1, 3), (2, 3), (3, 3)]
    assert [list(row) for row in rows] == headers * 3
    assert [type(row["score"]) for row in rows] == [float, type(None), type(None)]
    write_csv(tmp_path / "rows.csv", headers[0], (list(row.values()) for row in rows))
    _, stdout, _ = run_cli("predict", model, *inputs, *BACKEND_OPTIONS)
    assert list(csv.DictReader(stdout.splitlines())) == read_table(tmp_path / "rows.csv")


def test_predict_files_prints_nothing_and_logs_problems_above_summaries(model, input_directory, capfd, caplog):
    caplog.set_level(logging.INFO, "ecam")
    ecam.predict_files(model, [input_directory / "a", input_directory / "absent.png"], backend="onnxruntime")
    assert capfd.readouterr() == ("", "")
    failure_record, summary_record = (record for record in caplog.records if record.name == "ecam")
    assert (failure_record.levelname, summary_record.levelname) == ("WARNING", "INFO")
    assert "absent.png" in failure_record.getMessage()
    assert summary_record.getMessage().startswith("1 read, 1 failed")


@pytest.mark.parametrize(
    ("inputs", "message"),
    [([], "at least one file"), ("camera:/absent/device", "got the live feed camera:/absent/device")],
)
def test_predict_files_rejects_empty_inputs_and_live_feeds(model, inputs, message):
    with pytest.raises(EcamError, match=message):
        ecam.predict_files(model, inputs)


def test_predict_files_has_the_options_and_defaults_of_the_command():
    parameters = inspect.signature(ecam.predict_files).parameters
    python_defaults = {name: parameter.default for name, parameter in parameters.items() if not name.startswith("on_")}
    cli_defaults = vars(build_parser().parse_args(["predict", "model.onnx", "frame.png"]))
    for name in ("handler", "verbose", "show", "reconnect"):
        del cli_defaults[name]
    required_values = {"model": Path("model.onnx"), "inputs": ["frame.png"]}
    assert python_defaults | required_values == cli_defaults | {"exclude": ()}


def test_classifier_options_keep_the_repr_that_released_journals_were_keyed_with():
    options = parse_classifier_options(threads=2, distance_limit=3, field="full", exclude=["1,2,3,4"])
    assert repr(options) == (
        "{'backend': 'auto', 'device': None, 'precision': 'auto', 'threads': 2, 'threshold': None, "
        "'distance_limit': 3.0, 'field': 'full', 'exclude': ((1, 2, 3, 4),), 'check_quality': True}"
    )
