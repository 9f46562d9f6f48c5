"""A swapped module's `.weight`: a parameter that holds packed bytes, and acts as its values."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from ..weights.pack import PACK_FORMATS, pack, pack_filter
from ..weights.packed import Packed
from . import operators
from .storage import describe, to_bytes

_aten = torch.ops.aten


def packed_from(
    values: Any, inputs_first: bool, format: str | None, group: int | None = None
) -> Packed:
    if values.ndim > 2:
        return pack_filter(values, format, group=group)
    return pack(values if inputs_first else values.T, format, group=group)


class _Lazy(torch.Tensor):
    """Any operation sees the values. One that writes them, through any view, packs them again."""

    def whole(self) -> "PackedWeight":
        raise NotImplementedError

    def within(self, values: Any) -> Any:
        """This tensor as a view of the whole's values."""
        return values

    def dense(self) -> Any:
        return self.within(self.whole().values_of())

    _tilemul_values = dense  # for `pack`, which otherwise reads a tensor's memory

    def numpy(self, **options: Any) -> Any:
        values = self.dense().numpy(**options)
        values.flags.writeable = False  # a write would be lost
        return values

    def __dlpack__(self, **options: Any) -> Any:
        return self.dense().__dlpack__(**options)

    def share_memory_(self) -> Any:
        return self  # forks share the packed bytes already, and other processes get a pickle

    def tolist(self) -> Any:
        return self.dense().tolist()

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({tuple(self.shape)}, {self.dtype}, {self.whole().description})"
        )

    @classmethod
    def __torch_function__(
        cls, function: Any, _: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        """Having this tells PyTorch's own fused layers to call their modules, and not read us."""
        with torch._C.DisableTorchFunctionSubclass():
            return function(*arguments, **options or {})

    @classmethod
    def __torch_dispatch__(
        cls, function: Any, _: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        first, rest, options = arguments[0], arguments[1:], options or {}
        if (
            type(first) is PackedWeight
            and (done := first.shortcut(function, rest, options)) is not None
        ):
            return done
        is_real = isinstance(first, _Lazy) and hasattr(first.whole().bytes, "packed")
        if function.is_view and is_real:
            return _views(first, lambda x: function(x, *rest, **options))

        wholes: dict[int, tuple[PackedWeight, Any]] = {}

        def opened(x: _Lazy) -> Any:
            if (key := id(x.whole().bytes)) not in wholes:
                wholes[key] = x.whole(), x.whole().values_of()
            return x.within(wholes[key][1])

        given, named = tree_map_only(_Lazy, opened, (arguments, options))
        result = function(*given, **named)
        if not function._schema.is_mutable:
            return result
        for whole, values in wholes.values():
            whole.assign(values)
        return first if result is given[0] else result


class PackedWeight(_Lazy):
    """`bytes` is shared with each alias, and has the `Packed` as an attribute."""

    bytes: Any
    description: str
    inputs_first: bool  # whether a matrix is (K, N), as in Transformers' Conv1D

    def __new__(
        cls, data: Any, description: str, inputs_first: bool, shape: Any, dtype: Any
    ) -> Any:
        self = torch.Tensor._make_wrapper_subclass(
            cls, shape, dtype=dtype, device=data.device, storage_size=0
        )
        self.bytes, self.description, self.inputs_first = data, description, inputs_first
        return self

    def __init__(self, *_: Any) -> None:
        pass

    @classmethod
    def of(cls, packed: Packed, inputs_first: bool, dtype: Any) -> Any:
        shape = packed.shape if inputs_first or len(packed.shape) > 2 else packed.shape[::-1]
        with torch.inference_mode(False):
            return cls(to_bytes(packed), describe(packed), inputs_first, shape, dtype)

    def whole(self) -> "PackedWeight":
        return self

    def values_of(self, rows: Any = None) -> Any:
        values = operators.unpack(self.bytes, self.description, rows, self.dtype)
        return values.T.contiguous() if self.inputs_first else values

    def assign(self, values: Any) -> None:
        if torch.equal(values, self.values_of()):  # so that nothing is rounded twice
            return
        old: Packed = self.bytes.packed
        new = None
        if old.format in (None, *PACK_FORMATS):
            new = packed_from(values, self.inputs_first, old.format, old.group)
        if new is None or new._weights != old._weights:
            raise RuntimeError(
                f"these {old.format} weights were quantised elsewhere, and cannot change"
            )
        with torch.inference_mode(False):
            self.bytes.set_(to_bytes(new))
        self.bytes.packed = new
        torch.autograd.graph.increment_version(self.bytes)  # a pending backward must not read it

    @property
    def data(self) -> Any:
        return self.detach()

    @data.setter
    def data(self, values: Any) -> None:
        if values.shape != self.shape:
            raise RuntimeError(
                f"these packed weights are {tuple(self.shape)}, and cannot become "
                f"{tuple(values.shape)}; give the layer a new nn.Parameter"
            )
        new = self.detach().to(values.device, values.dtype).copy_(values.detach())
        torch._C.TensorBase.data.__set__(self, new)
        self.bytes, self.description = new.bytes, new.description

    def shortcut(self, function: Any, rest: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """What can be had without the values, or None."""
        if function in (_aten.detach.default, _aten.alias.default):
            with torch.inference_mode(self.is_inference()):
                return PackedWeight(
                    self.bytes, self.description, self.inputs_first, self.shape, self.dtype
                )
        if function is _aten.embedding.default and not self.inputs_first:
            rows = rest[0].flatten()
            torch._assert_async((rows >= 0).all(), "index out of range in self")
            return self.values_of(rows).view(*rest[0].shape, self.shape[1])
        if function is _aten._to_copy.default and hasattr(self.bytes, "packed"):
            return self._moved(
                options.get("device") or self.device, options.get("dtype") or self.dtype
            )
        return None

    def _moved(self, device: Any, dtype: Any) -> Any:
        if device.type not in ("cpu", "cuda") or not dtype.is_floating_point:
            return None
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        packed: Packed = self.bytes.packed
        if dtype != self.dtype and not packed.format:
            packed = packed_from(self.values_of().to(dtype), self.inputs_first, None)
        return PackedWeight.of(packed.to(device), self.inputs_first, dtype)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["bytes"], (self.description, self.inputs_first, self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Any], facts: Any, shape: Any, _: Any) -> Any:
        description, inputs_first, dtype = facts
        return PackedWeight(inner["bytes"], description, inputs_first, shape, dtype)

    def __reduce_ex__(self, _: Any) -> Any:
        return restored, (self.bytes.packed, self.inputs_first, self.dtype, str(self.device))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return memo.setdefault(id(self), restored(*self.__reduce_ex__(None)[1]))


def restored(packed: Packed, inputs_first: bool, dtype: Any, device: str) -> Any:
    """Pickles name this function."""
    weight = PackedWeight.of(packed.to(device), inputs_first, dtype)
    weight._is_param = True  # as `Parameter` marks a subclass
    return weight


class _View(_Lazy):
    base: _Lazy
    step: Callable[[Any], Any]

    def whole(self) -> PackedWeight:
        return self.base.whole()

    def within(self, values: Any) -> Any:
        return self.step(self.base.within(values))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.dense().__reduce_ex__(protocol)


def _views(base: _Lazy, step: Callable[[Any], Any]) -> Any:
    def view(shaped: Any, own_step: Callable[[Any], Any]) -> Any:
        facts = {"strides": shaped.stride(), "dtype": shaped.dtype, "device": base.device}
        with torch.inference_mode(base.is_inference()):
            made = torch.Tensor._make_wrapper_subclass(_View, shaped.shape, storage_size=0, **facts)
        made.base, made.step = base, own_step
        return made

    shaped = step(torch.empty_strided(base.shape, base.stride(), dtype=base.dtype, device="meta"))
    if isinstance(shaped, torch.Tensor):
        return view(shaped, step)
    return [view(x, lambda whole, i=i: step(whole)[i]) for i, x in enumerate(shaped)]  # type: ignore[misc]
