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
        y = nodes.product(state, given[name], None if op.inputs[1] else op.precision)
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
            return activated(
                0, gate(y, i) + gate(given["peepholes"], i) * cell if peeps else gate(y, i)
            )

        taken, is_coupled = opening(0, c), op.attributes.get("input_forget")
        kept = elementwise("subtract", 1, taken) if is_coupled else opening(2, c)
        c = kept * c + taken * activated(1, gate(y, 3))
        states = {"h": opening(1, c) * activated(2, c, False), "c": c}
    if live := given.get("live"):
        return [elementwise("where", live, new, given[name]) for name, new in states.items()]
    return list(states.values())


def _history(op: Operator, starts: list[Node], lanes: list[dict[str, Node]]) -> Node:
    """As `scan` gives it. One scan runs both directions at once, if their activations are alike."""
    names, each = [*"hc"[: len(starts)], *lanes[0]], _activations(op, len(lanes))
    turns, inputs = [partial(_turn, op, x, names) for x in each], [[*x.values()] for x in lanes]
    if each[0] == each[-1]:
        return scan(turns[0], starts, inputs)
    both = [scan(turns[i], [sliced(x, 0, i, 1) for x in starts], [inputs[i]]) for i in (0, 1)]
    return compose.concatenated(both, 1, nodes.resized(both[0].shape, 1, 2))


@rule("RNN GRU LSTM", as_given=True)
def _recurrent(
    op: Operator, x: Node, *inputs: Any, direction: str = "forward", layout: int = 0, **_: Any
) -> tuple[Node, ...]:
    given: list[Any] = [*inputs, *[None] * MOST_INPUTS]
    w, r, bias, lengths, h, c, peepholes = given[: MOST_INPUTS - 1]
    check(direction in _BACKWARDS and len(x.shape) == 3, "the direction or X's rank is unsound")
    weights = iter(each := inputs[MOST_INPUTS - 1 :] or [*matrices(op, wide(w), wide(r))])
    backwards, names = _BACKWARDS[direction], ["r", "r_last"][: 1 + _resets_first(op)]
    count, width, dtype = len(backwards), each[1].shape[0], x.dtype
    check(len(each) == count * (1 + len(names)), "W and R do not fit the direction")
    check(op.attributes.get("hidden_size", width) == width, "R does not fit hidden_size")

    def turned(y: Node) -> Node:
        """To and from layout 0, where the batch is the second axis."""
        return nodes.transpose(y, 0, 1) if layout and len(y.shape) > 1 else y

    turns, batch = (x := wide(turned(x))).shape[:2]
    gates, states = GATES[op.kind] * width, (h, c) if op.kind == "LSTM" else (h,)
    zeros = nodes.expand(nodes.number(0, x.dtype), (count, batch, width))
    starts = [shaped(wide(turned(y)), zeros.shape) if y else zeros for y in states]
    bias = bias and reshape(shaped(wide(bias), (count, 2 * gates)), (2 * count, gates))
    peepholes = peepholes and shaped(wide(peepholes), (count, 3 * width))
    if lengths:  # looking each up checks it
        lengths = reshape(cast(shaped(lengths, [batch]), INT64), (batch, 1))
        lengths = nodes.gather(nodes.arange(turns + 1), lengths)
    live = lengths and elementwise("less", compose.positions((turns, batch, 1), 0), lengths)

    lanes = []
    for i, is_back in enumerate(backwards):
        y = multiplied(op, x, next(weights))
        sequences = {"x": y + _part(bias, 0, 2 * i) if bias else y, "live": live}
        lane = {name: compose.flipped(y, [0] * is_back) for name, y in sequences.items() if y}
        lane |= {name: next(weights) for name in names}
        lane |= {"bias": _part(bias, 0, 2 * i + 1)} if bias else {}
        lanes.append(lane | ({"peepholes": _part(peepholes, 0, i)} if peepholes else {}))
    history = _history(op, starts, lanes)

    # Directions lie side by side, as the next layer reads them.
    outputs, ends = sliced(_part(history, 0, 0), 1, 1, turns), _part(history, 2, turns)
    pieces = [compose.flipped(_part(outputs, 0, i), [0] * back) for i, back in enumerate(backwards)]
    y = compose.concatenated(pieces, 2, (turns, batch, count * width))
    if lengths:
        y = elementwise("where", live, y, 0)
        ends = elementwise("where", elementwise("greater", lengths, 0), ends, 0)
    y = permute(reshape(y, (turns, batch, count, width)), (1, 0, 2, 3) if layout else (0, 2, 1, 3))
    results = y, *(turned(_part(ends, 0, i)) for i in range(len(starts)))
    return tuple(cast(each, dtype) for each in results)
