"""A weight's values: packed, and also as floats while PyTorch has a use for their memory.

Whatever could write to a weight is lent the floats: an operator, a view, a state dict, NumPy. They
are then the truth. Before the packed values are next used, `settle` packs what has changed without
rounding it, and frees the floats if nothing else holds them. Floats that belong to someone else
would have to be compared on every call, so the layer runs on them as PyTorch's own.
"""

import re
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..weights.pack import PACK_FORMATS, calibrated_filter, pack
from ..weights.packed import Packed
from . import operators, private
from .storage import describe, to_bytes

FLOATS = torch.float64, torch.float32, torch.bfloat16, torch.float16


def obstacle(tensor: Any, is_stack: bool, devices: tuple[str, ...] = ("cpu", "cuda")) -> str:
    """Why a weight cannot be packed, if it cannot."""
    if (
        tensor.device.type not in devices
        or (is_stack and tensor.is_cuda)
        or tensor.dtype not in FLOATS
    ):
        return f"its weight is {tensor.dtype} on {tensor.device}"
    if tensor.layout != torch.strided or tensor.ndim not in (2, 3, 4):
        return "its weight is no dense matrix or filter"
    if not tensor.numel():
        return "it is empty"
    repeats = any(n > 1 and not step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return "its weight is broadcast" if repeats else ""


def packed_from(
    tensor: Any,
    form: "Form",
    format: str | None,
    group: int | None = None,
    calibration: Any = None,
    subject: str = "it",
) -> Packed:
    """Errors speak of `subject`, where `pack`'s speak of its own argument."""
    try:
        if tensor.ndim > 2 and not form.is_stack:
            return calibrated_filter(tensor, format, 1, group, calibration)
        matrices = tensor.mT if form.is_turned else tensor
        return pack(matrices, format, group=group, activations=calibration)
    except ValueError as error:
        raise ValueError(re.sub(r"^[bw]\b", lambda _: subject, str(error))) from None


def _same_bits(a: Any, b: Any) -> bool:
    bits = getattr(torch, f"int{8 * a.itemsize}")
    return bool(torch.equal(a.view(bits), b.view(bits)))


class Form(NamedTuple):
    """What a weight looks like to PyTorch."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any
    device: Any
    inputs_first: bool  # whether its matrices are (K, N), as in Transformers' Conv1D
    is_stack: bool  # whether its three axes are experts' matrices, and no filter

    @classmethod
    def of(cls, tensor: Any, inputs_first: bool, is_stack: bool) -> "Form":
        facts = tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device
        is_stack = is_stack and tensor.ndim == 3
        return cls(*facts, inputs_first and tensor.ndim == 2 + is_stack, is_stack)

    def like(self, tensor: Any) -> "Form":
        """That of another tensor in the same place."""
        return self.of(tensor, self.inputs_first, self.is_stack)

    @property
    def is_turned(self) -> bool:
        """Whether its matrices are the transposes of the packed ones."""
        return len(self.shape) == 2 + self.is_stack and not self.inputs_first

    def shape_of(self, packed: Packed) -> tuple[int, ...]:
        """Of such weights, as a tensor in this place."""
        return packed.shape if self.inputs_first else operators.outputs_first(packed._weights)

    def turned(self, unpacked: Any) -> Any:
        return unpacked.mT if self.inputs_first else unpacked

    def fits(self, packed: Packed) -> bool:
        """Whether it could be held as such weights, if the sizes agree."""
        return bool(packed._weights.stack) == self.is_stack

    def filled(self, unpacked: Any) -> Any:
        result = unpacked.new_empty_strided(
            self.shape, self.strides, dtype=self.dtype, device=self.device
        )
        return result.copy_(self.turned(unpacked))


class Values:
    """Shared by a weight and its aliases."""

    def __init__(self, form: Form, packed: Packed | None, floats: Any = None) -> None:
        self.form, self.packed, self.floats = form, packed, floats
        self.is_written = False  # by an operator, since `settle`
        self.saved: Callable[[], Any] = lambda: None  # the latest state dict's tensor, held weakly
        self.saved_as = ""
        self._version: Any = None  # that tensor's, when the floats were last marked as untouched
        # Memory that PyTorch did not allocate may have users that it cannot count.
        self._is_foreign = floats is not None and not floats.untyped_storage().resizable()
        self._is_own = False  # whether `lend` allocated the floats
        self._was_read = False
        self._copy: Any = None  # of the packed values, to compare with floats that stay lent
        self._graph: tuple[Any, Any, str] = None, None, ""
        self._lock = threading.RLock()

    def _unpacked(self) -> Any:
        assert self.packed is not None
        return self.form.filled(operators.unpacked(self.packed))

    def lend(self) -> Any:
        """The floats, to read or write."""
        with self._lock, private.unobserved():
            if self.floats is None:
                self.floats, self._is_own = private.watched(self._unpacked()), True
            return self.floats.detach()

    def read(self) -> Any:
        """One read leaves no floats behind. A second is likely a loop's, so it keeps them."""
        with self._lock, private.unobserved():
            if self.floats is not None or self._was_read:
                return self.lend()
            self._was_read = True
            return self._unpacked()

    def rows(self, indices: Any) -> Any:
        with self._lock, private.unobserved():
            if self.floats is not None or self.packed is None:
                return torch.embedding(self.floats, indices)
            rows = operators.unpacked(self.packed, indices)
            return rows.to(self.form.device, self.form.dtype).contiguous()

    @property
    def nbytes(self) -> int:
        self.settle()
        return sum(x.nbytes for x in (self.packed, self.floats) if x is not None)

    @property
    def is_shared(self) -> bool:
        """With other processes."""
        floats = self.floats
        if floats is None or not floats.is_cpu or self._is_untouched():  # asking may touch them
            return False
        return bool(floats.is_shared())

    def settle(self) -> Packed | None:
        """The packed values, up to date; or None if only the floats can be used."""
        self._was_read = False
        if self.floats is None:
            return self.packed
        with self._lock, private.unobserved():
            if self.floats is None:
                return self.packed
            if obstacle(self.floats, self.form.is_stack) or self._is_foreign or self.is_shared:
                return None
            # This comes first, or a write just before the last holder lets go would be missed.
            is_free = private.is_alone(self.floats)
            if not (is_free or self._is_own):
                return None
            if not self._is_untouched():
                is_watched = self._watch_again()
                if self._has_changed():
                    self._copy = self.floats if is_free else self.floats.clone()
                    self.packed = packed_from(self._copy, self.form, None)
                if is_watched:
                    self._copy = None
            if is_free:
                self.floats = self._copy = self._version = None
            self.is_written = False
            return self.packed

    def _is_untouched(self) -> bool:
        """True only if nothing can have written to the floats, which saves comparing them."""
        if not (self._is_own and private.is_untouched(self.floats)):
            return False
        # Another thread may have been in the middle of a write when they were marked again.
        return self._version is None or self._version == private.version(self.saved())

    def _watch_again(self) -> bool:
        """Saving a state dict touches it. If no more than that is held, no pointer has escaped."""
        saved = self.saved()
        if saved is None or not private.is_alone(self.floats, saved):
            return False
        self._version = private.version(saved)
        private.watched(self.floats)
        return bool(private.is_untouched(self.floats))

    def _has_changed(self) -> bool:
        if self.packed is None:
            return True
        if self._copy is None:
            self._copy = self._unpacked()
        return not _same_bits(self.floats, self._copy)

    def round_like(self, before: Packed | None) -> None:
        """Gives changed values the format that they had before, if tilemul can produce it."""
        with self._lock, private.unobserved():
            if before is None or before.format not in PACK_FORMATS:
                return
            if (floats := self.floats) is None or not self._has_changed():
                return
            try:
                self.packed = packed_from(floats, self.form, before.format, before.group)
            except ValueError:  # they do not fit it, and stay exact
                return
            self._copy = self._unpacked()
            floats.copy_(self._copy)

    def in_graph(self) -> tuple[Any, str]:
        """The bytes and description that a graph holds. Floats have no description."""
        if (packed := self.settle()) is None:
            return self.floats, ""
        if self._graph[0] is not packed:
            with private.unobserved():
                self._graph = packed, to_bytes(packed), describe(packed)
        return self._graph[1:]


class TracedValues(NamedTuple):
    """Stands for `Values` while PyTorch traces a graph, which can read them and no more."""

    form: Form
    data: Any
    description: str

    def in_graph(self) -> tuple[Any, str]:
        return self.data, self.description

    def read(self) -> Any:
        if not self.description:
            return self.data
        values = operators.unpack(self.data, self.description, None, self.form.dtype)
        return self.form.filled(values)

    def lend(self) -> Any:
        return private.read_only(self.read())

    def rows(self, indices: Any) -> Any:
        if not self.description:
            return torch.embedding(self.data, indices)
        return operators.unpack(self.data, self.description, indices, self.form.dtype)
