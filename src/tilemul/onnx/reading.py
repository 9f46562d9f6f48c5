"""Reading an ONNX file, which nobody vouches for."""

import graphlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper, helper, numpy_helper

from ..system import NO_FORK
from .branches import Names, own_names
from .model import Model, NodeArg, Operator, When, graphs_in

MOST_NODES = 200_000  # with those of its inner graphs, and a function's for each call of it
MOST_NESTING = 24  # of graphs and functions
_MOST_BYTES = 1 << 31  # protobuf's own limit
_MOST_READINGS = 4  # of external data, beyond the spare bytes
_SPARE_BYTES = 1 << 26
_NUMBERS = {
    "value_int": np.int64,
    "value_ints": np.int64,
    "value_float": np.float32,
    "value_floats": np.float32,
}


def read(source: Any) -> Model:
    """From a path, or from a file's bytes."""
    if not isinstance(source, str | os.PathLike | bytes):
        raise TypeError(f"the model must be a path or bytes, not {type(source).__name__}")
    path = None if isinstance(source, bytes) else Path(source)
    name = repr(str(path)) if path else "the model"
    try:
        return _model(name, _parsed(source, path), path)
    except NotImplementedError as error:
        raise NotImplementedError(f"{name} cannot be run: {error}") from None
    except (DecodeError, ValueError, TypeError, KeyError, onnx.checker.ValidationError) as error:
        raise ValueError(f"{name} is not a sound ONNX file: {error}") from None


def _parsed(source: Any, path: Path | None) -> Any:
    if path and path.stat().st_size >= _MOST_BYTES:
        raise ValueError("it has 2 GB or more, which only its external data may")
    if path and not path.is_file():
        raise ValueError("it is no ordinary file")
    # NumPy asks for huge pages, so it reads twice as fast.
    proto = onnx.ModelProto.FromString(np.fromfile(path, np.uint8).data if path else source)
    if not (proto.HasField("graph") and proto.opset_import):
        raise ValueError("it has no graph or no opset, and may be cut short")
    return proto


def _model(name: str, proto: Any, path: Path | None) -> Model:
    opsets = {"" if x.domain == "ai.onnx" else x.domain: x.version for x in proto.opset_import}
    if opsets.get("", 0) > onnx.defs.onnx_opset_version():
        raise NotImplementedError(f"opset {opsets['']} needs a newer release of the onnx package")
    if proto.graph.sparse_initializer:
        raise NotImplementedError("it has sparse initializers")
    _check_extent(proto)
    external = _ExternalData(path)
    constants = {x.name: _array(x, external) for x in proto.graph.initializer}
    # Any part of a message keeps all of its memory, so the rest is copied out.
    proto.graph.ClearField("initializer")
    proto = onnx.ModelProto.FromString(proto.SerializeToString())
    if proto.functions:
        proto = _inlined(proto)
        opsets = {x.domain: x.version for x in proto.opset_import} | opsets

    inputs = [_argument(x) for x in proto.graph.input if x.name not in constants]
    outputs, names = [_argument(x) for x in proto.graph.output], Names(own_names(proto.graph))
    names.taken.update(constants)

    def flattened(graph: Any, when: When) -> Iterator[Operator]:
        """With the operators of each branch before their `If`, which only picks the results."""
        for node in graph.node:
            if node.op_type == "If" and (op := Operator.of(node, opsets)).kind == "If":
                for is_met, branch in ((True, "then_branch"), (False, "else_branch")):
                    names.keep_apart(inner := op.attributes[branch])
                    if inner.input or len(inner.output) != len(op.outputs):
                        raise ValueError(f"the {branch} of {op} has the wrong inputs or outputs")
                    constants.update({x.name: _array(x, external) for x in inner.initializer})
                    yield from flattened(inner, (*when, (op.inputs[0], is_met)))
                    op.captured = [*op.captured, *(x.name for x in inner.output)]
            else:
                op = _operator(node, opsets, external)
            op.when = when
            if op.kind == "Constant" and len(op.attributes) == 1 and op.outputs[0] not in constants:
                ((key, value),) = op.attributes.items()
                if key == "value" or key in _NUMBERS:
                    is_tensor = key == "value"
                    array = _array(value, external) if is_tensor else np.array(value, _NUMBERS[key])
                    constants[op.outputs[0]] = array
                    continue
            yield op

    operators = list(flattened(proto.graph, ()))
    given = [*constants, *(x.name for x in inputs)]
    model = Model(
        name, inputs, outputs, _in_order(operators, given, outputs), constants, opsets, proto
    )
    model.prune()
    return model


