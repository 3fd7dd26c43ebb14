"""Selecting TensorRT or TensorRT-RTX, and building a strongly typed plan with it through Polygraphy."""

import contextlib
import importlib.util
import io
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import onnx

from ecam.backends.cuda.device import CudaDevice
from ecam.backends.cuda.engine_card import BUILDER_EXTRAS
from ecam.errors import BackendError, ModelError, summarize_error
from ecam.log import logger
from ecam.optional_imports import import_optional


@dataclass(frozen=True)
class EngineBuilder:
    """An installed TensorRT library, and the GPUs that it builds for.

    Attributes:
        name: The library's module name.
        version: Its version. Only the same version can load its plans.
        targets: The GPU architectures that its plans run on, such as "sm_89".
        gpu_name: The GPU model that standard TensorRT tunes a plan on. None for TensorRT-RTX.
    """

    name: Literal["tensorrt", "tensorrt_rtx"]
    version: str
    targets: tuple[str, ...]
    gpu_name: str | None = None

    @property
    def is_rtx(self) -> bool:
        """Whether the library is TensorRT-RTX."""
        return self.name == "tensorrt_rtx"


def select_builder(name: str) -> EngineBuilder:
    """Select and import a builder.

    Standard TensorRT builds for the first local GPU. TensorRT-RTX builds for all that it supports, and needs none.

    Args:
        name: "tensorrt", "tensorrt_rtx", or "auto" to prefer standard TensorRT if it is installed and has a GPU.

    Returns:
        The builder.

    Raises:
        BackendError: If the library is not installed, or is standard TensorRT on a machine without a GPU.
    """
    gpu_name, architecture, device_error = None, "", ""
    try:
        with contextlib.closing(CudaDevice(0)) as device:
            gpu_name, architecture = device.name, device.architecture
    except BackendError as error:
        device_error = str(error)
        logger.debug("no GPU is available to build an engine on: %s", error)
    if name == "auto":
        is_standard_preferred = importlib.util.find_spec("tensorrt") and (
            gpu_name or not importlib.util.find_spec("tensorrt_rtx")
        )
        name = "tensorrt" if is_standard_preferred else "tensorrt_rtx"
    trt = import_optional(name, BUILDER_EXTRAS[name])
    if name == "tensorrt_rtx":
        targets = tuple(f"sm_{member[2:]}" for member in trt.ComputeCapability.__members__ if member.startswith("SM"))
        return EngineBuilder("tensorrt_rtx", trt.__version__, targets)
    if gpu_name is None:
        raise BackendError(
            f"TensorRT needs a GPU to build an engine, but {device_error}; ecam's 'rtx' extra builds without one"
        )
    return EngineBuilder("tensorrt", trt.__version__, (architecture,), gpu_name)


def build_plan(
    model: onnx.ModelProto, input_shapes: Sequence[Mapping[str, tuple[int, ...]]], builder: EngineBuilder
) -> bytes:
    """Build a strongly typed plan: each layer's precision is that of its tensors in the ONNX graph.

    Args:
        model: The graph to build.
        input_shapes: The min, opt and max points of the optimization profile. Each maps every input name to a shape.
        builder: The result of `select_builder`.

    Returns:
        The serialized plan.

    Raises:
        ModelError: If the build fails, or the graph is invalid at the profile's min or max point.
        BackendError: If Polygraphy is not installed, or this process has already imported it for the other builder.
    """
    os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = "1" if builder.is_rtx else "0"  # Polygraphy reads it once, on import
    polygraphy = import_optional("polygraphy.backend.trt", BUILDER_EXTRAS[builder.name])
    if builder.is_rtx != import_optional("polygraphy.config", "rtx").USE_TENSORRT_RTX:
        raise BackendError(
            f"cannot build with {builder.name}, because Polygraphy was imported for the other builder; "
            "build in a new process"
        )
    profile = polygraphy.Profile()
    for input_name in input_shapes[0]:
        profile.add(input_name, *(shapes[input_name] for shapes in input_shapes))
    if builder.is_rtx:
        capabilities = [divmod(int(target.removeprefix("sm_")), 10) for target in builder.targets]
        create_config = import_optional("polygraphy.backend.tensorrt_rtx", "rtx").CreateConfigRTX
        config = polygraphy.PostprocessConfig(
            create_config(profiles=[profile], compute_capabilities=capabilities), _require_user_allocation
        )
    else:
        config = polygraphy.CreateConfig(profiles=[profile])

    build_log = io.StringIO()
    try:
        with contextlib.redirect_stdout(build_log), contextlib.redirect_stderr(build_log):
            network = polygraphy.network_from_onnx_bytes(model.SerializeToString(), strongly_typed=True)
            plan = bytes(polygraphy.engine_bytes_from_network(network, config))
    except import_optional("polygraphy.exception", "rtx").PolygraphyException as error:
        error_lines = (line for line in build_log.getvalue().splitlines() if "[E]" in line)
        cause = next(error_lines, summarize_error(error))
        raise ModelError(f"{builder.name} could not build the engine: {cause}") from error
    if "self-consistent" in build_log.getvalue():  # TensorRT only warns, although the engine is unusable
        raise ModelError(
            "TensorRT reports that the graph is invalid at the profile's min or max size; change --min or --max"
        )
    return plan


def _require_user_allocation(_builder: Any, _network: Any, config: Any) -> None:
    """Forbid TensorRT-RTX to allocate memory during inference, which a CUDA graph cannot capture."""
    config.set_flag(import_optional("tensorrt_rtx", "rtx").BuilderFlag.REQUIRE_USER_ALLOCATION)
