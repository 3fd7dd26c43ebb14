import importlib.util
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings
from msgspec import structs

from ecam import Classifier
from ecam.imaging.synthetic import vessel_frame
from ecam_cli import main
from ecam_export import REFERENCE_WEIGHTS, export
from ecam_export.engine.builder import select_builder
from ecam_training.model.stored_card import read_card, write_with_card
from helpers.support import import_with_torch

pytest_plugins = ["fakes.fixtures"]
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _temporary_compile_cache(tmp_path_factory):
    os.environ["ECAM_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def data_directory():
    if "ECAM_DATA" not in os.environ:
        pytest.skip("ECAM_DATA does not name the directory of public test data")
    return Path(os.environ["ECAM_DATA"])


@pytest.fixture(scope="session")
def weights_path(tmp_path_factory):
    """The reference weights, with a distance limit high enough to accept synthetic frames."""
    import_with_torch("torch")
    return copy_with_raised_distance_limit(REFERENCE_WEIGHTS, tmp_path_factory.mktemp("model") / "model.safetensors")


@pytest.fixture(scope="session")
def reference_onnx(tmp_path_factory):
    """The reference weights as ONNX. Without PyTorch, ECAM_REFERENCE names such a file."""
    if "ECAM_REFERENCE" in os.environ:
        return Path(os.environ["ECAM_REFERENCE"]).absolute()
    return export(out=tmp_path_factory.mktemp("reference") / "model.onnx").path


@pytest.fixture(scope="session")
def model(reference_onnx, tmp_path_factory):
    """The reference model as ONNX, with the distance limit of `weights_path`."""
    return copy_with_raised_distance_limit(reference_onnx, tmp_path_factory.mktemp("model") / "model.onnx")


def copy_with_raised_distance_limit(source, output_path):
    card = read_card(source)
    write_with_card(
        source, structs.replace(card, familiarity=structs.replace(card.familiarity, limit=2.5)), output_path
    )
    return output_path


@pytest.fixture(scope="session")
def builder():
    """The installed engine builder: standard TensorRT on a GPU machine, and RTX elsewhere."""
    if not any(map(importlib.util.find_spec, ("tensorrt", "tensorrt_rtx"))):
        pytest.skip("neither TensorRT nor TensorRT-RTX is installed")
    return select_builder("auto")


@pytest.fixture(scope="session")
def engine(model, builder):
    """The path of an engine built from `model`."""
    path = model.with_suffix(".engine")
    assert main(["build-engine", str(model), "--out", str(path)]) == 0
    return path


@pytest.fixture(scope="session")
def classifier(model):
    with Classifier(model, backend="onnxruntime", device="cpu") as opened:
        yield opened


@pytest.fixture(scope="session")
def frame():
    pixels = vessel_frame(1, lesion=True)[0]
    pixels.flags.writeable = False
    return pixels


@pytest.fixture(scope="module")
def chromium():
    if not shutil.which("chromium"):
        pytest.skip("there is no chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def run_cli(capsys):
    """A function that runs the command in this process, and returns its exit status, stdout and stderr."""

    def run_command(*arguments):
        capsys.readouterr()
        return main(list(map(str, arguments))), *capsys.readouterr()

    return run_command
