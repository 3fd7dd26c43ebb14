"""Test vectors for a `--screen` file: synthetic screens, and the file's outputs for each.

The file is compared with ecam's CPU pipeline on these screens. Another host can then compare itself with the vectors.
"""

import math
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
from msgspec import structs

from ecam.array_types import Mask, Pixels
from ecam.errors import ModelError
from ecam.file_io import compute_sha256, write_bytes, write_json
from ecam.imaging.frame import Frame
from ecam.imaging.geometry import CropGeometry
from ecam.imaging.resize import resize_image
from ecam.imaging.synthetic import vessel_frame
from ecam.model.model_card import ModelCard
from ecam.model.parity import TOLERANCES, compute_max_error
from ecam.model.tensor_names import FRAMES, HEATMAP
from ecam.pipelines.base import InferenceRequest, PipelineOutput
from ecam.pipelines.cpu import CpuPipeline
from ecam.postprocessing.scoring import compute_frame_score
from ecam.rejection import UNFAMILIAR, Rejection
from ecam_export.onnx.runner import RunnerBackend, create_runner
from ecam_export.onnx.screen import ASSESSED, REASON, SCORE, FixedScreen, build_screen_model, get_screen_geometry
from ecam_training.data.degradations import apply_blur

_BORDER_COLOR = 40, 90, 200  # not black, so that a misplaced field changes the outputs
_UNREACHABLE_DISTANCE_LIMIT = 1e30
_CHECKERBOARD_SQUARE_PIXELS = 37


def get_vectors_directory(model_path: Path) -> Path:
    """Return the directory that holds the test vectors of the ONNX file or engine at `model_path`."""
    return model_path.with_name(model_path.name + ".vectors")


def build_verified_screen_model(
    network: onnx.ModelProto, card: ModelCard, screen: FixedScreen
) -> tuple[onnx.ModelProto, ModelCard]:
    """Call `build_screen_model`, and compare the result with the CPU pipeline on the same network.

    Args:
        network: The network's graph, with dynamic sizes and uint8 input.
        card: Its card.
        screen: The screen size and field of view.

    Returns:
        The screen model and its card.

    Raises:
        EcamError: If `build_screen_model` rejects the arguments.
        ModelError: If a rejection reason differs, or the error of a score or heatmap exceeds its tolerance.
    """
    model, screen_card = build_screen_model(network, card, screen)
    _verify_screen_model(model, screen_card, network)
    if card.familiarity:
        # Every synthetic screen may have been unfamiliar, which would leave the score unverified.
        familiarity = structs.replace(card.familiarity, limit=_UNREACHABLE_DISTANCE_LIMIT)
        unlimited_card = structs.replace(card, familiarity=familiarity)
        _verify_screen_model(*build_screen_model(network, unlimited_card, screen), network)
    return model, screen_card


def _verify_screen_model(model: onnx.ModelProto, card: ModelCard, network: onnx.ModelProto) -> None:
    run_model, geometry = create_runner(model), get_screen_geometry(card)
    with closing(CpuPipeline(RunnerBackend(network, card), check_quality=True)) as pipeline:
        for name, pixels in _generate_test_screens(card):
            actual = run_model(pixels[None])
            (expected,) = pipeline.run([InferenceRequest(Frame(pixels), geometry)], heatmap=True)
            if not _is_matching_output(actual, expected, card, geometry):
                raise ModelError(
                    f"the --screen graph differs from the CPU pipeline on the test screen {name!r}; nothing was written"
                )


def _is_matching_output(
    actual: dict[str, np.ndarray], expected: PipelineOutput | Rejection, card: ModelCard, geometry: CropGeometry
) -> bool:
    """Return whether the reasons are equal, and an assessed frame's score and heatmap are within tolerance."""
    assert card.export.screen is not None
    actual_reason = card.export.screen.reasons[actual[REASON][0]]
    if isinstance(expected, Rejection):
        return bool(actual_reason == expected.reason)
    if expected.is_unfamiliar(card.distance_limit):
        return bool(actual_reason == UNFAMILIAR)
    assert expected.heatmap is not None
    expected_score = compute_frame_score(card, expected.logits, expected.samples, geometry).score
    tolerances = TOLERANCES[card.precision]
    return (
        actual_reason == ASSESSED
        and compute_max_error(actual[SCORE], np.array([expected_score])) <= tolerances.score
        and compute_max_error(actual[HEATMAP][0], expected.heatmap) <= tolerances.heatmap
    )


def write_vectors(model: onnx.ModelProto, card: ModelCard, model_path: Path) -> None:
    """Write the test vectors as raw little-endian arrays, which any language can read, and a `vectors.json` index.

    Args:
        model: The screen model, which is run on the CPU to compute the expected outputs.
        card: Its card.
        model_path: The existing ONNX file or engine that the vectors are for. They go to its `get_vectors_directory`.
    """
    assert card.export.screen is not None
    run_model, directory = create_runner(model), get_vectors_directory(model_path)
    cases = []
    for name, pixels in _generate_test_screens(card):
        outputs = run_model(pixels[None])
        file_names = {FRAMES: f"{name}.frames.bin", HEATMAP: f"{name}.heatmap.bin"}
        write_bytes(directory / file_names[FRAMES], pixels.tobytes())
        write_bytes(directory / file_names[HEATMAP], outputs[HEATMAP].astype("<f4").tobytes())
        score = float(outputs[SCORE][0])
        cases.append({**file_names, SCORE: None if math.isnan(score) else score, REASON: int(outputs[REASON][0])})

    width, height = card.export.screen.size
    tolerances = TOLERANCES[card.precision]
    description = {
        "sha256": compute_sha256(model_path),
        FRAMES: {"dtype": "uint8", "shape": [1, height, width, 3]},
        HEATMAP: {"dtype": "float32", "shape": [1, *get_screen_geometry(card).mask.shape]},
        "reasons": card.export.screen.reasons,
        "tolerance": {SCORE: tolerances.score, HEATMAP: tolerances.heatmap},
        "cases": cases,
    }
    write_json(directory / "vectors.json", description)


def _generate_test_screens(card: ModelCard) -> Iterator[tuple[str, Pixels]]:
    """Yield named screens: three of tissue, of which a model may find any familiar, and one for each rejection."""
    assert card.export.screen is not None
    geometry, (width, height) = get_screen_geometry(card), card.export.screen.size
    healthy, lesion = (vessel_frame(seed, *geometry.size, lesion=bool(seed))[0] for seed in (0, 1))
    field_images = {  # the keys become file names
        "healthy": healthy,
        "lesion": lesion,
        "faint": lesion // 3 + 90,
        "chequered": np.where(_create_checkerboard(*geometry.size), lesion, 255 - lesion[..., ::-1] // 4),
        "dark": lesion // 10,
        "washed-out": lesion // 16 + 239,
        "flat": np.full_like(lesion, 128),
        "blurred": apply_blur(healthy, 12),
    }
    region = geometry.region
    for name, field_image in field_images.items():
        screen = np.full((height, width, 3), _BORDER_COLOR, np.uint8)
        screen[region.slices] = resize_image(field_image, region.width, region.height)
        yield name, screen


def _create_checkerboard(width: int, height: int) -> Mask:
    y, x = np.ogrid[:height, :width]
    return np.asarray((y // _CHECKERBOARD_SQUARE_PIXELS + x // _CHECKERBOARD_SQUARE_PIXELS) % 2 == 0)[..., None]
