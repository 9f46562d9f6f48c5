"""A model as the front end holds it, and what the standard says of each operator."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from onnx import AttributeProto, defs, helper

from ..core.dtypes import DType

# These have a rule, or `microsoft.py` rewrites them. The last is Microsoft's with no domain.
_MICROSOFT = "Gelu FastGelu BiasGelu QuickGelu FusedMatMul MatMulNBits DynamicQuantizeLSTM"
_MICROSOFT += " SkipLayerNormalization SkipSimplifiedLayerNormalization"
_MICROSOFT += " GroupQueryAttention RotaryEmbedding"
_OTHERS = {*(f"com.microsoft.{x}" for x in _MICROSOFT.split()), "SimplifiedLayerNormalization"}
# Engines disagree on what any other value of these means.
_FLAGS = {"keepdims", "noop_with_empty_axes", "ceil_mode", "is_causal", "interleaved"}

When = tuple[tuple[str, bool], ...]  # the test of each `If` that an operator is in, and its branch


def filled(names: list[str], count: int) -> list[str]:
    """So many inputs or outputs. One that a file leaves out has no name."""
    return [*names, *[""] * count][:count]


class Formal(NamedTuple):
    """One of an operator's inputs, as the standard describes it."""

    name: str
    is_optional: bool
    kind: str  # inputs of one kind have one type
    types: frozenset[str]


class Schema(NamedTuple):
    version: int  # the opset that last changed the operator
    inputs: list[Formal]
    input_counts: range
    output_counts: range
    attributes: dict[str, int]  # their types
    required: frozenset[str]


@lru_cache(1024)
def schema_of(domain: str, kind: str, opset: int) -> Schema | None:
    if not (0 < opset < 1 << 31 and defs.has(kind, opset, domain)):
        return None
    found, options = defs.get_schema(kind, opset, domain), defs.OpSchema.FormalParameterOption
    inputs = [
        Formal(x.name, x.option == options.Optional, x.type_str, frozenset(x.types))
        for x in found.inputs
    ]
    return Schema(
        found.since_version,
        inputs,
        range(found.min_input, found.max_input + 1),
        range(found.min_output, found.max_output + 1),
        {name: int(x.type) for name, x in found.attributes.items()},
        frozenset(name for name, x in found.attributes.items() if x.required),
    )


@lru_cache(64)
def type_name(dtype: DType) -> str:
    """As the standard writes it."""
    return f"tensor({ {'float32': 'float', 'float64': 'double'}.get(dtype.name, dtype.name) })"


def graphs_in(node: Any) -> Iterator[Any]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


@dataclass(eq=False)
class Operator:
    """An input or output that is left out has the name ""."""

    proto: Any
    schema: Schema | None
    kind: str  # with its domain, unless that is the default
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]
    captured: Sequence[str] = ()  # what its own graphs read from outside
    precision: str | None = None
    when: When = ()

    @classmethod
    def of(cls, node: Any, opsets: dict[str, int]) -> "Operator":
        """Raises an error unless the standard knows such a node."""
        domain = "" if node.domain == "ai.onnx" else node.domain
        kind = f"{domain}.{node.op_type}" if domain else node.op_type
        schema = schema_of(domain, node.op_type, opsets.get(domain, 0))
        op = cls(node, schema, kind, list(node.input), list(node.output), {})
        if not schema and kind not in _OTHERS:
            raise NotImplementedError(f"{op} is not one of ONNX's standard operators")
        for x in node.attribute:
            if (schema and schema.attributes.get(x.name) != x.type) or x.ref_attr_name:
                raise ValueError(f"{op} cannot have such an attribute as {x.name!r}")
            value = helper.get_attribute_value(x)
            if x.name in _FLAGS and value not in (0, 1):
                raise ValueError(f"{op} has a {x.name!r} that is neither 0 nor 1")
            is_text = x.type == AttributeProto.STRING
            op.attributes[x.name] = value.decode(errors="replace") if is_text else value
        if schema:
            op._check_counts(schema)
        elif not (op.inputs and op.outputs):
            raise ValueError(f"{op} has the wrong number of inputs or outputs")
        return op

    def _check_counts(self, schema: Schema) -> None:
        if missing := schema.required - self.attributes.keys():
            raise ValueError(f"{self} lacks its attribute {min(missing)!r}")
        if (
            len(self.inputs) not in schema.input_counts
            or len(self.outputs) not in schema.output_counts
        ):
            raise ValueError(f"{self} has the wrong number of inputs or outputs")
        for name, formal in zip(self.inputs, self.formals, strict=True):
            if not (name or formal.is_optional):
                raise ValueError(f"{self} lacks its input {formal.name}")

    @property
    def version(self) -> int:
        return self.schema.version if self.schema else 1

    @property
    def formals(self) -> list[Formal]:
        """For each input. The last may stand for many."""
        each = self.schema.inputs if self.schema else []
        return (each + each[-1:] * len(self.inputs))[: len(self.inputs)]

    @property
    def reads(self) -> list[str]:
        return [*filter(None, self.inputs), *self.captured, *(test for test, _ in self.when)]

    @property
    def name(self) -> str:
        return str(self.proto.name or next(iter(self.outputs), ""))

    def __str__(self) -> str:
        return f"the operator {self.kind!r} of the node {self.name!r}"


class NodeArg(NamedTuple):
    """An input or an output of the graph. A size that may change is a name, or None."""

    name: str
    type: str
    shape: list[int | str | None] | None
    dtype: np.dtype[Any] | None  # if it is a tensor


@dataclass
class Model:
    name: str  # of its file, for messages
    inputs: list[NodeArg]
    outputs: list[NodeArg]
    operators: list[Operator]  # each after those that it reads
    constants: dict[str, Any]
    opsets: dict[str, int]
    header: Any  # the file, without its weights

    def prune(self) -> None:
        """Drops what no output needs."""
        needed, kept = {x.name for x in self.outputs}, []
        for op in reversed(self.operators):
            if not needed.isdisjoint(op.outputs):
                needed.update(op.reads)
                kept.append(op)
        self.operators = kept[::-1]
        self.constants = {name: x for name, x in self.constants.items() if name in needed}
