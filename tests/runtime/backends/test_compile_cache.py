"""The disk cache of OpenVINO's compiled models, which must never change a result or cause an error."""

import logging
import os
from typing import NamedTuple

import numpy as np
import onnx
import pytest

from ecam import Classifier
from ecam.backends import compile_cache
from ecam.backends.compile_cache import load_compiled_model, store_compiled_model
from ecam.backends.openvino_cpu import OpenVinoBackend


class RunResult(NamedTuple):
    heatmap: np.ndarray
    compile_count: int


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("ECAM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def classifier_runner(frame, monkeypatch):
    """A function that scores one frame with a new classifier, and counts how often that compiles a model."""
    compile_calls, compile_model = [], OpenVinoBackend._compile_model

    def record_compile_call(*arguments):
        compile_calls.append(None)
        return compile_model(*arguments)

    def run_new_classifier(model_path, width=200):
        compile_calls.clear()
        with Classifier(model_path, backend="openvino", check_quality=False) as classifier:
            return RunResult(classifier.predict(frame[:, :width]).heatmap, len(compile_calls))

    monkeypatch.setattr(OpenVinoBackend, "_compile_model", record_compile_call)
    return run_new_classifier


def get_warning_messages(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def test_size_is_compiled_once_and_again_if_entry_is_corrupt(cache_directory, classifier_runner, model, caplog):
    results = [classifier_runner(model)]
    (entry_path,) = cache_directory.iterdir()
    results.append(classifier_runner(model))
    assert not get_warning_messages(caplog)
    corrupt_entry = bytearray(entry_path.read_bytes())
    corrupt_entry[len(corrupt_entry) // 2] ^= 0x40
    entry_path.write_bytes(corrupt_entry)
    results += classifier_runner(model), classifier_runner(model)
    assert [result.compile_count for result in results] == [1, 0, 1, 0]
    assert all(np.array_equal(result.heatmap, results[0].heatmap) for result in results)
    assert classifier_runner(model, 220).compile_count == 1
    (warning,) = get_warning_messages(caplog)
    assert f"{entry_path} is corrupt" in warning


def test_entry_that_openvino_cannot_import_is_logged_and_replaced(cache_directory, classifier_runner, model, caplog):
    expected = classifier_runner(model)
    (entry_path,) = cache_directory.iterdir()
    store_compiled_model(entry_path.stem, bytes(1000))
    results = classifier_runner(model), classifier_runner(model)
    assert [result.compile_count for result in results] == [1, 0]
    assert all(np.array_equal(result.heatmap, expected.heatmap) for result in results)
    (warning,) = get_warning_messages(caplog)
    assert f"cannot import the compile cache entry {entry_path.stem}" in warning


@pytest.mark.usefixtures("cache_directory")
def test_changed_weights_at_same_path_are_compiled_again(classifier_runner, model, tmp_path):
    onnx.save(network := onnx.load(model), path := tmp_path / "model.onnx")
    original_heatmap = classifier_runner(path).heatmap
    bias = next(tensor for tensor in network.graph.initializer if tensor.name == "scales.4.classify.bias")
    bias.CopyFrom(onnx.numpy_helper.from_array(np.float32([0, 1]), bias.name))
    onnx.save(network, path)
    assert classifier_runner(path).heatmap.mean() > original_heatmap.mean() + 0.1


@pytest.mark.slow
@pytest.mark.parametrize("cache_path", ["", "file/subdirectory"], ids=["disabled", "unwritable"])
def test_classifier_runs_without_usable_cache(classifier_runner, model, tmp_path, monkeypatch, cache_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    monkeypatch.setenv("ECAM_CACHE", cache_path)
    assert [classifier_runner(model).compile_count for _ in range(2)] == [1, 1]
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_disabled_cache_logs_nothing(monkeypatch, caplog):
    caplog.set_level(logging.DEBUG, "ecam")
    monkeypatch.setenv("ECAM_CACHE", "")
    store_compiled_model("key", b"content")
    assert load_compiled_model("key") is None
    assert not caplog.records


def test_unwritable_cache_logs_one_warning(cache_directory, caplog):
    cache_directory.touch()
    for key in ("first", "second"):
        store_compiled_model(key, b"content")
        assert load_compiled_model(key) is None
    (warning,) = get_warning_messages(caplog)
    assert f"cannot write the compile cache in {cache_directory}" in warning
    assert "ECAM_CACHE" in warning


def test_unreadable_entry_logs_warning(cache_directory, caplog):
    (cache_directory / "key.compiled").mkdir(parents=True)
    assert load_compiled_model("key") is None
    (warning,) = get_warning_messages(caplog)
    assert f"cannot read the compile cache in {cache_directory}" in warning


def test_eviction_removes_least_recently_used_entry_and_no_other_file(cache_directory, monkeypatch):
    monkeypatch.setattr(compile_cache, "_MAX_CACHE_BYTES", 2500)
    cache_directory.mkdir()
    (cache_directory / "notes.txt").write_bytes(bytes(5000))
    for timestamp, key in enumerate("ab"):
        store_compiled_model(key, bytes(1000))
        os.utime(cache_directory / f"{key}.compiled", (timestamp, timestamp))
    assert load_compiled_model("a") == bytes(1000)
    store_compiled_model("c", bytes(1000))
    assert sorted(path.name for path in cache_directory.iterdir()) == ["a.compiled", "c.compiled", "notes.txt"]
