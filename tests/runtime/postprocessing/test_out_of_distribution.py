"""Rejection of frames that are unlike the training frames, or that contain only sensor noise."""

import json
import math
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from ecam import Classifier, EcamError, Field, ModelError, read_image
from ecam.imaging.geometry import get_crop_geometry
from ecam.imaging.synthetic import compose_screen
from ecam.model.model_card import ModelCard
from ecam.model.tensor_names import count_texture_cells
from ecam.postprocessing.out_of_distribution import select_tissue_cells
from ecam_export import REFERENCE_WEIGHTS
from ecam_training.data.degradations import add_gaussian_noise, apply_blur, apply_image_codec
from helpers.support import REPOSITORY_ROOT, read_table
from rejections import create_noise_frames

PHOTOGRAPH_PATHS = "formats/pillow/hopper.bmp", "formats/exif/Landscape_1.jpg"


@pytest.fixture(scope="module")
def tissue_frame(data_directory):
    return read_image(data_directory / "awkward/ref.png")


@pytest.fixture(scope="module")
def portrait(data_directory):
    return read_image(data_directory / PHOTOGRAPH_PATHS[0])


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["openvino", "onnxruntime", "torch"])
def test_photographs_and_another_organ_are_rejected_as_unfamiliar(
    reference_onnx, data_directory, tissue_frame, backend
):
    pytest.importorskip(backend)
    unfamiliar_paths = [
        *(data_directory / path for path in PHOTOGRAPH_PATHS),
        *(data_directory / f"cvc-clinicdb/images/{number}.jpg" for number in (1, 200, 400)),
    ]
    model_path = REFERENCE_WEIGHTS if backend == "torch" else reference_onnx
    with Classifier(model_path, backend=backend, device="cpu") as classifier:
        for prediction in classifier.predict_batch(map(read_image, unfamiliar_paths)):
            assert (prediction.reason, prediction.regions) == ("unfamiliar", ())
            assert (prediction.score, prediction.label, prediction.heatmap, prediction.peak) == (None,) * 4
            assert prediction.distance > classifier.card.familiarity.limit
        tissue_prediction = classifier.predict(tissue_frame)
    with Classifier(reference_onnx, backend="onnxruntime", device="cpu") as fp32_classifier:
        expected_distance = fp32_classifier.predict(tissue_frame).distance
    assert tissue_prediction.label
    assert tissue_prediction.distance == pytest.approx(expected_distance, rel=0.03)  # OpenVINO may have run in bf16


def test_tissue_is_assessed_despite_compression_blur_border_or_specular_highlight(reference_onnx, tissue_frame):
    highlight_image = Image.fromarray(tissue_frame)
    ImageDraw.Draw(highlight_image).ellipse((140, 70, 150, 78), "white")
    frames = [
        apply_image_codec(tissue_frame, "JPEG", 50),
        apply_blur(tissue_frame, 1.5),
        compose_screen(tissue_frame, corner=0.25),
        highlight_image,
    ]
    with Classifier(reference_onnx) as classifier:
        assert [prediction.reason for prediction in classifier.predict_batch(frames)] == [None] * 4


@pytest.mark.parametrize("options", [{"check_quality": False}, {"distance_limit": math.inf}])
def test_distance_limit_can_be_disabled(reference_onnx, portrait, options):
    with Classifier(reference_onnx, **options) as classifier:
        assert classifier.predict(portrait).label


@pytest.mark.slow
def test_format_1_model_has_no_distance_limit(portrait):
    pytest.importorskip("torch")
    with Classifier(REPOSITORY_ROOT / "tests/released/format1/reference.safetensors") as classifier:
        assert classifier.predict(portrait).label


@pytest.mark.parametrize("distance_limit", [0, math.nan])
def test_invalid_distance_limit_is_rejected(reference_onnx, distance_limit):
    with pytest.raises(EcamError, match="`distance_limit` must be greater than 0"):
        Classifier(reference_onnx, distance_limit=distance_limit)


