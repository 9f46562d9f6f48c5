"""The rule for `RNN`, `GRU` and `LSTM`: one product for all the inputs, and then a scan."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from ..core.dtypes import INT64
from ..graph import compose, nodes
from ..graph.compose import wide
from ..graph.nodes import Node, cast, elementwise, permute, reshape, sliced
from ..graph.scans import scan
from .model import Operator
from .pointwise import clipped
from .products import multiplied
from .rules import RULES, check, rule, shaped

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
MOST_INPUTS = 8  # of the standard's. Packed matrices follow them, and stand for W and R
_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_USUAL = {"RNN": [b"Tanh"], "GRU": [b"Sigmoid", b"Tanh"], "LSTM": [b"Sigmoid", b"Tanh", b"Tanh"]}
# How many of alpha and beta each activation takes.
_NUMBERS = dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus"), 0)
_NUMBERS |= {"LeakyRelu": 1, "Elu": 1, "ThresholdedRelu": 1}
_NUMBERS |= {"HardSigmoid": 2, "Affine": 2, "ScaledTanh": 2}
_OWN: dict[str, Callable[..., Node]] = {
    "Affine": lambda _, x, alpha=1, beta=0: x * alpha + beta,
    "ScaledTanh": lambda _, x, alpha=1, beta=1: elementwise("tanh", x * beta) * alpha,
}


def _part(x: Node, axis: int, index: Any) -> Node:
    return reshape(sliced(x, axis, index, 1), nodes.resized(x.shape, axis))


def _resets_first(op: Operator) -> bool:
    return op.kind == "GRU" and not op.attributes.get("linear_before_reset")


def matrices(op: Operator, w: Node, r: Node) -> Iterator[Node]:
    """For each direction, what its input is multiplied by, and then what its state is."""
    check(len(w.shape) == len(r.shape) == 3, "W and R need three axes")
    count, width = int(r.shape[0]), int(r.shape[2])
    check(count <= 2, "R has over two directions")
    sizes = count, GATES[op.kind] * width
    w, r = (permute(shaped(x, (*sizes, int(x.shape[2]))), (0, 2, 1)) for x in (w, r))
    for i in range(count):
        yield _part(w, 0, i)
        for start, length in ((0, 2), (2, 1)) if _resets_first(op) else ((0, GATES[op.kind]),):
            yield sliced(_part(r, 0, i), 1, start * width, length * width)


def _activations(op: Operator, directions: int) -> list[list[tuple[Any, ...]]]:
    """For each direction, their names and numbers."""
    usual, given = _USUAL[op.kind], op.attributes
    names = [x.decode(errors="replace") for x in given.get("activations") or usual * directions]
    check(len(names) >= len(usual) * directions, "activations has too few names")
    check(all(name in _NUMBERS for name in names), "an activation is unknown")
    lists = [iter(given.get(f"activation_{x}", ())) for x in ("alpha", "beta")]
    numbers = ([next(each, None) for each in lists[: _NUMBERS[name]]] for name in names)
    found = [(name, *(x for x in next(numbers) if x is not None)) for name in names]
    return [found[i * len(usual) :][: len(usual)] for i in range(directions)]


def _turn(
    op: Operator, activations: list[tuple[Any, ...]], names: list[str], *inputs: Node
) -> list[Node]:
    """`x` has been multiplied already."""
    given, limit = dict(zip(names, inputs, strict=True)), op.attributes.get("clip")
    h, x, width = given["h"], given["x"], given["h"].shape[1]

    def activated(which: int, y: Node, clips: bool = True) -> Node:
        name, *numbers = activations[which]
        y = clipped(op, y, -limit, limit) if clips and limit else y
        return (_OWN.get(name) or RULES[name].apply)(op, y, *numbers)

    def gate(y: Node, first: int, count: int = 1) -> Node:
        return sliced(y, -1, first * width, count * width)

    def times(state: Node, name: str, first: int = 0) -> Node:
        y = multiplied(op, state, given[name])
        return y + gate(given["bias"], first, y.shape[1] // width) if "bias" in given else y

    if op.kind == "RNN":
        states = {"h": activated(0, times(h, "r") + x)}
    elif op.kind == "GRU":
        y = times(h, "r")
        update, reset = (activated(0, gate(y, i) + gate(x, i)) for i in (0, 1))
        last = times(reset * h, "r_last", 2) if _resets_first(op) else reset * gate(y, 2)
        new = activated(1, last + gate(x, 2))
        states = {"h": new + update * (h - new)}
    else:
        y, c = times(h, "r") + x, given["c"]

        def opening(i: int, cell: Node) -> Node:
            peeps = "peepholes" in given
            return activated(0, gate(y, i) + gate(given["peepholes"], i) * cell if peeps else gate(y, i))

        taken, is_coupled = opening(0, c), op.attributes.get("input_forget")
        kept = elementwise("subtract", 1, taken) if is_coupled else opening(2, c)
        c = kept * c + taken * activated(1, gate(y, 3))
        states = {"h": opening(1, c) * activated(2, c, False), "c": c}
    if live := given.get("live"):
        return [elementwise("where", live, new, given[name]) for name, new in states.items()]
    return list(states.values())


@rule("RNN GRU LSTM", as_given=True)
def _recurrent(
    op: Operator, x: Node, *inputs: Any, direction: str = "forward", layout: int = 0, **_: Any
) -> tuple[Node, ...]:
    w, r, bias, lengths, h, c, peepholes = (*inputs, *[None] * MOST_INPUTS)[: MOST_INPUTS - 1]
    check(direction in _BACKWARDS and len(x.shape) == 3, "the direction or X's rank is unsound")
    each, backwards = inputs[MOST_INPUTS - 1 :] or [*matrices(op, wide(w), wide(r))], _BACKWARDS[direction]
    count, named = len(backwards), ["r", "r_last"][: 1 + _resets_first(op)]
    check(len(each) == count * (1 + len(named)), "W and R do not fit the direction")
    width, dtype = each[1].shape[0], x.dtype
    check(op.attributes.get("hidden_size", width) == width, "R does not fit hidden_size")

    def turned(y: Node) -> Node:
        """To and from layout 0, where the batch is the second axis."""
        return nodes.transpose(y, 0, 1) if layout and len(y.shape) > 1 else y

    turns, batch, _depth = (x := wide(turned(x))).shape
    shape, zero = (count, batch, width), nodes.number(0, x.dtype)
    given = {"h": h, "c": c} if op.kind == "LSTM" else {"h": h}
    starts = [shaped(wide(turned(y)), shape) if y else nodes.expand(zero, shape) for y in given.values()]
    bias = bias and reshape(shaped(wide(bias), (count, 2 * GATES[op.kind] * width)), (count, 2, GATES[op.kind] * width))
    peepholes = peepholes and shaped(wide(peepholes), (count, 3 * width))
    if lengths:  # looking each up checks it
        lengths = reshape(cast(shaped(lengths, [batch]), INT64), (batch, 1))
        lengths = nodes.gather(nodes.arange(turns + 1), lengths)
    live = lengths and elementwise("less", compose.positions((turns, batch, 1), 0), lengths)

    lanes = []
    for i, is_back in enumerate(backwards):
        first, *rest = each[i * (1 + len(named)) :]
        y = multiplied(op, x, first)
        lane = {"x": y + _part(_part(bias, 0, i), 0, 0) if bias else y, "live": live}
        lane = {name: compose.flipped(y, [0] * is_back) for name, y in lane.items() if y}
        lane |= dict(zip(named, rest, strict=False))
        lane |= {"bias": _part(_part(bias, 0, i), 0, 1)} if bias else {}
        lanes.append(lane | ({"peepholes": _part(peepholes, 0, i)} if peepholes else {}))

    activations, histories = _activations(op, count), []
    are_alike = activations[0] == activations[-1]  # and then one scan runs both at once
    for i in range(1 if are_alike else count):
        turn, n = partial(_turn, op, activations[i], [*given, *lanes[i]]), count if are_alike else 1
        chosen = [list(lane.values()) for lane in lanes[i : i + n]]
        histories.append(scan(turn, [sliced(y, 0, i, n) for y in starts], chosen))
    whole = (len(given), count, 1 + turns, batch, width)
    history = histories[0] if are_alike else compose.concatenated(histories, 1, whole)

    outputs = sliced(_part(history, 0, 0), 1, 1, turns)
    pieces = [compose.flipped(sliced(outputs, 0, i, 1), [1] * is_back) for i, is_back in enumerate(backwards)]
    # Directions lie side by side, as the next layer reads them.
    pieces = [permute(y, (1, 2, 0, 3)) for y in pieces]
    y = compose.concatenated([reshape(y, (turns, batch, width)) for y in pieces], 2, (turns, batch, count * width))
    ends = _part(history, 2, turns)
    if lengths:
        y = elementwise("where", live, y, 0)
        ends = elementwise("where", elementwise("greater", lengths, 0), ends, 0)
    y = permute(reshape(y, (turns, batch, count, width)), (1, 0, 2, 3) if layout else (0, 2, 1, 3))
    results = y, *(turned(_part(ends, 0, i)) for i in range(len(given)))
    return tuple(cast(each, dtype) for each in results)
