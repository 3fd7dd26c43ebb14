"""`WorkerPool`, and the classifier clones that its workers use."""

import shutil
import threading
from contextlib import closing

import numpy as np
import onnx
import pytest
from msgspec import structs

from ecam import BackendError, Classifier, EcamError, Stream, VideoError
from ecam.imaging.synthetic import compose_screen
from ecam.inference.worker_pool import WorkerPool
from ecam.model.model_card import CARD_METADATA_KEY
from ecam.model.onnx_io import read_onnx
from ecam.streaming.file_scoring import score_file
from helpers.support import write_video

parametrize_cloneable_backend = pytest.mark.parametrize("backend", ["openvino", "onnxruntime"])


@pytest.fixture
def two_thread_classifier(model):
    with Classifier(model, threads=2, threshold=0.2) as classifier:
        yield classifier


@pytest.fixture
def worker_pool(two_thread_classifier):
    with closing(WorkerPool(two_thread_classifier)) as pool:
        yield pool


@pytest.mark.slow
def test_parallel_scoring_matches_serial_results_events_and_fields(two_thread_classifier, worker_pool, frame, tmp_path):
    screens = [compose_screen(frame[:, x : x + 380], (640, 360), 0.2) for x in range(0, 60, 3)]
    video_path = write_video(tmp_path / "video.mp4", [*screens, *[screens[0] // 30] * 30, *screens])

    def score_video(pool):
        stream, rows, smoothed_scores = Stream(two_thread_classifier), [], []
        for _, result in score_file(stream, video_path, pool):
            rows.append((result.index, result.alert, stream.last_detection, result.prediction.reason))
            smoothed_scores.append(result.smoothed)
        return rows, smoothed_scores, [(event.start_s, event.end_s) for event in stream.events]

    rows, smoothed_scores, events = score_video(worker_pool)
    expected_rows, expected_smoothed_scores, expected_events = score_video(None)
    assert (rows, events) == (expected_rows, expected_events)
    assert len(events) == 2
    assert smoothed_scores == pytest.approx(expected_smoothed_scores, abs=1e-4)


def test_workers_run_concurrently_with_separate_clones(two_thread_classifier, worker_pool):
    barrier = threading.Barrier(2, timeout=60)

    def wait_for_other_worker(clone, _):
        barrier.wait()
        return clone

    clones = list(worker_pool.map(wait_for_other_worker, range(2)))
    assert len({*clones, two_thread_classifier}) == 3
    assert {(clone.threads, clone.threshold) for clone in clones} == {(1, 0.2)}


def test_map_limits_read_ahead_and_yields_all_results_before_source_error(worker_pool):
    generated_items, results = [], []

    def generate_items():
        for item in range(30):
            generated_items.append(item)
            yield item
        raise VideoError("corrupt")

    def collect_results():
        for result in worker_pool.map(lambda _, item: item, generate_items()):
            assert len(generated_items) - result <= 5
            results.append(result)

    with pytest.raises(VideoError, match="corrupt"):
        collect_results()
    assert results == list(range(30))


@parametrize_cloneable_backend
def test_clone_uses_loaded_model_after_file_is_replaced(model, frame, tmp_path, monkeypatch, backend):
    monkeypatch.setenv("ECAM_CACHE", "")  # so that the clone must compile the model
    path = shutil.copy(model, tmp_path)
    with Classifier(path, backend=backend, device="cpu", threads=1) as classifier:
        network, card = read_onnx(model)
        bias = next(tensor for tensor in network.graph.initializer if tensor.name == "scales.4.classify.bias")
        bias.CopyFrom(onnx.numpy_helper.from_array(np.float32([0, 1]), bias.name))
        onnx.helper.set_model_props(network, {CARD_METADATA_KEY: structs.replace(card, threshold=0.9).to_json()})
        onnx.save(network, path)
        with classifier.clone_with_threads(1) as clone:
            actual = clone.predict(frame)
            assert (clone.card, clone.backend) == (card, classifier.backend)
        expected = classifier.predict(frame)
    assert (actual.score, actual.distance, actual.threshold) == (expected.score, expected.distance, card.threshold)
    assert np.array_equal(actual.heatmap, expected.heatmap)
    with Classifier(path, backend=backend, device="cpu", threads=1) as replacement:
        assert replacement.predict(frame).score > expected.score + 0.01


@parametrize_cloneable_backend
def test_clone_remains_usable_after_original_is_closed(model, frame, backend):
    with Classifier(model, backend=backend, device="cpu", threads=1) as classifier:
        expected_score = classifier.predict(frame).score
        clone = classifier.clone_with_threads(1)
    with clone:
        assert clone.predict(frame).score == expected_score
    with pytest.raises(EcamError, match="closed"):
        classifier.clone_with_threads(1)


def test_clone_requires_positive_thread_count(classifier):
    with pytest.raises(BackendError, match="`threads` must be at least 1, got 0"):
        classifier.clone_with_threads(0)


@pytest.mark.slow
def test_torch_backend_cannot_be_cloned(weights_path):
    with Classifier(weights_path, device="cpu") as classifier, pytest.raises(BackendError, match="got torch cpu"):
        classifier.clone_with_threads(1)
