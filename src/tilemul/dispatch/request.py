"""A call's arguments, split into the form that planning depends on and the data that it runs on."""

from typing import Any, NamedTuple

from ..core.dldevice import DLDevice
from ..core.dtypes import DType, as_dtype
from ..core.expression import Expression
from ..core.formats import Packing
from ..core.stores import OutputStore, OutputStoreSpec
from ..interop import labels
from ..interop.library import SCALARS, Form
from ..interop.tensors import read
from ..weights.packed import Packed
from .lowering.operation import Operation
from .tracing import Recording

PRECISIONS = ("tf32", "bfloat16", "float8_e4m3fn", "int8")


class Request(NamedTuple):
    """All of a call that planning depends on. Equal requests share a plan."""

    operation: Operation
    a: Form
    b: Form | Packing
    out: Form | None
    store: tuple[OutputStoreSpec, int] | None  # and its byte offset
    out_dtype: DType | None
    precision: str | None
    expression: Expression
    inputs: tuple[Form, ...]
    names: tuple[str, ...]  # of the inputs, for messages

    @property
    def packing(self) -> Packing | None:
        return None if type(self.b) is tuple else self.b  # type: ignore[return-value]

    @property
    def device(self) -> DLDevice:
        """Raises ValueError unless every tensor is on the same one."""
        (a, b), device = self.operation.operands, self.a[0].device
        places = [(name, form[0].device) for name, form in self.forms if form[0] is not SCALARS]
        for name, other in [*places, (b, self.packing.device)] if self.packing else places:
            if other != device:
                raise ValueError(f"{name} is on the device {other}, and {a} is on {device}")
        return device

    @property
    def forms(self) -> list[tuple[str, Form]]:
        """Of each tensor that is not packed, with its name."""
        names = *self.operation.operands, "out", *self.names
        forms = self.a, self.b, self.out, *self.inputs
        return [(name, x) for name, x in zip(names, forms, strict=True) if type(x) is tuple]


def check_precision(precision: Any) -> None:
    if precision is not None and not (isinstance(precision, str) and precision in PRECISIONS):
        raise ValueError(f"precision is {precision!r}; use one of {', '.join(PRECISIONS)}")


def read_request(
    operation: Operation, a: Any, b: Any, out: Any, out_dtype: Any, precision: Any, steps: Recording
) -> tuple[tuple[Any, ...], tuple[Any, Any, Any], object]:
    """A `Request`'s fields; the data of a, b and out; and what keeps that data alive."""
    check_precision(precision)
    asked = None if out_dtype is None else as_dtype(out_dtype, "out_dtype")
    a_name, b_name = operation.operands
    a_form, a_data, a_owner = read(a, a_name)
    b_form, b_data, b_owner = (b._kind, b._storage, b) if type(b) is Packed else read(b, b_name)
    out_form = out_data = out_owner = store = None
    if out is not None:
        if type(out) is OutputStore:
            out, store = out.tensor, (out.spec, out.byte_offset)
        out_form, out_data, out_owner = read(out, "out", write=True)
    expression, names, forms, _, _ = steps
    fields = operation, a_form, b_form, out_form, store, asked, precision, expression, forms, names
    return fields, (a_data, b_data, out_data), (a_owner, b_owner, out_owner)


def check_labels(operation: Operation, a: Any, b: Any, out: Any, steps: Recording) -> None:
    """For arguments whose shapes are known to fit."""
    tensors = a, b, out, *steps.owners
    if not any(map(labels.has_labels, tensors)):
        return
    shapes = [x.shape if type(x) is Packed else read(x, "")[0][2] for x in (a, b)]
    *roles, result = operation.labels(*shapes)
    inputs = zip(steps.names, steps.forms, strict=True)
    roles += [result, *(operation.input_labels(name, len(x[2]), result) for name, x in inputs)]
    named = zip((*operation.operands, "out", *steps.names), tensors, roles, strict=True)
    labels.check(x for x in named if labels.has_labels(x[1]))
