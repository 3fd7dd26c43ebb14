"""The comparison of the screen graph with the CPU pipeline passes, and detects faults injected into the graph."""

import pytest

from ecam import read_image
from ecam.imaging.masked_mean import ColorSampleGrid
from ecam.imaging.quality import compute_quality_metrics
from ecam.model.onnx_io import read_onnx
from ecam.postprocessing.out_of_distribution import pool_texture_features
from ecam.postprocessing.scoring import subsample_maps
from harness.graph_parity import compare_pipelines

pytestmark = pytest.mark.slow


def test_graph_matches_the_cpu_pipeline_on_a_synthetic_frame(model, frame):
    rows = compare_pipelines(*read_onnx(model), [frame])
    assert [(row["passed"], row["matching_rejections"] > 0) for row in rows] == [(True, True)] * 6


def test_graph_matches_the_cpu_pipeline_on_real_frames(model, data_directory):
    frames = map(read_image, sorted((data_directory / "ce-nbi").rglob("*.jpg"))[::40])
    rows = compare_pipelines(*read_onnx(model), frames)
    assert [(row["passed"], row["frames"] >= 16) for row in rows] == [(True, True)] * 6


def test_wrong_fill_color_fails_the_screens_with_a_border(model, frame, monkeypatch):
    class BiasedColorSampleGrid(ColorSampleGrid):
        def compute_fill_color(self, *arguments):
            return super().compute_fill_color(*arguments) + 2

    monkeypatch.setattr("ecam.graph.pipeline.ColorSampleGrid", BiasedColorSampleGrid)
    rows = compare_pipelines(*read_onnx(model), [frame])
    assert [row["passed"] for row in rows if row["precision"] == "fp32"] == [True, False, False]


@pytest.mark.parametrize(
    ("function_name", "faulty_function"),
    [
        ("subsample_maps", lambda maps: subsample_maps(maps) + 1),
        ("pool_texture_features", lambda *arguments: pool_texture_features(*arguments) * 1.1),
    ],
)
def test_wrong_postprocessing_fails_every_row(model, frame, monkeypatch, function_name, faulty_function):
    monkeypatch.setattr(f"ecam.graph.pipeline.{function_name}", faulty_function)
    assert not any(row["passed"] for row in compare_pipelines(*read_onnx(model), [frame]))


def test_wrong_quality_metric_gives_mismatched_rejections(model, frame, monkeypatch):
    def compute_metrics_without_brightness(*arguments):
        metrics = compute_quality_metrics(*arguments)
        return metrics._replace(bright_fraction=metrics.bright_fraction * 0)

    monkeypatch.setattr("ecam.graph.pipeline.compute_quality_metrics", compute_metrics_without_brightness)
    rows = compare_pipelines(*read_onnx(model), [frame])
    assert not any(row["passed"] for row in rows)
    assert all(row["mismatched_rejections"] for row in rows)
