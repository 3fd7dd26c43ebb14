"""The subset of NumPy's functions that the shared pipeline steps call, implemented for `SymbolicTensor`.

Pass this module as `xp`. Each function has the name of its NumPy counterpart, and appends nodes to the graph that its
arguments belong to.
"""

from collections.abc import Sequence

import numpy as np

from ecam.graph.builder import Operand, SymbolicTensor

# TensorRT supports neither int16 nor float64, and float32 represents integers exactly up to 2^24.
int16 = float32 = float64 = np.float32


def asarray(tensor: SymbolicTensor, dtype: type[np.generic]) -> SymbolicTensor:
    """Return `tensor` cast to `dtype`."""
    return tensor.astype(dtype)


def zeros_like(tensor: SymbolicTensor) -> SymbolicTensor:
    """Return zeros with the shape and dtype of `tensor`."""
    shape = tensor.graph.add_node("Shape", [tensor], np.int64)
    return tensor.graph.add_node("Expand", [tensor.graph.add_constant(0, tensor.dtype), shape])


def abs(tensor: SymbolicTensor) -> SymbolicTensor:
    """Return the elementwise absolute value of `tensor`."""
    return tensor.graph.add_node("Abs", [tensor])


def exp(tensor: SymbolicTensor) -> SymbolicTensor:
    """Return the elementwise exponential of `tensor`."""
    return tensor.graph.add_node("Exp", [tensor])


def sqrt(tensor: SymbolicTensor) -> SymbolicTensor:
    """Return the elementwise square root of `tensor`."""
    return tensor.graph.add_node("Sqrt", [tensor])


def amax(tensor: SymbolicTensor, axis: int) -> SymbolicTensor:
    """Return the maximum of `tensor` along `axis`."""
    return tensor.max(axis)


def amin(tensor: SymbolicTensor, axis: int) -> SymbolicTensor:
    """Return the minimum of `tensor` along `axis`."""
    return tensor.min(axis)


def argmax(tensor: SymbolicTensor, axis: int) -> SymbolicTensor:
    """Return the int64 index of the first maximum of `tensor` along `axis`, which must not be negative."""
    # TensorRT rejects ArgMax on a 1-D tensor, so an axis of length 1 is inserted after `axis` and removed afterwards.
    leading_slices = (slice(None),) * axis
    expanded = tensor[(*leading_slices, slice(None), None)]
    indices = tensor.graph.add_node("ArgMax", [expanded], np.int64, axis=axis, keepdims=0)
    return indices[(*leading_slices, 0)]


def asfortranarray(tensor: SymbolicTensor) -> SymbolicTensor:
    """Return `tensor` unchanged, because an ONNX graph does not specify a memory layout."""
    return tensor


def floor(tensor: SymbolicTensor) -> SymbolicTensor:
    """Return `tensor` rounded down to integers."""
    return tensor.graph.add_node("Floor", [tensor])


def round(tensor: SymbolicTensor) -> SymbolicTensor:
    """Return `tensor` rounded to the nearest integers, with ties to even."""
    return tensor.graph.add_node("Round", [tensor])


def clip(tensor: SymbolicTensor, minimum: float | None, maximum: float | None) -> SymbolicTensor:
    """Return `tensor` limited to the range from `minimum` to `maximum`, either of which may be None for no limit."""
    for op_type, limit in (("Max", minimum), ("Min", maximum)):
        if limit is not None:
            tensor = tensor.graph.add_node(op_type, tensor.promote_with(limit))
    return tensor


def where(condition: SymbolicTensor, if_true: SymbolicTensor, if_false: Operand) -> SymbolicTensor:
    """Return the elements of `if_true` where `condition` is true, and those of `if_false` elsewhere."""
    return condition.graph.add_node("Where", [condition, *if_true.promote_with(if_false)], if_true.dtype)


def concatenate(tensors: Sequence[SymbolicTensor], axis: int) -> SymbolicTensor:
    """Return `tensors` joined along the existing axis `axis`."""
    return tensors[0].graph.add_node("Concat", tensors, axis=axis)


def stack(tensors: Sequence[SymbolicTensor], axis: int) -> SymbolicTensor:
    """Return `tensors` joined along a new axis at position `axis`, which must not be negative."""
    return concatenate([tensor[(*[slice(None)] * axis, None)] for tensor in tensors], axis)
