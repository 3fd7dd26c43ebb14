"""`ecam predict --scheduler`, against a Dask cluster on loopback."""

import subprocess
import sys
import time

import numpy as np
import pytest

from helpers.support import read_table, write_video

pytestmark = pytest.mark.slow

BACKEND_OPTIONS = "--backend", "onnxruntime"
CLUSTER_OPTIONS = {"n_workers": 0, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
WORKER_OPTIONS = "--nthreads=1", "--no-nanny", "--host=127.0.0.1", "--dashboard-address=127.0.0.1:0"


def test_cluster_rows_equal_local_rows_when_one_of_two_workers_is_killed(run_cli, model, frame, tmp_path):
    distributed = pytest.importorskip("distributed")
    (tmp_path / "in").mkdir()
    for video_index in range(6):
        frames = [np.roll(frame, 9 * video_index + frame_index, 1) for frame_index in range(25)]
        write_video(tmp_path / f"in/{video_index}.mp4", frames)
    command = "predict", model, tmp_path / "in", "--threads", "1", *BACKEND_OPTIONS
    assert run_cli(*command, "--csv", tmp_path / "local.csv")[0] == 0
    with distributed.LocalCluster(**CLUSTER_OPTIONS) as cluster, distributed.Client(cluster) as client:
        worker_command = [sys.executable, "-m", "distributed.cli.dask_worker", cluster.scheduler_address]
        workers = [subprocess.Popen([*worker_command, *WORKER_OPTIONS]) for _ in range(2)]
        try:
            client.wait_for_workers(2, timeout=100)
            cluster_command = *command, "--csv", tmp_path / "cluster.csv", "--scheduler", cluster.scheduler_address
            process = subprocess.Popen([sys.executable, "-m", "ecam", *cluster_command])
            while sum(map(bool, client.processing().values())) < 2:
                assert process.poll() is None
                time.sleep(0.02)
            workers[0].kill()
            assert process.wait(200) == 0
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
    assert read_table(tmp_path / "cluster.csv") == read_table(tmp_path / "local.csv")


def test_lost_scheduler_gives_an_error_message_and_an_incomplete_table(model, input_directory, tmp_path):
    distributed = pytest.importorskip("distributed")
    command = [sys.executable, "-m", "ecam", "predict", model, input_directory, "--csv", tmp_path / "t.csv"]
    with distributed.LocalCluster(**CLUSTER_OPTIONS) as cluster:
        process = subprocess.Popen(
            [*command, "--scheduler", cluster.scheduler_address, *BACKEND_OPTIONS], stderr=subprocess.PIPE, text=True
        )
        while not cluster.scheduler.tasks:
            assert process.poll() is None
            time.sleep(0.05)
    _, stderr = process.communicate(timeout=100)
    assert process.returncode == 1, stderr
    assert "lost the connection to the Dask scheduler" in stderr
    assert "Traceback" not in stderr
    assert [row["reason"][:17] for row in read_table(tmp_path / "t.csv")] == ["error: incomplete"] * 4
