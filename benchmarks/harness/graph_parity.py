"""Comparison of the screen graph with the CPU pipeline on the same network, both in ONNX Runtime on the CPU."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from ecam import Box, Field
from ecam.array_types import Pixels
from ecam.backends.base import BackendOptions, HeatmapMode
from ecam.backends.onnxruntime_cpu import OnnxRuntimeCpuBackend
from ecam.graph.inputs import GraphOutputs, PreprocessingInputs
from ecam.graph.pipeline import build_screen_graph
from ecam.imaging.field_detection.detector import detect_frame_field
from ecam.imaging.frame import Frame
from ecam.imaging.geometry import CropGeometry, get_crop_geometry
from ecam.imaging.synthetic import compose_screen
from ecam.model.model_card import ModelCard
from ecam.model.parity import ModelOutput, compute_max_error
from ecam.pipelines.base import InferenceRequest, PipelineOutput
from ecam.pipelines.cpu import CpuPipeline
from ecam.pipelines.gpu import GpuPipeline
from ecam.postprocessing.scoring import compute_frame_score
from ecam.rejection import Rejection
from ecam_export.onnx.precision import convert_to_fp16
from ecam_export.onnx.runner import create_runner
from ecam_export.onnx.signed_int8 import convert_to_signed_int8
from ecam_training.data.degradations import apply_blur
from harness.parity_stats import ParityStats

_DEGRADATION_INTERVAL_FRAMES = 10
_SCREEN_BOX = Box(0, 0, 1920, 1080)
_RELATIVE_DISTANCE_TOLERANCES = {"fp32": 1e-4, "fp16": 0.01, "int8": 0.02}


class CpuGraphBackend:
    """A `GraphBackend` that runs on the CPU.

    Args:
        model: The result of `build_screen_graph`.
        card: Its card.
        precision: The graph's precision.

    Attributes:
        card: As passed.
        precision: As passed.
        max_batch_size: Always 1.
    """

    max_batch_size = 1

    def __init__(self, model: onnx.ModelProto, card: ModelCard, precision: str) -> None:
        self.card = card
        self.precision = precision
        self._run_model = create_runner(model)

    def run(
        self, frames: Sequence[Frame], inputs: PreprocessingInputs, heatmap: HeatmapMode, *, is_warmup: bool = False
    ) -> GraphOutputs:
        """Run the graph on `frames` and `inputs`, and return every output. `heatmap` and `is_warmup` are ignored."""
        return GraphOutputs(**self._run_model(np.stack([frame.pixels_3d for frame in frames]), **inputs._asdict()))

    def close(self) -> None:
        """Release the loaded model."""
        del self._run_model


@dataclass
class _PipelineComparison:
    """The differences between the two pipelines, for one kind of screen in one precision."""

    assessed_stats: ParityStats = field(default_factory=ParityStats)
    matching_rejection_count: int = 0
    mismatched_rejection_count: int = 0
    max_relative_distance_error: float = 0.0

    def is_within_tolerance(self, precision: str) -> bool:
        return (
            self.max_relative_distance_error <= _RELATIVE_DISTANCE_TOLERANCES[precision]
            and not self.mismatched_rejection_count
            and self.assessed_stats.is_within_tolerance(precision)
        )

    def add_frame(
        self,
        card: ModelCard,
        geometry: CropGeometry,
        actual: PipelineOutput | Rejection,
        expected: PipelineOutput | Rejection,
    ) -> None:
        if isinstance(actual, Rejection) or isinstance(expected, Rejection):
            if type(actual) is type(expected) and actual == expected:
                self.matching_rejection_count += 1
            else:
                self.mismatched_rejection_count += 1
            return
        assert actual.heatmap is not None
        assert expected.heatmap is not None
        self.assessed_stats.add_frame(
            card,
            ModelOutput(actual.logits, actual.heatmap),
            ModelOutput(expected.logits, expected.heatmap),
            compute_frame_score(card, actual.logits, actual.samples, geometry).score,
            compute_frame_score(card, expected.logits, expected.samples, geometry).score,
        )
        if expected.distance and actual.distance is not None:
            error = compute_max_error(np.array(actual.distance / expected.distance), np.ones(()))
            self.max_relative_distance_error = max(self.max_relative_distance_error, error)


def compare_pipelines(network: onnx.ModelProto, card: ModelCard, frames: Iterable[Pixels]) -> list[dict[str, Any]]:
    """Run frames through both pipelines, each alone and inside a 1080p octagon and circle.

    Args:
        network: The network's graph, in FP32 or INT8.
        card: Its card.
        frames: RGB images without a border. Every tenth is also tested in degraded versions.

    Returns:
        One table row for each kind of screen and each precision, with the result in `passed`.
    """
    comparisons: dict[tuple[str, str], _PipelineComparison] = {}
    with ExitStack() as stack:
        network_backend = OnnxRuntimeCpuBackend(network, card, BackendOptions(None, "auto", None))
        cpu_pipeline = stack.enter_context(closing(CpuPipeline(network_backend, check_quality=True)))
        graph_pipelines = {}
        for precision, model in _convert_to_tested_precisions(network, card).items():
            graph_backend = CpuGraphBackend(build_screen_graph(model, card), card, precision)
            graph_pipelines[precision] = stack.enter_context(closing(GpuPipeline(graph_backend, check_quality=True)))

        for pixels in _insert_degraded_copies(frames):
            for screen_name, screen in _compose_test_screens(pixels).items():
                frame = Frame(screen)
                field_of_view = detect_frame_field(frame) or Field.rectangle(0, 0, *frame.size)
                geometry = get_crop_geometry(field_of_view, frame.size, card.working_height)
                requests = [InferenceRequest(frame, geometry)]
                (expected,) = cpu_pipeline.run(requests, heatmap=True)
                for precision, pipeline in graph_pipelines.items():
                    (actual,) = pipeline.run(requests, heatmap=True)
                    comparison = comparisons.setdefault((screen_name, precision), _PipelineComparison())
                    comparison.add_frame(card, geometry, actual, expected)
    return [
        {
            "screen": screen_name,
            "precision": precision,
            "matching_rejections": comparison.matching_rejection_count,
            "mismatched_rejections": comparison.mismatched_rejection_count,
            **comparison.assessed_stats.to_columns(),
            "distance": comparison.max_relative_distance_error,
            "passed": comparison.is_within_tolerance(precision),
        }
        for (screen_name, precision), comparison in comparisons.items()
    ]


def _convert_to_tested_precisions(network: onnx.ModelProto, card: ModelCard) -> dict[str, onnx.ModelProto]:
    """Return the graph that an engine is built from, and for a floating-point model also the FP32 graph."""
    if card.int8:
        return {"int8": convert_to_signed_int8(network)}
    return {"fp32": network, "fp16": convert_to_fp16(network)}


def _insert_degraded_copies(frames: Iterable[Pixels]) -> Iterator[Pixels]:
    """Yield the frames, and copies of some degraded to near the quality limits, to compare rejections too."""
    for index, frame in enumerate(frames):
        yield frame
        if index % _DEGRADATION_INTERVAL_FRAMES == 0:
            yield frame // 4
            yield (frame * 3.5).clip(0, 255).astype(np.uint8)
            yield apply_blur(frame, 4)
            yield np.random.default_rng(index).integers(0, 256, frame.shape, np.uint8)


def _compose_test_screens(frame: Pixels) -> dict[str, Pixels]:
    circle_mask = Field.round(800, 0, 1080, 1080).render_mask(_SCREEN_BOX, _SCREEN_BOX.width, _SCREEN_BOX.height)
    return {
        "no border": frame,
        "1080p octagon": compose_screen(frame, corner=0.2),
        "1080p circle": compose_screen(frame) * circle_mask[..., None],
    }
