"""`Classifier` on the CPU backends: predictions, batches, threads and errors."""

import dataclasses
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from ecam import BackendError, Classifier, EcamError, Field, FrameError, ModelError
from ecam.apps.check import describe_gpu
from ecam.imaging.synthetic import compose_screen
from ecam_export import REFERENCE_WEIGHTS
from helpers.support import import_with_torch

skip_with_gpu = pytest.mark.skipif(not describe_gpu().startswith("none"), reason="requires a machine without a GPU")
CPU_BACKENDS = "openvino", "onnxruntime", pytest.param("torch", marks=pytest.mark.slow)


@pytest.fixture(scope="module", params=CPU_BACKENDS)
def cpu_classifier(request, model):
    """An FP32 classifier on each CPU backend in turn."""
    path = request.getfixturevalue("weights_path") if request.param == "torch" else model
    with Classifier(path, backend=request.param, device="cpu", precision="fp32") as classifier:
        assert classifier.backend == f"{request.param} cpu fp32"
        yield classifier


def compute_log_odds(probability):
    return np.log(probability / (1 - probability))


def test_prediction_has_consistent_score_label_and_heatmap(cpu_classifier, frame):
    prediction = cpu_classifier.predict(frame)
    assert (prediction.reason, prediction.region) == (None, (0, 0, 458, 308))
    assert (prediction.heatmap.shape, prediction.heatmap.dtype) == ((308, 458), np.float32)
    probabilities = prediction.probabilities
    assert prediction.score == pytest.approx(probabilities["malignant"]) == 1 - probabilities["benign"]
    assert prediction.label == ("malignant" if prediction.score >= cpu_classifier.threshold else "benign")
    expected_log_odds = compute_log_odds(cpu_classifier.card.score(prediction.logits))
    assert compute_log_odds(prediction.heatmap.astype(float)).mean() == pytest.approx(expected_log_odds, abs=1e-3)


def test_prediction_is_frozen(cpu_classifier, frame):
    prediction = cpu_classifier.predict(frame)
    with pytest.raises(dataclasses.FrozenInstanceError):
        prediction.score = 0


def test_prediction_survives_pickling(classifier, frame):
    prediction = classifier.predict(compose_screen(frame, corner=0.2))
    restored = pickle.loads(pickle.dumps(prediction))
    assert (restored.score, restored.regions) == (prediction.score, prediction.regions)
    assert np.array_equal(restored.heatmap_of("benign"), prediction.heatmap_of("benign"))


def test_round_field_is_pooled_over_tissue_only(cpu_classifier, frame):
    field = Field.round(75, 0, 308, 308)
    prediction = cpu_classifier.predict(frame, field=field)
    tissue_mask = np.pad(field.render_mask(field.get_bounding_box(458, 308), 308, 308), ((0, 0), (75, 75)))
    assert not prediction.heatmap[~tissue_mask].any()
    mean_log_odds = compute_log_odds(prediction.heatmap[tissue_mask].astype(float)).mean()
    assert mean_log_odds == pytest.approx(compute_log_odds(cpu_classifier.card.score(prediction.logits)), abs=1e-3)
    white_border_frame = np.where(tissue_mask[..., None], frame, np.uint8(255))
    assert cpu_classifier.predict(white_border_frame, field=field).score == prediction.score


def test_batch_matches_single_calls_with_and_without_heatmap(cpu_classifier, frame):
    frames = [frame, frame[::-1], frame * 0, frame[:, :300], compose_screen(frame, (640, 360), 0.2), frame[:, ::-1]]
    expected = [cpu_classifier.predict(pixels) for pixels in frames]
    expected_scores = [prediction.score for prediction in expected]
    for heatmap in (True, False):
        predictions = cpu_classifier.predict_batch(frames, heatmap=heatmap)
        assert [prediction.score for prediction in predictions] == pytest.approx(expected_scores, abs=1e-5)
        assert (predictions[1].heatmap is not None) == heatmap
    stacked_predictions = cpu_classifier.predict_batch(np.stack(frames[:2]))
    np.testing.assert_allclose(stacked_predictions[1].heatmap, expected[1].heatmap, atol=1e-5)


def test_batch_scores_each_frame_when_generator_reuses_its_buffer(cpu_classifier, frame):
    def generate_frames(buffer):
        for pixels in (frame, frame[::-1]):
            buffer[...] = pixels
            yield buffer

    expected_scores = [cpu_classifier.predict(pixels.copy()).score for pixels in (frame, frame[::-1])]
    predictions = cpu_classifier.predict_batch(generate_frames(frame.copy()))
    assert [prediction.score for prediction in predictions] == pytest.approx(expected_scores, abs=1e-5)


def test_concurrent_calls_match_serial_results_and_do_not_modify_them(cpu_classifier, frame):
    frames = [frame, frame[:, :300], frame[::-1, :230]]
    serial_predictions = [cpu_classifier.predict(pixels) for pixels in frames]
    heatmap_copies = [prediction.heatmap.copy() for prediction in serial_predictions]
    with ThreadPoolExecutor(4) as executor:
        for index, prediction in enumerate(executor.map(cpu_classifier.predict, frames * 8)):
            assert prediction.score == serial_predictions[index % 3].score
            assert np.array_equal(prediction.heatmap, heatmap_copies[index % 3])
    for prediction, heatmap_copy in zip(serial_predictions, heatmap_copies, strict=True):
        assert np.array_equal(prediction.heatmap, heatmap_copy)