def _inlined(proto: Any) -> Any:
    with NO_FORK:
        from onnx import inliner

    try:
        return inliner.inline_local_functions(proto, convert_version=True)
    except RuntimeError as error:
        raise ValueError(f"its functions cannot be expanded: {error}") from None


def _check_extent(proto: Any) -> None:
    """Without expanding any function, since a few may call each other a billion times."""
    functions = {(x.domain, x.name, x.overload): x for x in proto.functions}
    known: dict[Any, tuple[int, int, int]] = {}

    def extent(graph: Any, depth: int) -> tuple[int, int, int]:
        """Its nodes, how many levels it has, and the bytes that its calls may grow to."""
        count, levels, size = len(graph.node), 0, 0
        for node in graph.node if depth <= MOST_NESTING and count <= MOST_NODES else ():
            parts = [extent(x, depth + 1) for x in graphs_in(node)]
            if functions and (key := (node.domain, node.op_type, node.overload)) in functions:
                if parts or any(
                    x.HasField("g") or x.graphs for x in functions[key].attribute_proto
                ):
                    raise NotImplementedError(f"the function {key[1]!r} takes a graph")
                if key not in known:
                    nodes, deeper, more = extent(called := functions[key], depth + 1)
                    more += called.ByteSize() + nodes * _bytes(called.attribute_proto)
                    known[key] = nodes, deeper, more
                parts.append(known[key])
                size += known[key][0] * _bytes(node.attribute)  # each of its nodes may take them
            for nodes, deeper, more in parts:
                count, levels, size = count + nodes, max(levels, deeper), size + more
        if depth + levels > MOST_NESTING:
            raise ValueError(f"its graphs and functions nest over {MOST_NESTING} deep")
        if count > MOST_NODES:
            raise ValueError(f"it has over {MOST_NODES:,} nodes, which is the limit")
        return count, levels + 1, size

    if extent(proto.graph, 0)[2] >= _MOST_BYTES:
        raise ValueError("its functions may expand to 2 GB or more, which is the limit")


def _bytes(messages: Any) -> int:
    return sum(x.ByteSize() for x in messages)


class _ExternalData:
    """The files in a model's folder. Many tensors may name one range, and each takes memory."""

    def __init__(self, path: Path | None) -> None:
        self._path, self._files, self._allowance = path, set[Path](), _SPARE_BYTES

    def folder_of(self, tensor: Any) -> str | None:
        """The model's, or one within it. A model that is a link, as in Hugging Face's cache, may
        have its data beside either end."""
        if not external_data_helper.uses_external_data(tensor):
            return None
        if not (path := self._path):
            raise ValueError("it has external data, so the model must be opened by its path")
        entries = [x for x in tensor.external_data if x.key == "location"]
        location = Path(entries[0].value if len(entries) == 1 else "")
        target = Path(os.path.realpath(path.parent / location))
        is_inside = any(map(target.is_relative_to, (path.parent.resolve(), path.resolve().parent)))
        if location.is_absolute() or ".." in location.parts or not (is_inside and target.is_file()):
            raise ValueError(f"its data, {str(location)!r}, is no file within the model's folder")
        self._count(target, external_data_helper.ExternalDataInfo(tensor))
        entries[0].value = target.name
        return str(target.parent)

    def _count(self, file: Path, place: Any) -> None:
        size = file.stat().st_size
        if file not in self._files:
            self._files.add(file)
            self._allowance += _MOST_READINGS * size
        rest = max(size - (place.offset or 0), 0)
        self._allowance -= rest if place.length is None else min(place.length, rest)
        if self._allowance < 0:
            raise ValueError(f"the tensors repeat their external data over {_MOST_READINGS} times")


