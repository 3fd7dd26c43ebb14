"""The OpenVINO backend's choice between fixed-shape models and its dynamic model."""

import logging

import numpy as np
import pytest

from ecam import Classifier


@pytest.fixture
def openvino_classifier(model, monkeypatch):
    """A classifier that keeps one fixed-shape model, and replaces it after three consecutive calls at another size."""
    monkeypatch.setattr("ecam.backends.openvino_cpu._MAX_FIXED_SHAPE_COUNT", 1)
    monkeypatch.setattr("ecam.backends.openvino_cpu._MIN_CALLS_FOR_EVICTION", 3)
    with Classifier(model, backend="openvino", precision="fp32") as classifier:
        yield classifier


def test_results_match_onnxruntime_beyond_fixed_shape_limit(openvino_classifier, classifier, frame):
    for width in (224, 257, 300, 300, 300, 300, 224):
        expected = classifier.predict(frame[:, :width]).heatmap
        np.testing.assert_allclose(openvino_classifier.predict(frame[:, :width]).heatmap, expected, atol=5e-4)


def test_switch_to_dynamic_model_and_eviction_are_logged_once_at_debug(openvino_classifier, frame, caplog):
    caplog.set_level(logging.DEBUG, "ecam")
    caplog.clear()
    for width in (224, 257, 300, 300, 300, 300, 224):
        openvino_classifier.predict(frame[:, :width])
    assert [record.levelno for record in caplog.records] == [logging.DEBUG] * 2
    dynamic_message, eviction_message = caplog.messages
    assert "(1, 308, 257, 3) and further new shapes use the slower dynamic model" in dynamic_message
    assert "for (1, 308, 224, 3) with one for (1, 308, 300, 3)" in eviction_message
