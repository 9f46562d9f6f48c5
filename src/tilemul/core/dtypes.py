"""Element types, whichever library names them."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ..system import NO_FORK


class DType(NamedTuple):
    name: str
    kind: str  # "f", "c", "i", "u" or "b", as in NumPy
    size: int  # bytes

    @property
    def is_float(self) -> bool:
        return self.kind == "f"

    @property
    def part(self) -> "DType":
        """The type of a complex number's two parts; any other type is its own."""
        return DTYPES[f"float{4 * self.size}"] if self.kind == "c" else self

    @property
    def is_conjugated(self) -> bool:
        """Whether memory holds each value's conjugate, as for PyTorch's lazy `conj`."""
        return self.name.startswith("conjugated")

    def conjugated(self) -> "DType":
        return self._replace(name=f"conjugated {self.name}")

    @property
    def limits(self) -> tuple[int, int]:
        """The least and greatest value of an integer or bool type."""
        count = 2 if self.kind == "b" else 256**self.size
        return (-count // 2, count // 2 - 1) if self.kind == "i" else (0, count - 1)

    def worst(self, largest: bool) -> float:
        """The value that ranks last, in a search for the largest or else for the smallest."""
        return ((-float("inf"), float("inf")) if self.is_float else self.limits)[not largest]

    def holds(self, low: int, high: int) -> bool:
        return self.limits[0] <= low and high <= self.limits[1]

    def to_numpy(self) -> np.dtype[Any]:
        if self in (BFLOAT16, FLOAT8_E4M3, FLOAT8_E5M2):
            with NO_FORK:
                import ml_dtypes  # noqa: F401  # slow; it teaches NumPy these names
        return np.dtype(self.name)


FLOAT16, FLOAT32, FLOAT64 = (DType(f"float{8 * n}", "f", n) for n in (2, 4, 8))
INT8, INT16, INT32, INT64 = (DType(f"int{8 * n}", "i", n) for n in (1, 2, 4, 8))
UINT8, UINT16, UINT32, UINT64 = (DType(f"uint{8 * n}", "u", n) for n in (1, 2, 4, 8))
BFLOAT16 = DType("bfloat16", "f", 2)
FLOAT8_E4M3, FLOAT8_E5M2 = DType("float8_e4m3fn", "f", 1), DType("float8_e5m2", "f", 1)
COMPLEX64, COMPLEX128 = (DType(f"complex{8 * n}", "c", n) for n in (8, 16))
BOOL = DType("bool", "b", 1)

DTYPES = {
    dtype.name: dtype
    for dtype in (
        *(FLOAT64, FLOAT32, BFLOAT16, FLOAT16, FLOAT8_E4M3, FLOAT8_E5M2),
        *(INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64, BOOL),
        *(COMPLEX64, COMPLEX128),
    )
}


def as_dtype(spelling: Any, argument: str) -> DType:
    """The type that a string, or a dtype object of NumPy, PyTorch or JAX, stands for."""
    if type(spelling) is DType:
        return spelling
    try:
        name = _name_of(spelling)
    except (TypeError, ValueError, SyntaxError):
        name = str(spelling)
    if name not in DTYPES:
        raise TypeError(
            f"{argument}: the type {name!r} is not supported; use one of {', '.join(DTYPES)}"
        )
    return DTYPES[name]


@lru_cache(256, typed=True)  # NumPy takes microseconds to name a dtype
def _name_of(spelling: Any) -> str:
    if type(spelling).__module__ == "torch":
        return str(spelling).removeprefix("torch.")
    return spelling if type(spelling) is str and spelling in DTYPES else np.dtype(spelling).name
