"""The names of sources in tables and messages."""

import pytest

from ecam.media.sources import get_source_name


@pytest.mark.parametrize(
    ("source", "expected_name"),
    [
        ("rtsp://user:secret@127.0.0.1/live?key=secret", "rtsp://127.0.0.1/live"),
        ("rtsp://user:se@cr/et@127.0.0.1:8554/live", "rtsp://127.0.0.1:8554/live"),
        ("rtsp://user:sec?ret@127.0.0.1/live", "rtsp://***"),
        ("rtsp://127.0.0.1/live?key=sec@ret", "rtsp://127.0.0.1/live"),
    ],
)
def test_source_name_omits_url_credentials_and_query(source, expected_name):
    assert get_source_name(source) == expected_name
