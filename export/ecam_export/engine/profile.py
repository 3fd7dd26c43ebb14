"""An engine's optimization profile: the range of input sizes that it accepts."""

from dataclasses import dataclass

from ecam import limits
from ecam.array_types import Size
from ecam.errors import EcamError
from ecam.model.model_card import BatchShape, ModelCard
from ecam_export.onnx.screen import get_screen_geometry

ProfileShapes = tuple[BatchShape, BatchShape, BatchShape]
"""The min, opt and max (N, H, W, 3) shapes of the network's input, after preprocessing."""


@dataclass(frozen=True)
class EngineProfile:
    """The requested range of working sizes. None selects the default for the model.

    Attributes:
        min_size: The smallest working size.
        opt_size: The working size to optimize for. By default, the largest.
        max_size: The largest working size.
        max_batch_size: The largest number of frames in a batch.
    """

    min_size: Size | None = None
    opt_size: Size | None = None
    max_size: Size | None = None
    max_batch_size: int = 1

    def resolve_shapes(self, card: ModelCard) -> ProfileShapes:
        """Fill in the defaults for one model, and validate the profile.

        Args:
            card: The card of the graph to build.

        Returns:
            The min, opt and max shapes of the network's input.

        Raises:
            EcamError: If the sizes are out of order or out of range, exclude the model's working height, or are set
                for a graph with a fixed screen.
        """
        working_height, fixed_size = card.working_height, card.export.size
        if card.export.screen:
            if self != EngineProfile():
                raise EcamError("an engine with a fixed screen has only one size; omit --min, --opt, --max and --batch")
            fixed_size = get_screen_geometry(card).size
        default_min_size, default_max_size = (
            (fixed_size, fixed_size) if fixed_size else _get_default_size_range(working_height)
        )
        min_size, max_size = self.min_size or default_min_size, self.max_size or default_max_size
        opt_size = self.opt_size or max_size
        _validate_profile(min_size, opt_size, max_size, self.max_batch_size)
        if working_height and not fixed_size and not min_size[1] <= working_height <= max_size[1]:
            raise EcamError(
                f"the heights of --min and --max must include the model's working height of {working_height}, "
                f"got {min_size[1]} to {max_size[1]}"
            )
        if working_height and not card.export.is_standalone:  # the screen graph resizes every field to that height
            min_size, opt_size, max_size = ((width, working_height) for width, _ in (min_size, opt_size, max_size))
        return (
            (1, min_size[1], min_size[0], 3),
            (1, opt_size[1], opt_size[0], 3),
            (self.max_batch_size, max_size[1], max_size[0], 3),
        )


def _get_default_size_range(working_height: int | None) -> tuple[Size, Size]:
    """Return 224x308 and 696x308 scaled to `working_height`, or the range for a model at native scale."""
    if not working_height:
        return (32, 32), (696, 696)
    min_width, max_width = (round(width * working_height / 308) for width in (224, 696))
    return (min_width, working_height), (max_width, working_height)


def _validate_profile(min_size: Size, opt_size: Size, max_size: Size, max_batch_size: int) -> None:
    if not all(limits.MIN_SIDE_LENGTH <= min_size[axis] <= opt_size[axis] <= max_size[axis] for axis in (0, 1)):
        sizes_text = "--min {}x{}, --opt {}x{} and --max {}x{}".format(*min_size, *opt_size, *max_size)
        raise EcamError(
            f"width and height must each satisfy {limits.MIN_SIDE_LENGTH} <= --min <= --opt <= --max, got {sizes_text}"
        )
    if max_size[0] * max_size[1] > limits.MAX_WORKING_PIXELS:
        raise EcamError(
            f"--max must have at most {limits.MAX_WORKING_PIXELS:,} pixels, got {max_size[0]}x{max_size[1]}"
        )
    if max_batch_size < 1:
        raise EcamError(f"--batch must be at least 1, got {max_batch_size}")
