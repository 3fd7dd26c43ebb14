"""Distribution of jobs over a Dask cluster.

Workers need ecam installed, and the model, the inputs and the overlay directory at the same paths as the client.
"""

import logging
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import CancelledError
from functools import lru_cache, partial
from pathlib import Path

from typing_extensions import Unpack

from ecam.apps.batch.jobs import FileJob, create_failure_record, run_job
from ecam.apps.batch.records import Record
from ecam.apps.classifier_options import ClassifierOptions
from ecam.errors import EcamError, ModelError, summarize_error
from ecam.file_io import compute_sha256
from ecam.inference.classifier import Classifier
from ecam.optional_imports import import_optional

_CONNECT_TIMEOUT_S = 10


def run_jobs_on_cluster(
    scheduler_address: str, model_path: Path, classifier_options: ClassifierOptions, jobs: Sequence[FileJob]
) -> Generator[tuple[FileJob, list[Record]], None, None]:
    """Score files on Dask workers. If a worker dies, the scheduler reassigns its jobs.

    Args:
        scheduler_address: Such as `tcp://HOST:8786`.
        model_path: The model file, which each worker loads once.
        classifier_options: The arguments of each worker's classifier.
        jobs: The files to score.

    Yields:
        Each job and its records, in order of completion.

    Raises:
        BackendError: If the `cluster` extra is not installed.
        ModelError: If a worker does not have the same model file.
        EcamError: If the scheduler is unreachable, or the connection to it is lost.
    """
    distributed = import_optional("distributed", "cluster")
    logging.getLogger("distributed.client").setLevel(logging.CRITICAL)  # it logs a lost connection with a traceback
    try:
        client = distributed.Client(scheduler_address, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise EcamError(
            f"cannot connect to a Dask scheduler at {scheduler_address}: {summarize_error(error)}"
        ) from error
    with client:
        get_classifier = partial(
            _get_worker_classifier, model_path.absolute(), compute_sha256(model_path), **classifier_options
        )
        try:
            pending_jobs = {
                client.submit(partial(_run_worker_job, get_classifier, job), pure=False): job for job in jobs
            }
            for future in distributed.as_completed(list(pending_jobs), loop=client.loop):
                job = pending_jobs.pop(future)
                try:
                    yield job, future.result()
                except distributed.KilledWorker:
                    yield job, [create_failure_record(job, "every worker that tried to score this file died")]
                future.release()
        except (CancelledError, distributed.comm.CommClosedError, distributed.client.ClosedClientError) as error:
            raise EcamError(
                f"lost the connection to the Dask scheduler at {scheduler_address}; run this again to resume"
            ) from error


def _run_worker_job(get_classifier: Callable[[], Classifier], job: FileJob) -> list[Record]:
    return list(run_job(get_classifier(), job))


@lru_cache(maxsize=1)
def _get_worker_classifier(model_path: Path, model_sha256: str, **options: Unpack[ClassifierOptions]) -> Classifier:
    """Return the classifier that this worker process shares between its jobs."""
    if not model_path.is_file() or compute_sha256(model_path) != model_sha256:
        raise ModelError(f"{model_path} is missing or different on a worker; put the model on a shared file system")
    return Classifier(model_path, **options)
