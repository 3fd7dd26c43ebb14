"""The `sizes` and `screens` arguments of `Classifier`."""

import numpy as np
import pytest

from ecam import Classifier, EcamError, FrameError, Yuv
from ecam.inference.warmup import create_warmup_requests, parse_screen_format


@pytest.mark.parametrize(
    ("screen", "expected_order", "expected_shape"),
    [
        ((1280, 720), "rgb", (720, 1280, 3)),
        ([1280, 720], "rgb", (720, 1280, 3)),
        (np.array([1280, 720]), "rgb", (720, 1280, 3)),
        ((1280, 720, "bgra"), "bgra", (720, 1280, 4)),
        ((1280, 720, "nv12"), "nv12", (1080, 1280)),
        ((1280, 720, Yuv("uyvy", "bt601")), Yuv("uyvy", "bt601"), (720, 1280, 2)),
    ],
)
def test_warmup_frame_has_size_and_order_of_screen(screen, expected_order, expected_shape):
    (request,) = create_warmup_requests([(900, 720)], [parse_screen_format(screen)], 308)
    assert (request.frame.order, request.frame.pixels.shape) == (expected_order, expected_shape)
    assert request.geometry.size == (385, 308)


def test_field_that_fits_no_screen_gets_frame_of_its_own_size():
    requests = create_warmup_requests([(900, 720), (1350, 1080)], [parse_screen_format((1280, 720, "nv12"))], 308)
    formats = [(request.frame.size, request.frame.order) for request in requests]
    assert formats == [((1280, 720), "nv12"), ((1350, 1080), "rgb")]


@pytest.mark.parametrize(
    "screen", [(1920, 1080, 3), (1920, 1080, 4), (1920,), (1920, 1080, "rgb", 1), (1920.5, 1080), "1920x1080", 1920]
)
def test_malformed_screen_raises_error_that_shows_the_valid_forms(model, screen):
    with pytest.raises(EcamError, match=r"`screens` must be \(width, height\) or \(width, height, order\)") as raised:
        Classifier(model, screens=[screen])
    assert str(raised.value).endswith(f"got {screen!r}")


def test_screen_without_positive_size_is_rejected(model):
    with pytest.raises(EcamError, match="`screens` must have a positive width and height"):
        Classifier(model, screens=[(1920, -1080)])


def test_screen_with_unknown_order_is_rejected(model):
    with pytest.raises(FrameError, match=r"in `screens`.*nv12.*'i420'"):
        Classifier(model, screens=[(1920, 1080, "i420")])
