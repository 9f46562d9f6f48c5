"""`torch.compile(..., backend="tilemul")`."""

import logging
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.utils._pytree import tree_leaves

from ..reports import reports
from .capture import Capture
from .stages import Outdated

_log = logging.getLogger("tilemul")


def backend(graph: Any, inputs: list[Any], report: Counter[str] | None = None, **_: Any) -> Any:
    """Gives a function that computes what Dynamo's graph does, and counts fallbacks in `report`."""
    if report is None:
        report = Counter()
        if parameters := [x for x in inputs if isinstance(x, torch.nn.Parameter)]:
            reports.setdefault(parameters[0], []).append(report)
    try:
        native, fallbacks = _captured(graph, inputs)
    except Exception:  # running it as it is gives the right result, or PyTorch's own error
        _log.debug("a graph is left to PyTorch", exc_info=True)
        report.update(_operators(graph))
        return graph.forward
    report.update(fallbacks)

    # Dynamo does not look at every parameter on each call, and one may have been thawed.
    frozen = [i for i, x in enumerate(inputs) if torch.is_tensor(x) and not x.requires_grad]
    frozen *= torch.is_grad_enabled()

    def run(*arguments: Any) -> Any:
        if any(arguments[i].requires_grad for i in frozen):
            return graph.forward(*arguments)
        try:
            return native(*arguments)
        except Outdated:
            return graph.forward(*arguments)

    return run


def _examples(nodes: Any) -> list[Any]:
    return [x.meta.get("example_value") for x in nodes if isinstance(x, torch.fx.Node)]


def _modes() -> tuple[Any, ...]:
    return (
        torch.is_grad_enabled(),
        torch.get_autocast_dtype("cpu"),
        torch.is_autocast_enabled("cpu"),
    )


def _captured(graph: Any, inputs: list[Any]) -> tuple[Callable[..., Any], Counter[str]]:
    *nodes, output = graph.graph.nodes
    for x in _examples(tree_leaves(output.args)):
        if getattr(x, "grad_fn", None):
            raise NotImplementedError("it has a gradient")
    examples = _examples(x for x in nodes if x.op == "placeholder")
    fake_mode = next((x.fake_mode for x in examples if hasattr(x, "fake_mode")), None)
    capture = Capture(fake_mode := fake_mode or detect_fake_mode())
    has_gradients, autocast = torch.is_grad_enabled(), torch.autocast("cpu", *_modes()[1:])
    with torch.inference_mode(), autocast, fake_mode, enable_python_dispatcher():
        pairs = sorted(enumerate(examples), key=lambda pair: isinstance(pair[1], torch.Tensor))
        held = [capture.schedule.function.placeholder(f"x{i}") for i in range(len(inputs))]
        fakes = {i: capture.argument(example, inputs[i], held[i]) for i, example in pairs}
        capture.schedule.open_stage()
        torch.set_grad_enabled(has_gradients)  # for a graph that switches them off, and back
        modes = _modes()
        outputs = capture.run(graph.forward, [fakes[i] for i in range(len(inputs))])
        if _modes() != modes:
            raise NotImplementedError("it leaves a mode switched")
    native = capture.schedule.finish(outputs)
    if capture.fallbacks and (has_gradients or modes[2]):  # both have had their effect already
        native = torch.no_grad()(torch.autocast("cpu", enabled=False)(native))
    return native, capture.fallbacks


def _operators(graph: Any) -> list[str]:
    calls = (x for x in graph.graph.nodes if x.op.startswith("call"))
    computing = (x for x in calls if isinstance(x.meta.get("example_value"), torch.Tensor))
    return [getattr(x.target, "__name__", str(x.target)) for x in computing]
