"""What both kinds of file share: optional packages, and errors that name the file and tensor."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


class BadFileError(ValueError):
    """Already names its file."""


def require(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ImportError(
            f"weight files need {package!r}: install tilemul's 'formats' extra"
        ) from error


@contextmanager
def blaming(path: Path, tensor: str | None = None, *also: type[Exception]) -> Iterator[None]:
    """Whatever a parser makes of damaged bytes becomes one ValueError."""
    damage: tuple[type[Exception], ...]
    damage = ValueError, TypeError, LookupError, OverflowError, RecursionError, *also
    try:
        yield
    except BadFileError:
        raise
    except damage as error:
        where = f"{str(path)!r}" + ("" if tensor is None else f", tensor {tensor!r},")
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        printable = cause if cause.isprintable() else ascii(cause)
        raise BadFileError(f"{where} cannot be loaded: {printable}") from error
