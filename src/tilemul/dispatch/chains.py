"""A contraction of one operand, or of many, as contractions of two."""

from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import Any, NamedTuple

from ..core.dtypes import (
    BOOL,
    COMPLEX64,
    COMPLEX128,
    FLOAT32,
    FLOAT64,
    INT64,
    UINT64,
    DType,
    as_dtype,
)
from ..core.expression import Expression
from ..core.promotion import arithmetic
from ..interop import tensors
from ..interop.jax import JAX
from ..interop.numpy import is_lazy
from ..system import NO_FORK
from ..weights.packed import Packed
from .lowering import notation
from .lowering.contraction import contraction
from .reduction import simplified
from .shortcuts import dispatch


class _Pair(NamedTuple):
    """Its result takes a's place, which is the earlier, so the last has operand 0's library."""

    subscripts: str
    a: int
    b: int


def last_pair(
    subscripts: str, operands: Sequence[Any], optimize: Any, precision: Any, counts: bool
) -> tuple[str, Any, Any, str | None]:
    """Runs all but the last contraction. Gives that one, and its result's usual type if its own
    operands would give another. `counts` says that a sum of bools is wanted as a number."""
    names = notation.names_of(len(operands))
    if Packed in map(type, operands):
        raise TypeError("a Packed must be the second of einsum's two operands")
    held = [tensors.as_numpy(x, "an operand") if is_lazy(x) else x for x in operands]
    forms = [tensors.read(x, name)[0] for x, name in zip(held, names, strict=True)]
    types = [as_dtype(form[1], name) for form, name in zip(forms, names, strict=True)]
    shapes = tuple(tuple(form[2]) for form in forms)
    *pairs, last = _pairs(subscripts, shapes, _hashable(optimize))
    result = _result_type(*types)
    usual = result.name if result.is_float and result.size < 4 else None
    if len(held) == 1:
        return last.subscripts, held[0], tensors.ones(held[0], ()), usual
    for text, a, b in pairs:
        wide = _between(types[a], types[b], result, counts)
        if wide.part.size == 8 and forms[a][0] is JAX:  # which may refuse to hold such a type
            held[a] = tensors.as_numpy(held[a], names[a])
        if (
            wide.kind in "fc"
            and _is_double(wide)
            and not _is_double(_result_type(types[a], types[b]))
        ):
            widened = COMPLEX128 if types[a].kind == "c" else FLOAT64  # or the sum would be float32
            held[a] = _contract("...,->...", held[a], tensors.ones(held[a], ()), widened, None)
        held[a], held[b], types[a] = _contract(text, held[a], held[b], wide, precision), None, wide
    return last.subscripts, held[last.a], held[last.b], usual


def _contract(subscripts: str, a: Any, b: Any, dtype: DType, precision: Any) -> Any:
    operation = contraction(subscripts, "einsum")
    no_steps = (None,) * 5
    return dispatch(simplified, operation, a, b, None, dtype.name, *no_steps, precision)


@lru_cache(256)
def _result_type(*types: DType) -> DType:
    """Floats come first, so that integers do not widen each other."""
    return reduce(
        lambda x, y: arithmetic(x, y, 1, Expression(), (), None).result,
        sorted(types, key=lambda x: x.kind not in "fc"),
    )


def _is_double(dtype: DType) -> bool:
    return dtype == FLOAT64 or dtype.size == COMPLEX128.size


def _between(a: DType, b: DType, result: DType, counts: bool) -> DType:
    """The type of a product on the way to that result: as wide as its sums."""
    if result.kind not in "fc":
        return result if result == UINT64 or (result == BOOL and not counts) else INT64
    is_complex = "c" in (a.kind, b.kind)
    return ((FLOAT32, FLOAT64), (COMPLEX64, COMPLEX128))[is_complex][_is_double(result)]


def _hashable(optimize: Any) -> Any:
    if isinstance(optimize, bool | str):
        return optimize
    try:  # NumPy's paths begin with a word
        return tuple(tuple(map(int, x)) for x in optimize if x != "einsum_path")
    except (TypeError, ValueError):
        raise TypeError(f"optimize must be a bool, a name or a path, not {optimize!r}") from None


@lru_cache(1024)
def _pairs(subscripts: str, shapes: tuple[tuple[int, ...], ...], optimize: Any) -> list[_Pair]:
    *terms, result = notation.labels_of(notation.parse(subscripts, len(shapes)), *shapes)
    sizes = _sizes(terms, shapes)
    if len(terms) == 1:
        return [_Pair(_spelt(terms[0], [], result), 0, 0)]
    waiting, pairs = list(range(len(terms))), []
    for places in _path(terms, result, sizes, optimize):
        if not places or len(set(places) & set(range(len(waiting)))) != len(places):
            raise ValueError(f"optimize has the step {places}, when {len(waiting)} operands remain")
        a, *others = sorted(waiting[i] for i in places)
        for b in others:
            waiting.remove(b)
            needed = set(result).union(*(terms[i] for i in waiting if i != a))
            kept = [x for x in dict.fromkeys(terms[a] + terms[b]) if x in needed]
            kept = kept if waiting[1:] else result
            pairs.append(_Pair(_spelt(terms[a], terms[b], kept), a, b))
            terms[a] = kept
        waiting.append(waiting.pop(waiting.index(a)))  # where a path expects it
    if waiting[1:]:
        raise ValueError(f"optimize is a path that leaves {len(waiting)} operands")
    return pairs


def _sizes(terms: list[list[str]], shapes: Sequence[tuple[int, ...]]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for name, term, shape in zip(notation.names_of(len(terms)), terms, shapes, strict=True):
        for label, size in zip(term, shape, strict=True):
            if (known := sizes.get(label, 1)) == 1:
                sizes[label] = size
            elif size not in (1, known):
                raise ValueError(f"{label!r} has size {size} in {name}, and {known} before that")
    return sizes


def _path(
    terms: list[list[str]], result: list[str], sizes: dict[str, int], optimize: Any
) -> Sequence[tuple[int, ...]]:
    if not isinstance(optimize, bool | str):
        return optimize  # type: ignore[no-any-return]
    if not optimize:
        return [tuple(range(len(terms)))]
    with NO_FORK:
        from opt_einsum.paths import get_path_fn

    try:
        find = get_path_fn("auto" if optimize is True else optimize)
    except KeyError:
        raise ValueError(f"optimize is {optimize!r}, which opt_einsum does not know") from None
    lengths = {label: max(size, 1) for label, size in sizes.items()}
    return list(find(list(map(frozenset, terms)), frozenset(result), lengths, None))


def _spelt(*terms: list[str]) -> str:
    labels = list(dict.fromkeys(terms[0] + terms[1]))
    return notation.subscripts_of(*(map(labels.index, term) for term in terms))
