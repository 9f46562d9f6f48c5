"""The standard's own tests of each operator, from the installed package."""

import warnings
from collections import defaultdict

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner
from onnx_models import peer

from tilemul.onnx import backend


def arrays(values):
    return [
        numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x
        for x in (np.asarray(x) if isinstance(x, np.generic) else x for x in values)
    ]


def outcome(case, run):
    inputs, expected = map(arrays, case.data_sets[0])
    try:
        found = run(dict(zip((x.name for x in case.model.graph.input), inputs, strict=True)))
    except Exception:
        return "refused"
    try:
        Runner.assert_similar_outputs(expected, found, case.rtol, case.atol)
    except (AssertionError, TypeError):
        return "wrong"
    return "right"


def ours(case):
    def run(feed):
        prepared.append(backend.prepare(case.model))
        return prepared[0].run(feed)

    prepared = []
    found = outcome(case, run)
    return "native" if found == "right" and not prepared[0].session.summary().fallbacks else found


def onnx_runtime_passes(case):
    source = case.model.SerializeToString()
    return outcome(case, lambda feed: peer(source).run(None, feed)) == "right"


def test_whatever_onnx_runtime_passes_is_right_or_seldom_refused():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # making the cases overflows on purpose
        cases = load_model_tests(kind="node")
        found = defaultdict(list)
        for case in filter(onnx_runtime_passes, cases):
            found[ours(case)].append(case.name)
    print({name: len(each) for name, each in found.items()})
    total = sum(map(len, found.values()))
    assert total > 1500
    assert not found["wrong"]
    assert len(found["refused"]) <= 0.03 * total, found["refused"]
    assert len(found["native"]) >= 0.65 * total


def test_the_rest_of_the_back_ends_interface():
    x = np.float32([[1, -2]])
    assert backend.run_node(helper.make_node("Relu", ["x"], ["y"]), [x]).y.tolist() == [[1, 0]]
    assert backend.supports_device("CPU")
    assert not backend.supports_device("CUDA:0")
    with pytest.raises(ValueError, match="CUDA"):
        backend.prepare(b"", "CUDA")
