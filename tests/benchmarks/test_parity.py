"""The comparison of each backend with PyTorch passes, and detects injected faults."""

import dataclasses

import numpy as np
import pytest

import parity
from ecam import Classifier
from ecam.imaging.geometry import CropGeometry
from ecam.imaging.masked_mean import MaskedMean
from harness.deployments import Deployments

pytestmark = pytest.mark.slow


def compute_fp32_outcomes(model_path):
    """Return the distinct (field shape, passed) pairs of the FP32 backends."""
    rows = parity.compare_backends(Deployments(model_path), [(458, 308)], [], "cpu")
    assert {row["frames"] for row in rows} == {7}
    return {(row["field"], row["passed"]) for row in rows if row["backend"].endswith("fp32")}


def test_cpu_backends_pass_for_every_field_shape(model):
    assert compute_fp32_outcomes(model) == {("rectangle", True), ("octagon", True), ("round", True)}


def test_heatmap_shifted_by_one_pixel_fails(model, monkeypatch):
    predict = Classifier.predict

    def predict_with_shifted_heatmap(self, frame, field):
        prediction = predict(self, frame, field=field)
        return dataclasses.replace(prediction, heatmap=np.pad(prediction.heatmap, ((0, 0), (1, 0)), "edge")[:, :-1])

    monkeypatch.setattr(Classifier, "predict", predict_with_shifted_heatmap)
    assert compute_fp32_outcomes(model) == {("rectangle", False), ("octagon", False), ("round", False)}


def test_pooling_that_ignores_the_tissue_mask_fails(model, monkeypatch):
    monkeypatch.setattr(CropGeometry, "masked_mean", property(lambda self: MaskedMean(np.ones_like(self.mask))))
    assert compute_fp32_outcomes(model) == {("rectangle", True), ("octagon", False), ("round", False)}
