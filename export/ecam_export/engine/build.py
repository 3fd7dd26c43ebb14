"""Building a TensorRT engine and its card from weights or an ONNX file."""

from pathlib import Path

import onnx
from msgspec import structs

from ecam.backends.cuda.engine_card import get_platform_name
from ecam.errors import EcamError
from ecam.file_io import atomic_write, compute_sha256, validate_output_paths
from ecam.graph.pipeline import build_screen_graph
from ecam.model.model_card import EngineInfo, ModelCard, get_engine_card_path
from ecam.model.onnx_io import extract_subgraph, read_onnx
from ecam.model.tensor_names import HEATMAP, LOGITS, MAPS
from ecam.optional_imports import require_extra
from ecam_export.engine.builder import build_plan, select_builder
from ecam_export.engine.inputs import get_max_screen_size, get_profile_input_specs, verify_profile_sizes
from ecam_export.engine.profile import EngineProfile
from ecam_export.onnx.precision import convert_to_fp16, validate_fp16_graph
from ecam_export.onnx.screen import FixedScreen
from ecam_export.onnx.signed_int8 import convert_to_signed_int8
from ecam_export.onnx.vectors import build_verified_screen_model, write_vectors


def write_engine(
    source_path: Path,
    output_path: Path,
    profile: EngineProfile,
    *,
    builder_name: str = "auto",
    screen: FixedScreen | None = None,
) -> EngineInfo:
    """Build an FP16 engine, or an INT8 engine for an INT8 model, and write it with its card.

    The engine contains the screen graph, unless the source was exported for another host and so keeps its own input.

    Args:
        source_path: Weights or an ONNX file.
        output_path: The `.engine` or `.plan` file to write. It holds only the serialized plan, so that NVIDIA's tools
            can load it. The card is written beside it, as are the test vectors of an engine with a fixed screen.
        profile: The input sizes that the engine must accept.
        builder_name: "tensorrt", "tensorrt_rtx" or "auto".
        screen: A fixed screen size and field of view. None for an engine that accepts any.

    Returns:
        The `engine` section of the card.

    Raises:
        EcamError: If `output_path`, `profile` or `screen` is invalid.
        ModelError: If the model cannot be loaded, fails at a size in the profile, or is rejected by the builder.
        BackendError: If the builder cannot run on this machine.
    """
    card_path = get_engine_card_path(output_path)
    validate_output_paths([output_path, card_path], [source_path])
    if output_path.suffix.lower() not in (".engine", ".plan"):
        raise EcamError(f"--out must end in .engine or .plan, which selects the backend, got {output_path}")
    builder = select_builder(builder_name)
    model, card = _load_reduced_precision_model(source_path)
    if screen:
        model, card = build_verified_screen_model(model, card, screen)
    elif not card.export.is_standalone:
        model = build_screen_graph(model, card)

    profile_shapes = profile.resolve_shapes(card)
    fp16_convolution_count = 0 if card.int8 else validate_fp16_graph(model)
    verify_profile_sizes(model, card, profile_shapes)
    input_shapes = [
        {name: spec.shape for name, spec in specs.items()} for specs in get_profile_input_specs(card, profile_shapes)
    ]
    plan = build_plan(convert_to_signed_int8(model) if card.int8 else model, input_shapes, builder)

    with atomic_write(card_path) as temporary_card_path, atomic_write(output_path) as temporary_plan_path:
        temporary_plan_path.write_bytes(plan)
        engine_info = EngineInfo(
            builder=builder.name,
            version=builder.version,
            rtx_only=builder.is_rtx,
            system=get_platform_name(),
            targets=builder.targets,
            profile=profile_shapes,
            fp16_convolutions=fp16_convolution_count,
            source_sha256=compute_sha256(source_path),
            sha256=compute_sha256(temporary_plan_path),
            gpu=builder.gpu_name,
            largest_screen=None if card.export.is_standalone else get_max_screen_size(profile_shapes),
        )
        temporary_card_path.write_text(structs.replace(card, engine=engine_info).to_json(), encoding="utf-8")
    if card.export.screen:
        write_vectors(model, card, output_path)
    return engine_info


def _load_reduced_precision_model(source_path: Path) -> tuple[onnx.ModelProto, ModelCard]:
    """Read an ONNX file or export weights, in FP16 unless the model was trained for INT8."""
    if source_path.suffix.lower() == ".onnx":
        model, card = read_onnx(source_path)
    else:
        with require_extra("train"):
            from ecam_export.onnx.write import ExportOptions, build_onnx
            from ecam_training.model.weights import load_model

        network, card = load_model(source_path)
        model, card, _ = build_onnx(network, card, ExportOptions(fp16=not card.int8))
    if card.export.size or card.export.float_input:
        model = extract_subgraph(model, (LOGITS, MAPS, HEATMAP))
    if card.precision == "fp32":
        return convert_to_fp16(model), structs.replace(card, export=structs.replace(card.export, precision="fp16"))
    return model, card
