"""PyTorch's private functions. Where one is missing, the answer is the one that is always safe."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pkgutil import resolve_name
from types import FunctionType
from typing import Any

import torch


def _find(name: str, otherwise: Any = None) -> Any:
    try:
        return resolve_name(f"torch:{name}")
    except AttributeError:
        return otherwise


make_wrapper = _find("Tensor._make_wrapper_subclass")
without_overrides = _find("_C.DisableTorchFunctionSubclass")
CAN_WRAP = bool(make_wrapper and without_overrides and _find("ops.aten.add_.Tensor._schema"))

is_tracing = _find("_C._is_tracing", lambda: True)
dispatch_modes = _find("_C._len_torch_dispatch_stack", lambda: 1)
_has_transforms = _find("_C._are_functorch_transforms_active", lambda: True)
_without_modes = _find("utils._python_dispatch._disable_current_modes", nullcontext)
_without_transforms = _find("_C._DisableFuncTorch", nullcontext)
_get_trace, _set_trace = _find("_C._get_tracing_state"), _find("_C._set_tracing_state")
_use_count = _find("_C._storage_Use_Count")
_lazy_clone = _find("_lazy_clone", lambda x: x)
_freeze = _find("_freeze_functional_tensor")
_forbid = _find("_C._set_throw_on_mutable_data_ptr")
_is_compatible = _find("ops.aten._has_compatible_shallow_copy_type.default")
_library = torch.library.Library("aten", "IMPL")
is_untouched = _find("_C._is_cow_tensor", lambda _: False)


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return bool(_has_transforms() or getattr(torch.autograd.forward_ad, "_current_level", 0) >= 0)


@contextmanager
def unobserved() -> Iterator[None]:
    """Tensors made here are ordinary ones, whatever mode the caller is in."""
    if trace := _get_trace and _set_trace and _get_trace():
        _set_trace(None)
    try:
        with _without_modes(), _without_transforms(), torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        if trace:
            _set_trace(trace)


def watched(tensor: Any) -> Any:
    """Marks it copy-on-write, so that it `is_untouched` until something could write to it."""
    _lazy_clone(tensor)
    return tensor


def _users(tensor: Any, *others: Any) -> list[int]:
    storage = tensor.untyped_storage()
    return [_use_count(storage._cdata), sys.getrefcount(storage), *(x._use_count() for x in others)]


def is_alone(tensor: Any, *others: Any) -> bool:
    """Whether no tensor, array or storage object of this process but these has their memory."""
    probe = torch.empty(1, device="cpu")
    try:
        return _users(tensor, *others) == _users(probe, *(probe.detach() for _ in others))
    except (TypeError, AttributeError):
        return False


def view_counter(tensor: Any) -> Callable[[], float]:
    """For a new tensor, a quick count of the others that share its memory."""
    if not _use_count:
        return lambda: math.inf
    storage = tensor.untyped_storage()
    own = _use_count(storage._cdata)
    return lambda: _use_count(storage._cdata) - own


def version(tensor: Any) -> Any:
    """Differs after an operator has written to the tensor."""
    return getattr(tensor, "_version", object())


def forbid_address(tensor: Any) -> None:
    """Makes C++ that asks for the tensor's null pointer, as `to_dlpack` does, raise an error."""
    if _forbid:
        _forbid(tensor)


def before_set_data(hook: Callable[[Any, Any], None]) -> None:
    """Calls `hook(a, b)` in `a.data = b`, if either is a subclass. PyTorch tells only `a`."""

    def check(a: Any, b: Any) -> Any:
        hook(a, b)
        return _is_compatible.decompose(a, b)

    if _is_compatible:
        _library.impl(_is_compatible, check, "PythonTLSSnapshot")


def keep_uncompiled(cls: type) -> None:
    """After a graph break Dynamo compiles each function that Python calls. It then leaves this
    class's methods alone, and whatever they call."""
    frames = _find("_C._dynamo.eval_frame")
    if hasattr(frames, "_FrameExecStrategy"):
        skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        for member in vars(cls).values():
            for x in (member, *(getattr(member, n, None) for n in ("__func__", "fget", "fset"))):
                if type(x) is FunctionType:
                    frames.set_code_exec_strategy(x.__code__, skip)


def read_only(tensor: Any) -> Any:
    """Makes `torch.compile` refuse to write to a tensor that it traces."""
    if _freeze and type(tensor).__name__ == "FunctionalTensor":
        _freeze(tensor.elem)
    return tensor
