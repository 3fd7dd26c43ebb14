"""Type aliases and protocols for arrays.

CuPy ships no type information and mirrors NumPy's API, so a CuPy array is annotated with the NumPy alias.
"""

from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Self

Pixels = NDArray[np.uint8]
"""An image with 8 bits per channel."""
Mask = NDArray[np.bool_]
Float32Array = NDArray[np.float32]
Float64Array = NDArray[np.float64]
IndexArray = NDArray[np.intp]
Size = tuple[int, int]
"""Width and height, in pixels."""


class Array(Protocol):
    """The operations shared by NumPy arrays, PyTorch tensors and `ecam.graph.builder.SymbolicTensor`.

    A function that takes an `Array` also takes its array library as `xp`: `numpy`, `torch` or `ecam.graph.ops`. The
    same code then computes on the CPU, computes on a GPU, or appends nodes to an ONNX graph.
    """

    @property
    def shape(self) -> tuple[Any, ...]:
        """The length of each axis. In a graph, a length may be symbolic."""

    @property
    def T(self) -> Self:
        """The transpose."""

    def __getitem__(self, key: Any, /) -> Self: ...
    def __add__(self, other: Any, /) -> Self: ...
    def __sub__(self, other: Any, /) -> Self: ...
    def __mul__(self, other: Any, /) -> Self: ...
    def __rmul__(self, other: Any, /) -> Self: ...
    def __truediv__(self, other: Any, /) -> Self: ...
    def __and__(self, other: Any, /) -> Self: ...
    def __or__(self, other: Any, /) -> Self: ...
    def __lt__(self, other: Any, /) -> Any: ...
    def __le__(self, other: Any, /) -> Any: ...
    def __gt__(self, other: Any, /) -> Any: ...
    def __ge__(self, other: Any, /) -> Any: ...

    def reshape(self, *args: Any, **kwargs: Any) -> Self:
        """Return the same elements in another shape, as `numpy.ndarray.reshape` does."""

    def sum(self, *args: Any, **kwargs: Any) -> Self:
        """Return the sum over `axis`, as `numpy.ndarray.sum` does."""

    def mean(self, *args: Any, **kwargs: Any) -> Self:
        """Return the mean over `axis`, as `numpy.ndarray.mean` does."""


ArrayT = TypeVar("ArrayT", bound=Array)
"""For a function whose result belongs to the same array library as its argument."""


class SupportsDlpack(Protocol):
    """An array that can be imported through DLPack, such as a PyTorch tensor."""

    def __dlpack__(self, *args: Any, **kwargs: Any) -> object: ...


class SupportsArrayInterface(Protocol):
    """A host array with NumPy's array interface."""

    @property
    def __array_interface__(self) -> dict[str, Any]: ...


class SupportsCudaArrayInterface(Protocol):
    """A GPU array with the CUDA array interface, such as a CuPy or PyCUDA array."""

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...
