"""Reporting of a failure in the subprocess that checks whether a backbone can be exported."""

import pytest

from ecam import ModelError
from ecam_training.workflows import preflight


def test_deployment_error_quotes_the_subprocess_error(tmp_path):
    with pytest.raises(ModelError, match=r"cannot be deployed: `ecam check` failed .*missing\.onnx"):
        preflight._run_ecam_command("resnet18", "check", tmp_path / "missing.onnx", "--verbose")
