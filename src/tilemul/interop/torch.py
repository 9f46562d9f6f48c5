"""PyTorch's tensors, on the CPU and on CUDA. This is imported only once PyTorch has been."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch.autograd import forward_ad

from .. import system
from ..core.dtypes import as_dtype
from ..core.layout import Layout
from .dlpack import exchange_function
from .library import Library, OnGpu, Tensor, not_served

_LARGE = 4 << 20  # bytes, from which NumPy asks for huge pages, and PyTorch does not
# Private functions. Without them, a traced call is still refused, for its tensors' lack of memory.
_dispatch_modes = getattr(torch._C, "_len_torch_dispatch_stack", int)
_are_transforms_active = getattr(torch._C, "_are_functorch_transforms_active", bool)
_is_tracing = getattr(torch._C, "_is_tracing", torch.jit.is_tracing)


class Torch(Library):
    """Read through its attributes, which is ten times as fast as its `__dlpack__`."""

    place = "cpu"

    def read(self, x: Any, name: str, write: bool) -> Tensor:
        library: Library = self
        if not x.is_cpu:
            if not x.is_cuda or torch.version.hip:
                raise not_served(x.device, name)
            library = TorchOnGpu.at(x.get_device())
        if x.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires grad, and tilemul records none; "
                "detach it, or call under torch.no_grad()"
            )
        if _may_have_tangents() and forward_ad.unpack_dual(x).tangent is not None:
            raise ValueError(f"{name} has a tangent, and tilemul carries none; detach it")
        if _is_tracing() or _dispatch_modes():
            raise TypeError(f"{name} is traced by PyTorch, which cannot see into tilemul")
        if x.is_neg():
            if write:
                raise ValueError(f"{name} is a lazily negated view, and cannot be written")
            x = x.resolve_neg()
        dtype = x.dtype
        if dtype.is_complex and x.is_conj():
            dtype = as_dtype(dtype, name).conjugated()
        try:
            form, address = (library, dtype, x.shape, x.stride()), x.data_ptr()
        except RuntimeError as error:
            raise TypeError(f"{name} is not a dense tensor in memory: {error}") from error
        if address <= x.storage_offset() * x.itemsize and x.numel():  # its storage is at null
            raise TypeError(f"{name} is a {type(x).__name__} with no memory behind it")
        return form, address, x

    def allocator(self, result: Layout) -> Callable[[], tuple[Any, Any]]:
        empty, shape, strides = self._empty(result)
        is_large = self.device.is_host and result.nbytes >= _LARGE

        def allocate() -> tuple[Any, Any]:
            try:
                tensor = empty(shape, strides)
            except RuntimeError as error:
                raise MemoryError(f"no memory for a result of shape {result.shape}") from error
            if _are_transforms_active() or type(tensor) is not torch.Tensor:
                raise TypeError("a is traced by PyTorch, which cannot see into tilemul")
            if is_large:
                system.ask_for_huge_pages(tensor.data_ptr(), result.nbytes)
            return tensor, tensor.data_ptr()

        return allocate

    def _empty(self, result: Layout) -> tuple[Callable[..., Any], tuple[int, ...], tuple[int, ...]]:
        size = result.dtype.size
        strides = tuple([stride // size for stride in result.strides])
        return _empty_strided(result.dtype.name, self.place), result.shape, strides

    def shortcut(self, result: Layout) -> Callable[[Any], Any] | None:
        if result.dtype.kind == "c":  # DLPack does not show a lazy conjugate
            return None
        empty, shape, strides = self._empty(result)
        allocate, is_small = self.allocator(result), result.nbytes < _LARGE

        def target(out: Any) -> Any:
            if (
                _is_tracing()
                or _dispatch_modes()
                or _are_transforms_active()
                or _may_have_tangents()
            ):
                return None
            if out is not None:
                self.mark_written(out)
                return out
            return empty(shape, strides) if is_small else allocate()[0]

        return target

    def native_readers(self) -> dict[type, tuple[int, Callable[[Any], bool]]]:
        describe = exchange_function(torch.Tensor)
        kinds = (torch.Tensor, torch.nn.Parameter) if describe else ()
        return dict.fromkeys(kinds, (describe, _is_plain))

    def copy(self, x: Any) -> Any:
        return x.clone()

    def mark_written(self, out: Any) -> None:
        torch.autograd.graph.increment_version(out)

    def openmp_user(self) -> str | None:
        return str(torch._C.__file__)


class TorchOnGpu(OnGpu, Torch):
    follows_stream = pools_graphs = True

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self.place = f"cuda:{index}"

    def stream(self) -> int:
        raw = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # which is much quicker
        return int(raw(self.index) if raw else torch.cuda.current_stream(self.index).cuda_stream)

    def scratch(self, size: int) -> tuple[object, int]:
        tensor = torch.empty(size, dtype=torch.uint8, device=self.index)
        return tensor, tensor.data_ptr()

    def ones(self, like: Any, shape: tuple[int, ...]) -> Any:
        return like.new_ones((), dtype=torch.bool).expand(shape)


TORCH = Torch()


def _may_have_tangents() -> bool:
    return bool(getattr(forward_ad, "_current_level", 0) >= 0)


@cache
def _empty_strided(dtype: str, place: str) -> Callable[..., Any]:
    return partial(torch.empty_strided, dtype=getattr(torch, dtype), device=torch.device(place))


def _is_plain(x: Any) -> bool:
    """Whether its memory holds all that it means: what `read` checks and DLPack does not say."""
    if x.is_neg() or (x.requires_grad and torch.is_grad_enabled()):
        return False
    return not (offset := x.storage_offset()) or bool(x.data_ptr() > offset * x.itemsize)
