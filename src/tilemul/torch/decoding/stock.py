"""Telling the libraries' own code, whose effects are known, from a user's."""

import os
import sys
from contextvars import ContextVar
from pathlib import Path
from types import CodeType
from typing import Any

from torch import nn

_LIBRARIES = "torch", "transformers", "huggingface_hub", "kernels", "peft", "tilemul"
HOOKS = "_forward_hooks", "_forward_pre_hooks"
# Stands for one call of `generate`, if it runs nothing that could change the model between steps.
sealed: ContextVar[object] = ContextVar("sealed", default=None)


def is_stock(code: CodeType) -> bool:
    filename, standard = code.co_filename, Path(os.__file__).parent
    if filename == "<string>":  # what makes a dataclass or a named tuple, unless it is a script
        return code.co_name == "__init__" or code.co_varnames[:1] == ("_cls",)
    folders = (x.__path__[0] + os.sep for x in map(sys.modules.get, _LIBRARIES) if x)
    is_standard = Path(filename).parent in (standard, standard / "collections")
    return is_standard or filename.startswith(("<frozen ", *folders))


def global_hooks() -> list[Any]:
    return [getattr(nn.modules.module, f"_global{name}") for name in HOOKS]


def outline(model: Any) -> list[Any]:
    """Which code a model runs, without the values that change as it does."""
    modules = [
        (type(x), x.training, "forward" in vars(x), *(len(getattr(x, name)) for name in HOOKS))
        for x in model.modules()
    ]
    return [*modules, *map(len, global_hooks()), model.config._attn_implementation]


def calls_nothing_else(model: Any, arguments: list[Any]) -> bool:
    """Whether a model's `generate` would run only the libraries' code, outside `forward`."""
    own = (x for x in vars(model).values() if callable(x))
    return all(map(_is_inert, (model, *own, *arguments))) and not any(global_hooks())


def _is_inert(x: Any) -> bool:
    if isinstance(x, list | tuple):
        return all(map(_is_inert, x))
    if isinstance(x, nn.Module) and any(getattr(x, name) for name in HOOKS):
        return False
    is_known = type(x).__module__.partition(".")[0] in (*_LIBRARIES, "numpy")
    if hasattr(x, "_prefix_allowed_tokens_fn"):  # a logits processor that calls the user's function
        return False
    return is_known or isinstance(x, int | float | str | None)
