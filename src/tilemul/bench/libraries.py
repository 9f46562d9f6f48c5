"""Setting up each peer library. Set-up, compilation and prepacking are never timed."""

import sys
import warnings
from functools import partial
from typing import Any

import numpy as np

from ..core.dtypes import DTYPES
from .cases import Array
from .race import Prepared


def import_torch() -> Any:
    import torch

    warnings.simplefilter("ignore")  # its quantised layers are deprecated
    torch.set_grad_enabled(False)
    return torch


def to_torch(x: Array) -> Any:
    torch = sys.modules["torch"]
    if x.dtype.name == "bfloat16":
        return torch.from_numpy(x.view("i2")).view(torch.bfloat16)
    return torch.from_numpy(x)


def in_torch(case: Any, threads: int) -> tuple[Any, ...]:
    """The library, and the case's data in it."""
    torch = import_torch()
    torch.set_num_threads(threads)
    return torch, *map(to_torch, case.data())


def from_torch(result: Any) -> Array:
    return np.asarray(result.double())


class OnnxGraph:
    def __init__(self) -> None:
        import onnx

        self.onnx = onnx
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def node(self, operation: str, *inputs: str, **attributes: Any) -> str:
        name = f"node{len(self.nodes)}"
        self.nodes.append(self.onnx.helper.make_node(operation, inputs, [name], **attributes))
        return name

    def constant(self, value: Array) -> str:
        name = f"constant{len(self.constants)}"
        self.constants.append(self.onnx.numpy_helper.from_array(value, name))
        return name

    def prepared(
        self, given: dict[str, Array], outputs: list[str], case: Any, threads: int
    ) -> Prepared:
        """A session with its inputs and results bound beforehand."""
        import onnxruntime

        helper, dtype = self.onnx.helper, DTYPES[case.result_dtype].to_numpy()
        results = {name: np.empty(case.result_shape, dtype) for name in outputs}
        ends = [
            [
                helper.make_tensor_value_info(
                    name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape
                )
                for name, x in arrays.items()
            ]
            for arrays in (given, results)
        ]
        graph = helper.make_graph(self.nodes, "case", *ends, self.constants)
        sets = [helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(graph, opset_imports=sets, ir_version=9).SerializeToString()
        session = onnxruntime_session(model, threads)
        binding = session.io_binding()
        for name, x in given.items():
            binding.bind_cpu_input(name, x)
        for name, x in results.items():
            binding.bind_ortvalue_output(name, onnxruntime.OrtValue.ortvalue_from_numpy(x))
        return partial(session.run_with_iobinding, binding), lambda _: {**given, **results}[
            outputs[-1]
        ]


def onnxruntime_session(model: Any, threads: int) -> Any:
    """From a path or bytes."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def import_openvino() -> tuple[Any, Any]:
    """The library, and its operations."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # or importing reports home
    import openvino
    from openvino import opset13

    return openvino, opset13


def openvino_tensor(x: Array) -> Any:
    openvino, _ = import_openvino()
    if x.dtype.name == "bfloat16":
        return openvino.Tensor(x.view(np.uint16), x.shape, openvino.Type.bf16)
    return openvino.Tensor(x, shared_memory=True)


def openvino_request(
    results: list[Any], parameters: list[Any], given: list[Array], case: Any, settings: Any
) -> Prepared:
    """A request with its inputs set beforehand, which keeps its own results."""
    openvino, _ = import_openvino()
    model = openvino.Core().compile_model(openvino.Model(results, parameters), "CPU", settings)
    request = model.create_infer_request()
    request.set_input_tensors(dict(enumerate(map(openvino_tensor, given))))

    def seen(_: Any, _kept: Any = given) -> Array:
        last = request.get_output_tensor(len(results) - 1)
        return np.asarray(last.data).view(DTYPES[case.result_dtype].to_numpy())

    return partial(request.infer, share_outputs=True), seen
