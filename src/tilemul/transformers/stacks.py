"""Experts as checkpoints have them: a tensor for each, or gpt-oss's stacks in MXFP4."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from transformers.core_model_loading import ConversionOps, MergeModulelist, WeightRenaming

from ..files.common import Part, Stored, blaming
from ..files.gguf import mxfp4_scales
from ..weights.packed import Packed, from_portable

_BLOCKS, _SCALES = "_proj_blocks", "_proj_scales"


def with_mxfp4(parts: list[Part]) -> list[Part] | None:
    """With each stack's two tensors as one `Packed`, under its scales' name, if there are any."""
    every = {name: x for part in parts for name, x in part.tensors.items()}

    def joined(path: Path, name: str) -> Stored:
        return (
            Stored(None, partial(_mxfp4, path, name, every))
            if name.endswith(_SCALES)
            else every[name]
        )

    if not any(name.endswith(_BLOCKS) for name in every):
        return None
    return [x._replace(tensors={name: joined(x.path, name) for name in x.tensors}) for x in parts]


def mxfp4_renaming() -> Any:
    """The scales, which are small, serve as the stack's marker."""
    return WeightRenaming(f"{_SCALES}$", "_proj")


def _mxfp4(path: Path, name: str, every: dict[str, Stored]) -> Packed:
    with blaming(path, name):
        scales, blocks = every[name].read(), every[name.removesuffix(_SCALES) + _BLOCKS].read()
        if blocks.shape != (*scales.shape, 16) or scales.dtype != np.uint8 or scales.ndim != 3:
            raise ValueError(
                f"it is {scales.dtype} {scales.shape}, and its blocks are {blocks.shape}"
            )
        count, n, groups = scales.shape
        arrays = {"codes": blocks.reshape(count, n, -1).mT, "scales": mxfp4_scales(scales).mT}
        return from_portable(
            {"format": "mxfp4", "shape": [count, 32 * groups, n], "group": 32}, arrays
        )


def deferring(conversion: Any, wants: Callable[[str], bool]) -> Any:
    """Transformers would stack all of a layer's experts in floats, and then copy them again."""
    first = next(iter(getattr(conversion, "operations", ())), None)
    if (
        isinstance(first, MergeModulelist)
        and not first.dim
        and len(conversion.target_patterns) == 1
    ):
        conversion.operations = [_Defer(conversion.operations, wants)]
    return conversion


class _Defer(ConversionOps):
    def __init__(self, operations: list[Any], wants: Callable[[str], bool]) -> None:
        self.operations, self.wants = operations, wants

    def __deepcopy__(self, _: object) -> "_Defer":
        return self

    def convert(self, input_dict: dict[str, Any], **facts: Any) -> dict[str, Any]:
        def merged(chosen: slice) -> dict[str, Any]:
            tensors = {pattern: each[chosen] for pattern, each in input_dict.items()}
            for operation in self.operations:
                tensors = operation.convert(tensors, **facts)
            return tensors

        if not self.wants(facts["full_layer_name"]):
            return merged(slice(None))
        ((name, first),) = merged(slice(1)).items()
        shape = min(map(len, input_dict.values())), *first.shape[1:]
        return {
            name: _Stack(
                shape, first.dtype, first.device, lambda i: merged(slice(i, i + 1))[name][0]
            )
        }


class _Stack:
    """As much of a tensor as packing needs. Each matrix is put together when it is asked for."""

    def __init__(
        self, shape: tuple[int, ...], dtype: Any, device: Any, matrix: Callable[[int], Any]
    ) -> None:
        self.shape, self.dtype, self.device, self._matrix = shape, dtype, device, matrix

    def __getitem__(self, index: int) -> Any:
        return self._matrix(index)
