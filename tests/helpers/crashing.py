"""Runs the command in a child process that receives a signal, or exceeds a file size limit, at a chosen point."""

import itertools
import multiprocessing
import os
import signal
import sys
import tempfile
from pathlib import Path

_PROCESS_TIMEOUT_S = 100
_FORK_SERVER = multiprocessing.get_context("forkserver")
_FORK_SERVER.set_forkserver_preload(
    ["ecam_cli", "ecam.apps.batch.runner", "ecam.media.video.recording", "filelock", "onnx", "pytest"]
)


def run_with_crash(
    *arguments, crash_step=None, crash_signal=signal.SIGKILL, max_file_bytes=None, count_frames_only=False
):
    """Run the `ecam` command in a child process.

    Args:
        *arguments: The command line.
        crash_step: The index of the step at which the process signals itself, or None for no signal. A step is the
            point before or after a frame is committed, a file is synced or a file is replaced.
        crash_signal: The signal to send.
        max_file_bytes: The size beyond which writing a file fails, as on a full disk. None for no limit.
        count_frames_only: Count only the point before each frame as a step.

    Returns:
        The exit status, which is negative after an unhandled signal, and the text written to standard error.
    """
    with tempfile.TemporaryDirectory() as temporary_directory:
        stderr_path = Path(temporary_directory) / "stderr.txt"
        process = _FORK_SERVER.Process(
            target=_run_child_process,
            args=(list(map(str, arguments)), Path.cwd(), stderr_path, crash_step, crash_signal, max_file_bytes),
            kwargs={"count_frames_only": count_frames_only},
        )
        process.start()
        process.join(_PROCESS_TIMEOUT_S)
        return process.exitcode, stderr_path.read_text()


def _run_child_process(
    arguments, working_directory, stderr_path, crash_step, crash_signal, max_file_bytes, *, count_frames_only
):
    import resource

    from ecam import Stream
    from ecam.apps.batch.result_store import store
    from ecam_cli import main

    step_counter = itertools.count()

    def advance_step():
        if next(step_counter) == crash_step:
            os.kill(os.getpid(), crash_signal)

    def add_crash_points(function):
        def call_with_crash_points(*args, **kwargs):
            advance_step()
            result = function(*args, **kwargs)
            if not count_frames_only:
                advance_step()
            return result

        return call_with_crash_points

    Stream.commit_prediction = add_crash_points(Stream.commit_prediction)
    if not count_frames_only:
        os.fsync, Path.replace = add_crash_points(os.fsync), add_crash_points(Path.replace)
    store._FLUSH_INTERVAL_S = -1  # flush after every row, so that a short run covers the code paths of a long one
    os.chdir(working_directory)
    sys.stderr = stderr_path.open("w", buffering=1)
    if max_file_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    sys.exit(main(arguments))
