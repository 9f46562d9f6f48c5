"""The graph's values, and its primitives.

A node says what a tensor holds, and not where it lies: layouts are chosen when sizes are known.
A front end builds nodes with these functions, and has checked shapes and types beforehand.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..core.dtypes import BOOL, INT64, DType
from ..core.expression import Expression
from ..core.formula import widened

# An int, or a front end's own symbolic expression, which has a hash and arithmetic. Two that are
# equal must have one value in every call.
Size = Any
Shape = tuple[Size, ...]

VIEWS = "permute", "reshape", "expand", "slice", "windows"
COMPARISONS = "less", "less_equal", "greater", "greater_equal", "equal", "not_equal"
LOGIC = "logical_and", "logical_or", "logical_xor", "logical_not"
# Element-wise steps that a product's epilogue can take too, and those that it cannot.
ARITHMETIC = (
    *("add", "subtract", "multiply", "divide", "negative", "minimum", "maximum", "where", "cast"),
    *("absolute", "sqrt", "power", "exp", "expm1", "log", "tanh", "sigmoid", "silu"),
    *("relu", "gelu", "gelu_tanh", "rint", *COMPARISONS, *LOGIC),
    "positive",  # to a narrower float, rounding only if the result is stored
    "saturate",  # from floats to the nearest integer that a type of up to 16 bits has
)
ELEMENTWISE = (*ARITHMETIC, "floor_divide", "floor", "ceil", "sin", "cos", "log1p", "erf")


@dataclass(eq=False, slots=True)
class Node:
    operation: str
    inputs: tuple["Node", ...]
    shape: Shape
    dtype: DType
    options: Any = None
    serial: int = field(default_factory=itertools.count().__next__)  # later than its inputs'

    @property
    def work(self) -> tuple[Any, ...]:
        """Equal for nodes that do the same to their inputs."""
        options = repr(self.options) if self.operation == "number" else self.options  # -0 is not 0
        return self.operation, self.shape, self.dtype, options

    def __add__(self, other: Any) -> "Node":
        return elementwise("add", self, other)

    def __sub__(self, other: Any) -> "Node":
        return elementwise("subtract", self, other)

    def __mul__(self, other: Any) -> "Node":
        return elementwise("multiply", self, other)

    def __truediv__(self, other: Any) -> "Node":
        return elementwise("divide", self, other)


class Contraction(NamedTuple):
    """The options of a product, a convolution or attention. Its first two inputs are operands, and
    the others are the expression's, or attention's values and mask. Bytes give int32, from which
    the expression's corrections come off exactly."""

    settings: tuple[Any, ...] = ()
    precision: str | None = None
    expression: Expression = Expression()


def in_order(outputs: Iterable[Node], is_end: Callable[[Node], bool] | None = None) -> list[Node]:
    """The nodes that the outputs need, each after its inputs. It goes no further than an end."""
    found: dict[Node, None] = {}
    pending = [(x, False) for x in outputs][::-1]
    while pending:
        node, is_ready = pending.pop()
        if is_ready or (is_end and is_end(node)):
            found[node] = None
        elif node not in found:
            pending += [(node, True), *((x, False) for x in node.inputs[::-1])]
    return list(found)


def parameters_of(order: Iterable[Node]) -> Iterator[Any]:
    """Each size and setting of those nodes, among which a front end finds its symbols."""
    pending = [part for x in order for part in (x.shape, x.options)]
    while pending:
        if isinstance(part := pending.pop(), tuple | list):
            pending += part
        else:
            yield part


def given(shape: Shape, dtype: DType, is_packed: bool = False) -> Node:
    """A tensor, or packed weights, that each call passes."""
    return Node("input", (), shape, dtype, is_packed)


def number(value: Any, dtype: DType) -> Node:
    return Node("number", (), (), dtype, value)


def arange(size: Size) -> Node:
    return Node("arange", (), (size,), INT64)


def broadcast(*shapes: Shape) -> Shape:
    columns = itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    return tuple(next((x for x in sizes if x != 1), 1) for sizes in columns)[::-1]


def expand(x: Node, shape: Shape) -> Node:
    return x if x.shape == shape else Node("expand", (unexpanded(x),), shape, x.dtype)


def unexpanded(x: Node) -> Node:
    return x.inputs[0] if x.operation == "expand" else x


def reshape(x: Node, shape: Sequence[Size]) -> Node:
    x = x.inputs[0] if x.operation == "reshape" else x
    return x if x.shape == tuple(shape) else Node("reshape", (x,), tuple(shape), x.dtype)


def permute(x: Node, axes: Iterable[int]) -> Node:
    axes = tuple(axis % len(x.shape) for axis in axes)
    if x.operation == "permute":
        x, axes = x.inputs[0], tuple(x.options[axis] for axis in axes)
    if axes == tuple(range(len(axes))):
        return x
    return Node("permute", (x,), tuple(x.shape[axis] for axis in axes), x.dtype, axes)


