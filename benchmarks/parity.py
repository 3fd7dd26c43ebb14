"""Compare each backend with the unoptimized PyTorch network, and the screen graph with the CPU pipeline.

The exit status is 1 if an error exceeds its tolerance.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from itertools import chain, product
from pathlib import Path
from typing import Any

import numpy as np

from ecam import Classifier, EcamError, Field
from ecam.array_types import Pixels, Size
from ecam.imaging.frame import Frame
from ecam.imaging.geometry import get_crop_geometry
from ecam.imaging.preprocessing import preprocess_frame
from ecam.imaging.resize import resize_image
from ecam.imaging.synthetic import vessel_frame
from ecam.model.model_card import ModelCard
from ecam.model.onnx_io import read_runtime_onnx
from ecam.model.parity import TOLERANCES, ModelOutput, ParityErrors
from ecam.postprocessing.scoring import compute_frame_score, subsample_maps
from ecam_training.data.dataset import Sample, open_dataset
from ecam_training.fitting.validation import compute_relative_maps
from ecam_training.model import weights
from ecam_training.model.network import EcamNetwork
from harness import graph_parity
from harness.deployments import Deployments
from harness.measuring import (
    add_sizes_argument,
    create_argument_parser,
    print_table,
    run_benchmark,
    write_results,
)
from harness.parity_stats import ParityStats

TableRow = dict[str, Any]
"""JSON values by column name."""


def _generate_test_frames(width: int, height: int, real_frames: Iterable[Pixels]) -> Iterator[Pixels]:
    """Yield synthetic frames, the real ones resized, and extreme frames that can overflow FP16."""
    yield from (vessel_frame(seed, width, height, lesion=seed % 2 == 0)[0] for seed in range(4))
    yield from (resize_image(frame, width, height) for frame in real_frames)
    yield from (np.full((height, width, 3), level, np.uint8) for level in (0, 255))
    y, x = np.ogrid[:height, :width]
    glare_mask = np.sin(y / 9) * np.sin(x / 14) > 0.6
    yield np.where(glare_mask[..., None], np.uint8(255), vessel_frame(4, width, height)[0])


def _create_test_fields(width: int, height: int) -> dict[str, Field]:
    constructors = {"rectangle": Field.rectangle, "octagon": Field.octagon, "round": Field.round}
    return {name: create_field(0, 0, width, height) for name, create_field in constructors.items()}


def _compute_expected_output(
    network: EcamNetwork, card: ModelCard, pixels: Pixels, field: Field
) -> tuple[ModelOutput, float]:
    """Return the unoptimized network's output for one frame, and its score, regions included."""
    frame = Frame(pixels)
    preprocessed = preprocess_frame(frame, get_crop_geometry(field, frame.size, card.working_height))
    geometry = preprocessed.geometry
    logits, heatmaps = weights.compute_reference_output(network, card, preprocessed.pixels[None], geometry.tissue)
    samples = subsample_maps(compute_relative_maps(network, preprocessed.pixels))[0]
    return ModelOutput(logits[0], heatmaps[0]), compute_frame_score(card, logits[0], samples, geometry).score


def compare_backends(
    deployments: Deployments,
    sizes: Sequence[Size],
    real_frames: Sequence[Pixels],
    device_type: str | None = None,
    *,
    emulate: bool = False,
) -> list[TableRow]:
    """Compare every backend with the unoptimized PyTorch network, with the quality check disabled.

    Args:
        deployments: The model to test.
        sizes: The frame sizes.
        real_frames: Images to test at each size, in addition to seven synthetic ones.
        device_type: "cpu", "cuda", or None for both.
        emulate: Whether to add PyTorch's FP16 and bf16 on the CPU.

    Returns:
        One row for each size, field shape and backend, with the result in `passed`.

    Raises:
        EcamError: If the model's weights are unknown, or no backend can run it.
    """
    network, card = weights.load_model(deployments.require_weights_path())
    stats_by_case: dict[tuple[str, str, Classifier], ParityStats] = defaultdict(ParityStats)
    with ExitStack() as stack:
        classifiers = [
            stack.enter_context(classifier)
            for classifier in deployments.open_classifiers(device_type, emulate=emulate, check_quality=False)
        ]
        if not classifiers:
            deployments.print_skip_reasons()
            raise EcamError("no backend can run this model on this machine")
        for width, height in sizes:
            frames, fields = _generate_test_frames(width, height, real_frames), _create_test_fields(width, height)
            for frame, (shape_name, field) in product(frames, fields.items()):
                expected, expected_score = _compute_expected_output(network, card, frame, field)
                for classifier in classifiers:
                    prediction = classifier.predict(frame, field=field)
                    assert prediction.score is not None
                    assert prediction.heatmap is not None
                    actual = ModelOutput(np.array(prediction.logits), prediction.heatmap)
                    stats = stats_by_case[f"{width}x{height}", shape_name, classifier]
                    stats.add_frame(card, actual, expected, prediction.score, expected_score)
    return [
        {
            "size": size_text,
            "field": shape_name,
            "backend": classifier.backend,
            **stats.to_columns(),
            "passed": stats.is_within_tolerance(classifier.precision),
        }
        for (size_text, shape_name, classifier), stats in stats_by_case.items()
    ]


