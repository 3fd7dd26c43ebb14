import numpy as np
import pytest


@pytest.fixture(scope="session")
def image(frame):
    """A 384x288 image, which every codec accepts, with a marker in one corner that reveals a rotation or a flip."""
    pixels = frame[:288, :384].copy()
    pixels[:48, :96] = 40, 90, 200
    return pixels


@pytest.fixture(scope="session")
def panning_frames(image):
    """Twelve frames, in which `image` shifts by 8 pixels per frame."""
    return [np.roll(image, 8 * index, 1) for index in range(12)]
