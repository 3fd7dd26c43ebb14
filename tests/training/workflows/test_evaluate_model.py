"""`evaluate` and `set_threshold`: patients, subgroups, comparisons, operating points and the report's page."""

import json
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image
from scipy.stats import binomtest
from sklearn import metrics

import ecam_training
from ecam import Classifier, EcamError, __version__
from ecam.csv_io import write_csv
from ecam.file_io import compute_sha256
from ecam.imaging.synthetic import write_synthetic_dataset
from helpers.support import read_table, run_tool

pytestmark = pytest.mark.slow

LABEL_MAP = {"healthy": "benign", "lesion": "malignant"}
EVALUATE_OPTIONS = {"map": LABEL_MAP, "distance_limit": "inf", "backend": "onnxruntime"}
LONG_SITE_NAME = "<b>A_very_long_name_of_a_site_that_has_no_space_to_break_at_$x^"
A4_CONTENT_WIDTH = 680  # CSS pixels, without the margins
MISCLASSIFIED_ROW_COLOR = 0xFD, 0xE8, 0xE4


@pytest.fixture(scope="module", autouse=True)
def disabled_pixel_perturbations():
    """Leave only the round-field stress test, for speed."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ecam_training.evaluation.stress.PIXEL_PERTURBATIONS", {})
        yield


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    """12 patients at two sites, and one more whose only frame is black."""
    path = write_synthetic_dataset(tmp_path_factory.mktemp("synthetic"), 12, 2, (224, 308))
    Image.new("RGB", (224, 308)).save(path.with_name("black.png"))
    rows = [
        (row["path"], row["label"], row["patient"], LONG_SITE_NAME if index % 3 else "B")
        for index, row in enumerate(read_table(path))
    ]
    write_csv(path, ("path", "label", "patient", "site"), [*rows, ("black.png", "lesion", "unseen", "B")])
    return path


@pytest.fixture(scope="module")
def low_threshold_report(model, manifest, tmp_path_factory):
    """Every assessed frame is predicted positive. The run's name has characters that Matplotlib treats specially."""
    output_directory = tmp_path_factory.mktemp("_$lenient^")
    return ecam_training.evaluate(model, manifest, output_directory, threshold=0.001, **EVALUATE_OPTIONS)


@pytest.fixture(scope="module")
def report(model, manifest, low_threshold_report, tmp_path_factory):
    paths = map(str, (model, manifest, tmp_path_factory.mktemp("report")))
    return ecam_training.evaluate(*paths, by="site", compare=low_threshold_report, threshold="0.3", **EVALUATE_OPTIONS)


@pytest.fixture
def manifest_rows(manifest):
    return [(str(manifest.parent / row["path"]), row["label"], row["patient"]) for row in read_table(manifest)]


@pytest.fixture
def resaved_run(low_threshold_report, tmp_path):
    """A copy of that report, with its predictions reordered and saved as a European spreadsheet would save them."""
    directory = shutil.copytree(low_threshold_report.path.parent, tmp_path / "resaved")
    header, *lines = (directory / "predictions.csv").read_text().replace(",", ";").replace("0.", "0,").splitlines()
    (directory / "predictions.csv").write_text("\n".join(["Title", header.upper(), "", *lines[::-1]]), "utf-8-sig")
    return directory


@pytest.fixture
def page(chromium):
    with chromium.new_page(viewport={"width": 360, "height": 700}) as browser_page:
        yield browser_page


def evaluate_rows(model, rows, compared_run, directory):
    write_csv(directory / "manifest.csv", ("path", "label", "patient"), rows)
    return ecam_training.evaluate(
        model, directory / "manifest.csv", directory / "out", compare=compared_run, threshold=0.3, **EVALUATE_OPTIONS
    )


def test_unassessed_patient_is_not_counted_as_misclassified(low_threshold_report):
    patients, page_text = low_threshold_report.tables["patients"], low_threshold_report.path.read_text()
    assert patients.outcome.value_counts().to_dict() == {"right": 6, "wrong": 6, "not assessed": 1}
    csv_rows = read_table(low_threshold_report.path.with_name("patients.csv"))
    assert [row["outcome"] for row in csv_rows] == list(patients.outcome)
    assert page_text.count("class=misclassified") == 6
    assert "6 of the 12 misclassified frames" in page_text


