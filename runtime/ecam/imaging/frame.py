"""A validated frame in any supported pixel format, on the CPU or a GPU."""

from dataclasses import dataclass, field
from types import ModuleType

import numpy as np

from ecam import limits
from ecam.array_types import IndexArray, Pixels, Size
from ecam.errors import FrameError
from ecam.imaging.geometry import CropGeometry
from ecam.imaging.gpu_arrays import to_numpy, use_array_device
from ecam.imaging.pixel_formats import (
    PixelLayout,
    PixelOrder,
    get_channel_indices,
    resolve_layout,
    validate_pixel_count,
)
from ecam.imaging.resize import resize_region

AxisIndex = slice | int | IndexArray
"""An index along one axis, with NumPy's meaning."""


@dataclass(frozen=True)
class Frame:
    """A caller's pixel buffer, wrapped without a copy and validated once.

    Attributes:
        pixels: A uint8 NumPy or CuPy array, in the shape that `order` requires.
        order: The pixel format.
        xp: The library that `pixels` belongs to: `numpy` or `cupy`.
        layout: The buffer's layout, which is derived from `order` and the shape of `pixels`.

    Raises:
        FrameError: If the dtype, shape or size of `pixels` is invalid, or `order` is unknown.
    """

    pixels: np.ndarray
    order: PixelOrder = "rgb"
    xp: ModuleType = np
    layout: PixelLayout = field(init=False)

    def __post_init__(self) -> None:
        if self.pixels.dtype != np.uint8:
            raise FrameError(f"a frame's dtype must be uint8 (0 to 255), got {self.pixels.dtype}; convert it first")
        object.__setattr__(self, "layout", resolve_layout(self.order, tuple(self.pixels.shape)))
        width, height = self.size
        if min(width, height) < limits.MIN_SIDE_LENGTH:
            raise FrameError(
                f"a frame must be at least {limits.MIN_SIDE_LENGTH}x{limits.MIN_SIDE_LENGTH} pixels, "
                f"got {width}x{height}"
            )
        validate_pixel_count(width, height)

    @property
    def size(self) -> Size:
        """The image's width and height in pixels. For NV12, the buffer has more rows than that."""
        return self.pixels.shape[1], self.layout.height

    @property
    def pixels_3d(self) -> Pixels:
        """A view of `pixels` with shape (buffer rows, width, depth), even for a format without a third axis."""
        return self.pixels if len(self.pixels.shape) == 3 else self.pixels[:, :, None]

    def read_planes(self, rows: AxisIndex, columns: AxisIndex) -> Pixels:
        """Read selected pixels as planar RGB, without converting or downloading the rest of the frame.

        Args:
            rows: The image rows to read.
            columns: The image columns to read. At most one of `rows` and `columns` may be an array.

        Returns:
            A new NumPy array of shape (3, selected rows, selected columns). An integer index removes its axis.
        """
        with use_array_device(self.pixels):
            return to_numpy(self.read_planes_on_device(rows, columns))

    def read_planes_on_device(self, rows: AxisIndex, columns: AxisIndex) -> Pixels:
        """Read `rows` and `columns` like `read_planes`, but return an array of `xp`.

        For a frame on a GPU, that GPU must be the current device.
        """
        xp = self.xp
        if self.layout.yuv:
            return self._read_yuv_as_rgb(rows, columns, self.layout.yuv.black_level)
        indices = tuple(xp.asarray(index) if isinstance(index, np.ndarray) else index for index in (rows, columns))
        selection = self.pixels[indices]
        planes: Pixels = xp.empty((3, *selection.shape[:-1]), np.uint8)
        for channel in range(3):
            planes[channel] = selection[..., self.layout.planes[0].byte_channels.index(channel)]
        return planes

    def crop_and_resize(self, geometry: CropGeometry) -> "Frame":
        """Return `geometry.region` resized to `geometry.size`, as a new RGB frame on the same device.

        YUV is converted to RGB after resizing.
        """
        with use_array_device(self.pixels):
            pixels = resize_region(self.pixels_3d, self.layout, geometry.region, geometry.size, self.xp)
        return Frame(pixels, "rgb", self.xp)

    def copy(self) -> "Frame":
        """Return a copy on the same device, which stays valid when the caller reuses its buffer."""
        with use_array_device(self.pixels):
            return Frame(self.pixels.copy(), self.order, self.xp).synchronize()

    def synchronize(self) -> "Frame":
        """Make a GPU frame contiguous and wait for pending writes, so that any CUDA stream may read it.

        Returns:
            The synchronized frame. A frame on the CPU is returned unchanged.
        """
        if self.xp is np:
            return self
        with use_array_device(self.pixels):
            pixels = self.xp.ascontiguousarray(self.pixels)
            self.xp.cuda.get_current_stream().synchronize()
        return Frame(pixels, self.order, self.xp)

    def _read_yuv_as_rgb(self, rows: AxisIndex, columns: AxisIndex, black_level: int) -> Pixels:
        xp = self.xp
        all_buffer_rows, all_byte_offsets = get_channel_indices(self.layout, self.size[0])
        buffer_rows, byte_offsets = all_buffer_rows[:, rows], all_byte_offsets[:, columns]
        first_byte, last_byte = (int(byte_offsets.min()), int(byte_offsets.max())) if byte_offsets.size else (0, 0)
        # Slice before gathering, so that reading one column does not copy whole rows.
        buffer = self.pixels.reshape(self.pixels.shape[0], -1)[:, first_byte : last_byte + 1]
        yuv_planes = [
            buffer[xp.asarray(channel_rows.ravel())].take(xp.asarray(channel_offsets.ravel()), axis=1)
            for channel_rows, channel_offsets in zip(buffer_rows, byte_offsets - first_byte, strict=True)
        ]
        rgb = self.layout.convert_to_rgb([plane.astype(np.float32) for plane in yuv_planes], xp)
        # Chroma is subsampled, so a border pixel next to the field has the tissue's chroma. Its luma shows it is black.
        rgb *= yuv_planes[0] > black_level
        return rgb.reshape(*buffer_rows.shape, *byte_offsets.shape[1:])
