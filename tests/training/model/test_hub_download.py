"""Pretrained weights are downloaded once, from a hub on loopback, and then read from the cache."""

import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from helpers.support import run_python

WEIGHTS = b"synthetic weights"
DOWNLOAD_SCRIPT = """
from ecam_training.model import checkpoints
print(checkpoints.get_timm_weights("resnet18.a1_in1k").read_text())
"""


@pytest.fixture
def hub_server():
    """A server that responds to every path with `WEIGHTS`, and counts its requests."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            server.request_count += 1
            self.send_response(200)
            self.send_header("X-Repo-Commit", "0" * 40)
            self.send_header("ETag", '"synthetic"')
            self.send_header("Content-Length", str(len(WEIGHTS)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(WEIGHTS)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.request_count = 0
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.slow
def test_download_accepts_very_large_timeouts_and_is_not_repeated(hub_server, tmp_path):
    environment = os.environ | {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub_server.server_port}",
        "HF_HUB_CACHE": str(tmp_path),
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_ETAG_TIMEOUT": "1500000000",
        "HF_HUB_DOWNLOAD_TIMEOUT": "1500000000",
    }
    assert run_python("-c", DOWNLOAD_SCRIPT, env=environment).stdout.strip() == WEIGHTS.decode()
    request_count = hub_server.request_count
    assert request_count > 0

    assert run_python("-c", DOWNLOAD_SCRIPT, env=environment).stdout.strip() == WEIGHTS.decode()
    assert hub_server.request_count == request_count