@pytest.mark.slow
def test_overlay_of_out_of_body_frame_is_redacted_for_every_reason(run_cli, reference_onnx, data_directory, tmp_path):
    photograph = np.asarray(Image.open(data_directory / PHOTOGRAPH_PATHS[1]).convert("RGB").resize((400, 308)))
    input_directory, overlay_directory, csv_path = tmp_path / "input", tmp_path / "overlays", tmp_path / "scores.csv"
    input_directory.mkdir()
    for name, pixels in {"sharp": photograph, "blurred": apply_blur(photograph, 14), "dark": photograph // 6}.items():
        Image.fromarray(pixels).save(input_directory / f"{name}.png")
    assert (
        run_cli("predict", reference_onnx, input_directory, "--overlay", overlay_directory, "--csv", csv_path)[0] == 0
    )
    assert {row["reason"] for row in read_table(csv_path)} == {"unfamiliar", "blurred", "too dark"}
    overlays = [read_image(path) for path in overlay_directory.iterdir()]
    assert len(overlays) == 3
    assert not any(overlay[:130].any() or overlay[180:].any() for overlay in overlays)


@pytest.mark.slow
@pytest.mark.parametrize("familiar_count_per_class", [3, 0])
def test_evaluation_reports_rejected_fraction_and_metrics_with_and_without_unfamiliar_frames(
    run_cli, reference_onnx, data_directory, tmp_path, familiar_count_per_class
):
    pytest.importorskip("sklearn")
    for image_number, label in enumerate(("benign", "malignant"), 1):
        (class_directory := tmp_path / "input" / label).mkdir(parents=True)
        familiar_paths = sorted((data_directory / "ce-nbi" / label).glob("*/*"))[:familiar_count_per_class]
        for path in [*familiar_paths, data_directory / f"cvc-clinicdb/images/{image_number}.jpg"]:
            shutil.copyfile(path, class_directory / path.name)
    command = "evaluate", reference_onnx, tmp_path / "input", "--out"

    exit_status, stdout, _ = run_cli(*command, tmp_path / "default")
    assert exit_status == 0
    assert f"({1 / (familiar_count_per_class + 1):.1%})" in stdout
    assert "2 of them are unfamiliar" in stdout
    assert "With the 2 unfamiliar frames" in (tmp_path / "default/report.html").read_text()

    assert run_cli(*command, tmp_path / "unlimited", "--distance-limit", "inf")[0] == 0
    metrics = json.loads((tmp_path / "default/metrics.json").read_text())
    unlimited_metrics = json.loads((tmp_path / "unlimited/metrics.json").read_text())
    assert metrics["with_unfamiliar"] == unlimited_metrics["pooled"] | {"unfamiliar": 2}
    assert metrics["pooled"] != unlimited_metrics["pooled"]
    assert unlimited_metrics["with_unfamiliar"] is None


@pytest.mark.slow
def test_sensor_noise_without_tissue_is_rejected(classifier, data_directory):
    frames_by_kind = create_noise_frames()
    for pixels in [read_image(data_directory / "awkward/grain.png"), *frames_by_kind.pop("noise")]:
        assert classifier.predict(pixels).reason == "no signal"
        assert classifier.predict(compose_screen(pixels, corner=0.25)).reason == "no signal"
    for compressed_frames in frames_by_kind.values():
        assert all(classifier.predict(pixels).reason for pixels in compressed_frames)


def test_noisy_tissue_is_assessed(classifier, tissue_frame):
    assert classifier.predict(add_gaussian_noise(tissue_frame, 12, np.random.default_rng(0))).label


@given(st.integers(16, 400), st.integers(16, 400), st.sampled_from([Field.rectangle, Field.round, Field.octagon]))
def test_selected_cells_are_ordered_and_surrounded_by_tissue(width, height, create_field):
    geometry = get_crop_geometry(create_field(0, 0, width, height), (width, height), None)
    cell_indices = select_tissue_cells(geometry)
    upper_half, lower_half = cell_indices
    column_count, row_count = count_texture_cells(width), count_texture_cells(height)
    assert 0 <= cell_indices.min() <= upper_half.max() <= lower_half.min() <= cell_indices.max()
    assert cell_indices.max() < column_count * row_count
    if min(width, height) > 130:
        for cell_index in set(cell_indices.ravel()):
            row, column = divmod(cell_index, column_count)
            receptive_field = geometry.mask[32 * row - 8 : 32 * row + 40, 32 * column - 8 : 32 * column + 40]
            assert receptive_field.shape == (48, 48)
            assert receptive_field.all()


@pytest.mark.parametrize("invalid_fields", [{"limit": 0}, {"centre": [1.0]}, {"whitening": [[1.0]]}])
def test_card_with_invalid_feature_statistics_is_rejected(classifier, invalid_fields):
    card_fields = json.loads(classifier.card.to_json())
    card_fields["familiarity"] |= invalid_fields
    with pytest.raises(ModelError, match="model card: `familiarity"):
        ModelCard.from_json(json.dumps(card_fields), REFERENCE_WEIGHTS)
