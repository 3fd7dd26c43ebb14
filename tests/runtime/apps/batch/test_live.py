"""Live feeds, from real servers on loopback. The RTSP server accepts only TCP, as behind a firewall."""

import http.server
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing
from datetime import datetime
from functools import partial
from itertools import islice, pairwise

import numpy as np
import pytest

from ecam import VideoError, read_frames
from ecam.media.video.live_feed import parse_camera_source
from helpers.support import encode_with_ffmpeg, read_table, write_video

BACKEND_OPTIONS = "--backend", "onnxruntime"
TIMEOUT_S = 60


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def read_frame_rows(directory):
    return read_table(directory / "s.csv") if (directory / "s.csv").exists() else []


class RtspServer:
    """A MediaMTX server, and an FFmpeg process that publishes a video to it in a loop."""

    def __init__(self, directory, video_path):
        with socket.create_server(("127.0.0.1", 0)) as probe_socket:
            self.port = probe_socket.getsockname()[1]
        self.url, self._video_path, self._processes = f"rtsp://127.0.0.1:{self.port}/live", video_path, []
        self._log_path, self._config_path = directory / "server.log", directory / "server.yml"
        disabled_protocols = "".join(f"{name}: false\n" for name in ("rtmp", "hls", "webrtc", "srt"))
        self._config_path.write_text(
            f"rtspAddress: 127.0.0.1:{self.port}\nrtspTransports: [tcp]\n{disabled_protocols}paths:\n  live:\n"
        )

    def start(self):
        with self._log_path.open("w") as log_file:
            server_command = ["mediamtx", self._config_path]
            self._processes.append(subprocess.Popen(server_command, stdout=log_file, cwd=self._log_path.parent))
        wait_until(lambda: f":{self.port}" in self._log_path.read_text())
        input_options = ["-nostdin", "-v", "quiet", "-re", "-stream_loop", "-1", "-i", self._video_path]
        output_options = f"-c copy -f rtsp -rtsp_transport tcp {self.url}".split()
        self._processes.append(subprocess.Popen(["ffmpeg", *input_options, *output_options]))
        wait_until(lambda: "is publishing" in self._log_path.read_text())

    def stop(self):
        while self._processes:
            process = self._processes.pop(0)
            process.kill()
            process.wait()


@pytest.fixture
def rtsp_server(frame, tmp_path):
    if not shutil.which("mediamtx"):
        pytest.skip("mediamtx is not on PATH")
    frames = [np.roll(frame, 7 * index, 1) for index in range(50)]
    video_path = encode_with_ffmpeg(tmp_path / "clip.mp4", frames, "-pix_fmt yuv420p -g 10 -bf 0 -crf 18")
    server = RtspServer(tmp_path, video_path)
    try:
        server.start()
        yield server
    finally:
        server.stop()


