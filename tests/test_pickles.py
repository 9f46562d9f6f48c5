"""What released versions pickled still opens, and new pickles name only stable constructors."""

import copy
import io
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch_models import NEAR, products

import tilemul as tm
from tilemul.torch import accelerate, summary

DATA = Path(__file__).parent / "data"
MODELS = ["sequential", "convolution", "tied", "residual", "gated", "inputs first"]


def old(name):
    """The model, an input `x`, and what 0.2.0 gave as `y`, `state` and `swapped`."""
    source = "transformers" if name in MODELS[4:] else "models"
    return torch.load(DATA / f"{source}-0.2.0.pt", weights_only=False)[name]


def test_old_packed_weights():
    stored = pickle.loads((DATA / "packed-0.2.0.pickle").read_bytes())
    assert len(stored) == 7
    for packed, format, values in stored.values():
        assert packed.format == format
        np.testing.assert_array_equal(packed.unpack(), values)
        if values.ndim == 2:
            np.testing.assert_allclose(tm.matmul(np.eye(40, dtype="f"), packed), values, atol=1e-6)


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_old_models(name):
    case = old(name)
    model, x = case["model"], case["x"]
    assert summary(model).swapped == case["swapped"]
    assert_close(dict(model.state_dict()), case["state"], atol=0, rtol=0)
    assert not any({"forward", "__setstate__", "how"} & set(vars(x)) for x in model.modules())
    for each in (model, copy.deepcopy(model)):
        assert_close(
            each(x), case["y"], **({"atol": 0.02, "rtol": 0} if name == MODELS[0] else NEAR)
        )
        assert products(each, x) == len(case["swapped"]) - (name == "tied")


@torch.no_grad()
def test_a_compiled_model_and_a_stack_from_0_3_0():
    stored = torch.load(DATA / "compiled-0.3.0.pt", weights_only=False)
    assert_close(stored["model"](stored["x"]), stored["y"], **NEAR)
    assert summary(stored["model"]).fallbacks == {}
    assert summary(stored["model"]).swapped == {"0": "int8", "1": "int4", "4": "float32"}
    np.testing.assert_array_equal(stored["stack"].unpack(), stored["values"])


def test_old_settings_and_ties():
    tied, model = old("tied")["model"], old("sequential")["model"]
    assert tied[0].weight is tied[1].weight
    assert (model[0].tilemul_precision, summary(model).left) == ("int8", {"4": "skipped"})


def test_an_old_model_opens_before_tilemul_is_imported():
    code = "import sys, torch; print(len(torch.load(sys.argv[1], weights_only=False)))"
    command = [sys.executable, "-c", code, DATA / "models-0.2.0.pt"]
    assert int(subprocess.check_output(command, cwd=DATA.parent / "support")) == 4


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_new_pickles_name_only_the_constructors(name):
    case, named = old(name), set()

    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(f"{module}.{name}")
            return super().find_class(module, name)

    model = accelerate(case["model"])
    twin = Noting(io.BytesIO(pickle.dumps(model))).load()
    assert torch.equal(twin(case["x"]), model(case["x"]))
    constructors = {f"tilemul.pickles.{x}" for x in ("packed", "module", "weight")}
    assert {x for x in named if "tilemul" in x} <= constructors


def test_the_constructor_of_a_packed():
    packed = tm.pack(np.arange(64, dtype="f").reshape(32, 2), "int4")
    np.testing.assert_array_equal(
        tm.pickles.packed(*packed.__reduce__()[1]).unpack(), packed.unpack()
    )


def test_a_model_goes_where_it_is_mapped():
    torch.save(accelerate(torch.nn.Linear(4, 4)), file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), "meta", weights_only=False).weight.is_meta