def test_patient_sensitivity_has_the_exact_interval(low_threshold_report):
    summary = low_threshold_report.tables["summary"].set_index(["level", "metric"])
    assert list(summary.loc["patients", "sensitivity"]) == pytest.approx([1, *binomtest(6, 6).proportion_ci()])


def test_threshold_option_is_reported_as_manual(low_threshold_report):
    assert "0.001, is based on no data: it was set by hand" in low_threshold_report.path.read_text()
    assert low_threshold_report.tables["folds"].threshold_positive_patients.isna().all()


def test_subgroup_metrics_match_a_join_of_predictions_and_manifest(report, manifest):
    frames = report.tables["predictions"].dropna(subset="score")
    site_by_path = {row["path"]: row["site"] for row in read_table(manifest)}
    assert len(report.tables["subgroups"]) == 2
    for row in report.tables["subgroups"].itertuples():
        site_frames = frames[frames.path.map(site_by_path) == row.group]
        expected_counts = metrics.confusion_matrix(site_frames.label, site_frames.predicted).ravel().tolist()
        assert [row.true_negatives, row.false_positives, row.false_negatives, row.true_positives] == expected_counts
        assert row.auc_low < row.auc == pytest.approx(metrics.roc_auc_score(site_frames.label, site_frames.score))


def test_comparison_gives_paired_differences(report):
    rows = report.tables["comparison"].set_index(["level", "metric"])
    auc, specificity = rows.loc["frames", "auc"], rows.loc["frames", "specificity"]
    assert auc.difference == 0
    assert auc.difference_low < 0 < auc.difference_high
    assert auc.p > 0.9
    assert specificity.difference == report.metrics["pooled"]["specificity"] > 0 == specificity.other
    assert rows.loc["patients", "sensitivity"].other == 1


def test_comparison_shows_the_other_runs_cautions_and_roc_curve(report, low_threshold_report):
    other_name = low_threshold_report.path.parent.name
    assert f"Compared run {other_name}: Overlap" in report.summary
    assert f"Compared run {other_name}: Overlap" in report.path.read_text()
    svg_texts = {element.text for element in ElementTree.parse(report.path.with_name("roc.svg")).findall(".//{*}text")}
    assert {other_name, report.path.parent.name} <= svg_texts


def test_comparison_matches_frames_by_pixels(model, manifest_rows, resaved_run, report, tmp_path):
    reordered_report = evaluate_rows(model, manifest_rows[::-1], resaved_run, tmp_path)
    assert list(reordered_report.tables["comparison"].p) == pytest.approx(list(report.tables["comparison"].p))


def test_comparison_with_other_frames_or_labels_fails_before_writing(model, manifest_rows, resaved_run, tmp_path):
    with pytest.raises(EcamError, match="scored other frames"):
        evaluate_rows(model, manifest_rows[1:], resaved_run, tmp_path)
    with pytest.raises(EcamError, match="other labels"):
        evaluate_rows(model, [(manifest_rows[0][0], "lesion", "x"), *manifest_rows[1:]], resaved_run, tmp_path)
    assert not (tmp_path / "out").exists()


def test_unfamiliar_frames_are_rejected_and_scored_in_one_prediction(
    model, manifest_rows, report, tmp_path, monkeypatch
):
    predictions = report.tables["predictions"][:4]
    write_csv(tmp_path / "manifest.csv", ("path", "label", "patient"), manifest_rows[:4])
    batch_sizes, predict_batch = [], Classifier.predict_batch

    def record_predict_batch(self, frames, *args, **kwargs):
        batch_sizes.append(len(frames))
        return predict_batch(self, frames, *args, **kwargs)

    monkeypatch.setattr(Classifier, "predict_batch", record_predict_batch)
    options = EVALUATE_OPTIONS | {"distance_limit": predictions.distance.min() / 2}
    result = ecam_training.evaluate(model, tmp_path / "manifest.csv", tmp_path / "out", **options)
    assert sum(batch_sizes) == 4
    rejected = result.tables["predictions"]
    assert list(rejected.reason) == ["unfamiliar"] * 4
    assert list(rejected.distance) == pytest.approx(list(predictions.distance))
    assert rejected[["predicted", "score", "peak", "area", "p_malignant"]].isna().all(axis=None)
    assert result.metrics["with_unfamiliar"]["auc"] == metrics.roc_auc_score(predictions.label, predictions.score)


