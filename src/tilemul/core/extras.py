"""Importing what only an extra installs."""

import importlib
from typing import Any

from ..system import NO_FORK


def require(module: str, extra: str) -> Any:
    try:
        with NO_FORK:
            return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"this needs {module!r}: install tilemul's {extra!r} extra") from error
