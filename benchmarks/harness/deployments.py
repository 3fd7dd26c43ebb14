"""One model in the file format of each backend. Files are built on demand, and cached until they are stale."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from functools import cached_property
from pathlib import Path
from typing import Literal

from msgspec import structs

import ecam
import ecam_export
from ecam import BackendError, Classifier, EcamError, ModelError
from ecam.array_types import Size
from ecam.backends.cuda.device import CudaDevice
from ecam.file_io import compute_sha256
from ecam.imaging.synthetic import vessel_frame
from ecam.model.model_card import ModelCard, get_engine_card_path, validate_model_file
from ecam.model.onnx_io import read_onnx
from ecam.pipelines.factory import BACKENDS_BY_SUFFIX
from ecam_export import DEFAULT_ENGINE, REFERENCE_WEIGHTS
from ecam_export.engine.build import write_engine
from ecam_export.engine.profile import EngineProfile
from ecam_export.onnx.write import ExportOptions, write_onnx
from ecam_training.fitting.quantization import quantize_network
from ecam_training.model.stored_card import read_card
from ecam_training.model.weights import load_model, save_model
from harness.local_gpu import select_local_builder, validate_local_engine
from harness.measuring import CACHE_DIRECTORY

# Each configuration is (backend, device type, precision), in order of preference.
_FLOAT_CONFIGURATIONS = [
    ("tensorrt", "cuda", "fp16"),
    ("torch", "cuda", "fp16"),
    ("torch", "cuda", "fp32"),
    ("onnxruntime", "cuda", "fp16"),
    ("onnxruntime", "cuda", "fp32"),
    ("openvino", "cpu", "bf16"),
    ("openvino", "cpu", "fp32"),
    ("onnxruntime", "cpu", "fp32"),
    ("torch", "cpu", "fp32"),
]
_EMULATED_CONFIGURATIONS = [("torch", "cpu", "fp16"), ("torch", "cpu", "bf16")]
_INT8_CONFIGURATIONS = list(
    dict.fromkeys((backend, device_type, "int8") for backend, device_type, _ in _FLOAT_CONFIGURATIONS)
)


class Deployments:
    """The ways to run one model on this machine.

    Weights are converted for every backend. An ONNX file or engine is measured as is, in the backends that load it.

    Args:
        model_path: Weights, an ONNX file or an engine. None for the reference model.
        weights_path: The weights that an ONNX file or engine was built from. By default, they are searched for.

    Attributes:
        model_path: The model's path.
        skip_reasons: Maps each deployment that could not run to the reason.

    Raises:
        ModelError: If `model_path` is missing or has an unknown suffix.
    """

    def __init__(self, model_path: Path | None, weights_path: Path | None = None) -> None:
        self.model_path = model_path or REFERENCE_WEIGHTS
        self.skip_reasons: dict[str, str] = {}
        self._explicit_weights_path = weights_path
        self._suffix = self.model_path.suffix.lower()
        validate_model_file(self.model_path)
        if self._suffix not in BACKENDS_BY_SUFFIX:
            raise ModelError(f"the model must end in one of {', '.join(BACKENDS_BY_SUFFIX)}, got {self.model_path}")

    @cached_property
    def card(self) -> ModelCard:
        """The model's card."""
        if self._suffix in (".onnx", ".safetensors"):
            return read_card(self.model_path)
        card_path = get_engine_card_path(self.model_path)
        return ModelCard.from_json(card_path.read_bytes(), card_path)

    @cached_property
    def weights_path(self) -> Path | None:
        """The weights that the model was built from, identified by the reference outputs in both cards, or None."""
        if self._suffix == ".safetensors":
            return self.model_path
        explicit_path = self._explicit_weights_path
        candidates = (
            [explicit_path] if explicit_path else [*self.model_path.parent.glob("*.safetensors"), REFERENCE_WEIGHTS]
        )
        for path in candidates:
            if load_model(path)[1].reference == self.card.reference:
                return path
        if explicit_path:
            raise EcamError(f"--weights must be the weights that {self.model_path} was built from, got {explicit_path}")
        return None

    @cached_property
    def cache_directory(self) -> Path:
        """The directory for built files, named by a hash of the model and of the source code that builds them."""
        source_paths = [path for package in (ecam, ecam_export) for path in Path(package.__path__[0]).rglob("*.py")]
        hashed_paths = [self.model_path, *sorted(source_paths), Path(__file__).with_name("peers.py")]
        return CACHE_DIRECTORY / hashlib.sha256("".join(map(compute_sha256, hashed_paths)).encode()).hexdigest()[:12]

    def require_weights_path(self) -> Path:
        """Return `weights_path`, or raise `EcamError` if it is unknown."""
        if self.weights_path is None:
            raise EcamError(f"pass --weights with the weights that {self.model_path} was built from")
        return self.weights_path

    def get_int8_timing_model_path(self) -> Path:
        """Return an INT8 export for timing only: it is quantized on synthetic frames, and not recalibrated."""
        path = self.cache_directory / "model-int8.onnx"
        if not path.exists():
            network, card = load_model(self.require_weights_path())
            quantize_network(network, (vessel_frame(seed, lesion=seed % 2 == 0)[0] for seed in range(4)))
            int8_weights_path = path.with_suffix(".safetensors")
            save_model(network, structs.replace(card, int8=True), int8_weights_path)
            write_onnx(int8_weights_path, path)
        return path

    def get_onnx_path(self, *, fp16: bool = False) -> Path:
        """Return the model itself if it is an ONNX file, and otherwise an export of its weights, in FP16 if `fp16`."""
        return self.model_path if self._suffix == ".onnx" else self._export_onnx(fp16=fp16)

    def get_fp32_onnx_path(self) -> Path:
        """Return the model itself if it is an ONNX file exported without `--fp16`, and otherwise such an export."""
        if self._suffix == ".onnx" and read_onnx(self.model_path)[1].export.precision == "fp32":
            return self.model_path
        return self._export_onnx(fp16=False)

    def _export_onnx(self, *, fp16: bool) -> Path:
        path = self.cache_directory / ("model-fp16.onnx" if fp16 else "model.onnx")
        if not path.exists():
            write_onnx(self.require_weights_path(), path, ExportOptions(fp16=fp16))
        return path

    def get_engine_path(self) -> Path:
        """Return an engine for the local GPU, built if necessary, or raise `BackendError` if there cannot be one."""
        if self._suffix != ".safetensors":
            validate_local_engine(self.model_path)
            return self.model_path
        select_local_builder()
        cached_path = self.cache_directory / "model.engine"
        for path in (DEFAULT_ENGINE, cached_path):
            with suppress(EcamError):
                if validate_local_engine(path).source_sha256 == compute_sha256(self.model_path):
                    return path
        # Never overwrite a default engine that was built from another model, or for another GPU.
        path = DEFAULT_ENGINE if self.model_path == REFERENCE_WEIGHTS and not DEFAULT_ENGINE.exists() else cached_path
        write_engine(self.model_path, path, EngineProfile())
        return path

    def get_backend_model_path(self, backend: str, device: str, precision: str) -> Path:
        """Return the file for one configuration, and build it if necessary.

        Args:
            backend: The backend's name.
            device: "cpu", "cuda" or "cuda:N".
            precision: The precision that the backend will run in.

        Returns:
            Weights, an ONNX file or an engine.

        Raises:
            BackendError: If the configuration needs a GPU or an engine that is not available.
        """
        if device != "cpu":
            with closing(CudaDevice(0)):  # without a GPU, raise before anything is built
                pass
        if backend == "torch":
            return self.model_path
        return self.get_engine_path() if backend == "tensorrt" else self.get_onnx_path(fp16=precision == "fp16")

    def open_classifiers(
        self,
        device_type: str | None = None,
        *,
        emulate: bool = False,
        field: Literal["auto", "full"] = "auto",
        check_quality: bool = True,
        sizes: Sequence[Size] = (),
        screens: Sequence[Size] = (),
    ) -> Iterator[Classifier]:
        """Open each backend and precision that runs on this machine, and record the others in `skip_reasons`.

        The classifiers compute each frame's out-of-distribution distance but never reject on it, because synthetic
        frames are unfamiliar to most models.

        Args:
            device_type: "cpu", "cuda", or None for both.
            emulate: Whether to add PyTorch's FP16 and bf16 on the CPU.
            field: Passed to `Classifier`.
            check_quality: Passed to `Classifier`.
            sizes: Passed to `Classifier`.
            screens: Passed to `Classifier`.

        Yields:
            Open classifiers, which the caller must close. The first is the default backend.
        """
        float_configurations = _FLOAT_CONFIGURATIONS + (_EMULATED_CONFIGURATIONS if emulate else [])
        for backend, device, precision in _INT8_CONFIGURATIONS if self.card.int8 else float_configurations:
            if device_type not in (None, device):
                continue
            try:
                if self._suffix != ".safetensors" and (backend, device) not in BACKENDS_BY_SUFFIX[self._suffix]:
                    raise BackendError(f"it cannot load a {self._suffix} file; pass weights to measure every backend")
                yield Classifier(
                    self.get_backend_model_path(backend, device, precision),
                    backend=backend,
                    device=device,
                    precision=precision,
                    field=field,
                    check_quality=check_quality,
                    distance_limit=math.inf,
                    sizes=sizes,
                    screens=screens,
                )
            except BackendError as error:
                reason = str(error).removeprefix(f"{backend} on {device}: ")
                self.skip_reasons[f"{backend} {device} {precision}"] = reason

    def print_skip_reasons(self) -> None:
        """Print one line for each deployment that could not run."""
        for name, reason in self.skip_reasons.items():
            print(f"Skipped: {name}: {reason}")
