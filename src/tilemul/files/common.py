"""What both kinds of file share: their contents' description, and errors that name the tensor."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from json import JSONDecodeError
from pathlib import Path
from typing import Any, NamedTuple


class Stored(NamedTuple):
    """A tensor that has not been read yet."""

    shape: tuple[int, ...] | None  # None for a `Packed`
    read: Callable[[], Any]
    blocks: Any = None  # in a GGUF file: reads it without decoding it


class Split(NamedTuple):
    """What a part of a split GGUF file says of itself."""

    number: int  # from 1
    parts: int
    tensors: int | None  # in all the parts

    def __str__(self) -> str:
        return f"part {self.number} of {self.parts}, of {self.tensors} tensors in all"


class Part(NamedTuple):
    """One file of a checkpoint."""

    path: Path
    tensors: dict[str, Stored]
    packed: Collection[str] = ()  # the names that `save` was given a `Packed` for
    origin: str | None = None  # if `tilemul pack` wrote it
    split: Split | None = None
    model: Any = None  # the manifest of the whole model, if `save_pretrained` wrote it
    fields: Any = None  # a GGUF file's metadata, but for long lists such as its vocabulary


class BadFileError(ValueError):
    """Already names its file."""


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
        cause = f"it is not valid JSON: {cause}" if isinstance(error, JSONDecodeError) else cause
        printable = cause if cause.isprintable() else ascii(cause)
        raise BadFileError(f"{where} cannot be loaded: {printable}") from error
