"""Small ONNX models, and comparing a session with ONNX Runtime's."""

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper, parser

import tilemul as tm
from tilemul.onnx import InferenceSession

onnxruntime.disable_telemetry_events()
onnxruntime.set_default_logger_severity(4)


def model(text, opset=21, **constants):
    """From ONNX's own syntax: a signature, a body, and then any functions."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "own": 1]>'
    proto = parser.parse_model(f"{header} graph {text}")
    for name, x in constants.items():
        is_tensor = isinstance(x, onnx.TensorProto)
        proto.graph.initializer.append(x if is_tensor else numpy_helper.from_array(np.asarray(x)))
        proto.graph.initializer[-1].name = name
    return proto


def session(text, opset=21, **constants):
    return InferenceSession(model(text, opset, **constants).SerializeToString())


def peer(source):
    """With no rewriting of its own, since that may round."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(source, options)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def codes(dtype, *shape, low=None, high=None):
    limits = np.iinfo(dtype)
    ends = limits.min if low is None else low, limits.max if high is None else high
    return np.random.default_rng(shape).integers(*ends, shape, dtype, endpoint=True)


def agreeing(source, feeds, tolerance=1e-5, **options):
    """A session that has given ONNX Runtime's answers, to that share of their largest."""
    source = source.SerializeToString() if isinstance(source, onnx.ModelProto) else source
    ours, theirs = InferenceSession(source, **options), peer(source)
    for feed in feeds:
        for found, expected in zip(ours.run(None, feed), theirs.run(None, feed), strict=True):
            assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
            allowed = tolerance * abs(expected.astype(float)).max(initial=0)
            np.testing.assert_allclose(found.astype(float), expected, rtol=0, atol=allowed)
    return ours


def steps(session, feed):
    with tm.profile() as found:
        session.run(None, feed)
    return list(found)
