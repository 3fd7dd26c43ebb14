"""Encoding of the proxy video: the cropped, downscaled copy of a recording that a review page plays."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from ecam.apps.review.frame_renderer import FrameRenderer
from ecam.array_types import Pixels
from ecam.file_io import atomic_write
from ecam.imaging.field_detection.detector import FieldDetection
from ecam.inference.prediction import Prediction
from ecam.media.video.canvas import Canvas
from ecam.media.video.encoder import open_canvas_encoder

_X264_OPTIONS = {
    "qp": "24",  # a constant quantizer needs no lookahead
    "g": "30",  # frequent key frames keep seeking fast
    "threads": "1",  # inference and decoding use the other cores
}


class ProxyVideoWriter:
    """Renders and encodes the frames of a proxy video.

    The first frame that has a field determines the video's size. Until then, only the times of black frames are
    buffered.

    Args:
        path: The output file.
        exit_stack: Owns the encoder. The file is completed when the stack is closed without an exception.
        keep_unassessed: Whether to show the field of a rejected frame unchanged, instead of blurred or black.
    """

    def __init__(self, path: Path, exit_stack: ExitStack, *, keep_unassessed: bool) -> None:
        self._path, self._exit_stack, self._keep_unassessed = path, exit_stack, keep_unassessed
        self._renderer: FrameRenderer | None = None
        self._encode_canvas: Callable[[Canvas, float], None]
        self._pending_black_times_ms: list[int] = []

    def write_frame(
        self, pixels: Pixels, prediction: Prediction, detection: FieldDetection | None, time_ms: int
    ) -> Canvas | None:
        """Render and encode the next frame.

        Args:
            pixels: The H x W x 3 RGB frame.
            prediction: The frame's prediction.
            detection: The result of field detection on this frame, or None to compute it.
            time_ms: The frame's time in milliseconds.

        Returns:
            The rendered frame, or None if a black frame was written because it has no field.
        """
        if prediction.field is None:
            self.write_black_frame(time_ms)
            return None
        canvas = self.get_or_create_renderer(prediction).render_frame(pixels, prediction, detection)
        self._encode_canvas(canvas, time_ms / 1000)
        return canvas

    def write_black_frame(self, time_ms: int) -> None:
        """Encode a black frame at `time_ms`, or buffer it if the video's size is not yet known."""
        if self._renderer:
            self._encode_canvas(self._renderer.create_black_canvas(), time_ms / 1000)
        else:
            self._pending_black_times_ms.append(time_ms)

    def get_or_create_renderer(self, prediction: Prediction) -> FrameRenderer:
        """Return the renderer. The first call sizes it for `prediction`, opens the encoder and flushes the buffer."""
        if self._renderer is None:
            self._renderer = FrameRenderer.from_prediction(prediction, keep_unassessed=self._keep_unassessed)
            temporary_path = self._exit_stack.enter_context(atomic_write(self._path))
            self._encode_canvas = self._exit_stack.enter_context(
                open_canvas_encoder(temporary_path, self._renderer.canvas_size, _X264_OPTIONS)
            )
            for time_ms in self._pending_black_times_ms:
                self.write_black_frame(time_ms)
        return self._renderer
