"""Installation from a wheel and from a git URL into a new environment. `make test-oldest` repeats it on 3.10."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from helpers.support import REPOSITORY_ROOT, run_python, run_tool, write_video


def build_wheel(directory):
    run_python("-m", "uv", "build", "--quiet", "--wheel", REPOSITORY_ROOT, "--out-dir", directory)
    return next(directory.glob("*.whl")).as_uri()


def create_git_repository(directory):
    for name in ("runtime", "training", "export"):
        shutil.copytree(REPOSITORY_ROOT / name, directory / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(REPOSITORY_ROOT / name, directory)
    author = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in (["init"], ["add", "."], [*author, "commit", "--message", "All"]):
        run_tool("git", *command, cwd=directory)
    return f"git+{directory.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("create_source", [build_wheel, create_git_repository])
def test_cpu_extra_alone_scores_and_reviews_a_video(create_source, model, frame, tmp_path):
    venv, working_directory = tmp_path / "venv", tmp_path / "empty"
    run_python("-m", "uv", "venv", "--quiet", "--python", sys.executable, venv)
    run_python(
        "-m", "uv", "pip", "install", "--quiet", "--python", venv, f"ecam[cpu] @ {create_source(tmp_path / 'source')}"
    )
    installed = {path.name.lower() for path in venv.glob("lib/*/site-packages/*")}
    assert "onnxruntime" in installed
    assert not {"torch", "cv2"} & installed
    assert list(venv.glob("lib/*/site-packages/ecam_export/reference.safetensors"))
    working_directory.mkdir()
    shutil.copy(model, working_directory)
    write_video(working_directory / "a.mp4", [frame] * 2)

    def run_installed_cli(*arguments):
        environment = os.environ | {"PYTHONPATH": ""}
        return subprocess.run(
            [venv / "bin/ecam", *arguments], cwd=working_directory, capture_output=True, text=True, env=environment
        )

    assert re.search("benign|malignant", run_installed_cli("predict", "model.onnx", "a.mp4").stdout.splitlines()[1])
    assert run_installed_cli("review", "model.onnx", "a.mp4", "--out", "r.html").returncode == 0
    assert (working_directory / "r.html").stat().st_size > 10_000
    failed_export = run_installed_cli("export")
    assert (failed_export.returncode, failed_export.stderr.count("\n"), "'train' extra" in failed_export.stderr) == (
        1,
        1,
        True,
    )
