"""Conversion of an exported graph to FP16."""

import pytest

from ecam import ModelError
from ecam.model.onnx_io import read_onnx
from ecam.model.parity import TOLERANCES
from ecam.model.tensor_names import prepend_zero_logit
from ecam_export.onnx.precision import convert_to_fp16, validate_fp16_graph
from ecam_export.onnx.runner import create_runner


def test_fp32_graph_fails_fp16_validation(model):
    with pytest.raises(ModelError, match="not all FP16"):
        validate_fp16_graph(read_onnx(model)[0])


def test_fp16_conversion_changes_the_score_within_tolerance(model, frame):
    fp32_model, card = read_onnx(model)
    fp16_model = convert_to_fp16(fp32_model)
    assert validate_fp16_graph(fp16_model) > 50
    fp32_score, fp16_score = (
        card.score(prepend_zero_logit(create_runner(onnx_model)(frame[None])["logits"]))
        for onnx_model in (fp32_model, fp16_model)
    )
    assert 0 < abs(fp32_score - fp16_score) <= TOLERANCES["fp16"].score


def test_fp16_conversion_keeps_the_metadata_and_removes_unused_initializers(model):
    fp32_model, _ = read_onnx(model)
    fp16_model = convert_to_fp16(fp32_model)
    assert fp16_model.metadata_props == fp32_model.metadata_props
    used_names = {name for node in fp16_model.graph.node for name in node.input}
    assert {tensor.name for tensor in fp16_model.graph.initializer} <= used_names
