"""The input, output and base class that the CPU and GPU pipelines share."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from ecam.array_types import Float32Array
from ecam.backends.base import Backend, HeatmapMode
from ecam.errors import EcamError
from ecam.imaging.frame import Frame
from ecam.imaging.geometry import CropGeometry
from ecam.postprocessing.out_of_distribution import FeatureStatistics, is_out_of_distribution
from ecam.rejection import Rejection

BackendT = TypeVar("BackendT", bound=Backend)


@dataclass(frozen=True)
class InferenceRequest:
    """One frame to run through a pipeline.

    Attributes:
        frame: The raw screen.
        geometry: How to crop, resize and mask it.
        is_borrowed: Whether the frame's buffer may be overwritten once the next request is taken from the iterable.
    """

    frame: Frame
    geometry: CropGeometry
    is_borrowed: bool = False


@dataclass(frozen=True)
class PipelineOutput:
    """The pooled network outputs for one frame that passed the quality check.

    Attributes:
        logits: Shape (K,): the logit maps' means over the tissue, relative to the first class.
        samples: Shape (K - 1, rows, columns): the result of `ecam.postprocessing.scoring.subsample_maps`.
        heatmap: Shape (h, w), with 0 outside the tissue. None if it was not requested.
        distance: From the training frames. None without the quality check, or for a card without `familiarity`.
        maps: Shape (K - 1, h, w). Only from a CPU backend, and only with a heatmap.
    """

    logits: Float32Array
    samples: Float32Array
    heatmap: Float32Array | None
    distance: float | None
    maps: Float32Array | None = None

    def is_unfamiliar(self, distance_limit: float) -> bool:
        """Return whether the distance was measured and exceeds `distance_limit`."""
        return self.distance is not None and bool(is_out_of_distribution(np.asarray(self.distance), distance_limit))

    def is_finite(self) -> bool:
        """Return whether the outputs are free of NaN and infinity.

        The samples and the heatmap are not read. They derive from the logit maps, of which the logits are the means.
        """
        return all(map(math.isfinite, (*self.logits, self.distance or 0)))


class Pipeline(ABC, Generic[BackendT]):
    """Preprocesses frames, checks their quality and runs the network. Thread-safe: a lock serializes backend calls.

    Args:
        backend: The pipeline takes ownership of it.
        check_quality: Whether to reject frames of poor quality, and to measure the out-of-distribution distance.

    Attributes:
        card: The model's card.
        precision: The precision in which the backend runs.
    """

    def __init__(self, backend: BackendT, *, check_quality: bool) -> None:
        self.card, self.precision = backend.card, backend.precision
        self._check_quality = check_quality
        self._feature_statistics = FeatureStatistics.from_card(self.card) if check_quality else None
        self._backend: BackendT | None = backend
        self._lock = threading.Lock()

    @abstractmethod
    def run(self, requests: Iterable[InferenceRequest], heatmap: HeatmapMode) -> list[PipelineOutput | Rejection]:
        """Process frames, in batches where their shapes allow it.

        Args:
            requests: It is iterated once, to its end.
            heatmap: Whether and where to return the heatmaps.

        Returns:
            One result per request, in the same order.

        Raises:
            EcamError: If the pipeline is closed, or the backend fails.
        """

    @abstractmethod
    def warm_up(self, requests: Sequence[InferenceRequest]) -> None:
        """Prepare the backend for the shapes of `requests`, so that the first real frame of each is not delayed."""

    def validate_open(self) -> None:
        """Raise `EcamError` if the pipeline is closed."""
        if self._backend is None:
            raise EcamError("this classifier is closed; create a new one")

    def close(self) -> None:
        """Wait for a backend call in progress, and release the backend. Further calls have no effect."""
        with self._lock:
            backend, self._backend = self._backend, None
            if backend is not None:
                backend.close()

    @contextmanager
    def _acquire_backend(self) -> Iterator[BackendT]:
        """Hold the lock, and yield the open backend."""
        with self._lock:
            self.validate_open()
            assert self._backend is not None
            yield self._backend
