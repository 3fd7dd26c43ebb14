"""Endoscopy frames in; a diagnosis and the heatmap that explains it out. Research software, not a medical device."""

import importlib
from typing import TYPE_CHECKING

from ecam.errors import BackendError, EcamError, FrameError, ModelError, VideoError

if TYPE_CHECKING:
    from ecam.apps.batch.runner import BatchResult, predict_files
    from ecam.imaging.geometry import Box, Field
    from ecam.imaging.pixel_formats import Yuv
    from ecam.inference.classifier import Classifier
    from ecam.inference.prediction import Prediction
    from ecam.media.images import read_image
    from ecam.media.sources import read_frames
    from ecam.postprocessing.regions import Region
    from ecam.streaming.alerts import Event
    from ecam.streaming.live_stream import LiveStream
    from ecam.streaming.stream import Result, Stream

__version__ = "0.2.0"
__all__ = [
    "BackendError",
    "BatchResult",
    "Box",
    "Classifier",
    "EcamError",
    "Event",
    "Field",
    "FrameError",
    "LiveStream",
    "ModelError",
    "Prediction",
    "Region",
    "Result",
    "Stream",
    "VideoError",
    "Yuv",
    "predict_files",
    "read_frames",
    "read_image",
]

# Imported on first access, because importing NumPy starts its BLAS threads and `import ecam` must start no thread.
_MODULES_BY_EXPORT = {
    "BatchResult": "apps.batch.runner",
    "Box": "imaging.geometry",
    "Classifier": "inference.classifier",
    "Event": "streaming.alerts",
    "Field": "imaging.geometry",
    "LiveStream": "streaming.live_stream",
    "Prediction": "inference.prediction",
    "Region": "postprocessing.regions",
    "Result": "streaming.stream",
    "Stream": "streaming.stream",
    "Yuv": "imaging.pixel_formats",
    "predict_files": "apps.batch.runner",
    "read_frames": "media.sources",
    "read_image": "media.images",
}


def __getattr__(name: str) -> object:
    """Import the public object `name` from its module and return it."""
    if name not in _MODULES_BY_EXPORT:
        raise AttributeError(f"module 'ecam' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ecam.{_MODULES_BY_EXPORT[name]}"), name)
