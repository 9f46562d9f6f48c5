"""cuDNN's order for int8 filters and their biases."""

import enum
from typing import Any

from ...core.layout import Layout
from ...core.problem import Matrices
from ...interop.tensors import as_indexable, transposed

# A filter's axes, cut into (O/8, 4, 2, I/32, 8, 4, H, W), lie in this order.
_FILTER_ORDER = (3, 6, 7, 0, 2, 4, 1, 5)
_BIAS_ORDER = (0, 2, 1, 3)  # of (O/32, 4, 2, 4)


class TensorReordering(enum.IntEnum):
    """The values are those of cuDNN's `cudnnBackendTensorReordering_t`."""

    NONE = 0
    INT8x32 = 1

    def apply(self, tensor: Any) -> Any:
        """A filter (O, I, H, W) as (O, I/32, H, W, 32), or a bias (O,), in this order."""
        if not self:
            return tensor
        tensor = as_indexable(tensor)
        shape = tuple(tensor.shape)
        cut, order = _cut(shape)
        reordered = shape if len(shape) == 1 else (shape[0], shape[1] // 32, *shape[2:], 32)
        return transposed(tensor.reshape(cut), order).reshape(-1).reshape(reordered)

    def undo(self, tensor: Any) -> Any:
        """The filter or bias from which `apply` made this one."""
        if not self:
            return tensor
        tensor = as_indexable(tensor)
        shape = _original(tuple(tensor.shape))
        cut, order = _cut(shape)
        stored = tensor.reshape([cut[axis] for axis in order])
        back = tuple(map(order.index, range(len(order))))
        return transposed(stored, back).reshape(-1).reshape(shape)

    def _matrix(self, w: Layout) -> tuple[tuple[int, ...], Matrices]:
        """A contiguous reordered filter's own shape, and the matrix that it holds."""
        if len(w.shape) != 5:
            raise ValueError(f"w has shape {w.shape}, and INT8x32 gives (O, I/32, H, W, 32)")
        shape = _original(w.shape)
        cut, order = _cut(shape)
        axes = list(zip(cut, Layout.ordered(w.dtype, cut, order).strides, strict=True))
        k = [axes[7], axes[6], *axes[3:6]]
        return shape, Matrices.folding(w.dtype, w.byte_swapped, (), k, axes[:3])


def _original(shape: tuple[int, ...]) -> tuple[int, ...]:
    if len(shape) == 1:
        return shape
    if len(shape) != 5 or shape[4] != 32:
        raise ValueError(f"INT8x32 gives a filter (O, I/32, H, W, 32) or a bias (O,), not {shape}")
    return shape[0], 32 * shape[1], *shape[2:4]


def _cut(shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    if len(shape) not in (1, 4):
        raise ValueError(f"INT8x32 takes a filter (O, I, H, W) or a bias (O,), not {shape}")
    for count, side in zip(shape, ("output", "input"), strict=False):
        if count % 32:
            raise ValueError(
                f"INT8x32 holds channels in runs of 32, and {shape} has {count} {side} channels"
            )
    if len(shape) == 1:
        return (shape[0] // 32, 4, 2, 4), _BIAS_ORDER
    return (shape[0] // 8, 4, 2, shape[1] // 32, 8, 4, *shape[2:]), _FILTER_ORDER
