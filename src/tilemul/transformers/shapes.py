"""Which way round a model holds each matrix. A `Packed` is always (K, N)."""

from typing import Any

from ..torch.layers import has_inputs_first
from ..weights.packed import Packed


def is_inputs_first(model: Any, name: str) -> bool:
    return has_inputs_first(type(model.get_submodule(name.rpartition(".")[0])))


def shape_in(model: Any, name: str, value: Any) -> tuple[int, ...]:
    """That of the parameter which these values would make."""
    is_turned = type(value) is Packed and len(value.shape) == 2 and not is_inputs_first(model, name)
    return tuple(value.shape[::-1] if is_turned else value.shape)


def check_shape(shape: tuple[int, ...], expected: Any) -> None:
    if shape != (wanted := tuple(expected.shape)):
        raise ValueError(f"its shape is {shape}, and the model's configuration needs {wanted}")