@pytest.fixture
def predict_launcher(rtsp_server, model, tmp_path):
    """Starts `ecam predict` on the RTSP feed, and returns its process once it has written over 20 rows."""
    processes = []

    def start_predict(*extra_options):
        initial_row_count = len(read_frame_rows(tmp_path))
        options = *BACKEND_OPTIONS, "--threshold", "1e-6", "--no-quality-check", "--csv", tmp_path / "s.csv"
        command = [sys.executable, "-m", "ecam", "predict", model, rtsp_server.url, *options, *extra_options]
        processes.append(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        wait_until(lambda: len(read_frame_rows(tmp_path)) > initial_row_count + 20)
        return processes[-1]

    yield start_predict
    for process in processes:
        process.kill()
        process.communicate()


@pytest.mark.slow
def test_live_frames_have_arrival_times_and_stale_frames_are_dropped(rtsp_server):
    with closing(read_frames(rtsp_server.url)) as frames:
        times_s = [frame.time_s for frame in islice(frames, 26)]
        time.sleep(1.5)
        next_time_s = next(frames).time_s
    assert times_s[0] == 0
    assert times_s[10] > 0.25  # frames that were queued at the start would arrive all at once
    assert next_time_s - times_s[-1] > 0.8  # the frames that were queued for longer were dropped


@pytest.mark.slow
def test_outage_gets_a_row_and_splits_the_event(rtsp_server, predict_launcher, tmp_path):
    start_time_s = time.time()
    process = predict_launcher()
    rtsp_server.stop()
    time.sleep(2)
    row_count, restart_time_s = len(read_frame_rows(tmp_path)), time.time()
    rtsp_server.start()
    wait_until(lambda: len(read_frame_rows(tmp_path)) > row_count + 20)
    process.send_signal(signal.SIGTERM)
    assert "Traceback" not in process.communicate(timeout=TIMEOUT_S)[1]

    rows = read_frame_rows(tmp_path)
    times_s = [float(row["time_s"]) for row in rows]
    clocks_s = [datetime.fromisoformat(row["clock"]).timestamp() for row in rows]
    gap_index = max(range(len(times_s) - 1), key=lambda index: times_s[index + 1] - times_s[index])
    assert (rows[gap_index]["reason"], rows[gap_index]["label"]) == ("no frames", "")
    assert times_s[gap_index + 1] - times_s[gap_index] > 2
    assert start_time_s < clocks_s[0] <= clocks_s[gap_index] < restart_time_s < clocks_s[gap_index + 1]
    assert all(earlier <= later for earlier, later in pairwise(times_s))
    events = [(float(row["start_s"]), float(row["end_s"])) for row in read_table(tmp_path / "s.events.csv")]
    assert len(events) >= 2
    assert not any(start_s < times_s[gap_index] + 1 < end_s for start_s, end_s in events)


@pytest.mark.slow
def test_feed_that_does_not_reconnect_is_an_error(rtsp_server, predict_launcher, tmp_path):
    process = predict_launcher("--reconnect", "1")
    rtsp_server.stop()
    assert "did not resume within 1 s" in process.communicate(timeout=TIMEOUT_S)[1]
    assert process.returncode == 1
    assert read_frame_rows(tmp_path)[-1]["reason"].startswith("error: rtsp://")
    with pytest.raises(VideoError, match="cannot open"):
        next(read_frames(rtsp_server.url))


@pytest.mark.slow
def test_feed_rows_are_preserved_after_a_kill_and_later_runs(run_cli, model, rtsp_server, predict_launcher, tmp_path):
    process = predict_launcher()
    process.kill()
    process.wait()
    *first_run_rows, marker_row = read_frame_rows(tmp_path)
    assert "incomplete" in marker_row["reason"]
    assert all(row["score"] for row in first_run_rows if row["frame"])

    process = predict_launcher()
    process.terminate()
    process.wait(TIMEOUT_S)
    video_path, url = tmp_path / "clip.mp4", rtsp_server.url
    assert run_cli("predict", model, video_path, "--csv", tmp_path / "s.csv", *BACKEND_OPTIONS)[0] == 0
    rows = read_frame_rows(tmp_path)
    assert rows[: len(first_run_rows)] == first_run_rows
    assert list(dict.fromkeys(row["source"] for row in rows)) == [url, f"{url} (2)", str(video_path)]
    assert [row["source"] for row in rows if row["reason"].startswith("error")] == [url]


def test_recording_on_an_http_server_is_played_to_its_end(run_cli, model, frame, tmp_path):
    write_video(tmp_path / "live.ts", [frame] * 30)
    request_handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), request_handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/live.ts"
        status, _, stderr = run_cli("predict", model, url, "--csv", tmp_path / "s.csv", *BACKEND_OPTIONS)
        server.shutdown()
    rows = [row for row in read_frame_rows(tmp_path) if row["frame"]]
    assert (status, rows[-1]["frame"]) == (0, "29")
    assert f"{30 - len(rows)} of 30 frames were dropped" in stderr


@pytest.mark.skipif(not shutil.which("xvfb-run"), reason="xvfb-run is not on PATH")
@pytest.mark.slow
def test_window_opens_and_closes_when_its_source_ends(model, input_directory):
    pytest.importorskip("tkinter")
    command = [sys.executable, "-m", "ecam", "predict", model, input_directory / "clip.mp4", "--show", *BACKEND_OPTIONS]
    process = subprocess.run(["xvfb-run", "-a", *command], capture_output=True, text=True, timeout=100)
    assert process.returncode == 0
    assert "of 25 frames" in process.stdout + process.stderr


@pytest.mark.parametrize(
    ("source", "platform", "expected"),
    [
        (
            "camera:/dev/video0?size=1920x1080&rate=60&format=mjpeg",
            "linux",
            ("/dev/video0", {"video_size": "1920x1080", "framerate": "60", "input_format": "mjpeg"}),
        ),
        ("camera:video=USB Capture?format=nv12", "win32", ("video=USB Capture", {"pixel_format": "nv12"})),
        ("camera:0", "darwin", ("0", {})),
    ],
)
def test_camera_size_rate_and_format_map_to_ffmpeg_options(source, platform, expected):
    assert parse_camera_source(source, platform) == expected


def test_unknown_camera_setting_is_rejected():
    with pytest.raises(VideoError, match="not 'fps'"):
        parse_camera_source("camera:0?fps=30")
