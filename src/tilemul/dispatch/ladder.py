"""Plans for any number of rows against packed weights, whose traffic changes size on every call.

Calls that differ only in their rows share a *ladder*. Each rung is planned for the most rows that
it serves, and its launch is told the real number. A row's bits do not depend on the plan.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar

from ..core.axes import Dim, merge
from ..cpu.gemm.register_tile import MAX_SIDE, rung_of
from ..interop.library import Form
from .lowering.product import Product
from .request import Request
from .statement import state

_FEW_SIZES = 3  # that are planned exactly, before the rows count as varying
_WARM_ROWS = 2048  # up to which all rungs are then planned at once, so that none compiles later

_Rung = TypeVar("_Rung")


class _Ladder:
    def __init__(self, *_: object) -> None:
        self.sizes = 0
        self.rungs: dict[int, Any] = {}


ladders: Any = lru_cache(1024)(_Ladder)


def ladder_for(
    request: Request, threads: int, plan: Callable[[Request, int, bool], _Rung]
) -> tuple[_Rung, int] | None:
    """The rung for a request with packed weights, and its rows; or None to plan it exactly."""
    operation, a, b, out, store, out_dtype, precision, expression, inputs, _ = request
    lead = a[2][:-1]
    if type(operation) is not Product or store or not lead or not a[0].device.is_host:
        return None
    forms: list[Any] = [form and _without_rows(form, lead) for form in (a, out, *inputs)]
    if not (rows := math.prod(lead)) or False in forms or (out and not _has_rows_apart(forms[1])):
        return None
    ladder = ladders(plan, threads, operation, b, out_dtype, precision, expression, *forms)

    def rung(rows: int) -> Any:
        if rows not in ladder.rungs:
            a, out, *inputs = (form and _with_rows(form, rows) for form in forms)
            sized = request._replace(a=a, out=out, inputs=tuple(inputs))
            ladder.rungs[rows] = plan(sized, threads, rows > MAX_SIDE)
        return ladder.rungs[rows]

    if not ladder.rungs:
        state(request)  # so that an error speaks of the caller's own shapes
        ladder.sizes += 1
        if ladder.sizes <= _FEW_SIZES:
            return None
        for size in sorted(set(map(rung_of, range(1, _WARM_ROWS + 1)))):
            rung(size)
    return rung(rung_of(rows)), rows


def _without_rows(form: Form, lead: tuple[int, ...]) -> Any:
    """As a matrix of None rows, or as it is if all rows share it. False if it is neither."""
    library, dtype, shape, strides = form
    if len(shape) < 2:
        return form
    if strides is None or len(shape) > len(lead) + 1:
        return False
    if shape[:-1] != lead:
        is_shared = math.prod(shape[:-1]) == 1
        return is_shared and (library, dtype, (1, shape[-1]), (0, strides[-1]))
    row = strides[-2]
    if len(lead) > 1:
        dims = merge(
            [Dim(size, (stride,)) for size, stride in zip(lead, strides, strict=False)][::-1]
        )
        if len(dims) > 1:
            return False
        row = dims[0].strides[0] if dims else row
    return library, dtype, (None, shape[-1]), (row, strides[-1])


def _with_rows(form: Any, rows: int) -> Any:
    library, dtype, shape, strides = form
    return library, dtype, tuple(rows if size is None else size for size in shape), strides


def _has_rows_apart(out: Any) -> bool:
    """Whether any number of such rows could be written."""
    _, _, shape, strides = out
    return bool(shape[:1] == (None,) and abs(strides[0]) >= shape[1] * abs(strides[1]) > 0)
