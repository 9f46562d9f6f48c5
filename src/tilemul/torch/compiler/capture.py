"""Running Dynamo's graph on fake tensors, and noting what each operator makes of them.

In inference mode `linear`, attention and the norms arrive whole. An operator without a rule is
tried through PyTorch's own decomposition, and is otherwise left to PyTorch.
"""

import inspect
import operator
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from ...graph import nodes
from ...graph.nodes import Node
from ..parameter import PackedWeight
from . import movement, pointwise, products, reductions, routing  # noqa: F401  # they fill RULES
from .rules import RULES, Like
from .schedule import Schedule
from .stages import TYPES

_aten = torch.ops.aten
_SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool
# What a result's own fake tensor tells.
_TOLD = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}
_QUESTIONS = "prim.", "sym_", "is_", "_has_compatible", "_assert_tensor_metadata"
# Their decompositions round in other places than they do, which can change an index.
_ROUNDED_OTHERWISE = "linspace", "logspace", "grid_sampler_2d"
_TAKE_PACKED = {
    "tilemul.layer": 1,
    "tilemul.experts": 1,
    "linear": 1,
    "embedding": 0,
}  # as which argument


class Uncapturable(Exception):
    """The whole graph has to run as it is."""


@dataclass(eq=False)
class _Storage:
    """What a tensor and its views share."""

    base: Any
    node: Node | None  # its values now, unless no stage can read them
    stage: int
    held: Any = None  # where the function has them, if it does
    is_writable: bool = True
    is_packed: bool = False
    home: Any = None  # the function's input, if it is one
    is_read: bool = False


class _View(NamedTuple):
    apply: Callable[[Node], Node]
    replay: Callable[[Any], Any]  # in the function


class _Alias(NamedTuple):
    fake: Any
    storage: _Storage
    views: tuple[_View, ...] = ()

    def of(self, base: Node) -> Node:
        for view in self.views:
            base = view.apply(base)
        return base


def _split(x: Any, sizes: list[Any], dim: int = 0) -> list[Any]:
    starts = accumulate(sizes, initial=0)
    return [x.narrow(dim, next(starts), size) for size in sizes]


def _unbind(x: Any, dim: int = 0) -> list[Any]:
    return [x.select(dim, i) for i in range(x.shape[dim])]


def _dropout(x: Any, p: float, train: bool) -> Any:
    return NotImplemented if train and p else x


_SPELLINGS: dict[Any, Callable[..., Any]] = {
    _aten.split_with_sizes.default: _split,
    _aten.unbind.int: _unbind,
    # These are views too, though their schemas do not say so.
    _aten.unsafe_split.Tensor: torch.split,
    _aten.unsafe_split_with_sizes.default: _split,
    _aten.dropout.default: _dropout,
    _aten.feature_dropout.default: _dropout,
}


