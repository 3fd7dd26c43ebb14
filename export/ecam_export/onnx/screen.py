"""The screen graph with a fixed screen size and field of view, for hosts that run it without ecam.

The graph takes a raw screen, and outputs the frame's score, heatmap and rejection reason.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx
from msgspec import structs

from ecam import limits
from ecam.array_types import Size
from ecam.errors import EcamError
from ecam.graph import ops
from ecam.graph.builder import GraphBuilder, SymbolicTensor
from ecam.graph.inputs import GraphOutputs, PreprocessingInputs, build_preprocessing_inputs
from ecam.graph.pipeline import finalize_model, trace_pipeline
from ecam.imaging.geometry import CropGeometry, Field, get_crop_geometry
from ecam.imaging.pixel_formats import PixelLayout, validate_pixel_count
from ecam.imaging.quality import QualityMetrics, evaluate_quality_rules
from ecam.model.model_card import CARD_METADATA_KEY, ModelCard, ScreenInfo
from ecam.model.tensor_names import FRAMES, HEATMAP, prepend_zero_logit
from ecam.postprocessing.out_of_distribution import is_out_of_distribution
from ecam.postprocessing.scoring import pool_logit_maps
from ecam.rejection import UNFAMILIAR

SCORE = "score"
"""float32, shape (1,): the positive classes' calibrated probability. NaN for a rejected frame, as is the heatmap."""
REASON = "reason"
"""int32, shape (1,): an index into the card's `export.screen.reasons`, which is 0 for an assessed frame."""
ASSESSED = "assessed"
NON_FINITE = "non-finite output"
_MAX_FINITE_VALUE = 1e30


@dataclass(frozen=True)
class FixedScreen:
    """The screen layout that a `--screen` file is built for.

    Attributes:
        size: The screen's width and height, in pixels.
        field: The field of view on that screen, with its excluded boxes.
    """

    size: Size
    field: Field

    @classmethod
    def from_options(
        cls,
        size: Size | None,
        field: Field | Literal["auto", "full"] | None,
        exclude: Sequence[tuple[int, int, int, int]],
    ) -> "FixedScreen | None":
        """Create a layout from the parsed command-line options.

        Args:
            size: The value of `--screen`.
            field: The value of `--field`.
            exclude: The (x, y, width, height) boxes of `--exclude`.

        Returns:
            The layout, or None if none of the options is set.

        Raises:
            EcamError: If `size` or `field` is missing, `field` is "auto", or `size` is out of range.
        """
        if size is None and field is None and not exclude:
            return None
        if size is None or field is None or field == "auto":
            raise EcamError(
                "a fixed screen needs both --screen WxH and --field, as full or [rectangle|round|octagon:]X,Y,W,H; "
                "--field auto is not allowed, because the graph cannot detect the field"
            )
        validate_pixel_count(*size)
        if min(size) < limits.MIN_SIDE_LENGTH:
            raise EcamError(
                f"--screen must be at least {limits.MIN_SIDE_LENGTH} pixels on each side, got {size[0]}x{size[1]}"
            )
        return cls(size, (Field.rectangle(0, 0, *size) if field == "full" else field).exclude_boxes(exclude))

    def get_geometry(self, card: ModelCard) -> CropGeometry:
        """Return the field's crop geometry at the working height of `card`."""
        return get_crop_geometry(self.field, self.size, card.working_height)


def get_screen_geometry(card: ModelCard) -> CropGeometry:
    """Return the crop geometry of the fixed field in `card`, which must be the card of a `--screen` file."""
    screen = card.export.screen
    assert screen is not None
    return FixedScreen(screen.size, Field(screen.outline).exclude_boxes(screen.excluded)).get_geometry(card)


def build_screen_model(
    network: onnx.ModelProto, card: ModelCard, screen: FixedScreen
) -> tuple[onnx.ModelProto, ModelCard]:
    """Wrap a network in the preprocessing, rejection rules and scoring for one screen layout.

    Args:
        network: The network's graph, with dynamic sizes and uint8 input.
        card: Its card.
        screen: The screen size and field of view.

    Returns:
        A model from `frames` to `score`, `heatmap` and `reason`, and the card that it contains.

    Raises:
        EcamError: If `network` was exported for another host, or the field has no tissue on the screen.
    """
    if card.export.is_standalone:
        raise EcamError("--screen needs weights, or a file exported without --screen, --size and --float-input")
    geometry, graph = screen.get_geometry(card), GraphBuilder()
    width, height = screen.size
    frames = graph.add_input(FRAMES, (1, height, width, 3), np.uint8)
    input_arrays = build_preprocessing_inputs(geometry, PixelLayout("rgb", height), width)
    constant_inputs = PreprocessingInputs(*(graph.add_constant(array, array.dtype.type) for array in input_arrays))
    outputs = trace_pipeline(frames, constant_inputs, network, card)

    reason_code, reason_names = _add_reason_code(outputs, card)
    is_assessed = reason_code < 1
    graph.add_output(SCORE, ops.where(is_assessed, _add_frame_score(outputs, card, geometry), np.nan), (1,))
    heatmap = ops.where(is_assessed[:, None, None], outputs.heatmap, np.nan)
    graph.add_output(HEATMAP, heatmap, (1, *geometry.mask.shape))
    graph.add_output(REASON, reason_code, (1,))

    screen_info = ScreenInfo(screen.size, screen.field.outline, screen.field.excluded, geometry.region, reason_names)
    screen_card = structs.replace(card, export=structs.replace(card.export, screen=screen_info))
    model = finalize_model(graph, network)
    onnx.helper.set_model_props(model, {CARD_METADATA_KEY: screen_card.to_json()})
    return model, screen_card


def _add_frame_score(outputs: GraphOutputs[SymbolicTensor], card: ModelCard, geometry: CropGeometry) -> SymbolicTensor:
    """Append the frame score of `ecam.postprocessing.scoring` to the graph."""
    pooled = pool_logit_maps(card, prepend_zero_logit(outputs.logits, ops)[0], outputs.samples[0], geometry, ops)
    score: SymbolicTensor = card.reduce_to_score(pooled.probabilities, ops)
    return score


def _add_reason_code(outputs: GraphOutputs[SymbolicTensor], card: ModelCard) -> tuple[SymbolicTensor, tuple[str, ...]]:
    """Append the code of the first rejection rule that applies, and return it with the name of every code."""
    metrics = QualityMetrics(*(outputs.measurements[:, index] for index in range(len(QualityMetrics._fields))))
    rules = evaluate_quality_rules(metrics)
    if card.familiarity:
        rules.append((UNFAMILIAR, is_out_of_distribution(outputs.distance, card.distance_limit)))
    reason_names = tuple(dict.fromkeys([ASSESSED, NON_FINITE, *(name for name, _ in rules)]))

    def add_code_constant(name: str) -> SymbolicTensor:
        return outputs.logits.graph.add_constant([reason_names.index(name)], np.int32)

    # The comparison is false for NaN too, so a numerical failure is never reported as assessed.
    is_finite = ops.abs(outputs.logits).sum(axis=1) + outputs.distance < _MAX_FINITE_VALUE
    reason_code = ops.where(is_finite, add_code_constant(ASSESSED), add_code_constant(NON_FINITE))
    for name, is_rejected in reversed(rules):
        reason_code = ops.where(is_rejected, add_code_constant(name), reason_code)
    return reason_code, reason_names
