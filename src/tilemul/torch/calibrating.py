"""`accelerate(calibrate=)`: watching each layer's inputs while the user's function runs a model."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from ..ops.matmul import matmul
from ..weights.calibrate import Calibration, Inputs
from .layers import is_experts, kind_of

_LEAST_BUDGET = 1 << 29  # bytes of Gram matrices in one run; or half as many as the model has


class _Gram(Inputs):
    """The inputs of one layer, or of several that read the same tensors."""

    def __init__(self, k: int) -> None:
        super().__init__(k)
        self._last: Callable[[], Any] = lambda: None
        self._readers: set[Any] = set()  # of the last input

    def has_seen(self, module: Any, x: Any) -> bool:
        """From another layer. If from this one, the tensor has probably been filled again."""
        alike = all(_geometry(other) == _geometry(module) for other in self._readers)
        return self._last() is x and module not in self._readers and alike

    def take(self, module: Any, x: Any) -> None:
        if not self.has_seen(module, x):
            self._last, self._readers = weakref.ref(x), set()
            for rows in _rows(module, x.detach(), len(self.gram)):
                rows = rows.to("cpu", torch.float32)
                if not rows.sum().isfinite():
                    rows = rows[rows.isfinite().all(1)]
                self.add(array := rows.contiguous().numpy(), matmul(array.T, array))
        self._readers.add(module)


def _geometry(module: Any) -> Any:
    names = "kernel_size", "stride", "padding", "padding_mode", "dilation"
    return [getattr(module, name, None) for name in names]


def _rows(module: Any, x: Any, k: int) -> Iterator[Any]:
    """What the weights are multiplied by, as matrices with K in a `Packed`'s order."""
    if not isinstance(module, nn.Conv1d | nn.Conv2d):
        yield from x.reshape(-1, k).split(4096)
        return
    axes = len(module.kernel_size)
    mode = "constant" if module.padding_mode == "zeros" else module.padding_mode
    for image in x.reshape(-1, *x.shape[-1 - axes :]):
        patches = functional.pad(image, module._reversed_padding_repeated_twice, mode)
        for axis, (taps, stride, step) in enumerate(
            zip(module.kernel_size, module.stride, module.dilation, strict=True)
        ):
            patches = patches.unfold(1 + axis, (taps - 1) * step + 1, stride)[..., ::step]
        order = *range(1, 1 + axes), *range(2 * axes, axes, -1), 0
        for band in patches.permute(order).split(64 if axes == 2 else 4096):
            yield band.reshape(-1, k)


def _can_watch(module: Any) -> bool:
    """Each expert, and each group of a convolution, has inputs of its own."""
    kind = type(module)
    return bool(kind_of(kind)) and not is_experts(kind) and getattr(module, "groups", 1) == 1


class _Run:
    """One call of the function. A layer that there is no room for waits for the next."""

    def __init__(self, budget: int) -> None:
        self.grams: dict[int, _Gram] = {}  # by the identity of the weight
        self.waiting: set[int] = set()
        self._room, self._latest = budget, list[_Gram]()

    def watch(self, key: int, module: Any, arguments: Any, named: Any) -> None:
        x = next(iter((*arguments, *named.values())), None)
        if not isinstance(x, torch.Tensor) or x.is_nested or x.layout != torch.strided:
            return
        if key not in self.grams and key not in self.waiting:
            k = x.shape[-1] if module.weight.ndim == 2 else module.weight.shape[1:].numel()
            if self._latest and self._latest[0].has_seen(module, x):
                self.grams[key] = self._latest[0]
            elif 4 * k * k <= self._room or not self.grams:
                self.grams[key], self._room = _Gram(k), self._room - 4 * k * k
            else:
                self.waiting.add(key)
        if gram := self.grams.get(key):
            gram.take(module, x)
            self._latest = [gram]


def calibrations(
    model: nn.Module, layers: dict[int, list[Any]], calibrate: Callable[[Any], object]
) -> Iterator[tuple[int, Calibration | None]]:
    """For those of the weights that the function uses. `layers` has the modules that share each."""
    if not layers:
        raise ValueError("calibrate has no effect, since weights quantises no layer anew")
    budget = max(_LEAST_BUDGET, sum(x.nbytes for x in model.parameters()) // 2)
    wanted, is_first = set(layers), True
    while wanted:
        run = _Run(budget)
        with ExitStack() as stack, torch.no_grad(), torch.compiler.set_stance("force_eager"):
            for module in model.modules():  # training would change a batch norm's statistics
                stack.callback(setattr, module, "training", module.training)
                module.training = False
            for key in wanted:
                for module in filter(_can_watch, dict.fromkeys(layers[key])):
                    hook = partial(run.watch, key)
                    stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            result = calibrate(model)
        if not run.grams and isinstance(result, Iterator):
            raise TypeError(
                f"calibrate returned a {type(result).__name__}, and has not run the model; "
                "use a list or a loop"
            )
        del result  # which may be all the model's outputs
        if not run.grams and not is_first:
            raise ValueError(
                "this model is too large to calibrate at once, and calibrate did not run it when "
                "it was called again; give it a list of inputs, and not an iterator"
            )
        wanted, is_first, last = run.waiting, False, None
        for key in list(run.grams):  # each is let go as soon as it has been used
            if (gram := run.grams.pop(key)) is not last:
                last, calibration = gram, gram.calibration()
            yield key, calibration
