"""A swapped module's `.weight`: a parameter that holds packed values, and acts as their floats."""

import copy
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakTensorKeyDictionary

from .. import pickles
from ..weights.packed import Packed
from . import experts, operators, private  # noqa: F401  # `experts` defines an operator
from .values import Form, TracedValues, Values

_aten = torch.ops.aten
_OWN_OPERATORS = torch.ops.tilemul.layer.default, torch.ops.tilemul.experts.default
_lenders = WeakTensorKeyDictionary()  # so that `.data` that is put back brings its format along


def _on_floats(name: str) -> Any:
    """A method that hands out the tensor's memory."""

    def method(self: "PackedWeight", *arguments: Any, **options: Any) -> Any:
        if self._is_traced():  # PyTorch asks only to find aliases
            return getattr(torch.Tensor, name)(self, *arguments, **options)
        floats = self.held.lend().requires_grad_(self.requires_grad)
        return getattr(floats, name)(*arguments, **options)

    return method


class PackedWeight(torch.Tensor):
    """Has no memory of its own. Each operator gets the floats that `held` lends."""

    held: Any
    inputs_first: bool
    outward_form: str  # all of `held.form`, in one value that Dynamo can guard cheaply

    def __new__(cls, held: Values | TracedValues) -> Any:
        shape, strides, dtype, device, inputs_first, _ = held.form
        self = private.make_wrapper(cls, shape, strides, dtype=dtype, device=device, storage_size=0)
        private.forbid_address(self)
        self.held, self.inputs_first, self.outward_form = held, inputs_first, str(held.form)
        return self

    def __init__(self, *_: Any) -> None:
        pass

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        """Having this tells PyTorch's own fused layers to call their modules, and not read us."""
        if len(types) > 1 and any(type(x) is cls for x in arguments):
            others = [kind for kind in types if kind not in (cls, torch.Tensor)]
            if others:  # they have their say, and know only plain tensors
                plain = [x.view_as(x) if type(x) is cls else x for x in arguments]
                return function(*plain, **options or {})
        with private.without_overrides():
            return function(*arguments, **options or {})

    @classmethod
    def __torch_dispatch__(
        cls, function: Any, _: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        if (result := _without_floats(function, *arguments)) is not None:
            return result
        if torch.Tag.inplace_view in function.tags:
            raise RuntimeError(f"{function} cannot change a packed weight; assign to its .data")
        aliasing = {x.name: x.alias_info for x in function._schema.arguments}
        given = [_opened(*pair) for pair in zip(arguments, aliasing.values(), strict=False)]
        named = {name: _opened(x, aliasing[name]) for name, x in (options or {}).items()}
        return function(*given, **named)

    numpy, tolist = _on_floats("numpy"), _on_floats("tolist")
    __dlpack__, data_ptr = _on_floats("__dlpack__"), _on_floats("data_ptr")
    untyped_storage, storage = _on_floats("untyped_storage"), _on_floats("storage")
    apply_, map_, map2_ = _on_floats("apply_"), _on_floats("map_"), _on_floats("map2_")

    def _is_traced(self) -> bool:
        return type(self.held) is TracedValues or torch.compiler.is_compiling()

    def pin(self) -> Any:
        """Gives it the floats as its memory for good, for C++ that reads it without an operator."""
        with private.unobserved():
            torch.Tensor.data.__set__(self, self.held.lend())
        return self

    def detach(self) -> Any:
        alias = super().detach()
        return alias if self._is_traced() else alias.pin()

    def share_memory_(self) -> Any:
        self.held.lend().share_memory_()
        return self

    def is_shared(self) -> bool:
        return bool(self.is_cuda or self.held.is_shared)

    def _tilemul_values(self) -> Any:
        """For `pack`, which otherwise reads a tensor's memory."""
        return self.held.read()

    @property
    def data(self) -> Any:
        floats = self.held.lend()
        if not self._is_traced():
            _lenders[floats] = self.held
        return floats

    @data.setter
    def data(self, tensor: Any) -> None:
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
            raise TypeError("a packed weight's data must be a dense tensor")
        form = self.held.form.like(tensor)
        lender = tensor.held if type(tensor) is PackedWeight else _lenders.get(tensor)
        if lender and lender.form == form and tensor.data.is_set_to(lender.lend()):
            self.hold(lender)
        else:  # if these are the values that it had, it keeps their format
            packed = self.held.packed if form == self.held.form else None
            self.hold(Values(form, packed, _ordinary(tensor.data)))

    def hold(self, held: Values) -> None:
        """Takes other values, and leaves the old ones to its aliases."""
        with private.unobserved():
            torch.Tensor.data.__set__(self, PackedWeight(held))
        self.held, self.inputs_first = held, held.form.inputs_first
        self.outward_form = str(held.form)

    @property
    def bytes(self) -> Any:
        return self.held.in_graph()[0]

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["bytes"], (self.held.in_graph()[1], self.dtype, *self.held.form[-2:])

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Any], facts: Any, shape: Any, strides: Any) -> Any:
        (description, dtype, *order), data = facts, inner["bytes"]
        form = Form(shape, strides, dtype, data.device, *order)
        return PackedWeight(TracedValues(form, data, description))

    def __reduce_ex__(self, protocol: Any) -> Any:
        held = self.held
        if not isinstance(self, nn.Parameter):
            return held.read().__reduce_ex__(protocol)
        values = held.settle() or held.lend()
        like = torch.empty(0, dtype=self.dtype, device=self.device)
        facts = self.inputs_first, like, self.stride(), self.requires_grad, attributes_of(self)
        return pickles.weight, (values, *facts, *[True] * held.form.is_stack)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if not isinstance(self, nn.Parameter):
            return self.clone()
        packed = self.held.settle()
        held = Values(self.held.form, packed, None if packed else self.data.clone())
        twin = memo[id(self)] = holding(held, self.requires_grad)
        vars(twin).update(copy.deepcopy(attributes_of(self), memo))
        return twin

    def __repr__(self) -> str:
        return f"PackedWeight({tuple(self.shape) if self._is_traced() else self.held.read()})"


