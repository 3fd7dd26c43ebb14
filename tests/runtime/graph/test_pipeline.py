"""The screen graph, in ONNX and in PyTorch, gives the results of the NumPy pipeline."""

import functools

import numpy as np
import onnx
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from msgspec import structs

from ecam import Field, FrameError, Yuv
from ecam.backends.onnxruntime_cpu import ort
from ecam.graph.inputs import GraphShapes, PreprocessingInputs, build_preprocessing_inputs, compute_max_shapes
from ecam.graph.pipeline import PREPROCESSED_TENSOR, build_screen_graph, run_screen_pipeline
from ecam.imaging.frame import Frame
from ecam.imaging.geometry import get_crop_geometry
from ecam.imaging.pixel_formats import PixelLayout, get_buffer_shape
from ecam.imaging.preprocessing import PreprocessedFrame, preprocess_frame
from ecam.imaging.quality import QualityMetrics, get_rejection_reason, measure_frame_quality
from ecam.model.model_card import ModelCard
from ecam.model.onnx_io import read_onnx
from ecam_export.onnx.precision import convert_to_fp16
from ecam_export.onnx.runner import create_runner
from helpers.support import import_with_torch

RGB_ORDERS = "rgb", "bgr", "bgrx"
YUV_ORDERS = "nv12", "uyvy", Yuv("yuy2", "bt709", full_range=True)
CARD = ModelCard(("a", "b"), ("b",), "ecam", "resnet18", None)
# This network's only logit map is the green channel, so the expected result of pooling is known.
GREEN_CHANNEL_NETWORK = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["" : 18]>
    g (uint8[n, h, w, 3] frames) => (float[n, 1, h, w] maps, float[n, h, w] heatmap)
    <int64 one = {1}, int64[1] axis = {1}>
    { pixels = Cast<to = 1>(frames)  heatmap = Gather<axis = 3>(pixels, one)  maps = Unsqueeze(heatmap, axis) }""")


@functools.cache
def get_onnx_runner(working_height):
    """Return a function that runs the screen graph, and also returns its preprocessed pixels."""
    card = structs.replace(CARD, working_height=working_height)
    model = build_screen_graph(onnx.shape_inference.infer_shapes(GREEN_CHANNEL_NETWORK), card)
    model.graph.output.append(onnx.helper.make_tensor_value_info(PREPROCESSED_TENSOR, onnx.TensorProto.FLOAT, None))
    return create_runner(model)


def run_in_torch(frames, **inputs):
    torch, intermediates = import_with_torch("torch"), {}

    def run_network(pixels, _output_names):
        intermediates[PREPROCESSED_TENSOR] = pixels
        return pixels[:, None, :, :, 1], pixels[..., 1]

    input_tensors = PreprocessingInputs(*map(torch.tensor, inputs.values()))
    outputs = run_screen_pipeline(torch.tensor(frames), input_tensors, run_network, CARD, None, torch)
    return {name: tensor.numpy() for name, tensor in (outputs._asdict() | intermediates).items()}


@st.composite
def draw_frame_and_field(draw):
    """Draw a random frame, a field of view in it, and a working height."""
    width, height = draw(st.integers(24, 700)), draw(st.integers(24, 700))
    if (order := draw(st.sampled_from(RGB_ORDERS + YUV_ORDERS))) in YUV_ORDERS:
        width, height = width // 2 * 2, height // 2 * 2
    box = [draw(st.integers(-10, side_length // 3)) for side_length in (width, height)]
    box += [draw(st.integers(side_length * 2 // 3, side_length)) for side_length in (width, height)]
    field = draw(st.sampled_from([Field.rectangle, Field.round, Field.octagon]))(*box)
    field = field.exclude_boxes(draw(st.sampled_from([[], [(width // 2, height // 2, 9, 9)]])))
    working_height = draw(st.sampled_from([None, 20, 100, 308]))
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    mean, std = draw(st.sampled_from([10, 128, 245])), draw(st.sampled_from([0, 1, 8, 200]))
    pixels = rng.normal(mean, std, get_buffer_shape(order, width, height)).clip(0, 255).astype(np.uint8)
    return Frame(pixels, order), field, working_height


@pytest.mark.slow
@given(draw_frame_and_field())
def test_graph_matches_numpy_preprocessing_metrics_and_pooling(case):
    frame, field, working_height = case
    try:
        geometry = get_crop_geometry(field, frame.size, working_height)
    except FrameError:
        assume(condition=False)
    inputs = build_preprocessing_inputs(geometry, frame.layout, frame.size[0])
    specs = GraphShapes.from_inputs((1, *frame.pixels_3d.shape), inputs).get_input_specs()
    assert [(array.shape, array.dtype) for array in inputs] == [tuple(specs[name]) for name in inputs._fields]

    expected = preprocess_frame(frame, geometry)
    for run_graph in (get_onnx_runner(working_height), run_in_torch):
        outputs = run_graph(frame.pixels_3d[None], **inputs._asdict())
        actual_pixels = outputs[PREPROCESSED_TENSOR][0]
        if frame.layout.yuv:
            # Color conversion may round a few bytes differently, so later steps are checked on the graph's pixels.
            errors = np.abs(actual_pixels - expected.pixels)[geometry.mask]
            assert errors.max() <= 1
            assert errors.mean() < 0.002
            expected = PreprocessedFrame(actual_pixels.astype(np.uint8), geometry)
        assert np.array_equal(actual_pixels, expected.pixels)

        actual_metrics, expected_metrics = outputs["measurements"][0], measure_frame_quality(expected)
        assert actual_metrics == pytest.approx(np.array(expected_metrics), rel=1e-6)
        assert get_rejection_reason(QualityMetrics(*actual_metrics)) == get_rejection_reason(expected_metrics)

        green = expected.pixels[..., 1]
        assert outputs["logits"][0, 0] == pytest.approx(green[geometry.mask].mean(), rel=1e-5)
        assert np.array_equal(outputs["samples"][0, 0], green[8::16, 8::16])
        assert np.array_equal(outputs["heatmap"][0], green * geometry.mask)


@given(st.integers(16, 4096), st.integers(16, 2160))
def test_max_shapes_cover_the_kernels_of_every_field_in_a_4k_screen(width, height):
    assume(224 <= width * 308 / height <= 696)
    geometry = get_crop_geometry(Field.rectangle(0, 0, width, height), (4096, 2160), 308)
    inputs = build_preprocessing_inputs(geometry, PixelLayout("nv12", 2160), 4096)
    max_shapes = compute_max_shapes((4096, 2160), (224, 308), (696, 308), 1)
    assert len(inputs.rows) <= max_shapes.row_taps
    assert len(inputs.columns) <= max_shapes.column_taps


def test_fp16_conversion_affects_only_the_network(model):
    fp16_model = convert_to_fp16(build_screen_graph(*read_onnx(model)))
    fp16_names = [
        tensor.name
        for tensor in fp16_model.graph.value_info
        if tensor.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16
    ]
    assert fp16_names
    assert all(name.startswith(("network/", PREPROCESSED_TENSOR + ".")) for name in fp16_names)


def test_graph_with_fixed_axes_has_no_shape_nodes(model, tmp_path):
    """ONNX Runtime would run a Shape node on the CPU, which prevents CUDA graph capture."""
    session_options = ort.SessionOptions()
    session_options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    session_options.optimized_model_filepath = str(tmp_path / "fixed.onnx")
    screen_model = build_screen_graph(*read_onnx(model))
    specs = GraphShapes((1, 1080, 1920, 3), (385, 308), 3, 3).get_input_specs()
    for tensor in screen_model.graph.input:
        for dim, length in zip(tensor.type.tensor_type.shape.dim, specs[tensor.name].shape, strict=True):
            if dim.dim_param:
                session_options.add_free_dimension_override_by_name(dim.dim_param, length)
    ort.InferenceSession(screen_model.SerializeToString(), session_options, ["CPUExecutionProvider"])
    assert "Shape" not in {node.op_type for node in onnx.load(tmp_path / "fixed.onnx").graph.node}