@pytest.mark.parametrize(
    ("invalid_frame", "message"),
    [
        (np.zeros((308, 458, 3), np.float32), "uint8"),
        (np.zeros((308, 458), np.uint8), "H x W x 3"),
        (np.zeros((3, 308, 458), np.uint8), "channels last"),
        (np.zeros((308, 458, 4), np.uint8), "order='rgba'"),
        (np.zeros((0, 458, 3), np.uint8), "16 pixels"),
        (np.broadcast_to(np.uint8(99), (9000, 9000, 3)), "over the limit"),
        (np.broadcast_to(np.uint8(99), (16, 9000, 3)), "working size must be"),
        ("frame.png", "read_image"),
        (None, "an array"),
    ],
)
def test_invalid_frame_raises_frame_error_and_classifier_remains_usable(classifier, frame, invalid_frame, message):
    with pytest.raises(FrameError, match=message):
        classifier.predict(invalid_frame, field="full")
    assert classifier.predict(frame).label


def test_missing_model_file_raises_model_error(tmp_path):
    with pytest.raises(ModelError, match="no model file"):
        Classifier(tmp_path / "absent.onnx")


def assert_truncated_copies_are_rejected(source_path, directory):
    truncated_path = directory / source_path.name
    for end_offset in (0, 100_000, -10):
        truncated_path.write_bytes(source_path.read_bytes()[:end_offset])
        with pytest.raises(ModelError, match=r"truncated|no ecam model card"):
            Classifier(truncated_path)


def test_truncated_onnx_file_raises_model_error(model, tmp_path):
    assert_truncated_copies_are_rejected(model, tmp_path)


@pytest.mark.slow
def test_truncated_weights_raise_model_error(tmp_path):
    pytest.importorskip("torch")
    assert_truncated_copies_are_rejected(REFERENCE_WEIGHTS, tmp_path)


@pytest.mark.slow
def test_truncated_engine_raises_model_error(engine, tmp_path):
    shutil.copy(engine.with_suffix(".engine.json"), tmp_path)
    assert_truncated_copies_are_rejected(engine, tmp_path)


@skip_with_gpu
@pytest.mark.parametrize(
    "options", [{"device": "cuda"}, {"backend": "tensorrt"}, {"backend": "ort"}, {"precision": "fp16"}]
)
def test_explicit_backend_device_or_precision_never_falls_back(model, options):
    with pytest.raises(BackendError):
        Classifier(model, **options)


@pytest.mark.slow
@skip_with_gpu
def test_engine_without_gpu_driver_raises_backend_error(engine):
    with pytest.raises(BackendError, match="driver"):
        Classifier(engine)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_non_finite_output_raises_model_error(model, frame, tmp_path, backend):
    if backend == "torch":
        weights = import_with_torch("ecam_training.model.weights")
        tensors, metadata = weights.read_tensors(REFERENCE_WEIGHTS)
        tensors["scales.4.classify.bias"][0] = np.nan
        weights.write_tensors(path := tmp_path / "model.safetensors", tensors, metadata)
    else:
        network = onnx.load(model)
        bias = next(tensor for tensor in network.graph.initializer if tensor.name == "scales.4.classify.bias")
        bias.raw_data = np.full(2, np.nan, np.float32).tobytes()
        onnx.save(network, path := tmp_path / "model.onnx")
    with Classifier(path, backend=backend, device="cpu") as classifier:
        for heatmap in (True, False):
            with pytest.raises(ModelError, match="non-finite"):
                classifier.predict(frame, heatmap=heatmap)


@pytest.mark.parametrize(("threshold", "expected_label"), [(1e-6, "malignant"), (1 - 1e-6, "benign")])
def test_threshold_argument_determines_label(model, frame, threshold, expected_label):
    with Classifier(model, backend="onnxruntime", threshold=threshold) as classifier:
        assert classifier.predict(frame).label == expected_label


def test_close_is_idempotent_and_later_calls_raise(model, frame):
    with Classifier(model, backend="onnxruntime") as classifier:
        assert classifier.predict(frame).label
    classifier.close()
    with pytest.raises(EcamError, match="closed"):
        classifier.predict(frame)


def test_overlay_is_transparent_below_threshold_and_confined_to_field(classifier, frame):
    screen = compose_screen(frame, corner=0.25)
    prediction = classifier.predict(screen)
    low_score_overlay, high_score_overlay = (
        dataclasses.replace(prediction, heatmap=np.full_like(prediction.heatmap, score)).overlay(screen)
        for score in (0.2, 1)
    )
    assert np.array_equal(low_score_overlay, screen)
    changed_mask, tissue_mask = (high_score_overlay != screen).any(2), screen[..., 0] > screen[..., 2]
    assert not changed_mask[~tissue_mask].any()
    assert changed_mask[tissue_mask].mean() > 0.97


def test_rejected_frame_has_no_result_and_its_overlay_shows_a_notice(classifier, frame):
    dark_frame = frame // 8
    prediction = classifier.predict(dark_frame)
    assert (prediction.score, prediction.label, prediction.probabilities, prediction.heatmap) == (None, None, {}, None)
    assert (prediction.overlay(dark_frame) != dark_frame).any()
