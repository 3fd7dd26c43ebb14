"""The CPU pipeline: NumPy preprocesses each frame and measures its quality, and a backend runs only the network.

On a CPU this is faster than the screen graph.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ecam.array_types import Float32Array, Pixels, Size
from ecam.backends.base import CloneableBackend, HeatmapMode, NetworkBackend
from ecam.imaging.geometry import CropGeometry
from ecam.imaging.preprocessing import PreprocessedFrame, preprocess_frame
from ecam.imaging.quality import get_rejection_reason, measure_frame_quality
from ecam.model.tensor_names import HEATMAP, MAPS, TEXTURE, prepend_zero_logit
from ecam.pipelines.base import InferenceRequest, Pipeline, PipelineOutput
from ecam.postprocessing.out_of_distribution import compute_ood_distance, pool_texture_features, select_tissue_cells
from ecam.postprocessing.scoring import compute_top_class_heatmap, subsample_maps
from ecam.rejection import Rejection

_MAX_BATCH_SIZE = 16


class _PendingFrame(NamedTuple):
    """A preprocessed frame whose batch has not run yet, with the index of its request."""

    request_index: int
    frame: PreprocessedFrame


class CpuPipeline(Pipeline[NetworkBackend]):
    """A `Pipeline` that batches frames of the same working size. Threads preprocess in parallel."""

    def run(self, requests: Iterable[InferenceRequest], heatmap: HeatmapMode) -> list[PipelineOutput | Rejection]:
        """Return one result for each of `requests`, with a heatmap if `heatmap` is true. See `Pipeline.run`."""
        results: dict[int, PipelineOutput | Rejection] = {}
        pending_batches: dict[Size, list[_PendingFrame]] = defaultdict(list)
        for request_index, request in enumerate(requests):
            frame = preprocess_frame(request.frame, request.geometry, allow_view=not request.is_borrowed)
            metrics = measure_frame_quality(frame) if self._check_quality else None
            if metrics and (reason := get_rejection_reason(metrics)):
                results[request_index] = Rejection(reason)
                continue
            batch = pending_batches[request.geometry.size]
            batch.append(_PendingFrame(request_index, frame))
            if len(batch) == _MAX_BATCH_SIZE:
                results |= self._run_batch(pending_batches.pop(request.geometry.size), with_heatmap=bool(heatmap))
        for batch in pending_batches.values():
            results |= self._run_batch(batch, with_heatmap=bool(heatmap))
        return [results[request_index] for request_index in range(len(results))]

    def warm_up(self, requests: Sequence[InferenceRequest]) -> None:
        """Run the network once on a black frame of each working size in `requests`."""
        for width, height in dict.fromkeys(request.geometry.size for request in requests):
            self._run_network(np.zeros((1, height, width, 3), np.uint8), with_heatmap=True)

    def try_clone_with_threads(self, threads: int) -> "CpuPipeline | None":
        """Return an independent pipeline with `threads` CPU threads, or None if the backend cannot be cloned."""
        with self._acquire_backend() as backend:
            if not isinstance(backend, CloneableBackend):
                return None
            return CpuPipeline(backend.clone_with_threads(threads), check_quality=self._check_quality)

    def _run_network(self, frames: Pixels, *, with_heatmap: bool) -> dict[str, Float32Array]:
        is_required = {MAPS: True, HEATMAP: with_heatmap, TEXTURE: self._feature_statistics is not None}
        with self._acquire_backend() as backend:
            return backend.run(frames, tuple(name for name in is_required if is_required[name]))

    def _run_batch(self, batch: Sequence[_PendingFrame], *, with_heatmap: bool) -> dict[int, PipelineOutput]:
        """Run the network on frames of one size, and return their outputs by request index."""
        images = [pending.frame.pixels for pending in batch]
        frames = images[0][None] if len(batch) == 1 else np.stack(images)
        batch_outputs = self._run_network(frames, with_heatmap=with_heatmap)
        results = {}
        for batch_index, pending in enumerate(batch):
            frame_outputs = {name: values[batch_index : batch_index + 1] for name, values in batch_outputs.items()}
            results[pending.request_index] = self._pool_outputs(frame_outputs, pending.frame.geometry)
        return results

    def _pool_outputs(self, outputs: dict[str, Float32Array], geometry: CropGeometry) -> PipelineOutput:
        """Pool the network's outputs for a batch of one frame over its tissue."""
        maps = outputs[MAPS]
        heatmap = outputs[HEATMAP][0] if HEATMAP in outputs else None
        logits = geometry.masked_mean(maps)
        if heatmap is not None and geometry.tissue is not None:
            if not self.card.has_negative_class:
                # The network selects its heatmap's class from the whole frame, including the pixels outside the tissue.
                heatmap = compute_top_class_heatmap(maps, logits, self.card.calibration)[0]
            heatmap *= geometry.masked_mean.weights
        distance = None
        if self._feature_statistics is not None:
            features = pool_texture_features(outputs[TEXTURE], select_tissue_cells(geometry))
            distance = compute_ood_distance(features, self._feature_statistics).item()
        return PipelineOutput(
            logits=prepend_zero_logit(logits)[0],
            samples=subsample_maps(maps)[0].copy(),
            heatmap=heatmap,
            distance=distance,
            maps=None if heatmap is None else maps[0],
        )
