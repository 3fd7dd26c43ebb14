"""Construction of an ONNX graph from symbolic tensors, whose operators and indexing append nodes to it.

The emitted operators have the same semantics in opset 18 and later, and TensorRT supports all of them.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper

Dims = tuple[int | str, ...]
"""A shape, with a name for each dynamic axis."""
Axes = int | tuple[int, ...] | None
"""The axes of a reduction. None means all axes."""
Operand: TypeAlias = "SymbolicTensor | ArrayLike"
"""A symbolic tensor, or a number or array that becomes a constant of the graph."""
_IndexItem: TypeAlias = "int | slice | np.ndarray | SymbolicTensor | None"
_MAX_SLICE_END = 2**31 - 1


class GraphBuilder:
    """An ONNX graph under construction.

    Args:
        prefix: The start of each generated tensor name, to keep it distinct from the names of another graph.

    Attributes:
        proto: The graph built so far.
    """

    def __init__(self, prefix: str = "") -> None:
        self.proto = onnx.GraphProto(name="screen")
        self._prefix = prefix
        self._name_counter = itertools.count()

    def add_input(self, name: str, dims: Dims, dtype: type[np.generic]) -> "SymbolicTensor":
        """Declare an input of the graph.

        Args:
            name: The input's name.
            dims: Its shape.
            dtype: Its element type.

        Returns:
            The input. A uint8 input is returned as float32, because TensorRT allows only Cast to read uint8.
        """
        self.proto.input.append(helper.make_tensor_value_info(name, _to_onnx_type(dtype), dims))
        tensor = SymbolicTensor(self, name, dtype, dims)
        return SymbolicTensor(self, tensor.astype(np.float32).name, np.float32, dims) if dtype is np.uint8 else tensor

    def add_constant(self, values: ArrayLike, dtype: type[np.generic]) -> "SymbolicTensor":
        """Add an initializer that holds `values` converted to `dtype`, and return its tensor."""
        array, name = np.asarray(values, dtype), self._generate_name("constant")
        self.proto.initializer.append(numpy_helper.from_array(array, name))
        return SymbolicTensor(self, name, dtype, array.shape)

    def add_node(
        self,
        op_type: str,
        inputs: Sequence["SymbolicTensor"],
        dtype: type[np.generic] | None = None,
        *,
        name: str = "",
        **attributes: Any,
    ) -> "SymbolicTensor":
        """Append a node that has one output.

        Args:
            op_type: The ONNX operator, such as "Add".
            inputs: The node's inputs.
            dtype: The output's element type. By default, that of the first input.
            name: The output's name. By default, a generated name.
            **attributes: The operator's attributes, as `onnx.helper.make_node` takes them.

        Returns:
            The node's output.
        """
        name = name or self._generate_name(op_type.lower())
        self.proto.node.append(helper.make_node(op_type, [tensor.name for tensor in inputs], [name], **attributes))
        return SymbolicTensor(self, name, dtype or inputs[0].dtype)

    def add_output(self, name: str, tensor: "SymbolicTensor", dims: Dims) -> None:
        """Declare `tensor` as the graph's output `name`, with shape `dims`."""
        self.add_node("Identity", [tensor], name=name)
        self.proto.output.append(helper.make_tensor_value_info(name, _to_onnx_type(tensor.dtype), dims))

    def _generate_name(self, stem: str) -> str:
        return f"{self._prefix}{stem}_{next(self._name_counter)}"


def _create_binary_operator(
    op_type: str, result_dtype: type[np.generic] | None = None
) -> Callable[["SymbolicTensor", Operand], "SymbolicTensor"]:
    """Create a `SymbolicTensor` method that appends an `op_type` node."""

    def apply_operator(left: "SymbolicTensor", right: Operand) -> "SymbolicTensor":
        return left.graph.add_node(op_type, left.promote_with(right), result_dtype)

    return apply_operator