def _array(tensor: Any, external: _ExternalData) -> Any:
    try:
        if min(tensor.dims, default=0) < 0:
            raise ValueError("a size is negative")
        array = numpy_helper.to_array(tensor, external.folder_of(tensor))
    except (ValueError, TypeError, KeyError, OverflowError, onnx.checker.ValidationError) as error:
        raise ValueError(f"the tensor {tensor.name!r} cannot be read: {error}") from None
    array.flags.writeable = False
    return array


def _tensors_in(node: Any) -> Iterator[Any]:
    for x in node.attribute:
        yield from [x.t] if x.HasField("t") else x.tensors
    for graph in graphs_in(node):
        yield from graph.initializer


def _operator(node: Any, opsets: dict[str, int], external: _ExternalData) -> Operator:
    """Its own graphs are checked too, and hold their data from then on."""
    for tensor in _tensors_in(node):
        if external_data_helper.uses_external_data(tensor):
            tensor.CopyFrom(numpy_helper.from_array(_array(tensor, external), tensor.name))
    op, captured = Operator.of(node, opsets), dict[str, None]()
    for graph in graphs_in(node):
        inner = [_operator(x, opsets, external) for x in graph.node]
        own = own_names(graph)
        reads = *(name for x in inner for name in x.reads), *(x.name for x in graph.output)
        captured |= dict.fromkeys(name for name in reads if name not in own)
    op.captured = list(captured)
    return op


def _in_order(
    operators: list[Operator], given: list[str], outputs: list[NodeArg]
) -> list[Operator]:
    """The file's own, if that is as the standard demands."""
    makers = dict.fromkeys(given, -1)
    for i, op in enumerate(operators):
        for name in filter(None, op.outputs):
            if makers.setdefault(name, i) != i:
                raise ValueError(f"two values have the name {name!r}")
    for name in (*(name for op in operators for name in op.reads), *(x.name for x in outputs)):
        if name not in makers:
            raise ValueError(f"nothing gives the value {name!r}")
    needs = {i: [makers[name] for name in op.reads] for i, op in enumerate(operators)}
    if all(max(each, default=-1) < i for i, each in needs.items()):
        return operators
    try:
        return [operators[i] for i in graphlib.TopologicalSorter(needs).static_order() if i >= 0]
    except graphlib.CycleError as error:
        raise ValueError(f"{operators[error.args[1][0]]} needs its own result") from None


def _argument(info: Any) -> NodeArg:
    if not info.type.HasField("tensor_type"):
        return NodeArg(info.name, _described(info.type), None, None)
    tensor = info.type.tensor_type
    sizes = [
        x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else x.dim_param or None
        for x in tensor.shape.dim
    ]
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type) if tensor.elem_type else None
    return NodeArg(
        info.name, _described(info.type), sizes if tensor.HasField("shape") else None, dtype
    )


def _described(proto: Any) -> str:
    """As ONNX Runtime does."""
    kind, name = proto.WhichOneof("value"), onnx.TensorProto.DataType.Name
    if kind in ("tensor_type", "sparse_tensor_type"):
        return f"{kind.removesuffix('_type')}({name(getattr(proto, kind).elem_type).lower()})"
    if kind == "map_type":
        return (
            f"map({name(proto.map_type.key_type).lower()},{_described(proto.map_type.value_type)})"
        )
    short = {"sequence_type": "seq", "optional_type": "optional"}.get(kind)
    return f"{short}({_described(getattr(proto, kind).elem_type)})" if short else ""
