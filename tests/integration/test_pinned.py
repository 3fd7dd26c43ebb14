"""Pinned network inputs and logits. A change to them would change the results of every stored model."""

import hashlib

import numpy as np
import pytest

from ecam import Classifier, Field
from ecam.imaging.frame import Frame
from ecam.imaging.geometry import get_crop_geometry
from ecam.imaging.preprocessing import preprocess_frame
from ecam_cli import main
from helpers.support import REPOSITORY_ROOT

pytestmark = pytest.mark.slow

WEIGHTS = REPOSITORY_ROOT / "tests/released/format1/reference.safetensors"


def create_screen(width, height):
    """Synthetic ripples, in integers alone, so that no library's version changes a byte."""
    y, x = np.mgrid[:height, :width] * 308 * 16 // height
    ripples = [np.abs((x * a + y * b + x * y // 900) // 64 % 160 - 80) for a, b in ((9, 4), (3, 11))]
    grain = (x * 7919 + y * 104729) % 13
    return np.stack([130 + ripples[0], 60 + ripples[0] // 2 + ripples[1], 70 + ripples[1] + grain], 2).astype(np.uint8)


# A screen's size and its field; then the SHA-256 of the preprocessed pixels, and the logit of `WEIGHTS`.
CASES = {
    "bare": ((458, 308), Field.rectangle(0, 0, 458, 308), "f632db6bdbdcaa53", -2.85674),
    "scaled up": ((384, 288), Field.rectangle(10, 8, 360, 270), "3b2c3b210978bb84", -2.55131),
    "bilinear": ((720, 576), Field.round(72, -20, 616, 616), "2e02351bb2bbbecf", -2.31777),
    "1080p octagon": ((1920, 1080), Field.octagon(520, 0, 1350, 1080), "d36b2ecda1f20dbb", -2.51705),
    "4K less a box": (
        (3840, 2160),
        Field.rectangle(0, 0, 3840, 2160).exclude_boxes([(90, 1500, 800, 600)]),
        "5703069830862a7b",
        -2.46242,
    ),
}


@pytest.fixture(scope="module")
def classifiers(tmp_path_factory):
    exported = tmp_path_factory.mktemp("pinned") / "model.onnx"
    assert main(["export", str(WEIGHTS), "--out", str(exported)]) == 0
    with (
        Classifier(WEIGHTS, device="cpu") as weights,
        Classifier(exported, backend="onnxruntime", device="cpu") as onnx,
    ):
        yield weights, onnx


@pytest.mark.parametrize(("size", "field", "digest", "logit"), CASES.values(), ids=CASES)
def test_preprocessed_bytes_and_logits_match_the_pinned_values(classifiers, size, field, digest, logit):
    pixels = create_screen(*size)
    assert (
        hashlib.sha256(preprocess_frame(Frame(pixels), get_crop_geometry(field, size, 308)).pixels).hexdigest()[:16]
        == digest
    )
    for classifier in classifiers:
        assert classifier.predict(pixels, field=field).logits == pytest.approx((0, logit), abs=1e-4)
