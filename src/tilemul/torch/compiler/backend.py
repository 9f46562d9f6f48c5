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
        native, fallbacks, written = _captured(graph, inputs)
    except Exception:  # running it as it is gives the right result, or PyTorch's own error
        _log.debug("a graph is left to PyTorch", exc_info=True)
        report.update(_operators(graph))
        return graph.forward
    report.update(fallbacks)

    # Dynamo does not look at every parameter on each call, and one may have been thawed.
    frozen = [i for i, x in enumerate(inputs) if torch.is_tensor(x) and not x.requires_grad]
    frozen *= torch.is_grad_enabled()

    plain = [i for i, x in enumerate(inputs) if type(x) in (torch.Tensor, torch.nn.Parameter)]

    def is_aliased(arguments: Any) -> bool:
        """A write to one input would have to show in another. NumPy's slices overlap without
        sharing a storage."""
        storages = ((arguments[i].untyped_storage(), i in written) for i in plain)
        end = written_end = 0
        for start, size, is_written in sorted((x.data_ptr(), x.nbytes(), y) for x, y in storages):
            if start < (end if is_written else written_end):
                return True
            end = max(end, start + size)
            written_end = start + size if is_written else written_end
        return False

    def run(*arguments: Any) -> Any:
        if any(arguments[i].requires_grad for i in frozen) or (written and is_aliased(arguments)):
            return graph.forward(*arguments)
        if written:
            torch.autograd.graph.increment_version([arguments[i] for i in written])
        try:
            return native(*arguments)
        except Outdated:
            return graph.forward(*arguments)

    run.native = native  # type: ignore[attr-defined]  # for a caller that has made sure of all that
    return run


def _examples(nodes: Any) -> list[Any]:
    return [x.meta.get("example_value") for x in nodes if isinstance(x, torch.fx.Node)]


def modes() -> tuple[Any, ...]:
    return (
        torch.is_grad_enabled(),
        torch.get_autocast_dtype("cpu"),
        torch.is_autocast_enabled("cpu"),
    )


def _captured(graph: Any, inputs: list[Any]) -> tuple[Callable[..., Any], Counter[str], set[int]]:
    """The function, its fallbacks, and the inputs that it writes to."""
    *nodes, output = graph.graph.nodes
    for x in _examples(tree_leaves(output.args)):
        if getattr(x, "grad_fn", None):
            raise NotImplementedError("it has a gradient")
    examples = _examples(x for x in nodes if x.op == "placeholder")
    fake_mode = next((x.fake_mode for x in examples if hasattr(x, "fake_mode")), None)
    capture = Capture(fake_mode := fake_mode or detect_fake_mode())
    has_gradients, autocast = torch.is_grad_enabled(), torch.autocast("cpu", *modes()[1:])
    with torch.inference_mode(), autocast, fake_mode, enable_python_dispatcher():
        pairs = sorted(enumerate(examples), key=lambda pair: isinstance(pair[1], torch.Tensor))
        held = [capture.schedule.function.placeholder(f"x{i}") for i in range(len(inputs))]
        fakes = {i: capture.argument(example, inputs[i], held[i]) for i, example in pairs}
        capture.schedule.open_stage()
        torch.set_grad_enabled(has_gradients)  # for a graph that switches them off, and back
        before = modes()
        outputs = capture.run(graph.forward, [fakes[i] for i in range(len(inputs))])
        if modes() != before:
            raise NotImplementedError("it leaves a mode switched")
    native = capture.schedule.finish(outputs)
    if capture.fallbacks and (has_gradients or before[2]):  # both have had their effect already
        native = torch.no_grad()(torch.autocast("cpu", enabled=False)(native))
    written = {i for i, x in enumerate(held) if x in capture.written}
    if any(examples[i].requires_grad for i in written):
        raise NotImplementedError("it gives an input a gradient")
    return native, capture.fallbacks, written


def _operators(graph: Any) -> list[str]:
    calls = (x for x in graph.graph.nodes if x.op.startswith("call"))
    computing = (x for x in calls if isinstance(x.meta.get("example_value"), torch.Tensor))
    return [getattr(x.target, "__name__", str(x.target)) for x in computing]
