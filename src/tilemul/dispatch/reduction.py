"""A contraction's first steps: its zero points, and sums over labels that one operand alone has."""

import math
from typing import Any

from ..core.dtypes import BOOL
from ..interop.dlpack import device_of
from ..interop.tensors import as_indexable, ones
from . import zero_points
from .call import perform
from .lowering import notation
from .lowering.contraction import Contraction, ContractionLowering, contraction
from .shortcuts import Prepared
from .statement import stated
from .tracing import Recording
from .zero_points import contraction_corrections


def simplified(
    operation: Contraction,
    a: Any,
    b: Any,
    out_dtype: Any,
    steps: Recording,
    zeros: tuple[Any, Any],
    *rest: Any,
) -> Prepared:
    """A `Preparation`. `rest` is `out` and `precision`."""
    (out, precision), points = rest, _zero_points(a, b, *zeros)
    if operation.has_lone_labels and (
        less := _summed_first(operation, a, b, points, out, out_dtype, precision, steps)
    ):
        return (*less, steps)
    if points:
        steps = steps.corrected(contraction_corrections(operation.subscripts, a, b, points))
    return operation, a, b, out_dtype, steps


def _zero_points(a: Any, b: Any, a_zero: Any, b_zero: Any) -> list[int]:
    """Both, if either is given."""
    if a_zero is None and b_zero is None:
        return []
    given = "b_zero_point" if a_zero is None else "a_zero_point"
    return [
        zero_points.checked(
            zero, f"{name}_zero_point", zero_points.byte_operand(x, name, given)[1], ()
        )
        for name, x, zero in (("a", a, a_zero), ("b", b, b_zero))
    ]


def _summed_first(
    options: Contraction, a: Any, b: Any, zeros: list[int], *arguments: Any
) -> tuple[Contraction, Any, Any, str] | None:
    """A label that one operand alone has is summed there, so that "ij,kl->" takes n^2 steps and
    not n^4. Gives what is left to do, and the result's type. `arguments` start at `perform`'s out.
    """
    *given, steps = arguments
    statement = stated(
        options, a, b, *given, steps.corrected([("a_zero_point", 0, 0)] * bool(zeros))
    )
    shape, types, operands = statement.lowering, statement.problem.types, [a, b]
    assert isinstance(shape, ContractionLowering)
    lone = [shape.lone_labels(side) for side in (0, 1)]
    # Sums of integers are wide ones, which a GPU refuses, and whose steps wrap past 64 bits.
    is_safe = types.acc.kind in "fc" or (device_of(a).is_host and types.steps.size <= 8)
    if not (any(lone) and is_safe and len(shape.sizes) <= notation.LABELS):
        return None
    number = list(shape.sizes).index
    terms = [list(map(number, labels)) for labels in (*shape.labels, shape.result)]
    for side, term in enumerate(terms[:2]):
        if lone[side] or zeros:
            terms[side] = [x for x in dict.fromkeys(term) if x not in map(number, lone[side])]
            helper = contraction(notation.subscripts_of(term, [], terms[side]), "")
            x, is_bool = as_indexable(operands[side]), statement.layouts[side].dtype == BOOL
            count = math.prod(shape.sizes[label] for label in lone[side])
            shift = Recording().corrected(
                [("a_zero_point", z, count) for z in zeros[side : side + 1]]
            )
            wide = BOOL if is_bool and types.result == BOOL else types.acc
            operands[side] = perform(helper, x, ones(x, ()), None, wide, None, shift)[1]
    rest = contraction(notation.subscripts_of(*terms), "einsum")
    return rest, operands[0], operands[1], types.result.name