private.keep_uncompiled(PackedWeight)


@private.before_set_data
def _(taker: Any, giver: Any) -> None:
    if type(giver) is PackedWeight and type(taker) is not PackedWeight:
        giver.pin()


def _ordinary(floats: Any) -> Any:
    """The same memory, as a tensor that can also be used outside inference mode."""
    if not floats.is_inference():
        return floats
    with private.unobserved():
        place = floats.untyped_storage(), floats.storage_offset(), floats.shape, floats.stride()
        return torch.empty(0, dtype=floats.dtype, device=floats.device).set_(*place)


def _without_floats(function: Any, first: Any = None, *rest: Any) -> Any:
    """The result of an operator that needs no floats, or None."""
    if function in (_aten.detach.default, _aten.alias.default):
        with torch.inference_mode(first.is_inference()):
            return PackedWeight(first.held)
    if function in _OWN_OPERATORS and type(rest[0]) is PackedWeight:
        data, description = rest[0].held.in_graph()
        if description:
            return function(first, None, rest[1], data, description, *rest[4:])
    if function is _aten.embedding.default and type(first) is PackedWeight:
        indices = rest[0]
        is_plain = not indices.is_nested and indices.dtype in (torch.int32, torch.int64)
        if is_plain and first.ndim == 2 and not first.inputs_first:
            return first.held.rows(indices.flatten()).view(*indices.shape, first.shape[1])
    return None


def _opened(x: Any, aliasing: Any) -> Any:
    """An operator's argument, with floats for each packed weight."""
    if isinstance(x, list | tuple):
        return [_opened(each, aliasing) for each in x]
    if type(x) is not PackedWeight:
        return x
    if aliasing is None:
        return x.held.read()
    if aliasing.is_write:
        if type(x.held) is TracedValues:
            raise RuntimeError("a packed weight cannot be written inside a compiled graph")
        x.held.is_written = True
    return x.held.lend()


def attributes_of(weight: Any) -> dict[str, Any]:
    """Those that other code has given it."""
    own = "held", "inputs_first", "outward_form", "_is_param"
    return {name: x for name, x in vars(weight).items() if name not in own}


def holding(held: Values, requires_grad: bool) -> Any:
    with private.unobserved():
        weight = PackedWeight(held).requires_grad_(requires_grad)
    weight._is_param = True  # as `Parameter` marks a subclass
    return weight


def parameter(
    values: Any, inputs_first: bool, like: Any, strides: Any, requires_grad: bool, is_stack: bool
) -> Any:
    """What `pickles.weight` makes."""
    if type(values) is not Packed:
        return holding(Values(Form.of(values, inputs_first, is_stack), None, values), requires_grad)
    shape = values.shape if inputs_first else operators.outputs_first(values._weights)
    strides = strides or torch.empty(shape, device="meta").stride()
    form = Form(shape, strides, like.dtype, like.device, inputs_first, is_stack)
    if like.is_meta or (is_stack and like.is_cuda) or not private.CAN_WRAP:
        return nn.Parameter(form.filled(operators.unpacked(values)), requires_grad)
    return holding(Values(form, values.to(like.device)), requires_grad)
