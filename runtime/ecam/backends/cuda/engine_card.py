"""Reading a TensorRT engine's model card, and checking that the engine is compatible with this machine."""

import platform
from pathlib import Path

from ecam.backends.cuda.device import CudaDevice
from ecam.errors import BackendUnavailableError, ModelError
from ecam.file_io import compute_sha256
from ecam.model.model_card import EngineInfo, ModelCard, get_engine_card_path
from ecam.optional_imports import import_optional

BUILDER_EXTRAS = {"tensorrt": "tensorrt", "tensorrt_rtx": "rtx"}
"""Maps each engine builder's module name to the extra that installs it."""
REBUILD_HINT = "rebuild the engine on this machine with `ecam build-engine`"
"""The end of each error message about an unusable engine."""


def read_engine_card(path: Path) -> tuple[ModelCard, EngineInfo]:
    """Read an engine's model card, and check the engine's checksum, TensorRT version and platform against it.

    Args:
        path: The engine file.

    Returns:
        The model card, and its `engine` section.

    Raises:
        ModelError: If the card is missing or invalid, or the engine is corrupt or incompatible.
        BackendUnavailableError: If the TensorRT package that built the engine is not installed.
    """
    card_path = get_engine_card_path(path)
    if not card_path.is_file():
        raise ModelError(
            f"{path} needs its model card, {card_path.name}, in the same directory; copy both files, or {REBUILD_HINT}"
        )
    try:
        card = ModelCard.from_json(card_path.read_bytes(), card_path)
    except ModelError as error:
        raise ModelError(f"{error}; or {REBUILD_HINT}") from error
    if (engine_info := card.engine) is None:
        raise ModelError(f"{card_path} has no `engine` section; {REBUILD_HINT}")
    card.validate_runtime_compatible(path)
    if engine_info.largest_screen is None:
        raise ModelError(f"{path} is from ecam 0.1, whose engines do not contain the screen graph; {REBUILD_HINT}")
    if engine_info.sha256 != compute_sha256(path):
        raise ModelError(
            f"{path} is truncated or was replaced: its SHA-256 differs from that in {card_path.name}; {REBUILD_HINT}"
        )
    builder_name = engine_info.builder
    try:
        installed_version = import_optional(builder_name, BUILDER_EXTRAS[builder_name]).__version__
    except BackendUnavailableError as error:
        raise BackendUnavailableError(f"{path} loads only in {builder_name}: {error}; or {REBUILD_HINT}") from error
    if (installed_version, get_platform_name()) != (engine_info.version, engine_info.system):
        raise ModelError(
            f"{path} was built by {builder_name} {engine_info.version} on {engine_info.system}, "
            f"but this machine has version {installed_version} on {get_platform_name()}; {REBUILD_HINT}"
        )
    return card, engine_info


def get_platform_name() -> str:
    """Return this machine's operating system and CPU architecture, such as "Linux x86_64"."""
    return f"{platform.system()} {platform.machine()}"


def validate_engine_gpu(path: Path, engine_info: EngineInfo, device: CudaDevice) -> None:
    """Check that an engine was built for a GPU. TensorRT only warns about an engine tuned on another GPU model.

    Args:
        path: The engine file, for the error message.
        engine_info: The `engine` section of its model card.
        device: The GPU that is to run it.

    Raises:
        ModelError: If the engine was built for other architectures, or tuned on another GPU model.
    """
    if device.architecture not in engine_info.targets:
        raise ModelError(
            f"{path} was built for {', '.join(engine_info.targets)}, "
            f"but this {device.name} is {device.architecture}; {REBUILD_HINT}"
        )
    if engine_info.gpu not in (None, device.name):
        raise ModelError(f"{path} was tuned on {engine_info.gpu}, but this GPU is {device.name}; {REBUILD_HINT}")
