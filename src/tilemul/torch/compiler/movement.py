"""Rules for views, and for operators that only move elements."""

from typing import Any

from ...core.dtypes import BOOL, INT64, UINT8
from ...graph import compose, nodes
from ...graph.compose import look_up
from ...graph.nodes import Node, Size, permute, reshape, resized, sliced
from .rules import Like, require, rule, typed


@rule("view.default _unsafe_view squeeze unsqueeze alias detach lift_fresh")
def _reshape(out: Like, x: Node, *_: Any) -> Node:
    return reshape(x, out.shape)


@rule("expand")
def _expand(out: Like, x: Node, _: Any, implicit: bool) -> Node:
    return nodes.expand(x, out.shape)


@rule("prims.broadcast_in_dim")
def _broadcast(out: Like, x: Node, _: Any, dims: list[int]) -> Node:
    sizes = dict(zip(dims, x.shape, strict=True))
    return nodes.expand(reshape(x, [sizes.get(i, 1) for i in range(len(out.shape))]), out.shape)


@rule("permute")
def _permute(_: Like, x: Node, dims: list[int]) -> Node:
    return permute(x, dims)


@rule("transpose.int t")
def _transpose(_: Like, x: Node, first: int = 0, second: int = -1) -> Node:
    return nodes.transpose(x, first, second)


@rule("slice.Tensor")
def _slice(out: Like, x: Node, dim: int, start: Size, _: Size, step: Size) -> Node:
    return sliced(x, dim, 0 if start is None else start, out.shape[dim], step)


@rule("select.int")
def _select(out: Like, x: Node, dim: int, index: Size) -> Node:
    return reshape(sliced(x, dim, index, 1), out.shape)


@rule("unfold")
def _unfold(out: Like, x: Node, dim: int, size: Size, step: Size) -> Node:
    require(x.shape)
    return nodes.windows(x, dim, out.shape[dim % len(x.shape)], size, step)


@rule("flip")
def _flip(_: Like, x: Node, dims: list[int]) -> Node:
    return compose.flipped(x, dims if x.shape else ())


@rule("repeat")
def _repeat(out: Like, x: Node, counts: list[Size]) -> Node:
    return compose.tiled(x, counts, out.shape)


@rule("cat.default")
def _concatenate(out: Like, pieces: list[Node], dim: int) -> Node:
    pieces = [nodes.cast(x, out.dtype) for x in pieces if x.shape != (0,) and x.shape[dim] != 0]
    if len(pieces) < 2:
        return pieces[0] if pieces else nodes.expand(typed(0, out.dtype), out.shape)
    return compose.concatenated(pieces, dim, out.shape)


@rule("constant_pad_nd")
def _pad(out: Like, x: Node, amounts: list[Size], value: Any) -> Node:
    """A negative amount cuts."""
    sides = {}
    for i, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True), 1):
        cuts = [(abs(amount) - amount) // 2 for amount in (before, after)]
        x = sliced(x, -i, cuts[0], x.shape[-i] - sum(cuts))
        sides[len(x.shape) - i] = before + cuts[0], after + cuts[1]
    return reshape(compose.padded(x, sides, typed(value, x.dtype)), out.shape)


@rule("slice_scatter")
def _overwrite(out: Like, x: Node, patch: Node, dim: int, start: Size, _: Size, step: Size) -> Node:
    place = {dim: (0 if start is None else start, step)}
    return nodes.assemble(out.shape, [(x, {}), (nodes.cast(patch, x.dtype), place)])


@rule("index_copy.default")
def _index_copy(_: Like, x: Node, dim: int, indices: Node, values: Node) -> Node:
    require(len(x.shape) == len(values.shape) > 0 and 0 not in x.shape)
    return nodes.scatter(x, dim, indices, values)


@rule("index_put.default")
def _index_put(
    _: Like, x: Node, indices: list[Node | None], values: Node, accumulate: bool
) -> Node:
    *others, index = indices
    if index and index.dtype == BOOL and not (others or accumulate or values.shape):
        require(index.shape == x.shape[: len(index.shape)])
        chosen = compose.unsqueezed(index, len(x.shape) - len(index.shape))
        return nodes.elementwise("where", chosen, typed(values, x.dtype), x)
    require(index and not (accumulate or any(others) or 0 in x.shape))
    assert index
    require(index.dtype == INT64 and len(index.shape) == 1 and len(values.shape) <= len(x.shape))
    values = nodes.expand(
        typed(values, x.dtype), resized(x.shape, axis := len(others), *index.shape)
    )
    return nodes.scatter(x, axis, compose.from_start(index, x.shape[axis]), values)


@rule("embedding")
def _embedding(_: Like, table: Node, indices: Node, *__: Any) -> Node:
    stored = nodes.transpose(table)  # packed weights have a column for each row of the table
    if stored.operation == "input" and stored.options:
        return nodes.look_up(stored, indices)
    require(not (table.operation == "input" and table.options))
    return look_up(table, {0: indices})


@rule("index_select.default")
def _index_select(out: Like, x: Node, dim: int, indices: Node) -> Node:
    require(x.shape)
    return reshape(look_up(x, {dim % len(x.shape): indices}), out.shape)


@rule("index.Tensor _unsafe_index")
def _index(_: Like, x: Node, indices: list[Node | None]) -> Node:
    given = {axis: index for axis, index in enumerate(indices) if index}
    require(given and all(index.dtype not in (BOOL, UINT8) for index in given.values()))
    return look_up(x, {axis: compose.from_start(i, x.shape[axis]) for axis, i in given.items()})


@rule("gather.default")
def _gather(out: Like, x: Node, dim: int, indices: Node, sparse_grad: bool) -> Node:
    require(len(x.shape) == len(indices.shape) > 0)
    return compose.take_along(x, dim % len(x.shape), indices)
