"""The labels of pandas and xarray. Products go by position, so labels that disagree are refused."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

Labelled = tuple[str, Any, Sequence[Hashable]]  # an argument's name, itself, and its axes' roles


def has_labels(x: Any) -> bool:
    return hasattr(type(x), "reindex")


def check(tensors: Iterable[Labelled]) -> None:
    """Raises ValueError where two axes have the same role, and their own library would have lined
    them up in another way."""
    met: dict[Hashable, tuple[str, Any, int]] = {}
    for name, x, roles in tensors:
        for axis, role in enumerate(roles):
            other_name, other, other_axis = met.setdefault(role, (name, x, axis))
            if _are_crossed(x, axis, other, other_axis):
                raise ValueError(
                    f"{name}'s axis {axis} meets {other_name}'s axis {other_axis}, and their "
                    "labels do not line up; align them, or pass .to_numpy() to go by position"
                )


def _are_crossed(x: Any, i: int, y: Any, j: int) -> bool:
    x_dims, y_dims = (getattr(z, "dims", ()) if hasattr(type(z), "dims") else () for z in (x, y))
    if x_dims and y_dims and x_dims[i] != y_dims[j]:
        return x_dims[i] in y_dims or y_dims[j] in x_dims
    first, second = _index(x, i), _index(y, j)
    if first is None or second is None or len(first) != len(second):
        return False
    return not first.equals(second) and not set(first).isdisjoint(second)


def _index(x: Any, axis: int) -> Any:
    return x.indexes.get(x.dims[axis]) if hasattr(type(x), "dims") else x.axes[axis]
