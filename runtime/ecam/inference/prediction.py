"""`Prediction`: a classifier's result for one frame."""

import dataclasses
from functools import cached_property

import numpy as np

from ecam.array_types import Float32Array, Pixels
from ecam.errors import FrameError
from ecam.imaging.frame import Frame
from ecam.imaging.geometry import Box, Field
from ecam.imaging.gpu_arrays import to_numpy, use_array_device
from ecam.imaging.pixel_formats import PixelOrder
from ecam.imaging.resize import paste_heatmap
from ecam.media.frame_conversion import FrameLike, convert_to_frame
from ecam.postprocessing.regions import LocalScoreMap, Region
from ecam.postprocessing.scoring import ClassLogitMaps
from ecam.render.colormap import HeatmapColormap
from ecam.render.drawing import draw_heatmap, draw_notice


@dataclasses.dataclass(frozen=True, eq=False)
class Prediction:
    """The result of `Classifier.predict` for one frame.

    A frame is either assessed or rejected. For a rejected frame, `reason` is set, `score`, `label`, `heatmap`, `peak`
    and `area` are None, and `probabilities`, `logits` and `regions` are empty.

    A prediction is frozen and owns its arrays: it stays valid after later calls and after the classifier is closed. It
    can be pickled, and read from several threads.

    Attributes:
        frame_size: The frame's width and height, in pixels.
        region: The box of the frame that `heatmap` covers. It is the bounding box of `field`, or the whole frame if the
            frame needs no resizing or has no field of view.
        field: The field of view that was used, in the frame's pixels. None if none was detected.
        reason: None for an assessed frame. Otherwise `"no tissue in view"`, `"unclear field"`, `"too dark"`,
            `"washed out"`, `"blurred"`, `"no signal"` or `"unfamiliar"`.
        score: The calibrated probability of all positive classes together, from 0 to 1. It comes from the mean over the
            tissue, unless a region scores higher. For a model without a negative class, it is the probability of the
            most likely class.
        label: The most likely positive class if `score` is at least `threshold`, otherwise the most likely negative
            class. For a model without a negative class, it is the most likely class.
        probabilities: The calibrated probability of each class, by name. They sum to 1.
        logits: The raw logits, averaged over the tissue, in the order of `classifier.card.classes`. They are relative
            to the first class, whose logit is 0.
        heatmap: A float32 array of shape (height, width) with each pixel's score, and 0 outside the tissue. It covers
            `region`, at the model's working height. It is a CuPy array with `heatmap="device"`, and None with
            `heatmap=False`.
        distance: The distance of the frame's features from those of the training frames, which have a distance of about
            1. None with `check_quality=False`, for a model without feature statistics, and for a frame that was
            rejected before the distance was measured.
        threshold: The score at or above which an assessed frame is positive.
    """

    frame_size: tuple[int, int]
    region: Box
    field: Field | None
    reason: str | None
    score: float | None = None
    label: str | None = None
    probabilities: dict[str, float] = dataclasses.field(default_factory=dict)
    logits: tuple[float, ...] = ()
    heatmap: Float32Array | None = None
    distance: float | None = None
    threshold: float = 0.5
    _local_scores: LocalScoreMap | None = dataclasses.field(default=None, repr=False)
    _logit_maps: ClassLogitMaps | None = dataclasses.field(default=None, repr=False)

    @property
    def peak(self) -> float | None:
        """The highest local score, from 0 to 1, even if it is below `threshold`. None for a rejected frame."""
        return float(self._local_scores.scores.max()) if self._local_scores else None

    @property
    def area(self) -> float | None:
        """The fraction of the tissue that `regions` cover, from 0 to 1. None for a rejected frame."""
        if self._local_scores is None:
            return None
        return self._local_scores.compute_tissue_fraction(self._local_scores.get_mask_above(self.threshold))

    @cached_property
    def regions(self) -> tuple[Region, ...]:
        """The areas in which the heatmap's local mean reaches `threshold`, in descending order of their peak.

        They are computed on first access, and are also available with `heatmap=False`.
        """
        return self._local_scores.find_regions(self.threshold) if self._local_scores else ()

    @property
    def colormap(self) -> HeatmapColormap:
        """The colors and opacities with which `overlay` draws the heatmap."""
        return HeatmapColormap(self.threshold, is_positive=self.score is not None and self.score >= self.threshold)

    def heatmap_of(self, name: str) -> Float32Array | None:
        """Compute the heatmap of one class.

        With a GPU backend, it is interpolated from logits that were sampled at a stride of 16 pixels.

        Args:
            name: One of `classifier.card.classes`.

        Returns:
            A new NumPy array with the shape of `heatmap`: each pixel's probability of that class, and 0 outside the
            tissue. None if `heatmap` is None.

        Raises:
            EcamError: If the model has no such class.
        """
        if self._logit_maps is None:
            return None
        heatmap, field_box = self._logit_maps.compute_heatmap(name), self._logit_maps.geometry.region
        return heatmap if field_box == self.region else paste_heatmap(heatmap, field_box, self.frame_size)

    def overlay(
        self, frame: FrameLike, order: PixelOrder = "rgb", *, device: bool = False, stream: int | None = None
    ) -> Pixels:
        """Draw the heatmap, or the reason for a rejection, on a copy of the frame.

        The heatmap is transparent below `threshold`. Pixels outside the field of view are not redacted, so the result
        shows any patient name that the frame shows.

        Args:
            frame: The frame that was scored, in any form that `Classifier.predict` accepts. It is not modified.
            order: The pixel format of `frame`, as for `Classifier.predict`.
            device: True to draw on the GPU that holds `frame`, and return a CuPy array. False to return a NumPy array.
            stream: As for `Classifier.predict`.

        Returns:
            A new uint8 array with the frame's shape and pixel format. For a PIL image or an `av.VideoFrame`, it is RGB
            of shape (height, width, 3).

        Raises:
            FrameError: If `frame` is invalid or its size is not `frame_size`, if `device` is True for a frame in host
                memory, or if the frame was assessed with `heatmap=False`.
        """
        source = convert_to_frame(frame, order, stream)
        if source.size != self.frame_size:
            raise FrameError(
                "`frame` must have this prediction's size, {}x{}, got {}x{}".format(*self.frame_size, *source.size)
            )
        if not device:
            return self._draw_overlay(Frame(to_numpy(source.pixels).copy(), source.order))
        if source.xp is np:
            raise FrameError("device=True requires a frame in GPU memory, got one on the host")
        with use_array_device(source.pixels):
            return self._draw_overlay(source.copy())

    def _draw_overlay(self, canvas: Frame) -> Pixels:
        """Draw on `canvas` in place, and return its pixels."""
        if self.field is None or self.reason is not None:
            draw_notice(canvas, self.region, f"Cannot be assessed: {self.reason}")
        elif self.heatmap is None:
            raise FrameError("this prediction has no heatmap to draw; call `predict` without heatmap=False")
        else:
            height, width = self.heatmap.shape
            heatmap = to_numpy(self.heatmap) if canvas.xp is np else canvas.xp.asarray(self.heatmap)
            tissue_mask = self.field.render_mask(self.region, width, height)
            draw_heatmap(canvas, self.region, heatmap, tissue_mask, self.colormap)
        pixels: Pixels = canvas.synchronize().pixels
        return pixels
