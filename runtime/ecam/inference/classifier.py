"""`Classifier`: loads a model, and turns frames into predictions."""

import copy
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from typing_extensions import Self

from ecam.array_types import Size
from ecam.backends.base import BackendInfo, HeatmapMode
from ecam.errors import BackendError, EcamError, FrameError, ModelError
from ecam.imaging.field_detection.detector import detect_field, is_underexposed
from ecam.imaging.field_detection.thumbnail import Thumbnail
from ecam.imaging.frame import Frame
from ecam.imaging.geometry import Box, CropGeometry, Field, get_crop_geometry
from ecam.imaging.gpu_arrays import get_array_module, use_array_device
from ecam.imaging.pixel_formats import PixelOrder
from ecam.imaging.resize import paste_heatmap
from ecam.inference.prediction import Prediction
from ecam.inference.warmup import ScreenOption, create_warmup_requests, parse_screen_format
from ecam.log import logger
from ecam.media.frame_conversion import FrameLike, convert_to_frame
from ecam.model.model_card import ModelCard
from ecam.options import PathLike
from ecam.pipelines.base import InferenceRequest, PipelineOutput
from ecam.pipelines.cpu import CpuPipeline
from ecam.pipelines.factory import create_pipeline, validate_thread_count
from ecam.pipelines.gpu import GpuPipeline
from ecam.postprocessing.regions import LocalScoreMap
from ecam.postprocessing.scoring import ClassLogitMaps, compute_frame_score, get_local_mean_filter
from ecam.rejection import TOO_DARK, UNFAMILIAR, Rejection

FieldOption = Field | Literal["auto", "full"]
"""A fixed field of view, "auto" to detect it in each frame, or "full" for the whole frame."""


class _SubmittedFrame(NamedTuple):
    """What is needed, besides the pipeline's result, to build the prediction for a frame that has a field of view."""

    frame_size: Size
    field: Field
    geometry: CropGeometry