def test_rejected_frames_are_counted(run_cli, model, data_directory, tmp_path):
    for label in ("benign", "malignant"):
        first_patient = min((data_directory / "ce-nbi" / label).iterdir())
        shutil.copytree(first_patient, tmp_path / "data" / label, copy_function=shutil.copyfile)
    (tmp_path / "data/malignant").chmod(0o755)
    Image.new("RGB", (391, 308)).save(tmp_path / "data/malignant/black.png")
    status, stdout, _ = run_cli("evaluate", model, tmp_path / "data", "--out", tmp_path / "out")
    stored_metrics = json.loads((tmp_path / "out/metrics.json").read_text())
    assert status == 0
    assert "1 of 21 frames could not be assessed" in stdout
    assert stored_metrics["sensitivity_of_all_frames"] == pytest.approx(stored_metrics["pooled"]["sensitivity"] * 8 / 9)


@pytest.mark.parametrize("model_fixture", ["weights_path", "model"])
def test_set_threshold_meets_its_target_and_changes_no_score(
    run_cli, request, manifest, report, frame, tmp_path, model_fixture
):
    model_path = request.getfixturevalue(model_fixture)
    operating_point = report.tables["operating_points"].set_index("aim").loc["sensitivity 90%"]
    frames = report.tables["predictions"].dropna(subset="score")
    positive_scores = frames.score[frames.label == "malignant"]
    assert (positive_scores >= operating_point.threshold).mean() == operating_point.sensitivity == 11 / 12

    tuned_path, manual_path = tmp_path / f"tuned{model_path.suffix}", tmp_path / f"manual{model_path.suffix}"
    result = ecam_training.set_threshold(model_path, tuned_path, sensitivity=0.9, data=manifest, map=LABEL_MAP)
    assert result.card.threshold == pytest.approx(operating_point.threshold, abs=1e-4)
    assert "6 positive patient" in result.summary
    assert "set by hand" in run_cli("set-threshold", tuned_path, "--threshold", 0.9, "--out", manual_path)[1]
    with Classifier(model_path) as original, Classifier(manual_path) as modified:
        assert modified.predict(frame).score == pytest.approx(original.predict(frame).score, abs=1e-9)
        assert (modified.threshold, modified.card.training.threshold_positive_patients) == (0.9, None)
    assert run_cli("check", manual_path)[0] == 0
    for invalid_options in (
        ("--threshold", 0.5, "--out", tuned_path),
        ("--sensitivity", 0.5, "--out", manual_path),
        ("--threshold", 1, "--out", manual_path),
    ):
        assert run_cli("set-threshold", tuned_path, *invalid_options)[0] == 1


def test_page_identifies_the_model_and_data_without_paper_jargon(page, report, model):
    page.goto(report.path.as_uri())
    text = page.inner_text("body")
    for expected in ("model.onnx", compute_sha256(model), "manifest.csv", f"ecam {__version__}", LONG_SITE_NAME):
        assert expected in text
    assert not any(jargon in text for jargon in ("Figure 3", "Fused", "L3", "Table 1"))
    assert page.evaluate("[...document.images].every(image => image.naturalWidth)")


def test_page_fits_a_phone_screen_and_a4_paper(page, report):
    page.goto(report.path.as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.set_viewport_size({"width": A4_CONTENT_WIDTH, "height": 900})
    page.emulate_media(media="print")
    right_edges = page.evaluate("[...document.querySelectorAll('td')].map(cell => cell.getBoundingClientRect().right)")
    assert max(right_edges) <= A4_CONTENT_WIDTH


def test_printed_page_highlights_misclassified_patients(page, low_threshold_report, tmp_path):
    page.goto(low_threshold_report.path.as_uri())
    page.pdf(path=tmp_path / "report.pdf", format="A4")  # without backgrounds, as browsers print by default
    assert run_tool("pdftotext", tmp_path / "report.pdf", "-").split().count(b"wrong") >= 6
    run_tool("pdftoppm", "-r", 30, "-png", tmp_path / "report.pdf", tmp_path / "sheet")
    last_sheet = np.asarray(Image.open(max(tmp_path.glob("sheet*"))))
    assert (last_sheet == MISCLASSIFIED_ROW_COLOR).all(2).sum() > 100


def test_notebook_html_escapes_manifest_values(report):
    assert "<b>" not in report._repr_html_()
    assert "&lt;b&gt;" in report._repr_html_()
