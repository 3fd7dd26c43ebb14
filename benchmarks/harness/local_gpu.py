"""Checks that an engine can run on the local GPU. They raise `BackendError`, so that a benchmark skips the backend."""

from contextlib import closing
from pathlib import Path

from ecam import BackendError, ModelError
from ecam.backends.cuda.device import CudaDevice
from ecam.backends.cuda.engine_card import read_engine_card, validate_engine_gpu
from ecam.model.model_card import EngineInfo
from ecam_export.engine.builder import EngineBuilder, select_builder


def select_local_builder() -> EngineBuilder:
    """Return the default builder, or raise `BackendError` if its engines cannot run on the first GPU."""
    builder = select_builder("auto")
    with closing(CudaDevice(0)) as device:
        if device.architecture not in builder.targets:
            raise BackendError(f"{builder.name} does not support the {device.name} ({device.architecture})")
    return builder


def validate_local_engine(path: Path) -> EngineInfo:
    """Return the build information of the engine at `path`, or raise `BackendError` if the first GPU cannot run it."""
    _, engine_info = read_engine_card(path)
    with closing(CudaDevice(0)) as device:
        try:
            validate_engine_gpu(path, engine_info, device)
        except ModelError as error:
            raise BackendError(str(error)) from error
    return engine_info
