"""Each library's fastest way to run a case. Set-up, compilation and prepacking are not timed.

A contender gives (the call to time, a way to see its result as NumPy), or raises if it cannot.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ..core.dtypes import DTYPES
from ..ops.matmul import matmul
from ..ops.pack import pack
from .cases import INTEGER_SCALE, Array, Case

Prepared = tuple[Callable[[], Any], Callable[[Any], Array]]


def _tilemul(case: Case, threads: int) -> Prepared:
    a, b, bias = case.data()
    if not case.is_layer:
        return lambda: matmul(a, b), np.asarray
    weights, scale = pack(b), INTEGER_SCALE if case.is_integer else None
    return lambda: matmul(a, weights, scale=scale, bias=bias, activation="gelu"), np.asarray


def _numpy(case: Case, threads: int) -> Prepared:
    from scipy.special import ndtr

    a, b, bias = case.data()
    product = partial(np.matmul, a, b, dtype=np.int32) if case.is_integer else lambda: a @ b

    def layer() -> Any:
        x = (product() * np.float32(INTEGER_SCALE) if case.is_integer else product()) + bias
        return x * ndtr(x)

    return layer if case.is_layer else product, np.asarray


def _in_torch(case: Case, threads: int) -> tuple[Any, ...]:
    import torch

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    return torch, *(
        torch.from_numpy(x.view(f"i{x.itemsize}")).view(getattr(torch, x.dtype.name))
        for x in case.data()
    )


def _from_torch(result: Any) -> Array:
    return np.asarray(result.double())


def _torch(case: Case, threads: int) -> Prepared:
    torch, a, b, bias = _in_torch(case, threads)
    gelu, weight = torch.nn.functional.gelu, b.mT.contiguous()
    if case.is_integer and case.is_layer:
        return lambda: gelu(bias.add(torch._int_mm(a, weight.T), alpha=INTEGER_SCALE)), _from_torch
    if case.is_integer:
        return lambda: torch._int_mm(a, b), _from_torch
    if case.is_layer:
        return lambda: gelu(torch.nn.functional.linear(a, weight, bias)), _from_torch
    return partial(torch.matmul, a, b), _from_torch


def _onednn(case: Case, threads: int) -> Prepared:
    """Through PyTorch, as `torch.compile` calls it for frozen weights."""
    if not case.is_layer:
        raise NotImplementedError
    torch, a, b, bias = _in_torch(case, threads)
    if case.is_integer:
        weight = torch.ops.onednn.qlinear_prepack(b.T.contiguous(), list(a.shape))
        scales, zeros = torch.ones(case.n), torch.zeros(case.n, dtype=torch.int64)
        given = a, INTEGER_SCALE, 0, weight, scales, zeros, bias, 1.0, 0, torch.float32
        return partial(torch.ops.onednn.qlinear_pointwise, *given, "gelu", [], "none"), _from_torch
    weight = torch.ops.mkldnn._reorder_linear_weight(b.T.contiguous(), case.m)
    linear = torch.ops.mkldnn._linear_pointwise.default
    return partial(linear, a, weight, bias, "gelu", [], "none"), _from_torch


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
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    onnxruntime.disable_telemetry_events()
    a, b, bias = _stored(case)
    given = {"a": a} if case.is_layer else {"a": a, "b": b}
    constants = (
        {"b": b, "bias": bias, "scale": np.array(INTEGER_SCALE, "f")} if case.is_layer else {}
    )
    nodes: list[Any] = []

    def node(operation: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(operation, inputs, [f"t{len(nodes)}"], **attributes))
        return f"t{len(nodes) - 1}"

    def described(name: str, x: Array) -> Any:
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape
        )

    swap = [*range(a.ndim - 2), a.ndim - 1, a.ndim - 2]
    operands = [node("Transpose", x, perm=swap) if x in case.transposed else x for x in "ab"]
    last = node("MatMulInteger" if case.is_integer else "MatMul", *operands)
    if case.is_layer:
        if case.is_integer:
            last = node("Mul", node("Cast", last, to=TensorProto.FLOAT), "scale")
        last = node("Gelu", node("Add", last, "bias"))
    result = np.empty((*a.shape[:-2], case.m, case.n), DTYPES[case.result_dtype].to_numpy())
    graph = helper.make_graph(
        nodes,
        "case",
        [described(*item) for item in given.items()],
        [described(last, result)],
        [numpy_helper.from_array(x, name) for name, x in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    binding = session.io_binding()
    for name, x in given.items():
        binding.bind_cpu_input(name, x)
    binding.bind_ortvalue_output(last, onnxruntime.OrtValue.ortvalue_from_numpy(result))
    return partial(session.run_with_iobinding, binding), lambda _, _kept=given: result


def _openvino(case: Case, threads: int) -> Prepared:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # or importing reports home
    import openvino
    from openvino import opset13 as op

    def tensor(x: Array) -> Any:
        if x.dtype.name == "bfloat16":
            return openvino.Tensor(x.view(np.uint16), x.shape, openvino.Type.bf16)
        return openvino.Tensor(x, shared_memory=True)

    a, b, bias = arrays = _stored(case)
    given = [tensor(x) for x in ((a,) if case.is_layer else (a, b))]
    parameters = [op.parameter(x.shape, x.element_type) for x in given]
    operands = [*parameters, op.constant(tensor(b))][:2]
    if case.is_integer:
        operands = [op.convert(x, np.float32) for x in operands]
    last = op.matmul(*operands, "a" in case.transposed, "b" in case.transposed)
    if case.is_layer:
        if case.is_integer:
            last = op.multiply(last, np.float32(INTEGER_SCALE))
        last = op.gelu(op.add(last, op.constant(tensor(bias))), "erf")
    elif case.is_integer:
        last = op.convert(last, np.int32)
    settings = {"INFERENCE_NUM_THREADS": threads, "EXECUTION_MODE_HINT": "ACCURACY"}
    model = openvino.Core().compile_model(openvino.Model([last], parameters), "CPU", settings)
    request = model.create_infer_request()
    request.set_input_tensors(given)

    def seen(_: Any, _kept: Any = arrays) -> Array:
        return np.asarray(request.get_output_tensor().data).view(
            DTYPES[case.result_dtype].to_numpy()
        )

    return partial(request.infer, share_outputs=True), seen


# By name: the module that must be installed, and the set-up.
CONTENDERS: dict[str, tuple[str, Callable[[Case, int], Prepared]]] = {
    "tilemul": ("tilemul", _tilemul),
    "numpy": ("scipy", _numpy),
    "torch": ("torch", _torch),
    "onednn": ("torch", _onednn),
    "jax": ("jax", _jax),
    "onnxruntime": ("onnxruntime", _onnxruntime),
    "openvino": ("openvino", _openvino),
}
