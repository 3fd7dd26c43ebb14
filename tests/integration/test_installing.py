"""Each extra resolves, and includes everything that it needs."""

import pytest

from helpers.support import REPOSITORY_ROOT, read_table, run_python, write_video

pytestmark = pytest.mark.slow

CURRENT_PLATFORM = (
    "--python-version",
    (REPOSITORY_ROOT / ".python-version").read_text().strip(),
    "--python-platform",
    "x86_64-manylinux_2_35",
)
JETPACK_PLATFORM = "--python-version", "3.10", "--python-platform", "aarch64-manylinux_2_35"
BUILDER_PACKAGES = {"polygraphy", "openvino"}


@pytest.mark.parametrize(
    ("extras", "platform", "cuda_version", "expected_packages"),
    [
        (
            "cpu,rtx,evaluate,cluster,pycuda",
            CURRENT_PLATFORM,
            "13",
            {"onnxruntime", "tensorrt-rtx-cu13", *BUILDER_PACKAGES},
        ),
        ("cuda,train,peers", CURRENT_PLATFORM, "13", {"onnxruntime-gpu", "nvidia-cudnn-cu13", "cupy-cuda13x", "torch"}),
        ("cuda", CURRENT_PLATFORM, "13", {"onnxruntime-gpu", "nvidia-cudnn-cu13", "nvidia-cublas"}),
        (
            "cuda12",
            CURRENT_PLATFORM,
            "12",
            {"onnxruntime-gpu", "nvidia-cudnn-cu12", "nvidia-cublas-cu12", "cupy-cuda12x"},
        ),
        ("tensorrt", CURRENT_PLATFORM, "13", {"tensorrt-cu13", *BUILDER_PACKAGES}),
        ("tensorrt12", CURRENT_PLATFORM, "12", {"tensorrt-cu12", *BUILDER_PACKAGES}),
        ("rtx12", CURRENT_PLATFORM, "12", {"tensorrt-rtx-cu12", *BUILDER_PACKAGES}),
        ("jetson,cpu", JETPACK_PLATFORM, "12", {"onnxruntime", *BUILDER_PACKAGES}),
    ],
)
def test_extras_resolve_with_one_cuda_and_one_onnx_runtime(extras, platform, cuda_version, expected_packages):
    extra_options = (f"--extra={name}" for name in extras.split(","))
    constraints = "numpy<2" if platform is JETPACK_PLATFORM else ""
    options = "--constraints", "-", "--quiet", "--no-header", "--no-annotate"
    lines = run_python(
        "-m",
        "uv",
        "pip",
        "compile",
        REPOSITORY_ROOT / "pyproject.toml",
        *extra_options,
        *platform,
        *options,
        input=constraints,
    ).stdout
    versions = dict(line.split("==") for line in lines.splitlines())
    assert expected_packages <= versions.keys()
    assert versions["cuda-bindings"].startswith(cuda_version)
    assert {"onnxruntime", "onnxruntime-gpu"} & versions.keys() <= expected_packages


@pytest.mark.parametrize("options", [(), ("--screen", "720x576", "--field", "round:72,0,576,576")])
def test_engine_builds_without_pytorch_or_onnx_runtime(builder, model, tmp_path, options):
    code = "import sys; sys.modules.update(torch=None, onnxruntime=None); from ecam_cli import run; run()"
    run_python("-c", code, "build-engine", model, "--out", tmp_path / "m.engine", *options)
    assert (tmp_path / "m.engine").exists()
    assert (tmp_path / "m.engine.vectors").exists() == bool(options)


def test_library_output_does_not_corrupt_the_table_on_stdout(model, frame, tmp_path):
    code = """
import ctypes, ecam_cli
from ecam import Classifier
predict = Classifier.predict
def print_and_predict(*args, **options):
    print("from Python")
    ctypes.CDLL(None).puts(b"from C")
    return predict(*args, **options)
Classifier.predict = print_and_predict
ecam_cli.run()
"""
    process = run_python("-c", code, "predict", model, write_video(tmp_path / "a.mp4", [frame] * 2))
    (tmp_path / "out.csv").write_text(process.stdout)
    assert [row["frame"] for row in read_table(tmp_path / "out.csv")] == ["0", "1"]
    assert (process.stderr.count("from Python"), process.stderr.count("from C")) == (2, 2)
