"""Contenders on layers with quantised weights and, where they can, int8 activations.

int8 has a scale for each column (ggml: for each 32 along K; tilemul: 128), and int4 for each 32.
Each call runs `case.copies` layers in turn, in one graph where the library has graphs.
"""

import ctypes
from pathlib import Path
from typing import Any

import numpy as np

from ..ops.matmul import matmul
from ..weights.pack import pack
from .cases import Array, Case
from .libraries import OnnxGraph, from_torch, import_openvino, in_torch, openvino_request
from .race import Prepared

_GROUP = 32
_SILENT = ctypes.CFUNCTYPE(None)(lambda: None)


def _codes(case: Case, b: Array) -> tuple[Array, Array]:
    """Signed codes (N, groups, group) and their scales, as the peers' own tools would choose."""
    x = np.ascontiguousarray(b.T).reshape(case.n, -1, _GROUP if case.format == "int4" else case.k)
    farthest = np.take_along_axis(x, abs(x).argmax(2, keepdims=True), 2)
    scales = farthest / -8 if case.format == "int4" else abs(farthest) / 127
    return np.rint(x / scales).clip(max=7 if case.format == "int4" else 127).astype("i1"), scales


def _nibbles(codes: Array) -> Array:
    unsigned = (codes + 8).view("u1")
    return np.asarray(unsigned[..., 0::2] | unsigned[..., 1::2] << 4)


def _distinct(case: Case, codes: Array) -> list[Array]:
    """Copies that no library can merge. The last is the true one, whose result is checked."""
    return [np.roll(codes, shift, 0) for shift in reversed(range(case.copies))]


def tilemul(case: Case, threads: int) -> Prepared:
    a, b, bias = case.data()
    copies = [pack(b, case.format) for _ in range(case.copies)]
    return lambda: [matmul(a, w, bias=bias, precision="int8") for w in copies][-1], np.asarray


def torch(case: Case, threads: int) -> Prepared:
    torch, a, b, bias = in_torch(case, threads)
    codes, scales = map(torch.from_numpy, _codes(case, b.numpy()))
    if case.format == "int8":
        zeros, ops = torch.zeros(case.n, dtype=torch.int64), torch.ops.quantized
        weight = torch.quantize_per_channel(b.T.contiguous(), scales.ravel(), zeros, 0, torch.qint8)
        copies = [ops.linear_prepack(weight, bias) for _ in range(case.copies)]
        return lambda: [ops.linear_dynamic(a, w, True) for w in copies][-1], from_torch
    # Its only int4 kernel keeps the activations as floats.
    weight = torch._convert_weight_to_int4pack_for_cpu(codes.reshape(case.n, -1).int() + 8, 1)
    fields = torch.cat([scales, torch.zeros_like(scales)], 2).transpose(0, 1).contiguous()
    copies = [(weight.clone(), _GROUP, fields.clone()) for _ in range(case.copies)]
    return lambda: [torch._weight_int4pack_mm_for_cpu(a, *w) + bias for w in copies][-1], from_torch


def onnxruntime(case: Case, threads: int) -> Prepared:
    (a, b, bias), graph = case.data(), OnnxGraph()
    (codes, scales), results = _codes(case, b), []
    for copy in _distinct(case, codes):
        scaling, adding = graph.constant(scales.ravel()), graph.constant(bias)
        if case.format == "int8":
            given: tuple[str, ...] = "a", graph.constant(copy[:, 0].T), scaling, "", adding
            results.append(graph.node("DynamicQuantizeMatMul", *given, domain="com.microsoft"))
        else:
            given = "a", graph.constant(_nibbles(copy)), scaling, "", "", adding
            sizes = {"K": case.k, "N": case.n, "bits": 4, "block_size": _GROUP, "accuracy_level": 4}
            results.append(graph.node("MatMulNBits", *given, domain="com.microsoft", **sizes))
    return graph.prepared({"a": a}, results, case, threads)


def openvino(case: Case, threads: int) -> Prepared:
    library, op = import_openvino()
    a, b, bias = case.data()
    (codes, scales), x, results = _codes(case, b), op.parameter(a.shape, np.float32), []
    for copy in _distinct(case, codes):
        if case.format == "int8":
            stored, middle, factors = op.constant(copy[:, 0].view("u1") ^ 128), 128, scales[:, 0]
        else:
            tensor = library.Tensor(library.Type.u4, list(copy.shape))
            tensor.data[:] = _nibbles(copy).ravel()
            stored, middle, factors = op.constant(tensor), 8, scales
        zero = op.convert(op.constant(middle, stored.get_element_type()), np.float32)
        weight = op.multiply(op.subtract(op.convert(stored, np.float32), zero), factors)
        if case.format == "int4":
            weight = op.reshape(weight, [case.n, case.k], False)
        results.append(op.add(op.matmul(x, weight, False, True), bias))
    settings = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": _GROUP}
    return openvino_request(results, [x], [a], case, {"INFERENCE_NUM_THREADS": threads, **settings})


def ggml(case: Case, threads: int) -> Prepared:
    import ggml as g
    import gguf

    a, b, bias = case.data()
    kind = (
        gguf.GGMLQuantizationType.Q4_0 if case.format == "int4" else gguf.GGMLQuantizationType.Q8_0
    )
    blocks = gguf.quantize(np.ascontiguousarray(b.T), kind)
    g.ggml_log_set(ctypes.cast(_SILENT, g.ggml_log_callback), None)
    backend = g.ggml_backend_cpu_init()
    g.ggml_backend_cpu_set_n_threads(backend, threads)
    weights, rest = (g.ggml_init(g.ggml_init_params(16 << 20, None, True)) for _ in range(2))
    copies = [g.ggml_new_tensor_2d(weights, int(kind), case.k, case.n) for _ in range(case.copies)]
    x = g.ggml_new_tensor_2d(rest, g.GGML_TYPE_F32, case.k, case.m)
    adding, graph = g.ggml_new_tensor_1d(rest, g.GGML_TYPE_F32, case.n), g.ggml_new_graph(rest)
    for weight in copies:
        result = g.ggml_add_inplace(rest, g.ggml_mul_mat(rest, weight, x), adding)
        g.ggml_build_forward_expand(graph, result)

    if case.format == "int4":  # on x86 only Q4_0 is repacked; the function has its C++ name
        library = ctypes.CDLL(str(next(Path(g.__file__).parent.glob("lib/*ggml-cpu.*"))))
        repacking = library._Z35ggml_backend_cpu_repack_buffer_typev
        repacking.restype = ctypes.c_void_p
        g.ggml_backend_alloc_ctx_tensors_from_buft(weights, repacking())
    else:
        g.ggml_backend_alloc_ctx_tensors(weights, backend)
    g.ggml_backend_alloc_ctx_tensors(rest, backend)
    for tensor, data in ((x, a), (adding, bias), *((weight, blocks) for weight in copies)):
        g.ggml_backend_tensor_set(tensor, data.ctypes.data, 0, data.nbytes)

    def seen(_: Any) -> Array:
        out = np.empty((case.m, case.n), np.float32)
        g.ggml_backend_tensor_get(result, out.ctypes.data, 0, out.nbytes)
        return out

    return lambda: g.ggml_backend_graph_compute(backend, graph), seen


QUANTISED = {set_up.__name__: set_up for set_up in (tilemul, torch, onnxruntime, openvino, ggml)}
