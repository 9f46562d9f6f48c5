"""Bad input is named, and nothing is written."""

import numpy as np
import pytest

import tilemul as tm


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"a": 3.0}, ValueError, "^a is a scalar"),
        ({"b": np.ones((4, 2))}, ValueError, "K is 3 in a and 4 in b"),
        ({"a": np.ones((2, 2, 3)), "b": np.ones((3, 3, 2))}, ValueError, "do not broadcast"),
        ({"a": None}, TypeError, "^a: the type 'object'"),
        ({"b": "text"}, TypeError, "^b: the type"),
        ({"b": [[1, 2], [3]]}, TypeError, "^b cannot be read"),
        ({"a": np.ones((2, 3), object)}, TypeError, "^a: the type 'object'"),
        ({"a": np.ones((2, 3), "m8[s]")}, TypeError, "^a: the type"),
        ({"a": np.ma.ones((2, 3))}, TypeError, "^a is a masked array"),
        ({"a": [[np.ma.ones(3)] * 2]}, TypeError, "^a is a masked array"),
        ({"bias": np.ma.ones(2)}, TypeError, "^bias is a masked array"),
        ({"bias": np.ones(3)}, ValueError, "^bias has shape"),
        ({"scale": np.ones((5, 2, 2))}, ValueError, "^scale has shape"),
        ({"scale": 2**64}, ValueError, "^scale is an integer"),
        ({"residual": {}}, TypeError, "^residual: the type"),
        ({"activation": "swish"}, ValueError, "^activation is 'swish'"),
        ({"activation": np.tanh}, TypeError, "^activation must be a name"),
        ({"precision": "fast"}, ValueError, "^precision is 'fast'"),
        ({"out_dtype": "float99"}, TypeError, "^out_dtype: the type 'float99'"),
        ({"out_dtype": "float32"}, TypeError, "^out_dtype is float32, but out is float64"),
        ({"out": [[0, 0], [0, 0]]}, TypeError, "^out must be a writable tensor"),
        ({"out": tm.OutputStoreSpec.view(0, 1)}, TypeError, "^out must be a writable tensor"),
    ],
)
def test_bad_argument(changes, error, message):
    out = np.zeros((2, 2))
    with pytest.raises(error, match=message):
        tm.matmul(**{"a": np.ones((2, 3)), "b": np.ones((3, 2)), "out": out, **changes})
    assert not out.any()


@pytest.mark.parametrize(("n", "error"), [(0, ValueError), (5000, ValueError), (1.5, TypeError)])
def test_bad_thread_count(n, error):
    with pytest.raises(error, match=r"^n must be"):
        tm.set_num_threads(n)
    assert tm.get_num_threads() == 2
