"""The resize filter."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ecam.imaging.resize import resize_image

side_lengths = st.integers(16, 400)


@given(side_lengths, side_lengths, side_lengths, side_lengths, st.integers(0, 255))
def test_resize_preserves_constant_channels_and_gradient_position(width, height, new_width, new_height, level):
    pixels = np.full((height, width, 3), level, np.uint8)
    pixels[..., 1] = np.rint((np.arange(width) + 0.5) / width * 255)
    resized = resize_image(pixels, new_width, new_height)
    assert (resized[..., ::2] == level).all()
    expected_gradient = (np.arange(new_width) + 0.5) / new_width * 255
    assert np.abs(resized[..., 1] - expected_gradient).max() <= 1.1 + 0.6 * 255 / width


def test_downscaling_averages_without_aliasing():
    stripes = np.tile(np.uint8([0, 255])[:, None, None], (600, 1200, 3))
    assert np.abs(resize_image(stripes, 300, 300) - 127.5).max() <= 1
