"""Fixtures for the tests that train from different initial weights and backbones."""

import socket

import pytest

from ecam.imaging.synthetic import write_synthetic_dataset
from ecam_training.model import checkpoints


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    """A dataset of 12 patients with one 96x80 patch each."""
    return write_synthetic_dataset(tmp_path_factory.mktemp("synthetic"), 12, 1, (96, 80))


@pytest.fixture
def offline(monkeypatch):
    """Fails the test if it opens a network connection or starts a download."""

    def fail_on_network_access(*_args, **_kwargs):
        pytest.fail("unexpected network access")

    monkeypatch.setattr(socket.socket, "connect", fail_on_network_access)
    monkeypatch.setattr(checkpoints, "hf_hub_download", fail_on_network_access)
