"""tilemul as a back end of the onnx package, which the standard's own tests can run."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import defs, helper
from onnx.backend import base

from .session import InferenceSession


class BackendRep(base.BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self.session = session

    def run(self, inputs: Any, **_: Any) -> Any:
        """From a dict, a list in the graph's order, or one array."""
        if not isinstance(inputs, Mapping):
            names = [x.name for x in self.session.get_inputs()]
            inputs = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(inputs) != len(names):
                raise ValueError(f"the model takes the inputs {names}, and got {len(inputs)}")
            inputs = dict(zip(names, inputs, strict=True))
        results = base.namedtupledict("Outputs", [x.name for x in self.session.get_outputs()])
        return results(*self.session.run(None, inputs))


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: Any, device: str = "CPU", **_: Any) -> bool:
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: Any, device: str = "CPU", **options: Any) -> BackendRep:
        """`weights`, `precision` and `skip` are as for `InferenceSession`."""
        if not cls.supports_device(device):
            raise ValueError(f"device is {device!r}; ONNX models run on the CPU")
        source = model.SerializeToString() if hasattr(model, "graph") else model
        ours = {name: options[name] for name in ("weights", "precision", "skip") if name in options}
        return BackendRep(InferenceSession(source, **ours))

    @classmethod
    def run_node(
        cls, node: Any, inputs: Any, device: str = "CPU", outputs_info: Any = None, **options: Any
    ) -> Any:
        feed = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        ends = (
            [*map(helper.make_empty_tensor_value_info, filter(None, x))]
            for x in (feed, node.output)
        )
        opset = helper.make_opsetid(
            node.domain, options.get("opset_version", defs.onnx_opset_version())
        )
        model = helper.make_model(helper.make_graph([node], "node", *ends), opset_imports=[opset])
        return cls.prepare(model, device, **options).run(feed)


supports_device, is_compatible = Backend.supports_device, Backend.is_compatible
prepare, run_model, run_node = Backend.prepare, Backend.run_model, Backend.run_node
