"""The engines that run an ONNX file, and a race on the user's own."""

import math
import zipfile
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .cases import Array
from .libraries import import_openvino, onnxruntime_session
from .race import Contenders, Prepared

_USUAL_SIZE = 128


class File(NamedTuple):
    path: Path
    feed: dict[str, Array]
    expected: list[Any] | None  # unless the reference cannot run it
    group: str = "yours"
    dtype: str = "onnx"
    operations: int = 0
    copies: int = 1
    tolerance: float = math.inf  # each error is shown, for the user to judge

    @classmethod
    def of(cls, path: Path, sizes: dict[str, int], feed: Path | None) -> "File":
        session = tilemul_session(path, 0)
        inputs, rng = session.get_inputs(), np.random.default_rng(0)
        if unknown := sizes.keys() - {size for x in inputs for size in x.shape or ()}:
            raise ValueError(f"--sizes has {min(unknown)!r}, and no input has such an axis")
        given = _arrays_in(feed) if feed else {}
        given |= {x.name: _made_up(x, sizes, rng) for x in inputs if x.name not in given}
        session.run(None, given)  # a wrong feed is best reported from here
        return cls(path, given, _by_reference(path, given))

    def __str__(self) -> str:
        shapes = (f"{name} {'x'.join(map(str, x.shape))}" for name, x in self.feed.items())
        return f"{self.path.name}: {', '.join(shapes)}"

    def error(self, results: list[Any]) -> float:
        """Relative, in norm, of the worst output."""
        errors = []
        for found, expected in zip(results, self.expected or (), strict=bool(self.expected)):
            found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
            if found.shape != expected.shape:
                return math.inf
            is_alike = (found == expected) | (np.isnan(found) & np.isnan(expected))
            size = np.linalg.norm(expected[np.isfinite(expected)]) or 1
            errors.append(np.linalg.norm(found[~is_alike] - expected[~is_alike]) / size)
        return (
            float(np.nan_to_num(errors, nan=math.inf, posinf=math.inf).max())
            if errors
            else math.inf
        )


def _arrays_in(path: Path) -> dict[str, Array]:
    if path.exists() and not zipfile.is_zipfile(path):
        raise ValueError(f"--feed is {str(path)!r}, which numpy.savez did not write")
    with np.load(path) as arrays:
        return dict(arrays)


def _made_up(x: Any, sizes: dict[str, int], rng: np.random.Generator) -> Array:
    """Integers are most often tokens, their types, or a mask."""
    if x.shape is None or x.dtype is None or x.dtype.kind == "O":
        raise ValueError(f"the input {x.name!r} cannot be made up; give it with --feed")
    shape = [
        size if type(size) is int else sizes.get(size, _USUAL_SIZE if axis else 1)
        for axis, size in enumerate(x.shape)
    ]
    if x.dtype.kind not in "biu":
        return np.asarray(rng.standard_normal(shape), x.dtype)
    if x.name.endswith("input_ids"):
        return np.asarray(rng.integers(0, 1000, shape), x.dtype)
    return np.full(shape, "type" not in x.name, x.dtype)


def _by_reference(path: Path, feed: dict[str, Array]) -> list[Any] | None:
    from ..onnx.fallback import Fallback
    from ..onnx.reading import read

    model = read(path)
    values = model.constants | feed
    try:
        for fallback in (Fallback(op, model.opsets) for op in model.operators):
            results = fallback([values[name] for name in fallback.reads])
            values.update(zip(fallback.outputs, results, strict=True))
    except (NotImplementedError, ValueError):
        return None
    return [values[x.name] for x in model.outputs]


def tilemul_session(path: Path, threads: int, **options: Any) -> Any:
    from ..onnx import InferenceSession, SessionOptions

    return InferenceSession(path, SessionOptions(threads), **options)


def _in_session(open_session: Any, case: File, threads: int, **options: Any) -> Prepared:
    return partial(open_session(case.path, threads, **options).run, None, case.feed), list


def _openvino(case: File, threads: int, **settings: str) -> Prepared:
    core = import_openvino()[0].Core()
    settings["INFERENCE_NUM_THREADS"] = str(threads)
    request = core.compile_model(case.path, "CPU", settings).create_infer_request()
    return partial(request.infer, case.feed, share_inputs=True), lambda x: list(x.to_tuple())


CONTENDERS: Contenders = {
    "tilemul": partial(_in_session, tilemul_session),
    "tilemul-int8": partial(_in_session, tilemul_session, weights="int8", precision="int8"),
    "onnxruntime": partial(_in_session, onnxruntime_session),
    "openvino": _openvino,  # which chooses bfloat16, where the CPU has that
    "openvino-float32": partial(_openvino, INFERENCE_PRECISION_HINT="f32"),
}
