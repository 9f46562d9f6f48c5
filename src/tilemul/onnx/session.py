"""`InferenceSession`: ONNX Runtime's interface, and the checks on what a call is fed."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from .. import system
from ..core.stores import as_integer
from ..cpu.runtime import pool
from ..dispatch.request import check_precision
from ..interop.tensors import as_numpy
from .constants import OPAQUE, type_of
from .fallback import plain
from .layers import pack_layers
from .model import NodeArg
from .reading import read
from .running import Runner


@dataclass
class SessionOptions:
    """Any other of ONNX Runtime's settings may be set on it, and has no effect."""

    intra_op_num_threads: int = 0  # the most; 0 leaves it to `tilemul.set_num_threads`


class InferenceSession:
    """An ONNX model, ready to run on the CPU.

    Args:
        path_or_bytes: The file.
        sess_options: A `SessionOptions`, or ONNX Runtime's. Only `intra_op_num_threads` is read.
        providers, provider_options: Have no effect.
        weights: A format, such as "int8", for the layers that the file has in floats; or a mapping
            from nodes' names to formats. "/encoder" stands for "/encoder/MatMul" and the like, and
            "" for every node.
        precision: As for `matmul`.
        skip: Names of nodes that `weights` and `precision` do not apply to.
    """

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        *,
        weights: Any = None,
        precision: str | None = None,
        skip: Iterable[str] = (),
    ) -> None:
        check_precision(precision)
        threads = (sess_options or SessionOptions()).intra_op_num_threads
        self._threads = max(as_integer(threads, "intra_op_num_threads"), 0) or pool.MAX_THREADS
        self._model = model = read(path_or_bytes)
        pack_layers(model, weights, precision, skip)
        system.release_free_memory()  # that held the file's own weights
        self._runner = Runner(model)
        self._inputs = {x.name for x in model.inputs}
        self._outputs = {x.name: i for i, x in enumerate(model.outputs)}

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """The named outputs, or with None all of them, as new arrays."""
        if not isinstance(input_feed, Mapping) or isinstance(output_names, str):
            raise TypeError("run takes a list of outputs' names or None, and then a dict of inputs")
        for name in output_names or ():
            if name not in self._outputs:
                raise ValueError(f"the model has no output {name!r}; it has {list(self._outputs)}")
        if input_feed.keys() != self._inputs:
            self._check_names(input_feed)
        feeds = [_checked(x, input_feed.get(x.name)) for x in self._model.inputs]
        results = self._runner.run(feeds, min(self._threads, pool.get_num_threads()))
        results = [copy.deepcopy(x) if type_of(x) == OPAQUE else x for x in results]
        return [results[self._outputs[name]] for name in output_names] if output_names else results

    def _check_names(self, feed: Mapping[str, Any]) -> None:
        inputs = self._model.inputs
        if unknown := [name for name in feed if name not in self._inputs]:
            raise ValueError(
                f"the model has no input {unknown[0]!r}; it has {[x.name for x in inputs]}"
            )
        if missing := [x.name for x in inputs if x.name not in feed and "optional" not in x.type]:
            raise ValueError(f"the feed lacks the input {missing[0]!r}")

    def get_inputs(self) -> list[NodeArg]:
        return copy.deepcopy(self._model.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return copy.deepcopy(self._model.outputs)

    def get_providers(self) -> list[str]:
        return ["CPUExecutionProvider"]

    def get_modelmeta(self) -> Any:
        header = self._model.header
        return SimpleNamespace(
            producer_name=header.producer_name,
            graph_name=header.graph.name,
            domain=header.domain,
            description=header.doc_string,
            graph_description=header.graph.doc_string,
            version=header.model_version,
            custom_metadata_map={x.key: x.value for x in header.metadata_props},
        )

    def summary(self) -> Any:
        """Which layers are packed, and which operators fall back. It prints as a table."""
        with system.NO_FORK:
            from .coverage import Summary  # Rich is slow to import

        return Summary(self._runner)


def _from_list(x: Any, name: str, dtype: Any) -> Any:
    """Numbers take the input's type, if they are of its kind and fit."""
    try:
        found = np.asarray(x)
        is_like = found.dtype.kind in {"f": "biuf", "i": "biu", "u": "biu"}.get(dtype.kind, "")
        return np.asarray(x, dtype) if is_like or not found.size else found
    except (ValueError, OverflowError) as error:
        raise ValueError(f"the input {name!r} cannot be read as {dtype}: {error}") from None


def _checked(wanted: NodeArg, x: Any) -> Any:
    name, _, shape, dtype = wanted
    if dtype is None:
        return plain(x) if isinstance(x, np.ndarray) else x
    if type(x) is not np.ndarray:
        x = as_numpy(x, name) if hasattr(x, "dtype") else _from_list(x, name, dtype)
    x = plain(x)
    if x.dtype != dtype and not (dtype.kind == "O" and x.dtype.kind in "US"):
        raise TypeError(f"the input {name!r} is {x.dtype}, and the model takes {dtype}")
    if shape is not None and (
        x.ndim != len(shape)
        or any(type(n) is int and n != m for n, m in zip(shape, x.shape, strict=True))
    ):
        raise ValueError(f"the input {name!r} has shape {x.shape}, and the model takes {shape}")
    return x
