"""`load`."""

import os
from pathlib import Path
from typing import Any

from .shards import parts_of
from .snapshot import Snapshot


def load(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Reads a safetensors or GGUF checkpoint, as `{name: Packed or NumPy array}`.

    One in several files is read whole, from any of them, from their index or from their folder.
    Plain safetensors tensors come as they are stored. A GGUF matrix comes as a `Packed` (K, N),
    and a tensor of three axes as a stack (E, K, N).

    Raises:
        ValueError: If a file is damaged, changes meanwhile, or is a part that is missing or does
            not belong, naming it and any tensor at fault.
    """
    with Snapshot() as snapshot:
        parts = parts_of(snapshot, Path(path))
        return {name: x.read() for part in parts for name, x in part.tensors.items()}
