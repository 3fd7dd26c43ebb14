"""The steps of the screen graph, and their conversion to an ONNX model.

`run_screen_pipeline` defines the steps once, for any array library. The PyTorch backend calls it with real tensors.
`trace_pipeline` calls it with symbolic tensors, which records the steps as ONNX nodes, and `build_screen_graph` wraps
that trace in the model that ONNX Runtime and TensorRT run.
"""

from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType

import numpy as np
import onnx

from ecam.array_types import ArrayT
from ecam.graph import ops
from ecam.graph.builder import Dims, GraphBuilder, SymbolicTensor
from ecam.graph.inputs import GraphOutputs, GraphShapes, PreprocessingInputs
from ecam.imaging.masked_mean import ColorSampleGrid, MaskedMean
from ecam.imaging.pixel_formats import apply_color_matrix
from ecam.imaging.quality import compute_quality_metrics
from ecam.limits import MIN_SIDE_LENGTH
from ecam.model.model_card import ModelCard
from ecam.model.onnx_io import extract_subgraph
from ecam.model.tensor_names import FRAMES, HEATMAP, MAPS, TEXTURE
from ecam.postprocessing.out_of_distribution import FeatureStatistics, compute_ood_distance, pool_texture_features
from ecam.postprocessing.scoring import compute_top_class_heatmap, subsample_maps

PREPROCESSED_TENSOR = "prepared"
"""The name of the tensor that enters the network. All nodes before it must stay in FP32."""
NETWORK_PREFIX = "network/"
"""The prefix of the names of the network's tensors in the screen graph."""

NetworkFunction = Callable[[ArrayT, tuple[str, ...]], Sequence[ArrayT]]
"""Takes preprocessed float32 pixels of shape (N, h, w, 3) and output names, and returns those outputs in order."""


def run_screen_pipeline(
    frames: ArrayT,
    inputs: PreprocessingInputs[ArrayT],
    network: NetworkFunction[ArrayT],
    card: ModelCard,
    feature_statistics: FeatureStatistics | None,
    xp: ModuleType,
) -> GraphOutputs[ArrayT]:
    """Preprocess a batch of screens, measure their quality, run the network, and pool its outputs over the tissue.

    Args:
        frames: Shape (N, rows, columns, depth): the screens' bytes, in any supported pixel format.
        inputs: The resize kernels and masks of the field of view that all the frames have.
        network: The network.
        card: Its model card.
        feature_statistics: The card's out-of-distribution statistics, as arrays that `xp` can compute with. None gives
            a distance of 0.
        xp: `torch` or `ecam.graph.ops`.

    Returns:
        The outputs, as arrays of `xp`.
    """
    height, width = inputs.tissue.shape
    grid = ColorSampleGrid(inputs.tissue, xp)
    pixels = _crop_and_resize(frames, inputs, xp)
    pixels = xp.where(inputs.tissue[:, :, None], pixels, grid.compute_fill_color(pixels)[:, None, None])
    metrics = compute_quality_metrics(pixels, (width, height), grid, MaskedMean(inputs.inner, xp), inputs.probes, xp)
    if feature_statistics is None:
        maps, heatmap = network(pixels, (MAPS, HEATMAP))
        distances = xp.zeros_like(metrics.bright_fraction)
    else:
        maps, heatmap, texture = network(pixels, (MAPS, HEATMAP, TEXTURE))
        distances = compute_ood_distance(pool_texture_features(texture, inputs.halves, xp), feature_statistics, xp)
    logits = MaskedMean(inputs.tissue, xp)(maps)
    if not card.has_negative_class:  # the network selects its heatmap's class from the whole frame, not the tissue
        heatmap = compute_top_class_heatmap(maps, logits, card.calibration, xp)
    return GraphOutputs(
        logits=logits,
        measurements=xp.stack(list(metrics), axis=1),
        distance=distances,
        samples=subsample_maps(maps),
        heatmap=heatmap * inputs.tissue,
    )


def _crop_and_resize(frames: ArrayT, inputs: PreprocessingInputs[ArrayT], xp: ModuleType) -> ArrayT:
    """Compute the RGB values of `Frame.crop_and_resize` in float32. FP16 represents integers only up to 2,048."""
    row_sums = (frames[:, inputs.rows] * inputs.row_weights[:, :, None, None, None]).sum(axis=1)
    row_sums = row_sums.reshape(frames.shape[0], inputs.tissue.shape[0], -1)
    sums = (row_sums[:, :, inputs.columns] * inputs.column_weights[:, :, None]).sum(axis=2)
    means = sums / (inputs.row_weights[:, 0].sum() * inputs.column_weights[:, 0].sum())
    channels = [means[:, :, :, channel : channel + 1] for channel in range(3)]
    pixels: ArrayT = xp.floor(apply_color_matrix(channels, inputs.to_rgb.T, xp))
    return pixels