class SymbolicTensor:
    """A float32, bool or integer tensor of a graph, with the subset of `numpy.ndarray`'s API that the pipeline uses.

    Args:
        graph: The graph that operations on the tensor append nodes to.
        name: The tensor's name in that graph.
        dtype: Its element type.
        dims: Its shape, which is known only for inputs and constants.

    Attributes:
        graph: As passed.
        name: As passed.
        dtype: As passed.
    """

    __array_ufunc__ = None  # makes NumPy delegate `array + tensor` to `__radd__`

    def __init__(self, graph: GraphBuilder, name: str, dtype: type[np.generic], dims: Dims | None = None) -> None:
        self.graph = graph
        self.name = name
        self.dtype = dtype
        self._dims = dims

    __add__ = __radd__ = _create_binary_operator("Add")
    __mul__ = __rmul__ = _create_binary_operator("Mul")
    __sub__ = _create_binary_operator("Sub")
    __truediv__ = _create_binary_operator("Div")
    __and__ = _create_binary_operator("And")
    __or__ = _create_binary_operator("Or")
    __lt__ = _create_binary_operator("Less", np.bool_)
    __le__ = _create_binary_operator("LessOrEqual", np.bool_)
    __gt__ = _create_binary_operator("Greater", np.bool_)
    __ge__ = _create_binary_operator("GreaterOrEqual", np.bool_)

    def __floordiv__(self, divisor: int) -> "SymbolicTensor":
        if self.dtype is not np.int64:
            raise TypeError(f"floor division needs an int64 axis length, got {self.dtype.__name__}; use `ops.floor`")
        return self / divisor

    def __bool__(self) -> bool:
        raise TypeError("a symbolic tensor has no truth value until the graph runs; use `ops.where`")

    @property
    def shape(self) -> tuple["int | SymbolicTensor", ...]:
        """The shape of an input or a constant: an int for each static axis, and a tensor for each dynamic axis."""
        assert self._dims is not None
        return tuple(
            dim if isinstance(dim, int) else self.graph.add_node("Shape", [self], np.int64, start=axis, end=axis + 1)
            for axis, dim in enumerate(self._dims)
        )

    @property
    def T(self) -> "SymbolicTensor":
        """The tensor with its axes in reverse order."""
        return self.graph.add_node("Transpose", [self])

    def astype(self, dtype: type[np.generic]) -> "SymbolicTensor":
        """Return the tensor cast to `dtype`, or the tensor itself if it already has that type."""
        return self if dtype is self.dtype else self.graph.add_node("Cast", [self], dtype, to=_to_onnx_type(dtype))

    def reshape(self, *lengths: "int | SymbolicTensor") -> "SymbolicTensor":
        """Return the tensor with the axis `lengths` given, of which one may be -1."""
        shape = self.graph.add_node("Concat", list(map(self._to_int64_tensor, lengths)), axis=0)
        return self.graph.add_node("Reshape", [self, shape])

    def sum(self, axis: Axes = None, *, keepdims: bool = False) -> "SymbolicTensor":
        """Return the sum over `axis`. With `keepdims`, the reduced axes remain with length 1."""
        return self._add_reduction("ReduceSum", axis, keepdims=keepdims)

    def mean(self, axis: Axes = None, *, keepdims: bool = False) -> "SymbolicTensor":
        """Return the mean over `axis`. With `keepdims`, the reduced axes remain with length 1."""
        return self._add_reduction("ReduceMean", axis, keepdims=keepdims)

    def max(self, axis: Axes = None, *, keepdims: bool = False) -> "SymbolicTensor":
        """Return the maximum over `axis`. With `keepdims`, the reduced axes remain with length 1."""
        return self._add_reduction("ReduceMax", axis, keepdims=keepdims)

    def min(self, axis: Axes = None, *, keepdims: bool = False) -> "SymbolicTensor":
        """Return the minimum over `axis`. With `keepdims`, the reduced axes remain with length 1."""
        return self._add_reduction("ReduceMin", axis, keepdims=keepdims)

    def promote_with(self, other: Operand) -> tuple["SymbolicTensor", "SymbolicTensor"]:
        """Convert this tensor and another operand to a common element type.

        Args:
            other: The second operand of a binary operator.

        Returns:
            This tensor and `other`. Both have this tensor's type, unless that is bool and `other` is a tensor, in which
            case both have the type of `other`.
        """
        if not isinstance(other, SymbolicTensor):
            return self, self.graph.add_constant(other, self.dtype)
        dtype = other.dtype if self.dtype is np.bool_ else self.dtype
        return self.astype(dtype), other.astype(dtype)

    def __getitem__(self, key: "_IndexItem | tuple[_IndexItem, ...]") -> "SymbolicTensor":
        """Index with forward slices, integers and None. The last item may also be an array or tensor of indices."""
        graph, result, axis = self.graph, self, 0
        for item in key if isinstance(key, tuple) else (key,):
            if isinstance(item, int):
                result = graph.add_node("Gather", [result, graph.add_constant(item, np.int64)], axis=axis)
                continue  # a scalar index removes the axis
            if isinstance(item, np.ndarray):
                result = graph.add_node("Gather", [result, graph.add_constant(item, np.int32)], axis=axis)
            elif isinstance(item, SymbolicTensor):
                result = graph.add_node("Gather", [result, item], axis=axis)
            elif item is None:
                result = graph.add_node("Unsqueeze", [result, self._to_int64_tensor(axis)])
            elif item != slice(None):
                start = self._to_int64_tensor(item.start, 0)
                stop = self._to_int64_tensor(item.stop, _MAX_SLICE_END)
                step = self._to_int64_tensor(item.step, 1)
                result = graph.add_node("Slice", [result, start, stop, self._to_int64_tensor(axis), step])
            axis += 1
        return result

    def _add_reduction(self, op_type: str, axis: Axes, *, keepdims: bool) -> "SymbolicTensor":
        axes = [] if axis is None else [self.graph.add_constant(np.atleast_1d(axis), np.int64)]
        return self.graph.add_node(op_type, [self, *axes], keepdims=int(keepdims))

    def _to_int64_tensor(self, value: "int | SymbolicTensor | None", default: int = 0) -> "SymbolicTensor":
        """Return a length, index or axis as a tensor of shape (1,). None becomes `default`."""
        if isinstance(value, SymbolicTensor):
            return value
        return self.graph.add_constant([default if value is None else value], np.int64)


def _to_onnx_type(dtype: type[np.generic]) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
