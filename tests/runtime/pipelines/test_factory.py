"""Backend selection, and the log messages for each backend that is skipped or fails."""

import logging

import onnx
import pytest
from msgspec import structs

from ecam import BackendError, Classifier
from ecam.apps.check import describe_gpu
from ecam.errors import BackendUnavailableError
from ecam.model.model_card import CARD_METADATA_KEY, ExportInfo
from ecam.model.onnx_io import read_onnx

skip_with_gpu = pytest.mark.skipif(not describe_gpu().startswith("none"), reason="requires a machine without a GPU")


@pytest.fixture(autouse=True)
def _debug_logging(caplog):
    caplog.set_level(logging.DEBUG, "ecam")


def get_log_entries(caplog):
    return [(record.levelname, record.getMessage()) for record in caplog.records if record.name == "ecam"]


def inject_error(monkeypatch, target, error):
    """Replace the function or class at the dotted path `target` with a function that raises `error`."""

    def raise_error(*_):
        raise error

    monkeypatch.setattr(target, raise_error)


def inject_gpu_backend_error(monkeypatch, error):
    inject_error(monkeypatch, "ecam.backends.cuda.onnxruntime_backend.create_gpu_backend", error)


@skip_with_gpu
@pytest.mark.parametrize(
    ("model_fixture", "gpu_backend"),
    [("model", "onnxruntime"), pytest.param("weights_path", "torch", marks=pytest.mark.slow)],
)
def test_machine_without_gpu_logs_only_debug_messages(request, frame, caplog, model_fixture, gpu_backend):
    path = request.getfixturevalue(model_fixture)
    caplog.clear()
    with Classifier(path) as classifier:
        classifier.predict(frame)
    entries = get_log_entries(caplog)
    assert {level for level, _ in entries} == {"DEBUG"}
    assert entries[0][1].startswith(f"skipped {gpu_backend} on cuda: ")
    assert ("DEBUG", f"selected {classifier.backend} for {path}") in entries


def test_unavailable_backends_are_skipped_at_debug(model, monkeypatch, caplog):
    inject_gpu_backend_error(monkeypatch, BackendUnavailableError("no driver"))
    inject_error(monkeypatch, "ecam.backends.openvino_cpu.OpenVinoBackend", BackendUnavailableError("no package"))
    Classifier(model).close()
    assert get_log_entries(caplog) == [
        ("DEBUG", "skipped onnxruntime on cuda: no driver"),
        ("DEBUG", "skipped openvino on cpu: no package"),
        ("DEBUG", f"selected onnxruntime cpu fp32 for {model}"),
    ]


def test_backend_without_requested_precision_is_skipped_at_debug(model, tmp_path, caplog):
    network, card = read_onnx(model)
    fp16_card = structs.replace(card, export=ExportInfo(precision="fp16"))
    onnx.helper.set_model_props(network, {CARD_METADATA_KEY: fp16_card.to_json()})
    onnx.save(network, path := tmp_path / "model.onnx")
    Classifier(path, device="cpu", precision="fp16").close()
    (skip_level, skip_message), selection_entry = get_log_entries(caplog)
    assert skip_level == "DEBUG"
    assert skip_message.startswith("skipped openvino on cpu: `precision` must be")
    assert selection_entry == ("DEBUG", f"selected onnxruntime cpu fp16 for {path}")


def test_backend_failure_followed_by_fallback_logs_warning(model, frame, monkeypatch, caplog):
    inject_gpu_backend_error(monkeypatch, BackendError("out of memory"))
    with Classifier(model, backend="onnxruntime") as classifier:
        assert classifier.predict(frame).label
    assert get_log_entries(caplog) == [
        ("WARNING", "onnxruntime on cuda failed, falling back to onnxruntime cpu fp32: out of memory"),
        ("DEBUG", f"selected onnxruntime cpu fp32 for {model}"),
    ]


def test_backend_failure_without_fallback_raises_and_logs_nothing(model, monkeypatch, caplog):
    inject_gpu_backend_error(monkeypatch, BackendError("out of memory"))
    with pytest.raises(BackendError, match="onnxruntime on cuda: out of memory"):
        Classifier(model, device="cuda")
    assert not get_log_entries(caplog)


def test_error_lists_every_candidate_when_all_fail(model, monkeypatch):
    inject_gpu_backend_error(monkeypatch, BackendError("out of memory"))
    expected_message = r"onnxruntime on cuda: out of memory; openvino on cpu: .*fp16.*; onnxruntime on cpu: .*fp16"
    with pytest.raises(BackendError, match=expected_message):
        Classifier(model, precision="fp16")


@pytest.mark.parametrize(
    ("name", "value"), [("backend", "ort"), ("device", "gpu"), ("precision", "fp8"), ("threads", 0)]
)
def test_invalid_argument_error_names_parameter_and_value(model, name, value):
    with pytest.raises(BackendError, match=f"`{name}` must be .*, got {value!r}"):
        Classifier(model, **{name: value})
