"""The keyword arguments of the Python functions that correspond to commands."""

import inspect

import pytest

import ecam_export
import ecam_training
from ecam import EcamError
from ecam.imaging.synthetic import write_synthetic_dataset
from ecam_cli.parser import build_parser


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    return write_synthetic_dataset(tmp_path_factory.mktemp("synthetic"), 12, 2, (224, 308))


def test_train_has_a_parameter_for_each_command_line_option():
    option_names = vars(build_parser().parse_args(["train", "manifest.csv"])).keys() - {"handler", "verbose"}
    assert inspect.signature(ecam_training.train).parameters.keys() == option_names


def test_misspelled_train_keyword_is_a_type_error(manifest, tmp_path):
    with pytest.raises(TypeError, match="'step'"):
        ecam_training.train(manifest, tmp_path / "run", step=2)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [({"folds": "five"}, "must be an integer"), ({"by": "patient", "exclude": (0, 0, 4, 4)}, "need test frames")],
)
def test_invalid_train_option_fails_before_writing(manifest, tmp_path, options, message):
    with pytest.raises(EcamError, match=message):
        ecam_training.train(manifest, tmp_path / "run", **options)
    assert not list(tmp_path.iterdir())


def test_evaluate_with_unknown_labels_suggests_map_option(manifest, tmp_path):
    with pytest.raises(EcamError, match="--map 'healthy=benign'"):
        ecam_training.evaluate(ecam_export.REFERENCE_WEIGHTS, manifest, tmp_path / "report")
    assert not list(tmp_path.iterdir())


def test_invalid_export_size_fails_before_writing(tmp_path):
    with pytest.raises(EcamError, match="WIDTHxHEIGHT"):
        ecam_export.export(out=tmp_path / "model.onnx", size="696")
    assert not list(tmp_path.iterdir())


def test_invalid_engine_field_shape_fails_before_writing(tmp_path):
    with pytest.raises(EcamError, match="shape"):
        ecam_export.build_engine(out=tmp_path / "model.engine", screen=(1920, 1080), field="oval:0,0,9,9")
    assert not list(tmp_path.iterdir())
