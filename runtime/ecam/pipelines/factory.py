"""Selection of the fastest backend that works, and creation of its pipeline."""

import re
from pathlib import Path
from typing import NamedTuple

from ecam.backends.base import BackendInfo, BackendOptions, GraphBackend, NetworkBackend
from ecam.errors import BackendError, BackendUnavailableError, ModelError, UnsupportedPrecisionError
from ecam.log import logger
from ecam.model.model_card import validate_model_file
from ecam.model.onnx_io import read_runtime_onnx
from ecam.optional_imports import import_optional
from ecam.pipelines.cpu import CpuPipeline
from ecam.pipelines.gpu import GpuPipeline

BACKENDS = ("tensorrt", "onnxruntime", "openvino", "torch")
BACKENDS_BY_SUFFIX = {
    ".onnx": (("onnxruntime", "cuda"), ("openvino", "cpu"), ("onnxruntime", "cpu")),
    ".safetensors": (("torch", "cuda"), ("torch", "cpu")),
    ".engine": (("tensorrt", "cuda"),),
    ".plan": (("tensorrt", "cuda"),),
}
"""The backend names and device types that can run each type of model file, fastest first."""
PRECISIONS = ("auto", "fp32", "fp16", "bf16", "int8")

# The runtime's only dependency on a higher layer, which is why it is imported by name.
_TORCH_BACKEND_MODULE = "ecam_export.fusion.torch_backend"


class _BackendFailure(NamedTuple):
    """Why a candidate backend was not used.

    It does not keep the exception, whose traceback would keep the failed backend's model in memory.

    Attributes:
        description: The backend and the device type, such as "torch on cuda".
        message: The error message.
        is_expected: True if the backend is absent or lacks the precision, False if it is present and has failed.
    """

    description: str
    message: str
    is_expected: bool


def create_pipeline(
    path: Path,
    *,
    backend: str,
    device: str | None,
    precision: str,
    threads: int | None,
    warmup_size_count: int,
    check_quality: bool,
) -> tuple[CpuPipeline | GpuPipeline, BackendInfo]:
    """Load a model on the fastest backend that works, among those that the arguments allow.

    A backend that is absent or lacks the precision is skipped with a DEBUG message. If a backend fails for another
    reason and a slower one is used instead, that is logged as a WARNING.

    Args:
        path: The model file. Its suffix determines the candidate backends.
        backend: `auto` or one of `BACKENDS`.
        device: `cpu`, `cuda` or `cuda:N`; None or `auto` for any.
        precision: One of `PRECISIONS`.
        threads: The number of CPU threads; None for the backend's default.
        warmup_size_count: The number of field sizes that the caller will warm the pipeline up for.
        check_quality: Whether the pipeline rejects frames of poor quality.

    Returns:
        The pipeline, which the caller must close, and the backend that was selected.

    Raises:
        BackendError: If an argument is invalid, or no allowed backend can run the model.
        ModelError: If the file is missing or is not a valid model.
    """
    device = str(device or "auto")
    _validate_backend_arguments(backend, device, precision)
    validate_thread_count(threads)
    validate_model_file(path)
    requested_device_type, _, gpu_index = device.partition(":")
    failures: list[_BackendFailure] = []
    for name, device_type in _list_candidate_backends(path, backend, requested_device_type):
        is_gpu = device_type == "cuda"
        options = BackendOptions(int(gpu_index or 0) if is_gpu else None, precision, threads, warmup_size_count)
        pipeline: CpuPipeline | GpuPipeline
        try:
            if is_gpu:
                pipeline = GpuPipeline(_create_gpu_backend(name, path, options), check_quality=check_quality)
            else:
                pipeline = CpuPipeline(_create_cpu_backend(name, path, options), check_quality=check_quality)
        except BackendError as error:
            is_expected = isinstance(error, BackendUnavailableError | UnsupportedPrecisionError)
            failures.append(_BackendFailure(f"{name} on {device_type}", str(error), is_expected))
            continue
        backend_info = BackendInfo(name, options.device, pipeline.precision)
        _log_backend_selection(path, backend_info, failures)
        return pipeline, backend_info
    raise BackendError("; ".join(f"{failure.description}: {failure.message}" for failure in failures))


def validate_thread_count(threads: int | None) -> None:
    """Raise `BackendError` unless `threads` is None or at least 1."""
    if threads is not None and threads < 1:
        raise BackendError(f"`threads` must be at least 1, got {threads}")


def _validate_backend_arguments(backend: str, device: str, precision: str) -> None:
    if backend not in ("auto", *BACKENDS):
        raise BackendError(f"`backend` must be one of auto, {', '.join(BACKENDS)}, got {backend!r}")
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise BackendError(f"`device` must be auto, cpu, cuda or cuda:N, got {device!r}")
    if precision not in PRECISIONS:
        raise BackendError(f"`precision` must be one of {', '.join(PRECISIONS)}, got {precision!r}")


def _list_candidate_backends(path: Path, requested_backend: str, requested_device_type: str) -> list[tuple[str, str]]:
    """Return the entries of `BACKENDS_BY_SUFFIX` that match the file and the request, and raise if there are none."""
    if (supported_backends := BACKENDS_BY_SUFFIX.get(path.suffix.lower())) is None:
        raise ModelError(f"{path} is not a model file; its suffix must be one of {', '.join(BACKENDS_BY_SUFFIX)}")
    candidates = [
        (name, device_type)
        for name, device_type in supported_backends
        if requested_backend in ("auto", name) and requested_device_type in ("auto", device_type)
    ]
    if not candidates:
        supported_text = " or ".join(f"{name} on {device_type}" for name, device_type in supported_backends)
        raise BackendError(
            f"a {path.suffix} file runs with {supported_text}, got backend {requested_backend!r} and device "
            f"{requested_device_type!r}; for another backend, use the weights, `ecam export` or `ecam build-engine`"
        )
    return candidates


def _log_backend_selection(path: Path, selected: BackendInfo, failures: list[_BackendFailure]) -> None:
    """Log the selected backend, and why each faster candidate was not used."""
    for failure in failures:
        if failure.is_expected:
            logger.debug("skipped %s: %s", failure.description, failure.message)
        else:
            logger.warning("%s failed, falling back to %s: %s", failure.description, selected, failure.message)
    logger.debug("selected %s for %s", selected, path)


# Each backend's module imports its library, so these two functions import only the module that is being tried.
def _create_cpu_backend(name: str, path: Path, options: BackendOptions) -> NetworkBackend:
    if name == "openvino":
        from ecam.backends.openvino_cpu import OpenVinoBackend

        return OpenVinoBackend(path, options)
    if name == "onnxruntime":
        from ecam.backends.onnxruntime_cpu import OnnxRuntimeCpuBackend

        return OnnxRuntimeCpuBackend(*read_runtime_onnx(path), options)
    backend: NetworkBackend = import_optional(_TORCH_BACKEND_MODULE, "train").TorchCpuBackend(path, options)
    return backend


def _create_gpu_backend(name: str, path: Path, options: BackendOptions) -> GraphBackend:
    if name == "tensorrt":
        from ecam.backends.cuda.tensorrt_backend import create_gpu_backend
    elif name == "onnxruntime":
        from ecam.backends.cuda.onnxruntime_backend import create_gpu_backend
    else:
        create_gpu_backend = import_optional(_TORCH_BACKEND_MODULE, "train").create_gpu_backend
    return create_gpu_backend(path, options)
