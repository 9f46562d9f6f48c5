"""`accelerate(compile=True)`: a `forward` that runs through Dynamo and tilemul's back end."""

import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import cache, partial
from itertools import count
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.torch_version import TorchVersion

from .. import pickles
from ..core.garbage import uncollected
from ..system import NO_FORK
from . import private
from .decoding import stock
from .layers import kind_of
from .reports import reports


@cache
def _settings() -> dict[str, Any]:
    """Those of Dynamo's that this version has."""
    wanted = {
        "skip_nnmodule_hook_guards": False,  # or a hook that is added later would be missed
        "specialize_float": True,  # or each norm's epsilon would be an input
        "cache_size_limit": 64,  # graphs for a function: each flag, and sizes of 1, need their own
        "use_lamba_guard_for_object_aliasing": False,  # native guards are quicker
    }
    return {name: x for name, x in wanted.items() if hasattr(torch._dynamo.config, name)}


@cache
def _decoder_class() -> Any:
    """It rests on how Transformers' caches work inside, which is otherwise before 5.27."""
    if TorchVersion(sys.modules["transformers"].__version__) < "5.27":
        return None
    with NO_FORK:
        from .decoding.decoder import Decoder
    return Decoder


class _StandIn:
    """Stands for a method, in a module's own attributes."""

    method: str

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    @property
    def __wrapped__(self) -> Any:
        """For code that reads the signature, as `generate` does."""
        return getattr(type(self.module), self.method).__get__(self.module)

    def __getattr__(self, name: str) -> Any:
        if name in ("__name__", "__qualname__", "__code__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)

    @classmethod
    def install(cls, module: nn.Module) -> None:
        found = vars(module).get(cls.method)
        # A shallow copy starts with its original's.
        if found is None or (type(found) is cls and found.module is not module):
            vars(module)[cls.method] = cls(module)


class SealingGenerate(_StandIn):
    """Transformers' own `generate`. It tells the steps if nothing can change between them."""

    method = "generate"

    def __reduce__(self) -> tuple[Any, ...]:
        return pickles.sealing_generate, (self.module,)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        is_sealed = "custom_generate" not in named and stock.calls_nothing_else(
            self.module, [*arguments, *named.values()]
        )
        token = stock.sealed.set(object() if is_sealed else None)
        try:
            return self.__wrapped__(*arguments, **named)
        finally:
            stock.sealed.reset(token)


class BeamReordering(_StandIn):
    """Beam search calls this, if a model has it, to reorder the cache after each token."""

    method = "_reorder_cache"

    def __reduce__(self) -> tuple[Any, ...]:
        return pickles.beam_reordering, (self.module,)

    def __call__(self, cache: Any, order: Any) -> Any:
        decoder = getattr(self.module.forward, "_decoder", None)
        (decoder.moving_part(cache, order) if decoder else cache).reorder_cache(order)
        return cache


class CompiledForward(_StandIn):
    """Serves `module(x)` and `module.forward(x)`."""

    method = "forward"

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.fallbacks = Counter[str]()
        self._compiled: Any = None
        self._decoder: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return pickles.compiled_forward, (self.module,)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        module = self.module
        if torch.compiler.is_compiling():
            return _forward(module, *arguments, **named)
        inputs = [x for x in (*arguments, *named.values()) if isinstance(x, torch.Tensor)]
        if not _is_inference(module, inputs):
            return _forward(module, *arguments, **named)
        run = partial(self._run, inputs, arguments, named)
        if not (_is_of_transformers(module) and (decoder := _decoder_class())):
            return run()
        self._decoder = self._decoder or decoder(module, self._compile)
        return self._decoder(arguments, named, run)

    def _run(self, inputs: list[Any], arguments: Any, named: Any) -> Any:
        # A picture's sides seldom change, and are slow to capture as symbols until they do.
        dynamic = None if any(x.ndim > 3 for x in inputs) else True
        self._compiled = self._compiled or self._compile(_forward, dynamic=dynamic)
        return self._compiled(self.module, *arguments, **named)

    def _compile(self, function: Any, around: Any = None, **options: Any) -> Callable[..., Any]:
        """`around` is a back end that takes tilemul's as its first argument."""
        from .compiler.backend import backend

        # Dynamo keeps graphs on a function's code. With its own, a model's go when it does.
        own = FunctionType(function.__code__.replace(), function.__globals__)
        reporting = partial(backend, report=self.fallbacks)
        compiled = torch.compile(
            own,
            backend=partial(around, reporting) if around else reporting,
            options={"guard_filter_fn": _needed},
            **{"dynamic": True, **options},
        )

        calls = count()  # the first one captures
        own_thread = threading.local()

        def call(*arguments: Any, **named: Any) -> Any:
            # Making one defines a class, which takes long. A call within this one makes another.
            patch = vars(own_thread).pop("patch", None) or torch._dynamo.config.patch(_settings())
            with patch, nullcontext() if next(calls) else uncollected():
                result = compiled(*arguments, **named)
            own_thread.patch = patch
            return result

        return call


def _needed(guards: list[Any]) -> list[bool]:
    """Which of Dynamo's guards to keep. All of them would take as long as a short query's products.

    A graph depends only on a packed weight's form, since each stage sees for itself how it is
    packed. A hook's options change only with the hooks, and backward hooks need gradients.
    """
    form, idle = ".outward_form", ["_hooks_with_kwargs"]
    idle += [] if torch.is_grad_enabled() else ["._backward_hooks", "._backward_pre_hooks"]
    weights = {x.name.removesuffix(form) for x in guards if x.name.endswith(form)}

    def is_needed(guard: Any) -> bool:
        head, key, rest = guard.name.rpartition("._parameters['")
        name, end, rest = rest.partition("']")
        if head + key + name + end in weights:
            return rest == form or (not rest and guard.guard_type == "TYPE_MATCH")
        return not guard.name.endswith(tuple(idle))

    return list(map(is_needed, guards))


def _forward(module: nn.Module, /, *arguments: Any, **named: Any) -> Any:
    return type(module).forward(module, *arguments, **named)


def _is_inference(module: nn.Module, inputs: list[Any]) -> bool:
    """Gradients, and whatever watches PyTorch's operators, need those one by one."""
    if private.dispatch_modes() or private.is_transformed() or private.is_tracing():
        return False
    if getattr(torch.fx._symbolic_trace, "_is_fx_tracing_flag", False):
        return False
    if torch.is_grad_enabled() and any(x.requires_grad for x in module.parameters()):
        return False
    return all(x.is_cpu for x in inputs)


def _is_of_transformers(module: nn.Module) -> bool:
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return isinstance(module, base)


def entries(module: nn.Module) -> Iterator[nn.Module]:
    """The modules that other code calls: the model, and each model of Transformers within it."""
    if type(module).forward is nn.Module.forward:  # a list or a dictionary of modules
        for child in module.children():
            yield from entries(child)
    elif not kind_of(type(module)):  # a lone layer is one call already
        yield from (x for x in module.modules() if x is module or _is_of_transformers(x))


def compile_in_place(model: nn.Module) -> None:
    for layer in model.modules():
        # Dynamo misses that a packed weight rules out PyTorch's one operator for the whole layer.
        if isinstance(layer, nn.TransformerEncoderLayer):
            layer.activation_relu_or_gelu = 0
    for module in entries(model):
        CompiledForward.install(module)
        if _is_of_transformers(module) and hasattr(type(module), "generate"):
            SealingGenerate.install(module)
            if module.config.is_encoder_decoder and not hasattr(type(module), "_reorder_cache"):
                BeamReordering.install(module)


def fallbacks_of(model: nn.Module) -> Counter[str]:
    """In the graphs of its own `forward`s, and in those that `torch.compile` has made of it."""
    forwards = (vars(module).get("forward") for module in model.modules())
    found = [x.fallbacks for x in forwards if type(x) is CompiledForward]
    found += [report for x in model.parameters() for report in reports.get(x, ())]
    return sum(found, Counter())