def trace_pipeline(
    frames: SymbolicTensor, inputs: PreprocessingInputs[SymbolicTensor], network: onnx.ModelProto, card: ModelCard
) -> GraphOutputs[SymbolicTensor]:
    """Append the steps of `run_screen_pipeline` to the graph that `frames` belongs to.

    Args:
        frames: Shape (N, rows, columns, depth): the screens, from `GraphBuilder.add_input`.
        inputs: Inputs or constants of the same graph.
        network: The exported network, whose nodes are copied into the graph.
        card: Its model card.

    Returns:
        The resulting tensors. The caller declares those that it needs as outputs of the graph.
    """
    feature_statistics = FeatureStatistics.from_card(card)
    return run_screen_pipeline(frames, inputs, partial(_inline_network, network), card, feature_statistics, ops)


def _inline_network(
    network: onnx.ModelProto, pixels: SymbolicTensor, output_names: tuple[str, ...]
) -> list[SymbolicTensor]:
    """Copy the nodes of `network` that compute `output_names` into the graph of `pixels`."""
    graph = pixels.graph
    preprocessed = graph.add_node("Identity", [pixels], name=PREPROCESSED_TENSOR)
    # The network declares a uint8 input, but starts with a Cast, so it also accepts the same integers in float32.
    graph.add_node("Identity", [preprocessed], name=NETWORK_PREFIX + FRAMES)
    subgraph = onnx.compose.add_prefix_graph(extract_subgraph(network, output_names).graph, NETWORK_PREFIX)
    graph.proto.node.extend(subgraph.node)
    graph.proto.initializer.extend(subgraph.initializer)
    return [SymbolicTensor(graph, NETWORK_PREFIX + name, np.float32) for name in output_names]


def finalize_model(graph: GraphBuilder, network: onnx.ModelProto) -> onnx.ModelProto:
    """Return `graph` as a model with the opset and IR version of `network`, after strict type and shape inference."""
    model = onnx.helper.make_model(graph.proto, opset_imports=network.opset_import, ir_version=network.ir_version)
    return onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)


def build_screen_graph(network: onnx.ModelProto, card: ModelCard) -> onnx.ModelProto:
    """Build the screen graph with dynamic axes, so that it accepts any screen size, pixel format and field of view.

    Args:
        network: The exported network.
        card: Its model card.

    Returns:
        A model whose inputs are `frames` and the `PreprocessingInputs`, and whose outputs are the `GraphOutputs`.
    """
    dynamic_dims = _get_dynamic_dims(card)
    # Only the dtypes and the static axes are taken from these shapes, so any valid size would do.
    shapes = GraphShapes((1, MIN_SIDE_LENGTH, MIN_SIDE_LENGTH, 3), (MIN_SIDE_LENGTH, MIN_SIDE_LENGTH), 1, 1)
    graph = GraphBuilder()
    frames, *inputs = (
        graph.add_input(name, dynamic_dims.get(name, spec.shape), spec.dtype)
        for name, spec in shapes.get_input_specs().items()
    )
    outputs = trace_pipeline(frames, PreprocessingInputs(*inputs), network, card)
    for name, spec in shapes.get_output_specs(len(card.classes)).items():
        graph.add_output(name, getattr(outputs, name), dynamic_dims.get(name, ("batch", *spec.shape[1:])))
    return finalize_model(graph, network)


def _get_dynamic_dims(card: ModelCard) -> dict[str, Dims]:
    """Return the shapes of the inputs and outputs that have a dynamic axis other than the batch axis."""
    height = card.working_height or "height"
    row_kernel_dims: Dims = ("row_taps", height)
    column_kernel_dims: Dims = ("column_taps", "width")
    return {
        FRAMES: ("batch", "screen_height", "screen_width", "depth"),
        "rows": (*row_kernel_dims, "planes"),
        "row_weights": row_kernel_dims,
        "columns": (*column_kernel_dims, 3),
        "column_weights": column_kernel_dims,
        "tissue": (height, "width"),
        "inner": ("inner_height", "inner_width"),
        "samples": ("batch", len(card.classes) - 1, "sample_rows", "sample_columns"),
        HEATMAP: ("batch", height, "width"),
    }
