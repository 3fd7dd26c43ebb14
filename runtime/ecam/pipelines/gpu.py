"""The GPU pipeline: the raw screen goes to a backend that runs every step in one graph."""

import math
from collections.abc import Iterable, Iterator, Sequence

from ecam import limits
from ecam.backends.base import GraphBackend, HeatmapMode
from ecam.graph.inputs import build_preprocessing_inputs
from ecam.imaging.geometry import Box, CropGeometry
from ecam.imaging.quality import QualityMetrics, get_rejection_reason
from ecam.model.tensor_names import prepend_zero_logit
from ecam.pipelines.base import InferenceRequest, Pipeline, PipelineOutput
from ecam.rejection import Rejection

_MAX_BATCH_BYTES = 4 * math.prod(limits.MAX_SCREEN_SIZE)


class GpuPipeline(Pipeline[GraphBackend]):
    """A `Pipeline` that batches consecutive frames with the same field of view, size and pixel format.

    Args:
        backend: The pipeline takes ownership of it.
        check_quality: Whether to reject frames of poor quality, and to report the out-of-distribution distance.
    """

    def __init__(self, backend: GraphBackend, *, check_quality: bool) -> None:
        super().__init__(backend, check_quality=check_quality)
        self._max_batch_size = backend.max_batch_size

    def run(self, requests: Iterable[InferenceRequest], heatmap: HeatmapMode) -> list[PipelineOutput | Rejection]:
        """Return one result for each of `requests`, with the heatmap that `heatmap` selects. See `Pipeline.run`."""
        batches = self._group_into_batches(map(_resize_oversized_frame, requests))
        return [result for batch in batches for result in self._run_batch(batch, heatmap)]

    def warm_up(self, requests: Sequence[InferenceRequest]) -> None:
        """Run each of `requests` once, so that the backend captures and retains a CUDA graph for its shapes."""
        # The largest runs first, because growing the backend's buffers discards the graphs captured so far.
        for request in sorted(requests, key=lambda request: -math.prod(request.geometry.size)):
            self._run_batch([_resize_oversized_frame(request)], heatmap=False, is_warmup=True)

    def _group_into_batches(self, requests: Iterable[InferenceRequest]) -> Iterator[list[InferenceRequest]]:
        """Yield full batches, and the remaining requests singly, because each batch size needs its own CUDA graph."""
        batch: list[InferenceRequest] = []
        for request in requests:
            if batch and _get_batch_key(request) != _get_batch_key(batch[0]):
                yield from ([pending] for pending in batch)
                batch = []
            full_batch_size = max(1, min(self._max_batch_size, _MAX_BATCH_BYTES // request.frame.pixels.nbytes))
            is_batch_full = len(batch) + 1 >= full_batch_size
            needs_copy = request.is_borrowed and not is_batch_full
            batch.append(InferenceRequest(request.frame.copy(), request.geometry) if needs_copy else request)
            if is_batch_full:
                yield batch
                batch = []
        yield from ([pending] for pending in batch)

    def _run_batch(
        self, batch: Sequence[InferenceRequest], heatmap: HeatmapMode, *, is_warmup: bool = False
    ) -> list[PipelineOutput | Rejection]:
        inputs = build_preprocessing_inputs(batch[0].geometry, batch[0].frame.layout, batch[0].frame.size[0])
        with self._acquire_backend() as backend:
            outputs = backend.run([request.frame for request in batch], inputs, heatmap, is_warmup=is_warmup)
        results: list[PipelineOutput | Rejection] = []
        for index, logits in enumerate(prepend_zero_logit(outputs.logits)):
            metrics = QualityMetrics(*outputs.measurements[index]) if self._check_quality else None
            if metrics and (reason := get_rejection_reason(metrics)):
                results.append(Rejection(reason))
            else:
                frame_heatmap = outputs.heatmap[index] if heatmap else None
                distance = float(outputs.distance[index]) if self._feature_statistics else None
                results.append(PipelineOutput(logits, outputs.samples[index], frame_heatmap, distance))
        return results


def _get_batch_key(request: InferenceRequest) -> tuple[object, ...]:
    """Return the properties that must be equal for all requests in a batch."""
    return request.geometry, request.frame.size, request.frame.order, request.frame.xp


def _resize_oversized_frame(request: InferenceRequest) -> InferenceRequest:
    """Crop and resize a frame that exceeds `MAX_SCREEN_SIZE`, on its own device. The network gets the same bytes."""
    buffer_size = request.frame.pixels.shape[1::-1]
    if all(length <= max_length for length, max_length in zip(buffer_size, limits.MAX_SCREEN_SIZE, strict=True)):
        return request
    geometry = request.geometry
    return InferenceRequest(
        request.frame.crop_and_resize(geometry), CropGeometry(Box(0, 0, *geometry.size), geometry.size, geometry.tissue)
    )
