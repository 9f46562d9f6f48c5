"""Values that are known before a call: the file's tensors, and arithmetic on shapes.

Such a value is a number, or an input whose options hold its array. That array holds objects if
some of its elements are symbolic sizes. Rules are written over nodes alone, and the few primitives
that shapes need are worked out here.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..core.dtypes import BOOL, DTYPES, INT32, INT64, DType
from ..core.formats import Array
from ..graph import nodes
from ..graph.nodes import Node, in_order
from ..weights.packed import Packed
from .sizes import Symbolic, same

OPAQUE = DType("opaque", "o", 0)  # strings, sequences and the like, which only fallbacks read
_NATIVE = {
    x.to_numpy(): x for x in DTYPES.values() if x.kind != "c" and not x.name.startswith("float8")
}
MOST_FOLDED = 256  # elements
_SAME = np.vectorize(same, [bool])
_EXACT: dict[str, Callable[..., Any]] = {  # in NumPy as in a kernel
    name: getattr(np, name)
    for name in (
        *("add", "subtract", "multiply", "divide", "floor_divide", "negative", "sqrt"),
        *("positive", "floor", "ceil", "minimum", "maximum", "where", *nodes.COMPARISONS),
    )
} | {name: getattr(np, name.replace("logical", "bitwise")) for name in nodes.LOGIC}


class Unknown(Exception):
    """Only running the graph gives this node's value."""


def type_of(value: Any) -> DType:
    return _NATIVE.get(value.dtype, OPAQUE) if isinstance(value, np.ndarray) else OPAQUE


def constant(value: Any, dtype: DType | None = None) -> Node:
    """`dtype` is that of symbolic sizes."""
    dtype = dtype or type_of(value)
    if dtype == OPAQUE:
        return Node("input", (), (), dtype, value)
    if value.dtype == object and Symbolic not in map(type, value.flat):
        value = value.astype(dtype.to_numpy())
    if value.size == 1:
        return nodes.expand(nodes.number(value.item(), dtype), value.shape)
    return Node("input", (), value.shape, dtype, value)


def holding(weights: Packed, dtype: DType) -> Node:
    return Node("input", (), weights.shape, dtype, weights)


def is_packed(x: Node) -> bool:
    return type(x.options) is Packed


def is_open(x: Node) -> bool:
    """Whether it is an input that each call has its own array for."""
    return x.operation == "input" and x.options is False


def is_known(x: Node) -> bool:
    leaf = nodes.unexpanded(x)
    is_held = leaf.operation == "input" and isinstance(leaf.options, np.ndarray)
    return (is_held or leaf.operation == "number") and Symbolic not in map(type, x.shape)


def folded(x: Node) -> Node:
    """For a node whose sources are known: its value, if that is small and can be worked out."""
    try:
        return x if is_known(x) else constant(evaluated(x, MOST_FOLDED), x.dtype)
    except Unknown:
        return x


def evaluated(x: Node, most: float = math.inf) -> Array:
    """Raises Unknown if a step would make over `most` elements."""
    values: dict[Node, Array] = {}
    for node in in_order([x]):
        is_view = node is not x and node.operation in ("input", "permute", "slice")
        if Symbolic in map(type, node.shape) or (math.prod(node.shape) > most and not is_view):
            raise Unknown(x)
        with np.errstate(all="ignore"):
            value = _step(node, *(values[each] for each in node.inputs))
        if value is None:
            raise Unknown(x)
        value = np.asarray(value)
        is_sizes = value.dtype == object and node.dtype != BOOL
        values[node] = value if is_sizes else value.astype(node.dtype.to_numpy(), copy=False)
    return values[x]


def _step(node: Node, *inputs: Array) -> Any:
    operation, shape, options = node.operation, node.shape, node.options
    has_sizes = any(x.dtype == object for x in inputs)
    if operation == "number":
        is_exact = type(options) is not Symbolic or node.dtype in (INT32, INT64)
        return np.array(options) if is_exact else None
    if operation == "input":
        return options if isinstance(options, np.ndarray) else None
    if operation == "cast":
        if has_sizes and node.dtype == BOOL:
            return ~_SAME(inputs[0], 0)
        sizes = inputs[0].flat if has_sizes and node.dtype == INT32 else None
        return inputs[0] if not has_sizes or node.dtype == INT64 or _fit(sizes) else None
    if has_sizes and operation in ("equal", "not_equal"):
        return _SAME(*(x.astype(object) for x in inputs)) ^ (operation != "equal")
    if operation in _EXACT and not (has_sizes and operation in nodes.LOGIC):
        return _EXACT[operation](*inputs)
    if operation == "arange":
        return np.arange(*shape)
    if operation == "reshape":
        return inputs[0].reshape(shape)
    if operation == "permute":
        return inputs[0].transpose(options)
    if operation == "expand":
        return np.broadcast_to(inputs[0], shape)
    if operation == "slice":
        return _part(inputs[0], shape, [options])
    if operation == "assemble":
        whole = np.empty(shape, object if has_sizes else inputs[0].dtype)
        for piece, places in zip(inputs, options, strict=True):
            _part(whole, piece.shape, places)[...] = piece
        return whole
    return _gathered(shape, *inputs) if operation == "gather" else None


def _fit(sizes: Any) -> bool:
    return sizes is not None and all(INT32.holds(size, size) for size in sizes)


def _part(whole: Array, shape: tuple[int, ...], places: Any) -> Array:
    for axis, start, step in places:
        before = (slice(None),) * axis
        whole = whole[*before, int(start) :: int(step)][*before, : shape[axis]]
    return whole


def _gathered(shape: tuple[int, ...], table: Array, *indices: Array) -> Any:
    if any(x.dtype == object for x in indices):
        return None
    sizes = table.shape[-len(indices) :]
    for index, size in zip(indices, sizes, strict=True):
        if index.size and not 0 <= index.min() <= index.max() < size:
            raise IndexError(f"an index is out of range for an axis of {size}")
    return np.broadcast_to(table, shape + sizes)[*np.indices(shape, sparse=True), *indices]
