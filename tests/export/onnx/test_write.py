"""The ONNX files that `ecam export` writes."""

import itertools

import numpy as np
import onnx
import pytest
import torch
from msgspec import structs

from ecam import Classifier, ModelError
from ecam.model.onnx_io import extract_subgraph, read_onnx
from ecam.model.parity import TOLERANCES
from ecam.model.tensor_names import prepend_zero_logit
from ecam_export import REFERENCE_WEIGHTS
from ecam_export.engine.build import write_engine
from ecam_export.engine.profile import EngineProfile
from ecam_export.onnx import write
from ecam_export.onnx.runner import create_runner
from ecam_training.model import weights
from helpers.networks import FOUR_CLASS_CARD, create_random_network
from helpers.support import REPOSITORY_ROOT


@pytest.mark.slow
def test_fp32_export_matches_pytorch_at_every_height_and_width_modulo_32(model, frame):
    network, card = weights.load_model(REFERENCE_WEIGHTS)
    run_model = create_runner(read_onnx(model)[0])
    for height, width in itertools.product(range(32, 64), repeat=2):
        frames = frame[None, 100 : 100 + height, 200 : 200 + width].copy()
        actual = run_model(frames)
        expected = weights.compute_reference_output(network, card, frames)
        for name in ("logits", "direct_logits"):
            assert abs(card.score(prepend_zero_logit(actual[name])) - card.score(expected.logits)) <= 1e-4
        assert np.abs(actual["heatmap"] - expected.heatmap).max() <= TOLERANCES["fp32"].heatmap
        assert actual["maps"].mean() == pytest.approx(expected.logits[0, 1], abs=1e-3)


def test_export_has_dynamic_input_axes_at_opset_18(model):
    onnx_model, _ = read_onnx(model)
    input_dims = onnx_model.graph.input[0].type.tensor_type.shape.dim
    assert [dim.dim_param or dim.dim_value for dim in input_dims] == ["batch", "height", "width", 3]
    assert onnx_model.opset_import[0].version == 18


def test_reference_model_is_small_and_describes_its_training_data(model):
    assert "larynx" in read_onnx(model)[1].notes
    assert REFERENCE_WEIGHTS.stat().st_size < 8e6


def test_export_contains_no_local_paths(model):
    content = model.read_bytes()
    assert str(REPOSITORY_ROOT).encode() not in content
    assert b"site-packages" not in content


def test_direct_logits_need_no_upsampling(model):
    subgraph = extract_subgraph(read_onnx(model)[0], ("direct_logits",)).graph
    assert not {"ConvTranspose", "DepthToSpace"} & {node.op_type for node in subgraph.node}


@pytest.mark.slow
@pytest.mark.usefixtures("builder")
def test_four_class_resnet_exports_and_builds_with_all_options(run_cli, tmp_path):
    network = create_random_network(4, "resnet18")
    with torch.no_grad():
        network.fuse.weight.mul_(0.02)
        for head in network.scales:
            head.classify.weight.mul_(0.1)
    weights_path, onnx_path = tmp_path / "m.safetensors", tmp_path / "m.onnx"
    weights.save_model(network, FOUR_CLASS_CARD, weights_path)
    options = "--fp16", "--all-scales", "--size", "99x70", "--float-input"
    status, _, stderr = run_cli("export", weights_path, "--out", onnx_path, *options)
    assert (status, stderr) == (0, "")
    outputs = create_runner(onnx.load(onnx_path))(np.zeros((1, 3, 70, 99), np.float32))
    assert outputs["ecams"].shape == (1, 6, 4, 70, 99)
    with pytest.raises(ModelError, match="another host"):
        Classifier(onnx_path)
    assert write_engine(onnx_path, tmp_path / "m.engine", EngineProfile()).profile[0] == (1, 70, 99, 3)


def test_export_that_fails_verification_writes_nothing(model, tmp_path, monkeypatch):
    network, card = weights.load_model(REFERENCE_WEIGHTS)
    weights_path = tmp_path / "m.safetensors"
    weights.save_model(network, structs.replace(card, logit_shift=card.logit_shift + 0.01), weights_path)
    monkeypatch.setattr(write, "trace_module", lambda *_: onnx.load(model))  # the graph of a slightly different model
    with pytest.raises(ModelError, match="heatmap differs"):
        write.write_onnx(weights_path, tmp_path / "m.onnx")
    assert list(tmp_path.iterdir()) == [weights_path]
