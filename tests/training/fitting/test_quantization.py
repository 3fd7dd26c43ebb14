"""A model that is trained with `--int8`, from its stored weights to its TensorRT engine."""

import math

import numpy as np
import onnx
import pytest
import torch

from ecam import BackendError, Classifier, EcamError
from ecam.imaging.synthetic import vessel_frame, write_synthetic_dataset
from ecam.model.onnx_io import read_onnx
from ecam.model.parity import TOLERANCES, ModelOutput, compare_outputs
from ecam.model.tensor_names import prepend_zero_logit
from ecam_export import build_engine, export
from ecam_export.onnx.runner import create_runner
from ecam_export.onnx.signed_int8 import convert_to_signed_int8
from ecam_training import train
from ecam_training.fitting.quantization import quantize_network
from ecam_training.model import int8, weights

INT8_TOLERANCE = TOLERANCES["int8"]


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    return write_synthetic_dataset(tmp_path_factory.mktemp("int8"), 6, 1)


@pytest.fixture(scope="module")
def int8_run(manifest, weights_path):
    return train(manifest, manifest.with_name("run"), init=weights_path, steps=2, int8=True)


@pytest.fixture(scope="module")
def int8_onnx_path(int8_run, manifest):
    return export(int8_run, manifest.with_name("model.onnx")).path


def open_classifier(path, **options):
    return Classifier(path, device="cpu", distance_limit=math.inf, **options)


def test_quantization_changes_reference_model_scores_only_slightly(weights_path):
    network, card = weights.load_model(weights_path)
    frames = np.stack([vessel_frame(seed, 320, lesion=seed % 2 == 1)[0] for seed in range(8)])
    calibration_frames, test_frames = frames[:6], frames[6:]
    float_output = weights.compute_reference_output(network, card, test_frames)
    quantize_network(network, calibration_frames)
    int8_output = weights.compute_reference_output(network, card, test_frames)
    assert 0 < np.abs(card.score(int8_output.logits) - card.score(float_output.logits)).max() < 0.05


@pytest.mark.slow
def test_stored_weights_quantize_exactly_and_cannot_overflow_16_bits(int8_run):
    network, card = weights.load_model(int8_run.path)
    quantization_map = int8.read_quantization_map(network.state_dict())
    conv_count = sum(isinstance(module, torch.nn.Conv2d) for module in network.modules())
    assert card.int8
    assert len(quantization_map) == conv_count - 1  # the fusion stays in FP32
    for name, parameters in quantization_map.items():
        weight = network.get_submodule(name).weight.detach()
        integer_weight, output_scales = parameters.quantize_weights(weight)
        assert (weight * parameters.get_weight_scales(weight) / output_scales - integer_weight).abs().max() < 1e-3, name
        assert 2 * integer_weight.abs().max() * 255 < 2**15


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["openvino", "onnxruntime", "torch"])
def test_backend_matches_the_quantized_network(int8_run, int8_onnx_path, frame, backend):
    network, card = weights.load_model(int8_run.path)
    expected = weights.compute_reference_output(network, card, frame[None])
    with open_classifier(int8_run.path if backend == "torch" else int8_onnx_path, backend=backend) as classifier:
        prediction = classifier.predict(frame)
    assert classifier.backend == f"{backend} cpu int8"
    expected_score = card.score(expected.logits[0])
    assert card.score(np.array(prediction.logits)) == pytest.approx(expected_score, abs=INT8_TOLERANCE.score)
    assert np.abs(prediction.heatmap - expected.heatmap[0]).max() < INT8_TOLERANCE.heatmap


@pytest.mark.slow
def test_openvino_dynamic_shape_model_matches_static_shape_model(int8_onnx_path, frame, monkeypatch):
    with open_classifier(int8_onnx_path, backend="openvino") as classifier:
        expected = classifier.predict(frame)
    monkeypatch.setattr("ecam.backends.openvino_cpu._MAX_FIXED_SHAPE_COUNT", 0)
    with open_classifier(int8_onnx_path, backend="openvino") as classifier:
        assert np.abs(classifier.predict(frame).heatmap - expected.heatmap).max() < INT8_TOLERANCE.heatmap


@pytest.mark.slow
def test_openvino_runs_backbone_convolutions_in_uint8(int8_onnx_path):
    from ecam.backends.openvino_cpu import ov

    compiled_model = ov.Core().compile_model(int8_onnx_path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    layers = [operation.get_rt_info() for operation in compiled_model.get_runtime_model().get_ops()]
    precisions = [
        layer["runtimePrecision"].astype(str) for layer in layers if layer["layerType"].astype(str) == "Convolution"
    ]
    assert precisions.count("u8") >= 50


@pytest.mark.slow
def test_signed_conversion_for_tensorrt_has_symmetric_quantizers_and_the_same_outputs(int8_onnx_path, frame):
    unsigned_model, card = read_onnx(int8_onnx_path)
    signed_model = convert_to_signed_int8(unsigned_model)
    quantizer_types = "QuantizeLinear", "DequantizeLinear"
    zero_point_names = {node.input[2] for node in signed_model.graph.node if node.op_type in quantizer_types}
    zero_points = [
        onnx.numpy_helper.to_array(initializer)
        for initializer in signed_model.graph.initializer
        if initializer.name in zero_point_names
    ]
    assert zero_points
    assert all(zero_point.dtype == np.int8 and not zero_point.any() for zero_point in zero_points)

    actual, expected = (create_runner(model)(frame[None]) for model in (signed_model, unsigned_model))
    outputs = (ModelOutput(prepend_zero_logit(output["logits"]), output["heatmap"]) for output in (actual, expected))
    assert not compare_outputs(card, *outputs).find_exceeded_tolerances("int8")
    np.testing.assert_allclose(actual["texture"], expected["texture"], atol=0.01 * expected["texture"].max())


@pytest.mark.slow
@pytest.mark.usefixtures("builder")
def test_engine_of_an_int8_model_has_int8_precision(int8_onnx_path, tmp_path):
    assert build_engine(int8_onnx_path, tmp_path / "model.engine").card.precision == "int8"


@pytest.mark.slow
def test_precision_that_differs_from_the_trained_one_is_rejected(int8_run, int8_onnx_path, model, tmp_path):
    for path, precision in ((int8_onnx_path, "fp32"), (model, "int8")):
        with pytest.raises(BackendError, match="--int8"):
            open_classifier(path, precision=precision)
    with pytest.raises(EcamError, match=r"INT8 model.*--fp16"):
        export(int8_run, tmp_path / "fp16.onnx", fp16=True)


@pytest.mark.slow
def test_fine_tuning_an_int8_model_gives_a_float_model_without_the_int8_option(int8_run, manifest, tmp_path):
    fine_tuned = train(manifest, tmp_path / "fine-tuned", init=int8_run.path, steps=0)
    assert not fine_tuned.card.int8
    assert not int8.read_quantization_map(weights.read_tensors(fine_tuned.path)[0])
    with pytest.raises(EcamError, match="differs in int8"):
        train(manifest, tmp_path / "fine-tuned", init=int8_run.path, steps=0, int8=True)