def transpose(x: Node, first: int = -2, second: int = -1) -> Node:
    axes = list(range(len(x.shape)))
    if axes:
        axes[first], axes[second] = axes[second], axes[first]
    return permute(x, axes)


def resized(shape: Shape, axis: int, *sizes: Size) -> Shape:
    axis %= len(shape)
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def sliced(x: Node, axis: int, start: Size, length: Size, step: Size = 1) -> Node:
    """`start` counts as in Python's slices."""
    if (start, length, step) == (0, x.shape[axis], 1):
        return x
    options = axis % len(x.shape), start, step
    return Node("slice", (x,), resized(x.shape, axis, length), x.dtype, options)


def windows(x: Node, axis: int, count: Size, size: Size, step: Size, dilation: int = 1) -> Node:
    """So many windows along an axis, each of which lies along a new last one."""
    shape = (*resized(x.shape, axis, count), size)
    return Node("windows", (x,), shape, x.dtype, (axis % len(x.shape), step, dilation))


def assemble(shape: Shape, pieces: Iterable[tuple[Node, dict[int, tuple[Size, Size]]]]) -> Node:
    """Pieces that cover the shape, later ones over earlier. Each has a start and a step on the axes
    that it does not span."""
    inputs, places = zip(*pieces, strict=True)
    options = tuple(tuple((axis % len(shape), *x) for axis, x in at.items()) for at in places)
    return Node("assemble", inputs, shape, inputs[0].dtype, options)


def elementwise(operation: str, *inputs: Any, dtype: DType | None = None) -> Node:
    """Inputs compute in one type, apart from a `where`'s test, and numbers take it. It is done once
    for elements that are only repeats."""
    like = next(x for x in inputs[operation == "where" :] if type(x) is Node).dtype
    nodes = [x if type(x) is Node else number(x, widened(like)) for x in inputs]
    least = tuple(map(unexpanded, nodes))
    dtype = dtype or (BOOL if operation in COMPARISONS else like)
    node = Node(operation, least, broadcast(*(x.shape for x in least)), dtype)
    return expand(node, broadcast(*(x.shape for x in nodes)))


def cast(x: Node, dtype: DType) -> Node:
    return x if x.dtype == dtype else elementwise("cast", x, dtype=dtype)


def reduce(operation: str, x: Node, axes: Iterable[int]) -> Node:
    """ "sum", "max" or "min" leave their axes with size 1. "cumsum" and "softmax" keep the
    shape."""
    axes = tuple(sorted({axis % len(x.shape) for axis in axes})) if x.shape else ()
    keeps = operation in ("cumsum", "softmax")
    shape = tuple(1 if i in axes and not keeps else size for i, size in enumerate(x.shape))
    return Node(operation, (x,), shape, x.dtype, axes)


def gather(table: Node, *indices: Node) -> Node:
    """Indexes the table's last axes. Its others broadcast against the indices."""
    shape = broadcast(table.shape[: -len(indices)], *(x.shape for x in indices))
    return Node("gather", (table, *indices), shape, table.dtype)


def scatter(x: Node, axis: int, indices: Node, values: Node, in_place: bool = False) -> Node:
    """x with the values at those int64 places along an axis. In place, x is an input that nothing
    else reads, and the caller's memory is written."""
    axis %= len(x.shape)
    indices = reshape(indices, (values.shape[axis], *[1] * (len(x.shape) - 1 - axis)))
    return Node("scatter", (x, indices, values), x.shape, x.dtype, (axis, in_place))


def look_up(table: Node, indices: Node) -> Node:
    """Those columns of packed weights (K, N), each along a new last axis."""
    count, k = math.prod(indices.shape), table.shape[0]
    rows = Node("look_up", (table, reshape(indices, [count])), (count, k), table.dtype)
    return reshape(rows, (*indices.shape, k))


def product(a: Node, b: Node, precision: str | None = None) -> Node:
    """Of matrices, whose batches broadcast."""
    shape = (*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    return Node("product", (a, b), shape, a.dtype, Contraction((), precision))


def grouped(a: Node, stack: Node, which: Node, precision: str | None = None) -> Node:
    """As `tilemul.grouped_matmul`."""
    shape = (*which.shape, stack.shape[-1])
    return Node("grouped", (a, stack, which), shape, a.dtype, Contraction((), precision))


def convolution(x: Node, w: Node, shape: Shape, precision: str | None, *settings: Any) -> Node:
    """`settings` are the stride, the padding before and after, the dilation and the groups."""
    return Node("convolution", (x, w), shape, x.dtype, Contraction(settings, precision))


def attention(
    q: Node,
    k: Node,
    v: Node,
    mask: Node | None,
    causal: bool,
    scale: Any,
    precision: str | None,
    window: Size = 0,
) -> Node:
    """As `tilemul.attention`."""
    lead = broadcast(*(x.shape[:-3] for x in (q, k, v)))
    inputs = (q, k, v) if mask is None else (q, k, v, mask)
    shape = (*lead, *q.shape[-3:-1], v.shape[-1])
    options = Contraction((causal, window, scale), precision)
    return Node("attention", inputs, shape, q.dtype, options)
