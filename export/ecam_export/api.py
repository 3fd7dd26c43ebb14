"""The Python equivalents of `ecam export` and `ecam build-engine`.

Heavy dependencies are imported inside the functions, so that importing this module stays fast.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from ecam.errors import EcamError
from ecam.optional_imports import require_extra
from ecam.options import BoxLike, PathLike, SizeLike, parse_boxes, parse_field, parse_number, parse_path, parse_size
from ecam_export.default_paths import DEFAULT_ENGINE, DEFAULT_ONNX, REFERENCE_WEIGHTS

if TYPE_CHECKING:
    from ecam.imaging.geometry import Field
    from ecam.model.model_card import EngineInfo, ModelCard
    from ecam_export.onnx.screen import FixedScreen


@dataclass(frozen=True)
class ExportResult:
    """The result of `export` or `build_engine`.

    It is path-like, so it can be passed to `ecam.Classifier` or `build_engine`. A notebook displays its summary and
    tables.

    Attributes:
        path: The ONNX file or engine that was written.
        card: The file's model card.
        summary: The text that the equivalent command prints.
        tables: Maps a table name to its rows. `export` gives `parity`, with the keys `size`, `output`, `error` and
            `tolerance`. `build_engine` gives `profile`, with the keys `point`, `batch`, `width` and `height`.
    """

    path: Path
    card: "ModelCard" = field(repr=False)
    summary: str = field(repr=False)
    tables: dict[str, list[dict[str, object]]] = field(repr=False)

    def __fspath__(self) -> str:
        return str(self.path)

    def _repr_html_(self) -> str:
        from ecam.render.notebook import render_notebook_html

        return render_notebook_html(self.summary, self.tables)


def export(
    weights: PathLike | None = None,
    out: PathLike | None = None,
    *,
    fp16: bool = False,
    all_scales: bool = False,
    size: SizeLike | None = None,
    float_input: bool = False,
    screen: SizeLike | None = None,
    field: "str | Field | None" = None,
    exclude: BoxLike | Iterable[BoxLike] = (),
) -> ExportResult:
    """Export trained weights to one self-contained ONNX file, as `ecam export` does.

    The graph is compared with the PyTorch network before it is written. A size is (width, height) in pixels, or "WxH".
    `size`, `float_input` and `screen` produce a file for other hosts, which `ecam.Classifier` does not load.

    Args:
        weights: A `.safetensors` file, or the result of `ecam_training.train`. By default, the reference model.
        out: The `.onnx` file to write. By default, `build/model.onnx`.
        fp16: Whether to compute the convolutions in FP16. Not allowed for an INT8 model.
        all_scales: Whether to add the `ecams` output, which has each class's logit map at every scale.
        size: A fixed input size, with a batch size of 1. By default, batch size, height and width are dynamic.
        float_input: Whether the input is (N, 3, H, W) float32 from 0 to 255, instead of (N, H, W, 3) uint8.
        screen: A fixed screen size. The file then takes a raw screen and outputs `score`, `heatmap` and `reason`, and
            test vectors are written beside it. Requires `field`, and excludes `all_scales`, `size` and `float_input`.
        field: The field of view on that screen: "full", "[rectangle|round|octagon:]X,Y,W,H" or an `ecam.Field`.
        exclude: One box or several to exclude from `field`, each (x, y, width, height) in pixels or "X,Y,W,H".

    Returns:
        The file's path and card, and the measured errors in `tables["parity"]`.

    Raises:
        EcamError: If an argument is invalid, or two arguments conflict.
        ModelError: If the weights cannot be loaded or exported, or an output's error exceeds its tolerance.
        BackendError: If the `train` extra is not installed.
    """
    with require_extra("train"):
        from ecam_export.onnx import write
        from ecam_export.onnx.vectors import get_vectors_directory

    output_path = parse_path(out or DEFAULT_ONNX)
    fixed_screen = _parse_screen_options(screen, field, exclude)
    options = write.ExportOptions(
        fp16=fp16,
        all_scales=all_scales,
        size=parse_size(size) if size else None,
        float_input=float_input,
        screen=fixed_screen,
    )
    exported = write.write_onnx(parse_path(weights or REFERENCE_WEIGHTS), output_path, options)
    lines = [f"Wrote {output_path}. Its outputs match those of the unoptimized PyTorch network."]
    if fixed_screen:
        lines.append(f"Its test vectors are in {get_vectors_directory(output_path)}.")
    parity_rows = [check._asdict() for check in exported.parity_checks]
    return ExportResult(output_path, exported.card, "\n".join(lines), {"parity": parity_rows})


def build_engine(
    model: PathLike | None = None,
    out: PathLike | None = None,
    *,
    min: SizeLike | None = None,
    opt: SizeLike | None = None,
    max: SizeLike | None = None,
    batch: int | str = 1,
    builder: str = "auto",
    screen: SizeLike | None = None,
    field: "str | Field | None" = None,
    exclude: BoxLike | Iterable[BoxLike] = (),
) -> ExportResult:
    """Build a TensorRT engine and write its card beside it, as `ecam build-engine` does.

    The engine is FP16, or INT8 for a model that was trained for INT8. A size is (width, height) in pixels, or "WxH".
    `min`, `opt` and `max` are working sizes: those of a field of view after it is resized for the network.

    Args:
        model: A `.safetensors` or `.onnx` file, or the result of `export`. By default, the reference model. Building
            from ONNX does not need PyTorch.
        out: The `.engine` or `.plan` file to write. By default, `build/model.engine`.
        min: The smallest size in the optimization profile. By default 224x308, scaled to the model's working height,
            or 32x32 for a model at native scale.
        opt: The size to optimize for. By default, `max`.
        max: The largest size. By default 696x308, scaled likewise, or 696x696 for a model at native scale.
        batch: The maximum batch size, at least 1.
        builder: "tensorrt", "tensorrt_rtx" or "auto". "auto" selects TensorRT if it is installed and a GPU is present,
            and otherwise TensorRT-RTX, which builds without a GPU.
        screen: A fixed screen size, as for `export`. Requires `field`, and excludes `min`, `opt`, `max` and `batch`.
        field: The field of view on that screen: "full", "[rectangle|round|octagon:]X,Y,W,H" or an `ecam.Field`.
        exclude: One box or several to exclude from `field`, each (x, y, width, height) in pixels or "X,Y,W,H".

    Returns:
        The engine's path and card, and its optimization profile in `tables["profile"]`.

    Raises:
        EcamError: If an argument is invalid, or two arguments conflict.
        ModelError: If the model cannot be loaded, fails at a size in the profile, or is rejected by the builder.
        BackendError: If the builder is not installed, or needs a GPU and finds none.
    """
    from ecam.backends.cuda.engine_card import BUILDER_EXTRAS
    from ecam.model.model_card import ModelCard, get_engine_card_path
    from ecam_export.engine import build
    from ecam_export.engine.profile import EngineProfile

    if builder not in ("auto", *BUILDER_EXTRAS):
        raise EcamError(f"`builder` must be auto, {' or '.join(BUILDER_EXTRAS)}, got {builder!r}")
    min_size, opt_size, max_size = (parse_size(size) if size else None for size in (min, opt, max))
    output_path = parse_path(out or DEFAULT_ENGINE)
    profile = EngineProfile(min_size, opt_size, max_size, parse_number("batch", batch, int) or 0)
    source_path = parse_path(model or REFERENCE_WEIGHTS)
    fixed_screen = _parse_screen_options(screen, field, exclude)
    engine_info = build.write_engine(source_path, output_path, profile, builder_name=builder, screen=fixed_screen)

    card = ModelCard.from_json(get_engine_card_path(output_path).read_bytes(), output_path)
    profile_rows: list[dict[str, object]] = [
        {"point": point, "batch": batch_size, "width": width, "height": height}
        for point, (batch_size, height, width, _) in zip(("min", "opt", "max"), engine_info.profile, strict=True)
    ]
    summary = _format_engine_summary(output_path, card, engine_info)
    return ExportResult(output_path, card, summary, {"profile": profile_rows})


def _format_engine_summary(path: Path, card: "ModelCard", info: "EngineInfo") -> str:
    from ecam_export.onnx.vectors import get_vectors_directory

    lines = [f"Wrote {path} and its card with {info.builder} {info.version}, for {info.size_range_text}."]
    if info.largest_screen:
        lines.append("Those are working sizes. Screens may be up to {}x{}.".format(*info.largest_screen))
    elif get_vectors_directory(path).is_dir():
        lines.append(f"Its test vectors are in {get_vectors_directory(path)}.")
    precision = "The backbone is INT8" if card.int8 else f"{info.fp16_convolutions} convolutions are FP16"
    lines.append(f"{precision}, and the pooling is FP32.")
    if info.rtx_only:
        compatibility = "RTX-only: it loads in tensorrt-rtx, not in standard TensorRT."
    else:
        compatibility = "It is a standard TensorRT plan."
    lines.append(f"It targets {info.gpu or ', '.join(info.targets)} on {info.system}. {compatibility}")
    return "\n".join(lines)


def _parse_screen_options(
    size: SizeLike | None, field: "str | Field | None", exclude: BoxLike | Iterable[BoxLike]
) -> "FixedScreen | None":
    from ecam_export.onnx.screen import FixedScreen

    return FixedScreen.from_options(
        parse_size(size) if size else None, parse_field(field) if field else None, parse_boxes(exclude)
    )
