"""Decoding of frames on a background thread, ahead of their consumer."""

import queue
import threading
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager

from ecam.media.sources import TimedFrame

_MAX_QUEUED_FRAMES = 4


@contextmanager
def prefetch_frames(frames: Generator[TimedFrame, None, None]) -> Iterator[Iterator[TimedFrame]]:
    """Decode and convert frames on a background thread, which uses the CPU time that inference leaves idle.

    Args:
        frames: The result of `read_frames`. The thread closes it, at the latest when the context exits.

    Yields:
        An iterator over the same frames, with `pixels` already computed. An exception from `frames` is raised by this
        iterator, after the frames that preceded it.
    """
    frame_queue: queue.Queue[TimedFrame | Exception | None] = queue.Queue(_MAX_QUEUED_FRAMES)
    stop_event = threading.Event()

    def produce_frames() -> None:
        try:
            with closing(frames):
                for frame in frames:
                    _ = frame.pixels  # computes the cached property on this thread
                    frame_queue.put(frame)
                    if stop_event.is_set():
                        return
            frame_queue.put(None)
        except Exception as error:  # raised again on the consumer's thread
            frame_queue.put(error)

    def consume_frames() -> Iterator[TimedFrame]:
        while (item := frame_queue.get()) is not None:
            if isinstance(item, Exception):
                raise item
            yield item

    thread = threading.Thread(target=produce_frames, name="ecam-decode", daemon=True)
    thread.start()
    try:
        yield consume_frames()
    finally:
        stop_event.set()
        while not frame_queue.empty():  # unblocks the producer
            frame_queue.get()
        thread.join()
