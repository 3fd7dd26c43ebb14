"""`ecam check`: lists the installed packages, and compares each backend's outputs with the model card's."""

import platform
from collections.abc import Callable
from contextlib import closing
from importlib import metadata
from pathlib import Path

import numpy as np
from typing_extensions import Unpack

import ecam
from ecam.apps.classifier_options import BackendOptions
from ecam.backends.cuda.device import CudaDevice
from ecam.errors import BackendError, ModelError
from ecam.inference.classifier import Classifier
from ecam.model.model_card import ReferenceOutput
from ecam.model.parity import ModelOutput, compare_outputs, create_reference_frame, summarize_output
from ecam.pipelines.factory import BACKENDS_BY_SUFFIX

_REPORTED_PACKAGES = (
    *("numpy", "pillow", "av", "onnx", "onnxruntime", "onnxruntime-gpu", "openvino", "torch", "timm"),
    *("tensorrt", "tensorrt-cu12", "tensorrt-cu13", "tensorrt-rtx-cu12", "tensorrt-rtx-cu13"),
    *("polygraphy", "cuda-bindings", "cupy-cuda12x", "cupy-cuda13x", "pycuda"),
)


def get_package_versions() -> dict[str, str]:
    """Return the versions of ecam, Python and each installed package that affects inference, by name."""
    versions = {"ecam": ecam.__version__, "python": platform.python_version()}
    return versions | {
        name: distribution.version for name in _REPORTED_PACKAGES for distribution in metadata.distributions(name=name)
    }


def describe_gpu() -> str:
    """Return the name, architecture and driver version of GPU 0, or "none: " and the reason why it is unavailable."""
    try:
        with closing(CudaDevice(0)) as device:
            major, minor = divmod(device.call("cuDriverGetVersion") // 10, 100)
            return f"{device.name} ({device.architecture}), driver for CUDA {major}.{minor}"
    except BackendError as error:
        return f"none: {error}"


def check_installation(model_path: Path, on_line: Callable[[str], object], **options: Unpack[BackendOptions]) -> bool:
    """Check the installed packages, and run the card's reference frame on every backend that can load the model.

    Args:
        model_path: The model file.
        on_line: Called with each line of the report, as soon as it is known.
        **options: Select the backend that is checked first, and that must be available.

    Returns:
        True if no packages conflict and every available backend matches the card's reference outputs.

    Raises:
        BackendError: If the backend that `options` select cannot run.
        ModelError: If the model cannot be loaded, or its card has no matching reference outputs.
    """
    versions = get_package_versions()
    on_line("Installed: " + ", ".join(f"{name} {version}" for name, version in versions.items()))
    on_line(f"GPU: {describe_gpu()}")
    has_passed = True
    if {"onnxruntime", "onnxruntime-gpu"} <= versions.keys():
        has_passed = False
        on_line(
            "Conflict: onnxruntime and onnxruntime-gpu overwrite each other's files. "
            "Run `pip uninstall onnxruntime onnxruntime-gpu`, then install ecam's 'cpu' or 'cuda' extra."
        )
    with Classifier(model_path, field="full", check_quality=False, **options) as selected_classifier:
        card, positive_classes = selected_classifier.card, ", ".join(selected_classifier.card.positive)
        on_line(f"Model: {card.architecture} on {card.backbone}; positive: {positive_classes}. {card.notes}".strip())
        has_passed &= _check_reference_outputs(selected_classifier, "selected", on_line)
    selected_backend = selected_classifier.backend_info
    for backend, device in BACKENDS_BY_SUFFIX[model_path.suffix.lower()]:
        if (backend, device) == (selected_backend.name, selected_backend.device_type):
            continue
        try:
            with Classifier(
                model_path, backend=backend, device=device, field="full", check_quality=False
            ) as classifier:
                has_passed &= _check_reference_outputs(classifier, "also available", on_line)
        except BackendError as error:
            on_line(f"Unavailable: {error}")
    return has_passed


def _check_reference_outputs(classifier: Classifier, role: str, on_line: Callable[[str], object]) -> bool:
    """Report and return whether the outputs for the reference frame are within tolerance of the card's."""
    card = classifier.card
    prediction = classifier.predict(create_reference_frame(card.working_height))
    assert prediction.heatmap is not None
    actual, expected = summarize_output(ModelOutput(np.array(prediction.logits), prediction.heatmap)), card.reference
    if expected is None or (len(expected.logits), len(expected.heatmap)) != (len(actual.logits), len(actual.heatmap)):
        raise ModelError("model card: `reference` is missing or has the wrong shape for this model; export it again")
    errors = compare_outputs(card, _convert_to_model_output(actual), _convert_to_model_output(expected))
    details = ", ".join(f"{name} error {error:.1e}" for name, error in errors._asdict().items())
    if errors.find_exceeded_tolerances(classifier.backend_info.precision):
        on_line(
            f"{classifier.backend} ({role}): DIFFERS FROM the card's reference outputs; {details}. "
            "Do not use it: try --precision fp32 or another backend, or export again"
        )
        return False
    on_line(f"{classifier.backend} ({role}): matches the card's reference outputs; {details}")
    return True


def _convert_to_model_output(reference: ReferenceOutput) -> ModelOutput:
    return ModelOutput(np.array(reference.logits), np.array(reference.heatmap))
