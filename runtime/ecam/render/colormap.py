"""The heatmap's colormap.

The colors start at the classifier's threshold and are faint on a negative frame, so that the overlay agrees with the
label. They run from blue to yellow, which contrasts with red tissue even for color-blind viewers.
"""

from typing import NamedTuple

import numpy as np

from ecam.array_types import Float32Array, Pixels

# The columns are the position between the threshold (0) and a probability of 1 (1), then red, green, blue and alpha.
_COLOR_STOPS = np.array(
    [(0, 0, 90, 255, 50), (0.2, 0, 170, 255, 75), (0.6, 0, 255, 190, 100), (1, 255, 255, 0, 115)],
)
_NEGATIVE_ALPHA_SCALE = 0.14


def quantize_heatmap(heatmap: Float32Array) -> Pixels:
    """Convert the probabilities in `heatmap` to levels from 0 to 255, which index a colormap's lookup table."""
    return (heatmap * np.float32(255.99)).astype(np.uint8)


class HeatmapColormap(NamedTuple):
    """The colormap for one frame.

    Attributes:
        threshold: The probability, from 0 to 1, below which the heatmap is transparent.
        is_positive: Whether the frame is classified as positive. If not, the colors are faint.
    """

    threshold: float
    is_positive: bool

    @property
    def first_level(self) -> int:
        """The lowest level that is colored. It is never 0, which is the level of every pixel outside the field."""
        return max(1, int(quantize_heatmap(np.asarray(self.threshold, np.float32))))

    def build_lookup_table(self) -> Pixels:
        """Return the RGBA color of each level of `quantize_heatmap`, with shape (256, 4)."""
        positions = np.linspace(0, 1, 256 - self.first_level)
        stop_positions, *stop_channels = _COLOR_STOPS.T
        table = np.zeros((256, 4))
        table[self.first_level :] = np.stack(
            [np.interp(positions, stop_positions, channel) for channel in stop_channels], 1
        )
        table[:, 3] *= 1 if self.is_positive else _NEGATIVE_ALPHA_SCALE
        return table.astype(np.uint8)
