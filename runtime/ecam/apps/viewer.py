"""Real-time playback of a camera, a stream or a file into a `LiveStream`, with an optional window."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from PIL import Image

from ecam.apps.annotation import CAPTION_VERTICAL_POSITION, annotate_frame
from ecam.array_types import Pixels
from ecam.errors import EcamError
from ecam.imaging.frame import Frame
from ecam.imaging.geometry import Box
from ecam.media.sources import DEFAULT_RECONNECT_S, is_live, read_frames
from ecam.render.drawing import draw_notice
from ecam.streaming.alerts import Event
from ecam.streaming.live_stream import LiveStream
from ecam.streaming.stream import Result

_REDRAW_INTERVAL_S = 0.02
_ARRIVAL_HISTORY_FRAMES = 10_000  # far more than can arrive while one frame is scored


class FrameFeeder:
    """Submits a source's frames to a `LiveStream` in real time.

    Args:
        live_stream: Scores the frames.
        source: A stream's URL, `camera:DEVICE`, or a video file, which is played at its own frame rate.
        reconnect_s: For how many seconds to retry a feed that disconnects.

    Attributes:
        live_stream: Scores the frames.
        stop_event: Set it from any thread to end `submit_frames`.
        latest_pixels: The last frame submitted, of shape (H, W, 3), or None before the first.
    """

    def __init__(self, live_stream: LiveStream, source: str | Path, reconnect_s: float = DEFAULT_RECONNECT_S) -> None:
        self.live_stream, self._source, self._reconnect_s = live_stream, source, reconnect_s
        self.stop_event = threading.Event()
        self.latest_pixels: Pixels | None = None
        self._previous_patient_events: list[Event] = []
        self._arrival_times_s = [0.0] * _ARRIVAL_HISTORY_FRAMES

    @property
    def events(self) -> list[Event]:
        """The events of every patient so far."""
        return [*self._previous_patient_events, *self.live_stream.events]

    def get_arrival_time(self, frame_index: int) -> float:
        """Return when the recent frame `frame_index` was submitted, in seconds since the Unix epoch."""
        return self._arrival_times_s[frame_index % _ARRIVAL_HISTORY_FRAMES]

    def start_next_patient(self) -> None:
        """Reset the stream's state, and keep its events in `events`."""
        self._previous_patient_events += self.live_stream.events
        self.live_stream.reset()

    def submit_frames(self) -> None:
        """Submit frames until the source ends or `stop_event` is set, warming up whenever the frame size changes.

        Raises:
            EcamError: If the source cannot be read, or scoring fails.
        """
        with closing(read_frames(self._source, reconnect_s=self._reconnect_s, stop=self.stop_event)) as frames:
            origin_s = None  # the monotonic time that corresponds to a frame time of 0
            for frame in frames:
                frame_time_s = frame.time_s or 0
                if self.latest_pixels is None or self.latest_pixels.shape != frame.pixels.shape:
                    if is_live(self._source):  # frames keep arriving during the warm-up, which must not delay them
                        origin_s = origin_s or time.monotonic() - frame_time_s
                    self.live_stream.classifier.warm(frame.pixels)
                origin_s = origin_s or time.monotonic() - frame_time_s
                # A live frame is already due. A recording's frame, even from a server, waits for its timestamp.
                if self.stop_event.wait(origin_s + frame_time_s - time.monotonic()):
                    return
                self._arrival_times_s[self.live_stream.submitted % _ARRIVAL_HISTORY_FRAMES] = time.time()
                self.latest_pixels = frame.pixels
                self.live_stream.submit(frame.pixels, frame.time_s)


def render_live_frame(pixels: Pixels, result: Result | None) -> Pixels:
    """Draw the latest result over the latest frame.

    Args:
        pixels: Shape (H, W, 3), RGB. It is not modified.
        result: The latest result, or None if it has expired.

    Returns:
        A new image. Without a result for this frame size it has a notice, so that it is not mistaken for a negative.
    """
    if result and result.prediction.frame_size == pixels.shape[1::-1]:
        return annotate_frame(pixels, result, redact=False)
    canvas = pixels.copy()
    frame_box = Box(0, 0, *canvas.shape[1::-1])
    draw_notice(Frame(canvas), frame_box, "No current result", vertical_position=CAPTION_VERTICAL_POSITION)
    return canvas


def run_viewer(feeder: FrameFeeder) -> None:
    """Show a source in a Tk window until it ends or the user quits.

    The window redraws on its own timer, so that an overlay expires even if the source stalls.

    Args:
        feeder: Provides the frames and the results. It runs on a background thread.

    Raises:
        EcamError: If the window cannot be opened, the source cannot be read, or scoring fails.
    """
    try:
        import tkinter

        from PIL import ImageTk

        window = tkinter.Tk()
    except Exception as error:  # this Python has no Tk, or there is no display
        raise EcamError(f"cannot open a window ({error}); run without --show") from error
    window.title("ecam, for research only. N: next patient. Q: quit.")
    window.protocol("WM_DELETE_WINDOW", feeder.stop_event.set)
    window.bind("q", lambda _: feeder.stop_event.set())
    window.bind("n", lambda _: feeder.start_next_patient())
    image_label = tkinter.Label(window, background="black")
    image_label.pack()
    with ThreadPoolExecutor(1) as executor:
        feeder_future = executor.submit(feeder.submit_frames)
        try:
            while not feeder_future.done() and not feeder.stop_event.wait(_REDRAW_INTERVAL_S):
                if feeder.latest_pixels is not None:
                    image = Image.fromarray(render_live_frame(feeder.latest_pixels, feeder.live_stream.latest()))
                    display_size = window.winfo_screenwidth(), window.winfo_screenheight()
                    image.thumbnail(display_size, Image.Resampling.NEAREST)
                    photo_image = ImageTk.PhotoImage(image)  # needs a variable, because Tk holds no reference to it
                    image_label.configure(image=photo_image)
                window.update()
        finally:
            feeder.stop_event.set()
            window.destroy()
        feeder_future.result()
