"""The pixel formats that frames arrive in, and their conversion to 8-bit RGB.

The module has four parts:

1. Color conversion between YUV and RGB: `Yuv` and the color matrices.
2. Buffer layouts, which locate each channel of each pixel in a raw buffer: `Plane` and `PixelLayout`.
3. Validation of a buffer's shape and size against the `order` that the caller declares.
4. Conversion of decoded images with other bit depths or Pillow modes.

Channels are numbered 0, 1 and 2, for R, G and B or for Y, U and V.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from types import ModuleType
from typing import Literal, NamedTuple, TypeVar, get_args

import numpy as np
from PIL import Image

from ecam import limits
from ecam.array_types import Array, ArrayT, Float32Array, Float64Array, IndexArray, Pixels
from ecam.errors import FrameError
from ecam.imaging.geometry import Box

YuvLayoutName = Literal["nv12", "uyvy", "yuy2"]
YUV_LAYOUTS: tuple[YuvLayoutName, ...] = get_args(YuvLayoutName)
HD_MIN_HEIGHT = 720
"""The height in pixels from which a frame that declares no color matrix is assumed to use BT.709."""
UNUSED_CHANNEL = -1
"""The channel number of an alpha or padding byte."""

_RED_AND_BLUE_LUMA_WEIGHTS = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722)}
# Added before truncation. The excess over 0.5 makes ties round up even if a GPU's approximate division falls short.
_ROUNDING_OFFSET = 0.5 + 1 / 1024

_RowsT = TypeVar("_RowsT", int, IndexArray)


@dataclass(frozen=True)
class Yuv:
    """A YUV pixel format with its color matrix and range, to be passed as `order`.

    `order="nv12"` is short for `order=Yuv("nv12")`. Instances are immutable, so they can be shared between threads.

    Attributes:
        layout: `"nv12"` for an array of shape (H * 3 / 2, W); `"uyvy"` or `"yuy2"` for shape (H, W, 2).
        matrix: `"bt601"` or `"bt709"`. None selects BT.709 for frames of 720 rows or more, and BT.601 otherwise.
        full_range: True if luma runs from 0 (black) to 255 (white); False for the limited range of 16 to 235.

    Raises:
        FrameError: If `layout` or `matrix` is not one of those values.
    """

    layout: YuvLayoutName
    matrix: Literal["bt601", "bt709"] | None = None
    full_range: bool = False

    def __post_init__(self) -> None:
        if self.layout not in YUV_LAYOUTS:
            raise FrameError(f"`layout` must be one of {', '.join(YUV_LAYOUTS)}, got {self.layout!r}")
        if self.matrix not in (None, *_RED_AND_BLUE_LUMA_WEIGHTS):
            raise FrameError(f"`matrix` must be {', '.join(_RED_AND_BLUE_LUMA_WEIGHTS)} or None, got {self.matrix!r}")

    @property
    def black_level(self) -> int:
        """The luma of black: 0 for full range, and 16 for limited range."""
        return 0 if self.full_range else 16

    def compute_rgb_to_yuv_matrix(self, frame_height: int) -> Float64Array:
        """Compute the affine transform from RGB to YUV, both in 8-bit levels.

        Args:
            frame_height: The frame's height in pixels, which selects the standard if `matrix` is None.

        Returns:
            Shape (3, 4). The rows give Y, U and V, and the columns are the weights of R, G and B and an offset.
        """
        standard = self.matrix or ("bt709" if frame_height >= HD_MIN_HEIGHT else "bt601")
        red, blue = _RED_AND_BLUE_LUMA_WEIGHTS[standard]
        luma = np.array([red, 1 - red - blue, blue])
        weights = np.array([luma, ((0, 0, 1) - luma) / (2 - 2 * blue), ((1, 0, 0) - luma) / (2 - 2 * red)])
        if not self.full_range:
            weights *= np.array([[219], [224], [224]]) / 255
        return np.column_stack([weights, (self.black_level, 128, 128)])


PixelOrder = str | Yuv
"""A pixel format as the caller declares it: a name such as "rgb" or "nv12", or a `Yuv`."""


@lru_cache(maxsize=16)
def get_yuv_to_rgb_matrix(yuv: Yuv | None, frame_height: int) -> Float32Array:
    """Return the cached inverse of `Yuv.compute_rgb_to_yuv_matrix`.

    Args:
        yuv: The frame's format. None for RGB, which gives the identity transform.
        frame_height: The frame's height in pixels.

    Returns:
        Shape (3, 4). The offsets include about 0.5, so that truncating the result rounds it to the nearest level.
    """
    rgb_to_yuv = yuv.compute_rgb_to_yuv_matrix(frame_height) if yuv else np.eye(3, 4)
    weights = np.linalg.inv(rgb_to_yuv[:, :3])
    return np.column_stack([weights, _ROUNDING_OFFSET - weights @ rgb_to_yuv[:, 3]]).astype(np.float32)


def apply_color_matrix(planes: Sequence[ArrayT], matrix: Array, xp: ModuleType = np) -> ArrayT:
    """Convert three channels to RGB.

    Args:
        planes: Three float32 arrays of one shape: Y, U and V, or R, G and B.
        matrix: The transpose of `PixelLayout.rgb_matrix`, of shape (4, 3, ...). Each of its four rows is broadcast
            against the planes, so their axes of length 1 determine where the result has its channel axis.
        xp: `numpy`, `cupy`, `torch` or `ecam.graph.ops`.

    Returns:
        float32 RGB levels from 0 to 255, which the caller must round down.
    """
    rgb = planes[0] * matrix[0]
    rgb += planes[1] * matrix[1]
    rgb += planes[2] * matrix[2]
    rgb += matrix[3]
    clipped: ArrayT = xp.clip(rgb, 0, 255)
    return clipped


class Plane(NamedTuple):
    """Consecutive rows of a buffer, in which one group of bytes repeats.

    For example, a group of UYVY is the four bytes U, Y, V and Y, and it covers 2x1 pixels.

    Attributes:
        byte_channels: The channel of each byte in a group, or `UNUSED_CHANNEL`.
        group_width: The number of pixel columns that a group covers.
        group_height: The number of pixel rows that a group covers.
    """

    byte_channels: tuple[int, ...]
    group_width: int = 1
    group_height: int = 1

    def get_byte_offsets(self, channel: int, columns: IndexArray) -> IndexArray:
        """Return the offset within a buffer row of the byte that stores `channel`, for each pixel of `columns`."""
        offsets_in_group = np.flatnonzero(np.equal(self.byte_channels, channel))
        group_offsets = columns // self.group_width * len(self.byte_channels)
        return np.asarray(group_offsets + offsets_in_group[columns % len(offsets_in_group)])


_RGB_CHANNELS, _BGR_CHANNELS = (0, 1, 2), (2, 1, 0)
_PLANES_BY_FORMAT = {
    "rgb": [Plane(_RGB_CHANNELS)],
    "bgr": [Plane(_BGR_CHANNELS)],
    **{name: [Plane((*_RGB_CHANNELS, UNUSED_CHANNEL))] for name in ("rgba", "rgbx")},
    **{name: [Plane((*_BGR_CHANNELS, UNUSED_CHANNEL))] for name in ("bgra", "bgrx")},
    "nv12": [Plane((0,)), Plane((1, 2), group_width=2, group_height=2)],
    "uyvy": [Plane((1, 0, 2, 0), group_width=2)],
    "yuy2": [Plane((0, 1, 0, 2), group_width=2)],
}
_DEFAULT_YUV_BY_FORMAT: dict[str, Yuv] = {name: Yuv(name) for name in YUV_LAYOUTS}


@dataclass(frozen=True)
class PixelLayout:
    """The buffer layout of a pixel format at one frame height.

    Attributes:
        name: The format's name, such as "rgb" or "nv12".
        height: The image's height in pixels, which determines where a second plane starts.
        yuv: The color matrix and range, or None for an RGB format.
    """

    name: str
    height: int
    yuv: Yuv | None = None

    @property
    def planes(self) -> list[Plane]:
        """The buffer's planes in storage order: two for NV12, and one otherwise."""
        return _PLANES_BY_FORMAT[self.name]

    @property
    def depth(self) -> int:
        """The number of bytes per pixel column in a buffer row, which is the length of the buffer's third axis."""
        return len(self.planes[0].byte_channels) // self.planes[0].group_width

    @property
    def rgb_matrix(self) -> Float32Array:
        """The (3, 4) transform from this format's channels to RGB, from `get_yuv_to_rgb_matrix`."""
        return get_yuv_to_rgb_matrix(self.yuv, self.height)

    def convert_to_rgb(self, channels: Sequence[np.ndarray], xp: ModuleType = np) -> Pixels:
        """Convert this format's channels to planar RGB.

        Args:
            channels: Three float32 arrays of shape (rows, columns).
            xp: The library that they belong to: `numpy` or `cupy`.

        Returns:
            Shape (3, rows, columns).
        """
        return apply_color_matrix(channels, xp.asarray(self.rgb_matrix.T[:, :, None, None]), xp).astype(np.uint8)

    def convert_from_rgb(self, rgb: Pixels) -> Pixels:
        """Convert `rgb` of shape (..., 3) to YUV of that shape. For an RGB format, return `rgb` itself."""
        if self.yuv is None:
            return rgb
        matrix = self.yuv.compute_rgb_to_yuv_matrix(self.height)
        return np.asarray(np.rint(np.einsum("...i,oi->...o", rgb, matrix[:, :3]) + matrix[:, 3]).clip(0, 255), np.uint8)

    def get_plane_index(self, channel: int) -> int:
        """Return the index of the plane that stores `channel`."""
        return next(index for index, plane in enumerate(self.planes) if channel in plane.byte_channels)

    def get_buffer_rows(self, plane_index: int, image_rows: _RowsT) -> _RowsT:
        """Return the rows of the buffer in which plane `plane_index` stores `image_rows`."""
        return plane_index * self.height + image_rows // self.planes[plane_index].group_height

    def get_plane_views(self, pixels: Pixels, box: Box) -> list[tuple[Pixels, Plane]]:
        """Return views of the byte groups that lie entirely inside a box.

        Args:
            pixels: A buffer in this layout.
            box: A box inside the frame.

        Returns:
            For each plane, a view of shape (rows, groups, bytes per group) and the plane.
        """
        views = []
        for plane_index, plane in enumerate(self.planes):
            top = self.get_buffer_rows(plane_index, box.y + plane.group_height - 1)
            bottom = self.get_buffer_rows(plane_index, box.y + box.height)
            left, right = -(-box.x // plane.group_width), (box.x + box.width) // plane.group_width
            groups = pixels[top:bottom].reshape(bottom - top, -1, len(plane.byte_channels))
            views.append((groups[:, left:right], plane))
        return views


@lru_cache(maxsize=8)
def get_channel_indices(layout: PixelLayout, width: int) -> tuple[IndexArray, IndexArray]:
    """Return cached lookup tables that locate each channel of each pixel in a buffer.

    Args:
        layout: The buffer's layout.
        width: The frame's width in pixels.

    Returns:
        The buffer row of each image row, with shape (3, height), and the byte offset within that row of each image
        column, with shape (3, width). The first axis is the channel.
    """
    plane_indices = [layout.get_plane_index(channel) for channel in range(3)]
    buffer_rows = [layout.get_buffer_rows(plane_index, np.arange(layout.height)) for plane_index in plane_indices]
    byte_offsets = [
        layout.planes[plane_index].get_byte_offsets(channel, np.arange(width))
        for channel, plane_index in enumerate(plane_indices)
    ]
    return np.stack(buffer_rows), np.stack(byte_offsets)


def get_buffer_shape(order: PixelOrder, width: int, height: int) -> tuple[int, ...]:
    """Return the shape of the array that stores a frame.

    Args:
        order: The pixel format.
        width: The image's width in pixels.
        height: The image's height in pixels.

    Returns:
        (height * 3 / 2, width) for NV12, and (height, width, depth) otherwise.

    Raises:
        FrameError: If `order` is unknown.
    """
    name = _get_format_name(order)
    return (height * 3 // 2, width) if name == "nv12" else (height, width, PixelLayout(name, height).depth)


def resolve_layout(order: PixelOrder, shape: tuple[int, ...]) -> PixelLayout:
    """Validate a buffer's shape, and return its layout.

    Args:
        order: The pixel format that the caller declares.
        shape: The buffer's shape.

    Returns:
        The layout, with the default matrix and range if `order` is the name of a YUV format.

    Raises:
        FrameError: If `order` is unknown, or a buffer in that format cannot have `shape`.
    """
    name = _get_format_name(order)
    yuv = order if isinstance(order, Yuv) else _DEFAULT_YUV_BY_FORMAT.get(name)
    if name == "nv12":
        if len(shape) < 2 or shape[2:] not in ((), (1,)) or shape[0] % 3 or shape[1] % 2:
            raise FrameError(f"a frame in nv12 order must have shape H*3/2 x W with even H and W, got {shape}")
        return PixelLayout(name, shape[0] * 2 // 3, yuv)
    layout = PixelLayout(name, shape[0] if shape else 0, yuv)
    if len(shape) != 3 or shape[2] != layout.depth:
        raise FrameError(
            f"a frame in {name} order must have shape H x W x {layout.depth}, got {shape}; put the channels last, pass "
            "order='rgba', 'uyvy', 'nv12' etc. for another pixel format, or use `predict_batch` for several frames"
        )
    if yuv and shape[1] % 2:
        raise FrameError(f"a frame in {name} order must have an even width, got {shape[1]}")
    return layout


def _get_format_name(order: PixelOrder) -> str:
    name = order.layout if isinstance(order, Yuv) else order
    if name not in list(_PLANES_BY_FORMAT):  # a list, so that an unhashable `order` also gets this message
        raise FrameError(f"`order` must be one of {', '.join(_PLANES_BY_FORMAT)} or an `ecam.Yuv`, got {order!r}")
    return name


def validate_pixel_count(width: int, height: int) -> None:
    """Raise `FrameError` if `width` * `height` exceeds `limits.MAX_PIXELS`."""
    if width * height > limits.MAX_PIXELS:
        raise FrameError(
            f"an image of {width}x{height} is over the limit of {limits.MAX_PIXELS:,} pixels; downscale it"
        )


def estimate_bit_depth(levels: np.ndarray) -> int:
    """Estimate how many bits of a 16-bit image are significant.

    Cameras store 8, 10 or 12 bits in 16-bit files without scaling them, and without declaring the depth.

    Args:
        levels: Integer pixel values of any shape.

    Returns:
        8, 10, 12 or 16.
    """
    max_level = int(levels.max())
    # If all values are multiples of 257, or all of 256, the image has 8 bits that were scaled to the full range.
    if max_level >= 4096 or (max_level and not ((levels % 257).any() and (levels % 256).any())):
        return 16
    return next(bit_depth for bit_depth in (8, 10, 12) if max_level < 2**bit_depth)


def convert_to_uint8(levels: np.ndarray, bit_depth: int) -> Pixels:
    """Scale integer pixel values to 8 bits.

    Args:
        levels: Integer pixel values of any shape. Values outside the range of `bit_depth` are clipped.
        bit_depth: The number of significant bits.

    Returns:
        An array of the same shape, which is `levels` itself if that needs no conversion.
    """
    if levels.dtype == np.uint8 and bit_depth == 8:
        return levels
    levels = levels.clip(0, min(2**bit_depth - 1, np.iinfo(levels.dtype).max))
    if bit_depth >= 16:
        return np.asarray(levels >> (bit_depth - 8), np.uint8)
    return np.asarray(levels * np.float32(255 / (2**bit_depth - 1)) + 0.5, np.uint8)


def convert_pil_to_rgb(image: Image.Image) -> Pixels:
    """Convert a Pillow image to 8-bit RGB.

    Args:
        image: An image in any integer mode. Transparent pixels become black, like the border around a field.

    Returns:
        Shape (h, w, 3).

    Raises:
        FrameError: If the image has floating-point pixels.
    """
    if image.mode == "F":
        raise FrameError("floating-point pixels have no defined range; save the image with 8 or 16 bits per channel")
    if image.mode.startswith("I"):  # Pillow's own conversion clips 16-bit values instead of scaling them
        levels = np.asarray(image)
        image = Image.fromarray(convert_to_uint8(levels, estimate_bit_depth(levels)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