class Capture(TorchDispatchMode):
    supports_higher_order_operators = True  # or PyTorch would raise an error in mid graph

    def __init__(self, fake_mode: Any) -> None:
        super().__init__()
        self.fake_mode, self.schedule = fake_mode, Schedule()
        self.fallbacks: Counter[str] = Counter()
        self.written: dict[Any, _Storage] = {}  # inputs, by where the function has them
        self._aliases: dict[int, _Alias] = {}
        self._precision: str | None = None
        self._is_trying = False  # a decomposition, which is given up if any of it would fall back
        self._depth = 0  # of operators within operators
        self._failure: Exception | None = None

    def argument(self, example: Any, real: Any, held: Any) -> Any:
        """What to run the graph on, for one of its inputs. Sizes come before tensors."""
        if not isinstance(example, torch.Tensor):
            self._note_symbol(example, held)
            return example
        is_plain = type(real) in (torch.Tensor, torch.nn.Parameter, PackedWeight)
        if not is_plain or real.layout != torch.strided or not real.is_cpu or real.is_neg():
            raise Uncapturable
        fake = torch.empty_strided(example.shape, example.stride(), dtype=real.dtype, device="cpu")
        if (memo := getattr(example, "item_memo", None)) is not None:  # it stands for a float
            fake.item_memo = memo
        is_writable = type(real) is torch.Tensor and real.is_contiguous() and not real.requires_grad
        storage = self._held(fake, held, is_writable)
        storage.home = held
        if type(real) is PackedWeight:
            packed, storage.node, storage.is_packed = real.held.settle(), None, True
            if packed:
                node = nodes.given(packed.shape, TYPES[real.dtype], is_packed=True)
                self.schedule.given(node, held, True)
                storage.node = nodes.transpose(node) if real.held.form.is_turned else node
        return fake

    def run(self, graph: Callable[..., Any], fakes: list[Any]) -> Any:
        """A failure waits for the graph's end. It enters and leaves modes, such as autocast and
        `vmap`, by plain calls, and an exception between two would leave one on for good."""
        with self:
            results = graph(*fakes)
        if self._failure:
            raise self._failure
        for home, storage in self.written.items():  # last, since stages read the old values there
            if storage.held is not home:
                self.schedule.function.call_method("copy_", (home, self.held(storage.base)))
                storage.held = home
        return tree_map(self.held, results)

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._depth += 1
        try:
            if not self._failure:
                return self._note(op, args, kwargs or {})
        except Exception as error:
            if self._depth > 1:
                raise
            self._failure = error
        finally:
            self._depth -= 1
        with patch.object(self.fake_mode, "allow_non_fake_inputs", True):  # the graph's constants
            return op(*args, **kwargs or {})

    def _note(self, op: Any, args: Any, kwargs: Any) -> Any:
        if isinstance(op, torch._ops.HigherOrderOperator) or _updates_statistics(op, args):
            raise Uncapturable
        name, (args, kwargs) = _name_of(op), tree_map(self._faked, (args, kwargs))
        if name.startswith(_QUESTIONS):
            return op(*args, **kwargs)
        if any(x.alias_info and x.alias_info.is_write for x in op._schema.arguments):
            return self._write(op, args, kwargs)
        if name == "tilemul.layer":
            self._precision = args[5]
        if self._can_read(name, args, kwargs):
            for attempt in (self._by_rule, self._by_parts):
                if (result := attempt(op, args, kwargs)) is not NotImplemented:
                    return result
        elif _is_composite(op) and not self._has_packed(args, kwargs):  # for its true aliasing
            with self:
                return op.decompose(*args, **kwargs)
        return self._fall_back(op, args, kwargs)

    def _faked(self, x: Any) -> Any:
        """A constant of the graph is a real tensor."""
        if not isinstance(x, torch.Tensor) or id(x) in self._aliases:
            return x
        if hasattr(x, "fake_mode") or not x.is_cpu:
            raise Uncapturable
        function, fake = self.schedule.function, self.fake_mode.from_tensor(x, static_shapes=True)
        with function.inserting_before(next(x for x in function.nodes if x.op != "placeholder")):
            storage = self._held(fake, function.call_function(_constant(x)), True)
        storage.held = None  # each call gets a copy
        if storage.node and not x.ndim:
            with torch.utils._python_dispatch._disable_current_modes():
                storage.node = nodes.number(x.item(), storage.node.dtype)
        elif not storage.node:
            raise Uncapturable
        return fake

    def _tensors(self, *trees: Any) -> list[_Alias]:
        return [self._aliases[id(x)] for x in tree_leaves(trees) if isinstance(x, torch.Tensor)]

    def _has_packed(self, *trees: Any) -> bool:
        return any(x.storage.is_packed for x in self._tensors(trees))

    def _can_read(self, name: str, args: Any, kwargs: Any) -> bool:
        others = [x for i, x in enumerate(args) if i != _TAKE_PACKED.get(name)]
        is_known = all(x.storage.node for x in self._tensors(args, kwargs))
        return is_known and not self._has_packed(others, kwargs)

    def _known(self, x: Any) -> Any:
        """An operator's argument, as rules take it."""
        if isinstance(x, list | tuple):
            return [self._known(each) for each in x]
        if isinstance(x, torch.Tensor):
            alias = self._aliases[id(x)]
            assert alias.storage.node
            alias.storage.is_read = True
            return alias.of(alias.storage.node)
        if isinstance(x, torch.SymBool):
            return bool(x)
        if not isinstance(x, _SYMBOLIC):
            return x
        if not (expression := x.node.expr).free_symbols <= self.schedule.symbols.keys():
            raise Uncapturable
        return x.node.pytype(expression) if expression.is_number else expression

    def _by_rule(self, op: Any, args: Any, kwargs: Any) -> Any:
        name = _name_of(op)
        if not (rule := RULES.get(f"{name}.{op._overloadname}") or RULES.get(name)):
            return NotImplemented
        result = op(*args, **kwargs)
        fakes = tree_leaves(result)
        if not all(map(_is_readable, fakes)):
            return NotImplemented
        out = Like(self._shape(fakes[0]), TYPES[fakes[0].dtype], self._precision)
        placed, named = _in_full(op, args, kwargs)
        placed = [_decided(x) if name == "add" else x for x in placed]
        placed, named = self._known(placed), {key: self._known(x) for key, x in named.items()}
        try:
            _signature(rule).bind(out, *placed, **named)
        except TypeError:  # another overload
            return NotImplemented
        try:
            made = rule(out, *placed, **named)
        except NotImplementedError:
            return NotImplemented
        if op.is_view:
            return self._view(
                result, op, args, kwargs, lambda x: rule(out, x, *placed[1:], **named)
            )
        for fake, node in zip(fakes, made if type(made) is tuple else [made], strict=True):
            assert (len(node.shape), node.dtype) == (fake.ndim, TYPES[fake.dtype]), op
            self._aliases[id(fake)] = _Alias(fake, _Storage(fake, node, self.schedule.stage))
        return result

    def _shape(self, fake: Any) -> tuple[Any, ...]:
        return tuple(self._known(tuple(fake.shape)))

    def _view(self, fake: Any, op: Any, args: Any, kwargs: Any, apply: Callable[..., Node]) -> Any:
        def replay(held: Any) -> Any:
            rest, named = tree_map(self.held, (args[1:], kwargs))
            return self.schedule.function.call_function(op, (held, *rest), named)

        _, storage, views = self._aliases[id(args[0])]
        if fake is not args[0]:
            self._aliases[id(fake)] = _Alias(fake, storage, (*views, _View(apply, replay)))
        return fake

    def _by_parts(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op in _SPELLINGS:
            with self:
                return _SPELLINGS[op](*args, **kwargs)
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        if is_random or _name_of(op) in _ROUNDED_OTHERWISE or self._has_packed(args, kwargs):
            return NotImplemented
        # PyTorch itself runs a composite operator by its parts, so some of them may fall back.
        parts = op.decompose if _is_composite(op) else torch._decomp.decomposition_table.get(op)
        was_trying = self._is_trying
        self._is_trying |= not _is_composite(op)
        try:
            with self:
                result = parts(*args, **kwargs) if parts else NotImplemented
        except (NotImplementedError, Uncapturable):
            return NotImplemented
        finally:
            self._is_trying = was_trying
        if result is NotImplemented or op.is_view or _is_composite(op):
            return result
        # A decomposition may give other strides than the operator's, or one of its own arguments.
        fakes = op(*args, **kwargs)
        for fake, part in zip(tree_leaves(fakes), tree_leaves(result), strict=True):
            if isinstance(fake, torch.Tensor):
                if not _is_readable(fake) or part is None or fake.ndim != part.ndim:
                    return NotImplemented
                node = nodes.cast(self._known(part), TYPES[fake.dtype])
                self._aliases[id(fake)] = _Alias(fake, _Storage(fake, node, self.schedule.stage))
        return fakes

    def _write(self, op: Any, args: Any, kwargs: Any) -> Any:
        """An operator that works in place gives its tensor's storage new values."""
        name, alias = _name_of(op), self._aliases.get(id(args[0]) if args else 0)
        pure = getattr(getattr(_aten, name[:-1], None), op._overloadname, None) if name else None
        is_in_place = name.endswith("_") and alias and alias.storage.is_writable
        if _is_composite(op) and name != "dropout_":
            with self:
                return op.decompose(*args, **kwargs)
        if not (alias and is_in_place and pure and alias.storage.node):
            raise Uncapturable
        old, was_read = alias.storage.node, alias.storage.is_read
        with self:
            value = pure(*args, **kwargs)
        if torch.Tag.inplace_view in op.tags:
            changed = self._aliases[id(value)]
            if changed.storage is not alias.storage or alias.storage.home:
                raise Uncapturable
            if alias.storage.base is args[0]:
                alias.storage.base = args[0].detach()
            self._aliases[id(args[0])] = changed._replace(fake=args[0])
            return op(*args, **kwargs)
        storage, node = alias.storage, nodes.cast(self._known(value), alias.storage.node.dtype)
        marker = Node("expand", (alias.storage.node,), alias.storage.node.shape, node.dtype)
        view = alias.of(marker)
        while view is not marker:
            view, node = view.inputs[0], _unviewed(view, node)
        storage.node, storage.stage, storage.held = node, self.schedule.stage, None
        if storage.home:
            self.written[storage.home] = storage
            others = self._tensors(args[1:], kwargs)
            is_unread = not was_read and all(x.storage is not storage for x in others)
            if is_unread and node.operation == "scatter" and node.inputs[0] is old:
                storage.node = replace(
                    node, options=(node.options[0], True)
                )  # as a cache is filled
                storage.held = storage.home
                self.schedule.write(storage.node, storage.home)
        return args[0]

    def _fall_back(self, op: Any, args: Any, kwargs: Any) -> Any:
        if self._is_trying:
            raise NotImplementedError
        function, result = self.schedule.function, op(*args, **kwargs)
        held = function.call_function(op, *tree_map(self.held, (tuple(args), kwargs)))
        is_view = any(x.alias_info for x in op._schema.returns)
        for alias in self._tensors(args, kwargs) if is_view else ():
            if alias.storage.home in self.written:
                raise Uncapturable
            alias.storage.is_writable = False
        is_several = isinstance(result, list | tuple)
        for i, each in enumerate(result if is_several else [result]):
            part = function.call_function(operator.getitem, (held, i)) if is_several else held
            if isinstance(each, torch.Tensor) and id(each) not in self._aliases:
                self._held(each, part, not is_view)
            self._note_symbol(each, part)
        if not isinstance(result, _SYMBOLIC):
            self.fallbacks[_name_of(op)] += 1
        self.schedule.open_stage()
        return result

    def _held(self, fake: Any, held: Any, is_writable: bool) -> _Storage:
        """Notes a tensor that the function has."""
        node = None
        if _is_readable(fake):
            node = self.schedule.given(nodes.given(self._shape(fake), TYPES[fake.dtype]), held)
        storage = _Storage(fake, node, self.schedule.stage, held, is_writable)
        self._aliases[id(fake)] = _Alias(fake, storage)
        return storage

    def _note_symbol(self, x: Any, held: Any) -> None:
        """A size that was found to equal another goes by that one's symbol too."""
        for name in (x.node._expr, x.node.expr) if isinstance(x, _SYMBOLIC) else ():
            if name.is_Symbol:
                self.schedule.symbols.setdefault(name, held)

    def held(self, x: Any) -> Any:
        """Where the function has a value. PyTorch takes its own views, so they alias as usual."""
        if isinstance(x, _SYMBOLIC):
            return self.schedule.size(x.node.expr)
        if not isinstance(x, torch.Tensor):
            return x
        _, storage, views = self._aliases[id(self._faked(x))]
        storage.is_read = True
        if storage.held is None:
            assert storage.node
            strides = tuple(self._known(storage.base.stride()))
            storage.held = self.schedule.result(storage.stage, storage.node, strides)
        held = storage.held
        for view in views:
            held = view.replay(held)
        return held


def _decided(x: Any) -> Any:
    """A maximum as the side that is greater now, which Dynamo then guards. Passes cannot otherwise
    compare the positions in a sliding window."""
    if not isinstance(x, torch.SymInt) or (most := x.node.expr).func.__name__ != "Max":
        return x
    first, second, *others = most.args
    if others:
        return x
    side = second if x.node.shape_env.evaluate_expr(second > first) else first
    return x.node.shape_env.create_symintnode(side, hint=x.node.hint)


def _unviewed(view: Node, values: Node) -> Node:
    """What a view's input becomes when these values are written through it."""
    (whole,) = view.inputs
    if view.operation == "reshape":
        return nodes.reshape(values, whole.shape)
    if view.operation == "permute":
        return nodes.permute(values, map(view.options.index, range(len(view.shape))))
    if view.operation == "slice":
        return nodes.assemble(
            whole.shape, [(whole, {}), (values, {view.options[0]: view.options[1:]})]
        )
    raise Uncapturable


def _updates_statistics(op: Any, args: Any) -> bool:
    """A norm in training writes to its running mean, though its schema does not say so."""
    named = {x.name: value for x, value in zip(op._schema.arguments, args, strict=False)}
    is_training = named.get("training", named.get("use_input_stats", True))
    return named.get("running_mean") is not None and bool(is_training)


def _constant(x: Any) -> Callable[[], Any]:
    return lambda: x


def _is_readable(x: Any) -> bool:
    is_dense = isinstance(x, torch.Tensor) and x.layout == torch.strided and not x.is_nested
    return is_dense and x.dtype in TYPES and x.device.type == "cpu" and not x.is_neg()


@cache
def _name_of(op: Any) -> str:
    return str(op.overloadpacket).removeprefix("aten.")


@cache
def _is_composite(op: Any) -> bool:
    return bool(op._can_decompose())


_signature = cache(inspect.signature)


def _in_full(op: Any, args: Any, kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
    """With the defaults filled in."""
    placed, named = list(args), {}
    for x in op._schema.arguments[len(args) :]:
        if not x.kwarg_only:
            placed.append(kwargs.get(x.name, x.default_value))
        elif x.name not in _TOLD:
            named[x.name] = kwargs.get(x.name, x.default_value)
    return placed, named
