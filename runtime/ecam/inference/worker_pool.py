"""Parallel scoring of many frames. One frame per core has a higher throughput than all cores on one frame at a time."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from ecam.inference.classifier import Classifier

ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")

_MAX_WORKER_COUNT = 8  # more workers would contend for the GIL, so each gets more cores instead
_SHARED_CLASSIFIER_WORKER_COUNT = 2
_PENDING_TASKS_PER_WORKER = 2


class WorkerPool:
    """A thread pool in which each worker has a clone of a classifier, with an equal part of its CPU threads.

    The workers share the classifier itself on a GPU, which runs one frame at a time, and with PyTorch, whose thread
    count applies to the whole process. Their other work then overlaps with the network. Threads and clones are created
    on first use.

    Args:
        classifier: It must stay open while the pool is used. The pool does not close it.
    """

    def __init__(self, classifier: Classifier) -> None:
        core_count = classifier.threads or getattr(os, "process_cpu_count", os.cpu_count)() or 1
        backend_info = classifier.backend_info
        is_shared = core_count == 1 or backend_info.device_type == "cuda" or backend_info.name == "torch"
        self._classifier = classifier
        self._worker_count = min(core_count, _SHARED_CLASSIFIER_WORKER_COUNT if is_shared else _MAX_WORKER_COUNT)
        self._threads_per_clone = None if is_shared else core_count // self._worker_count
        self._clones_by_thread_id: dict[int, Classifier] = {}
        self._executor = ThreadPoolExecutor(self._worker_count, "ecam-score")

    def map(
        self, function: Callable[[Classifier, ItemT], ResultT], items: Iterable[ItemT]
    ) -> Generator[ResultT, None, None]:
        """Apply a function to items in parallel. Closing the generator cancels the calls that have not started.

        Args:
            function: Called on a worker thread, with that worker's classifier and one item.
            items: Iterated on the calling thread, at most two items per worker ahead of the results.

        Yields:
            The results, in the order of `items`.

        Raises:
            Exception: Whatever `function` or `items` raises, after the results of the earlier items.
        """
        pending_futures: deque[Future[ResultT]] = deque()
        try:
            for future in self._submit_tasks(function, items):
                pending_futures.append(future)
                if len(pending_futures) > _PENDING_TASKS_PER_WORKER * self._worker_count:
                    yield pending_futures.popleft().result()
            while pending_futures:
                yield pending_futures.popleft().result()
        finally:
            for future in pending_futures:
                future.cancel()

    def close(self) -> None:
        """Cancel the queued tasks, wait for the running ones, and close the clones."""
        self._executor.shutdown(cancel_futures=True)
        for clone in self._clones_by_thread_id.values():
            clone.close()

    def _submit_tasks(
        self, function: Callable[[Classifier, ItemT], ResultT], items: Iterable[ItemT]
    ) -> Generator[Future[ResultT], None, None]:
        """Yield a future for each item. An exception from `items` becomes a last, failed future."""
        try:
            for item in items:
                yield self._executor.submit(self._run_task, function, item)
        except Exception as error:
            failed_future: Future[ResultT] = Future()
            failed_future.set_exception(error)
            yield failed_future

    def _run_task(self, function: Callable[[Classifier, ItemT], ResultT], item: ItemT) -> ResultT:
        if self._threads_per_clone is None:
            return function(self._classifier, item)
        if (thread_id := threading.get_ident()) not in self._clones_by_thread_id:
            self._clones_by_thread_id[thread_id] = self._classifier.clone_with_threads(self._threads_per_clone)
        return function(self._clones_by_thread_id[thread_id], item)