class Classifier:
    """A model, loaded on the fastest backend that the arguments allow.

    A classifier is thread-safe: threads preprocess their frames in parallel, and run the network one at a time. It
    remains usable after an error. Use it in a `with` block, or call `close`, to release the backend.

    Args:
        path: The model file: `.onnx`, `.safetensors`, or a TensorRT `.engine` or `.plan` with its card beside it.
        backend: `"tensorrt"`, `"onnxruntime"`, `"openvino"` or `"torch"`; or `"auto"` for the fastest that can run the
            file. An explicit `backend`, `device` or `precision` never falls back to another.
        device: `"cpu"`, `"cuda"` or `"cuda:N"`; or None for a GPU if one is usable, and otherwise the CPU.
        precision: `"fp32"`, `"fp16"`, `"bf16"` or `"int8"`; or `"auto"` for the backend's default for this model.
        threads: The number of CPU threads that run the network; None for the backend's default.
        threshold: The score, between 0 and 1, at or above which a frame is positive; None for the model card's.
        field: The field of view: `"auto"` to detect it in each frame, `"full"` for the whole frame, or a `Field`.
        exclude: Boxes `(x, y, width, height)`, in the frame's pixels, to exclude from the field of view.
        check_quality: False to score every frame, including those that would be rejected. If no field of view is
            detected, the whole frame is then scored.
        distance_limit: The `Prediction.distance` above which a frame is rejected as unfamiliar; None for the model
            card's, or `math.inf` for no limit.
        sizes: The `(width, height)` of each expected field of view, in the frame's pixels. The backend is warmed up for
            them now, so that their first frames are not delayed.
        screens: For a GPU backend, the frames that will contain the fields of `sizes`: `(width, height)` for RGB, or
            `(width, height, order)` with an `order` as for `predict`.

    Attributes:
        card: The model card, with the model's `classes`, `positive` classes, `working_height` and provenance.
        backend: The selected backend, device and precision as text, such as `"openvino cpu fp32"`.
        backend_info: The same selection, with the attributes `name`, `device`, `device_type` and `precision`.
        precision: The precision in which the model runs.
        threads: The `threads` argument.
        threshold: The threshold in effect.
        distance_limit: The distance limit in effect. It is infinite by default for a model without feature statistics.
        field: The `field` argument.
        check_quality: The `check_quality` argument.

    Raises:
        ModelError: If the file is missing or corrupt, was exported for another host, or is an engine for another
            TensorRT version or GPU.
        BackendError: If `backend`, `device`, `precision` or `threads` is invalid, or no allowed backend can run.
        FrameError: If an item of `sizes` or `screens` is not a size or pixel format that the model accepts.
        EcamError: If `threshold` or `distance_limit` is out of range, or an item of `screens` is malformed.
    """

    card: ModelCard
    backend: str
    backend_info: BackendInfo
    precision: str
    threads: int | None
    threshold: float
    distance_limit: float
    field: FieldOption
    check_quality: bool

    def __init__(
        self,
        path: PathLike,
        *,
        backend: str = "auto",
        device: str | None = None,
        precision: str = "auto",
        threads: int | None = None,
        threshold: float | None = None,
        field: FieldOption = "auto",
        exclude: Iterable[tuple[int, int, int, int]] = (),
        check_quality: bool = True,
        distance_limit: float | None = None,
        sizes: Iterable[tuple[int, int]] = (),
        screens: Iterable[ScreenOption] = (),
    ) -> None:
        if threshold is not None and not 0 < threshold < 1:
            raise EcamError(f"`threshold` must be between 0 and 1, got {threshold}")
        if distance_limit is not None and not distance_limit > 0:
            raise EcamError(f"`distance_limit` must be greater than 0, got {distance_limit}")
        field_sizes, screen_formats = tuple(sizes), tuple(map(parse_screen_format, screens))
        pipeline, self.backend_info = create_pipeline(
            Path(path),
            backend=backend,
            device=device,
            precision=precision,
            threads=threads,
            warmup_size_count=len(field_sizes),
            check_quality=check_quality,
        )
        self._attach_pipeline(pipeline, threads)
        self.card, self.precision, self.backend = pipeline.card, pipeline.precision, str(self.backend_info)
        self.field, self._excluded_boxes, self.check_quality = field, tuple(exclude), check_quality
        self.threshold = self.card.threshold if threshold is None else threshold
        self.distance_limit = distance_limit or self.card.distance_limit
        try:
            pipeline.warm_up(list(create_warmup_requests(field_sizes, screen_formats, self.card.working_height)))
        except BaseException:
            self.close()
            raise

    @property
    def settings(self) -> tuple[object, ...]:
        """The options that affect predictions, other than the model and the backend, for use in a cache key."""
        return self.threshold, self.distance_limit, self.field, self._excluded_boxes, self.check_quality

    def predict(
        self,
        frame: FrameLike,
        order: PixelOrder = "rgb",
        *,
        heatmap: HeatmapMode = True,
        field: FieldOption | None = None,
        stream: int | None = None,
    ) -> Prediction:
        """Score one frame.

        Args:
            frame: A uint8 array in host or GPU memory, a PIL image or an `av.VideoFrame`, of at least 16x16 pixels. It
                is not modified, and its buffer may be reused when the call returns.
            order: The pixel format of an array. `"rgb"` and `"bgr"` have the shape (H, W, 3); `"rgba"`, `"bgra"`,
                `"rgbx"` and `"bgrx"` (H, W, 4); `"nv12"` (H * 3 / 2, W); and `"uyvy"` and `"yuy2"` (H, W, 2). A `Yuv`
                also specifies the color matrix and range. It is ignored for a PIL image and an `av.VideoFrame`.
            heatmap: True for a NumPy heatmap, False for none, or `"device"` for a CuPy array on the backend's GPU.
            field: Overrides the classifier's `field` for this call. `exclude` still applies.
            stream: The handle of the CUDA stream that is writing a GPU frame, if the array's interface does not name
                it. The stream is synchronized before the frame is read.

        Returns:
            The prediction. A frame that cannot be assessed is not an error: its prediction has a `reason`.

        Raises:
            FrameError: If the frame's type, dtype, shape or size is invalid, if the field of view lies outside the
                frame, or if its working size is outside an engine's profile.
            ModelError: If the model cannot be compiled, or its output is not finite.
            BackendError: If the backend fails, or `heatmap` is `"device"` with a CPU backend.
            EcamError: If the classifier is closed, or `field` is invalid.
        """
        return self.predict_batch([frame], order, heatmap=heatmap, field=field, stream=stream)[0]

    def predict_batch(
        self,
        frames: Iterable[FrameLike],
        order: PixelOrder = "rgb",
        *,
        heatmap: HeatmapMode = True,
        field: FieldOption | None = None,
        stream: int | None = None,
    ) -> list[Prediction]:
        """Score several frames, in batches where their sizes allow it.

        The results equal those of `predict`, apart from floating-point rounding.

        Args:
            frames: Frames as for `predict`, which may differ in size, or one array with a leading batch axis. A
                generator may yield the same buffer repeatedly, with new contents each time.
            order: The pixel format of all the frames, as for `predict`.
            heatmap: As for `predict`.
            field: As for `predict`.
            stream: As for `predict`.

        Returns:
            One prediction per frame, in the same order.

        Raises:
            EcamError: As for `predict`. An error in one frame fails the whole call.
        """
        self._pipeline.validate_open()
        if heatmap == "device" and self.backend_info.device_type != "cuda":
            raise BackendError(f"heatmap='device' requires a GPU backend, got {self.backend}")
        is_borrowed = not isinstance(frames, Sequence | np.ndarray)  # a generator may reuse one buffer
        # A frame without a field of view never reaches the pipeline, so its prediction is complete at once.
        entries: list[Prediction | _SubmittedFrame] = []

        def generate_requests() -> Iterator[InferenceRequest]:
            for frame_like in frames:
                frame = convert_to_frame(frame_like, order, stream)
                frame_field = self._resolve_field(frame, field or self.field)
                if isinstance(frame_field, Rejection):
                    entries.append(Prediction(frame.size, Box(0, 0, *frame.size), None, frame_field.reason))
                else:
                    geometry = get_crop_geometry(frame_field, frame.size, self.card.working_height)
                    entries.append(_SubmittedFrame(frame.size, frame_field, geometry))
                    yield InferenceRequest(frame, geometry, is_borrowed=is_borrowed)

        results = iter(self._pipeline.run(generate_requests(), "device" if heatmap == "device" else bool(heatmap)))
        return [
            entry if isinstance(entry, Prediction) else self._build_prediction(entry, next(results))
            for entry in entries
        ]

    def warm(self, frame: FrameLike, order: PixelOrder = "rgb", *, stream: int | None = None) -> None:
        """Warm the backend up for frames with the size, pixel format and field of view of an example.

        This is an alternative to the `sizes` and `screens` arguments. If no field of view is detected, as in a black
        frame, the backend is warmed up for the whole frame, provided that it accepts that size.

        Args:
            frame: A typical frame, as for `predict`.
            order: As for `predict`.
            stream: As for `predict`.

        Raises:
            EcamError: As for `predict`.
        """
        source = convert_to_frame(frame, order, stream)
        detection = self._resolve_field(source, self.field)
        field = Field.rectangle(0, 0, *source.size) if isinstance(detection, Rejection) else detection
        try:
            geometry = get_crop_geometry(field, source.size, self.card.working_height)
            self._pipeline.warm_up([InferenceRequest(source, geometry)])
        except FrameError as error:
            if not isinstance(detection, Rejection):
                raise
            # The whole frame was only a guess at the field of view, and an engine's profile need not include it.
            logger.debug("skipped the warm-up for a %dx%d frame without a field of view: %s", *source.size, error)

    def clone_with_threads(self, threads: int) -> "Classifier":
        """Create a classifier with the same model and options, which runs concurrently on its own CPU threads.

        The clone shares the model that is already loaded, and does not read the file again. It is not warmed up, and is
        closed independently. Only OpenVINO and ONNX Runtime on the CPU support cloning.

        Args:
            threads: The number of CPU threads for the clone, at least 1.

        Returns:
            The clone.

        Raises:
            BackendError: If `threads` is less than 1, or the backend does not support cloning.
            EcamError: If the classifier is closed.
        """
        validate_thread_count(threads)
        pipeline = self._pipeline.try_clone_with_threads(threads) if isinstance(self._pipeline, CpuPipeline) else None
        if pipeline is None:
            raise BackendError(
                f"`clone_with_threads` requires openvino or onnxruntime on the CPU, got {self.backend}; "
                "share this classifier between threads instead"
            )
        clone = copy.copy(self)
        clone._attach_pipeline(pipeline, threads)
        return clone

    def close(self) -> None:
        """Release the backend, after waiting for a network run in progress.

        Existing predictions remain valid, and `predict` raises `EcamError` from then on. Closing again has no effect.
        """
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _attach_pipeline(self, pipeline: CpuPipeline | GpuPipeline, threads: int | None) -> None:
        """Take ownership of `pipeline`, so that it is closed when this object is closed or garbage-collected."""
        self._pipeline, self.threads = pipeline, threads
        self._finalizer = weakref.finalize(self, pipeline.close)

    def _resolve_field(self, frame: Frame, field_option: FieldOption) -> Field | Rejection:
        """Return the frame's field of view without the excluded boxes, or the reason why it has none."""
        if isinstance(field_option, Field):
            return field_option.exclude_boxes(self._excluded_boxes)
        if field_option not in ("auto", "full"):
            raise EcamError(f"`field` must be 'auto', 'full' or an ecam.Field, got {field_option!r}")
        if field_option == "auto":
            thumbnail = Thumbnail.from_frame(frame)
            detection = detect_field(thumbnail)
            if isinstance(detection, Field):
                return detection.exclude_boxes(self._excluded_boxes)
            if self.check_quality:
                return Rejection(TOO_DARK) if is_underexposed(thumbnail) else detection
        return Field.rectangle(0, 0, *frame.size).exclude_boxes(self._excluded_boxes)

    def _build_prediction(self, submitted_frame: _SubmittedFrame, result: PipelineOutput | Rejection) -> Prediction:
        frame_size, field, geometry = submitted_frame
        region = geometry.region
        if isinstance(result, Rejection):
            return Prediction(frame_size, region, field, result.reason)
        if not result.is_finite():
            raise ModelError(f"the model produced a non-finite output on {self.backend}; run it in fp32, or retrain it")
        if result.is_unfamiliar(self.distance_limit):
            return Prediction(frame_size, region, field, UNFAMILIAR, distance=result.distance)
        heatmap, frame_box = result.heatmap, Box(0, 0, *frame_size)
        if heatmap is not None and region != frame_box and self.card.working_height in (None, frame_box.height):
            # A frame that is already at the working height gets a heatmap of the frame's size.
            with use_array_device(heatmap):
                heatmap, region = paste_heatmap(heatmap, region, frame_size, get_array_module(heatmap)), frame_box
        frame_score = compute_frame_score(self.card, result.logits, result.samples, geometry)
        window_mask = get_local_mean_filter(geometry).tissue
        maps = result.samples if result.maps is None else result.maps
        return Prediction(
            frame_size,
            region,
            field,
            reason=None,
            score=frame_score.score,
            label=self.card.select_label(frame_score.probabilities, self.threshold),
            probabilities=dict(zip(self.card.classes, frame_score.probabilities.tolist(), strict=True)),
            logits=tuple(result.logits.tolist()),
            heatmap=heatmap,
            distance=result.distance,
            threshold=self.threshold,
            _local_scores=LocalScoreMap(frame_score.local_scores, window_mask, geometry.region, geometry.size),
            _logit_maps=None if heatmap is None else ClassLogitMaps(self.card, geometry, maps),
        )
