"""The shapes of an engine's inputs across its optimization profile, and a check that the graph runs at them."""

import numpy as np
import onnx

from ecam import limits
from ecam.array_types import Size
from ecam.errors import ModelError, summarize_error
from ecam.graph.inputs import GraphShapes, TensorSpec, compute_max_shapes
from ecam.imaging.resize import create_resample_kernel
from ecam.model.model_card import BatchShape, ModelCard
from ecam.model.tensor_names import FRAMES, HEATMAP
from ecam_export.engine.profile import ProfileShapes
from ecam_export.onnx.runner import create_runner

InputSpecs = dict[str, TensorSpec]
"""Maps each input's name to its shape and type."""
_OPT_SCREEN_SIZE = 1920, 1080
_MAX_NETWORK_STRIDE = 32  # pixels


def get_max_screen_size(profile_shapes: ProfileShapes) -> Size:
    """Return the largest screen size that an engine accepts: 4K, or the maximum of `profile_shapes` if larger."""
    screen_width, screen_height = limits.MAX_SCREEN_SIZE
    _, max_height, max_width, _ = profile_shapes[-1]
    return max(screen_width, max_width), max(screen_height, max_height)


def get_profile_input_specs(card: ModelCard, profile_shapes: ProfileShapes) -> list[InputSpecs]:
    """Derive the shapes of an engine's inputs from those of the network's input.

    Args:
        card: The card of the graph to build.
        profile_shapes: The result of `EngineProfile.resolve_shapes`.

    Returns:
        The inputs at the profile's min, opt and max points.
    """
    if card.export.is_standalone:
        return [_get_input_specs(card, shape) for shape in profile_shapes]
    min_size, opt_size, max_size = ((width, height) for _, height, width, _ in profile_shapes)
    max_batch_size = profile_shapes[-1][0]
    max_shapes = compute_max_shapes(
        get_max_screen_size(profile_shapes), min_size, max_size, max_batch_size, scaled=bool(card.working_height)
    )
    screen_width, screen_height = _OPT_SCREEN_SIZE
    opt_kernel = create_resample_kernel(screen_height, opt_size[1])
    opt_tap_count = min(len(opt_kernel.indices), max_shapes.row_taps, max_shapes.column_taps)
    return [
        GraphShapes((1, limits.MIN_SIDE_LENGTH, limits.MIN_SIDE_LENGTH, 1), min_size, 1, 1).get_input_specs(),
        GraphShapes((1, screen_height, screen_width, 3), opt_size, opt_tap_count, opt_tap_count).get_input_specs(),
        max_shapes.get_input_specs(),
    ]


def verify_profile_sizes(model: onnx.ModelProto, card: ModelCard, profile_shapes: ProfileShapes) -> None:
    """Run a graph on the CPU at both ends of a profile, and at each remainder modulo 32.

    TensorRT does not check the sizes inside a profile. The rounding of the feature map sizes repeats every 32 pixels,
    so these sizes represent the rest.

    Args:
        model: The graph to build.
        card: Its card.
        profile_shapes: The result of `EngineProfile.resolve_shapes`.

    Raises:
        ModelError: If the graph fails at one of the sizes, or its heatmap has the wrong shape.
    """
    run_model = create_runner(model)
    (_, min_height, min_width, _), _, max_shape = profile_shapes
    _, max_height, max_width, _ = max_shape
    remainder_shapes = {
        (1, min(min_height + offset, max_height), min(min_width + offset, max_width), 3)
        for offset in range(_MAX_NETWORK_STRIDE)
    }
    for shape in sorted(remainder_shapes | {max_shape}):
        try:
            inputs = {name: np.zeros(*spec) for name, spec in _get_input_specs(card, shape).items()}
            heatmap_shape = run_model(**inputs)[HEATMAP].shape
            if heatmap_shape != shape[:3]:
                raise ValueError(f"the heatmap's shape must be {shape[:3]}, got {heatmap_shape}")
        except Exception as error:  # ONNX Runtime's exceptions have no common base class
            raise ModelError(
                f"the graph fails at {shape[2]}x{shape[1]}, which is inside the profile: {summarize_error(error)}"
            ) from error


def _get_input_specs(card: ModelCard, network_shape: BatchShape) -> InputSpecs:
    """Return the smallest graph inputs for which the network receives a batch of `network_shape`."""
    batch_size, height, width, _ = network_shape
    if card.export.screen:
        screen_width, screen_height = card.export.screen.size
        return {FRAMES: TensorSpec((1, screen_height, screen_width, 3), np.uint8)}
    if card.export.float_input:
        return {FRAMES: TensorSpec((batch_size, 3, height, width), np.float32)}
    if card.export.size:
        return {FRAMES: TensorSpec(network_shape, np.uint8)}
    return GraphShapes(network_shape, (width, height), 1, 1).get_input_specs()