def compare_screen_graph(deployments: Deployments, real_frames: Iterable[Pixels]) -> list[TableRow]:
    """Return the rows of `graph_parity.compare_pipelines` for `deployments`, on `real_frames` and synthetic ones."""
    synthetic_frames = (vessel_frame(seed, lesion=seed % 2 == 0)[0] for seed in range(4))
    network, card = read_runtime_onnx(deployments.get_fp32_onnx_path())
    return graph_parity.compare_pipelines(network, card, chain(real_frames, synthetic_frames))


def report_results(
    deployments: Deployments, backend_rows: list[TableRow], graph_rows: list[TableRow]
) -> dict[str, object]:
    """Print the results and the tolerances as tables.

    Args:
        deployments: The model that was tested.
        backend_rows: The result of `compare_backends`.
        graph_rows: The result of `compare_screen_graph`, or an empty list.

    Returns:
        The JSON results, with the overall outcome in `passed`.
    """
    for rows in filter(None, (backend_rows, graph_rows)):
        print_table(list(rows[0]), [list(row.values()) for row in rows])
    print_table(
        ("tolerances", *ParityErrors._fields),
        [(precision, *tolerances) for precision, tolerances in TOLERANCES.items()],
    )
    return {
        "rows": backend_rows,
        "graph": graph_rows,
        "tolerances": {precision: tolerances._asdict() for precision, tolerances in TOLERANCES.items()},
        "passed": all(row["passed"] for row in (*backend_rows, *graph_rows)),
        "skipped": deployments.skip_reasons,
    }


def _read_evenly_spaced_frames(samples: Sequence[Sample], approximate_count: int) -> Iterator[Pixels]:
    step = max(1, len(samples) // max(1, approximate_count))
    return (sample.read_pixels() for sample in samples[::step])


def main(options: argparse.Namespace) -> int:
    """Run the benchmark with the parsed `options`, and return 1 if an error exceeds its tolerance."""
    deployments = Deployments(options.model, options.weights)
    with open_dataset(options.data) if options.data else nullcontext(list[Sample]()) as samples:
        real_frames = list(_read_evenly_spaced_frames(samples, options.frames))
        backend_rows = compare_backends(
            deployments, options.sizes, real_frames, options.device, emulate=options.emulate
        )
        graph_rows = compare_screen_graph(deployments, _read_evenly_spaced_frames(samples, options.graph_frames))
    results = report_results(deployments, backend_rows, graph_rows)
    deployments.print_skip_reasons()
    write_results(options.json, results)
    print("Parity passed." if results["passed"] else "Parity FAILED.")
    return int(not results["passed"])


if __name__ == "__main__":
    parser = create_argument_parser(__doc__, "parity")
    add_sizes_argument(parser)
    parser.add_argument("--data", type=Path, help="manifest or directory of real frames to add")
    parser.add_argument(
        "--frames", type=int, default=40, help="approximate number of real frames for the backends (default: 40)"
    )
    parser.add_argument(
        "--graph-frames",
        type=int,
        default=1000,
        help="approximate number of real frames for the screen graph (default: 1000)",
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), help="device type to check (default: both)")
    parser.add_argument("--emulate", action="store_true", help="add PyTorch's fp16 and bf16 on the CPU, which is slow")
    run_benchmark(parser, main)
