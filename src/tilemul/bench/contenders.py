"""Each library's fastest way to run a case."""

from functools import partial
from typing import Any

import numpy as np

from ..ops.matmul import matmul
from ..weights.pack import pack
from .cases import INTEGER_SCALE, Array, Case
from .libraries import (
    OnnxGraph,
    from_torch,
    import_openvino,
    in_torch,
    openvino_request,
    openvino_tensor,
)
from .race import Prepared


def _tilemul(case: Case, threads: int) -> Prepared:
    a, b, bias = case.data()
    if not case.is_layer:
        return lambda: matmul(a, b), np.asarray
    weights, scale = pack(b), INTEGER_SCALE if case.is_integer else None
    return lambda: matmul(a, weights, scale=scale, bias=bias, activation="gelu"), np.asarray


def _numpy(case: Case, threads: int) -> Prepared:
    a, b, bias = case.data()
    product = partial(np.matmul, a, b, dtype=np.int32) if case.is_integer else lambda: a @ b

    if not case.is_layer:
        return product, np.asarray
    from scipy.special import ndtr

    def layer() -> Any:
        x = (product() * np.float32(INTEGER_SCALE) if case.is_integer else product()) + bias
        return x * ndtr(x)

    return layer, np.asarray


def _torch(case: Case, threads: int) -> Prepared:
    torch, a, b, bias = in_torch(case, threads)
    gelu, weight = torch.nn.functional.gelu, b.mT.contiguous()
    if case.is_integer and case.is_layer:
        return lambda: gelu(bias.add(torch._int_mm(a, weight.T), alpha=INTEGER_SCALE)), from_torch
    if case.is_integer:
        return lambda: torch._int_mm(a, b), from_torch
    if case.is_layer:
        return lambda: gelu(torch.nn.functional.linear(a, weight, bias)), from_torch
    return partial(torch.matmul, a, b), from_torch


def _onednn(case: Case, threads: int) -> Prepared:
    """Through PyTorch, as `torch.compile` calls it for frozen weights."""
    if not case.is_layer:
        raise NotImplementedError
    torch, a, b, bias = in_torch(case, threads)
    if case.is_integer:
        weight = torch.ops.onednn.qlinear_prepack(b.T.contiguous(), list(a.shape))
        scales, zeros = torch.ones(case.n), torch.zeros(case.n, dtype=torch.int64)
        given = a, INTEGER_SCALE, 0, weight, scales, zeros, bias, 1.0, 0, torch.float32
        return partial(torch.ops.onednn.qlinear_pointwise, *given, "gelu", [], "none"), from_torch
    weight = torch.ops.mkldnn._reorder_linear_weight(b.T.contiguous(), case.m)
    linear = torch.ops.mkldnn._linear_pointwise.default
    return partial(linear, a, weight, bias, "gelu", [], "none"), from_torch


def _stored(case: Case) -> tuple[Array, Array, Array]:
    """For libraries without strides: a transposed operand as it lies, to transpose in the graph."""
    a, b, bias = case.data()
    return a.mT if "a" in case.transposed else a, b.mT if "b" in case.transposed else b, bias


def _jax(case: Case, threads: int) -> Prepared:
    import jax

    jax.config.update("jax_enable_x64", case.dtype == "float64")

    def function(a: Any, b: Any, bias: Any) -> Any:
        a, b = a.mT if "a" in case.transposed else a, b.mT if "b" in case.transposed else b
        x = jax.numpy.matmul(a, b, preferred_element_type="int32" if case.is_integer else None)
        if not case.is_layer:
            return x
        return jax.nn.gelu((x * INTEGER_SCALE if case.is_integer else x) + bias, approximate=False)

    compiled, given = jax.jit(function), jax.device_put(_stored(case))
    return lambda: compiled(*given).block_until_ready(), np.asarray


def _onnxruntime(case: Case, threads: int) -> Prepared:
    (a, b, bias), graph = _stored(case), OnnxGraph()
    swap = [*range(a.ndim - 2), a.ndim - 1, a.ndim - 2]
    operands = [graph.node("Transpose", x, perm=swap) if x in case.transposed else x for x in "ab"]
    if case.is_layer:
        operands[1] = graph.constant(b)
    last = graph.node("MatMulInteger" if case.is_integer else "MatMul", *operands)
    if case.is_layer:
        if case.is_integer:
            last = graph.node("Cast", last, to=graph.onnx.TensorProto.FLOAT)
            last = graph.node("Mul", last, graph.constant(np.array(INTEGER_SCALE, np.float32)))
        last = graph.node("Gelu", graph.node("Add", last, graph.constant(bias)))
    return graph.prepared({"a": a} if case.is_layer else {"a": a, "b": b}, [last], case, threads)


def _openvino(case: Case, threads: int) -> Prepared:
    (a, b, bias), (_, op) = _stored(case), import_openvino()
    given = [a] if case.is_layer else [a, b]
    parameters = [op.parameter(x.shape, x.element_type) for x in map(openvino_tensor, given)]
    operands = [*parameters, op.constant(openvino_tensor(b), shared_memory=False)][:2]
    if case.is_integer:
        operands = [op.convert(x, np.float32) for x in operands]
    last = op.matmul(*operands, "a" in case.transposed, "b" in case.transposed)
    if case.is_layer:
        if case.is_integer:
            last = op.multiply(last, np.float32(INTEGER_SCALE))
        last = op.gelu(op.add(last, op.constant(openvino_tensor(bias), shared_memory=False)), "erf")
    elif case.is_integer:
        last = op.convert(last, np.int32)
    settings = {"INFERENCE_NUM_THREADS": threads, "EXECUTION_MODE_HINT": "ACCURACY"}
    return openvino_request([last], parameters, given, case, settings)


PLAIN = {
    **{"tilemul": _tilemul, "numpy": _numpy, "torch": _torch, "onednn": _onednn, "jax": _jax},
    **{"onnxruntime": _onnxruntime, "openvino": _openvino},
}
