"""The configuration and error handling of real TensorRT builds."""

import onnx
import pytest

from ecam import EcamError
from ecam.optional_imports import import_optional
from ecam_export.engine import builder as builder_module
from ecam_export.engine.build import write_engine
from ecam_export.engine.builder import build_plan
from ecam_export.engine.profile import EngineProfile


def test_graph_that_is_invalid_at_the_min_size_does_not_build(builder):
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["" : 18]>
        g (float16[1, h, w, 3] frames) => (float16[1, 12288] out) <int64[2] shape = {1, 12288}>
        { out = Reshape(frames, shape) }""")
    input_shapes = [{"frames": (1, side_length, side_length, 3)} for side_length in (32, 64, 64)]
    with pytest.raises(EcamError, match="profile"):
        build_plan(model, input_shapes, builder)


@pytest.mark.slow
def test_rtx_build_requires_user_allocation_for_cuda_graph_capture(builder, model, tmp_path, monkeypatch):
    if not builder.is_rtx:
        pytest.skip("only TensorRT-RTX has the flag")
    flag = import_optional("tensorrt_rtx", "rtx").BuilderFlag.REQUIRE_USER_ALLOCATION
    flag_values, require_user_allocation = [], builder_module._require_user_allocation

    def set_and_record_flag(trt_builder, network, config):
        require_user_allocation(trt_builder, network, config)
        flag_values.append(config.get_flag(flag))

    monkeypatch.setattr(builder_module, "_require_user_allocation", set_and_record_flag)
    write_engine(model, tmp_path / "m.engine", EngineProfile())
    assert flag_values == [True]
