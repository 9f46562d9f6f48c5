import math
import os
import tempfile

import pytest
from hypothesis import HealthCheck, settings
from isas import runnable

import tilemul as tm
from tilemul.cpu import host
from tilemul.cpu.target import isa as isas
from tilemul.dispatch import call
from tilemul.dispatch.call import forget_plans

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--isas", type=lambda text: text.split(","), help="instruction sets, or all")


def pytest_configure(config):
    """One fresh kernel cache for the whole run, which pytest-xdist's workers inherit."""
    config.addinivalue_line("markers", "isas(*names): further instruction sets for one test")
    if "TILEMUL_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="tilemul-tests-")
        os.environ["TILEMUL_CACHE_DIR"] = folder.name
        config.add_cleanup(folder.cleanup)


def pytest_generate_tests(metafunc):
    """A set that only adds instructions for bytes or bfloat16 runs the modules that reach them."""
    if "isa" in metafunc.fixturenames:
        names = metafunc.config.getoption("isas")
        if not names:
            names = ["generic", "avx2", "avx512_vnni"]
            names += getattr(metafunc.module, "MORE_ISAS", [])
            names += [x for mark in metafunc.definition.iter_markers("isas") for x in mark.args]
        chosen = [isa for isa in isas.ISAS if isa.name in names or names == ["all"]]
        ids = [isa.name for isa in chosen]
        metafunc.parametrize("isa", chosen, indirect=True, ids=ids, scope="module")


@pytest.fixture(scope="module")
def isa(request):
    """Runs a module's tests once for each instruction set."""
    chosen = runnable(request.param)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(host, "isa", lambda: chosen)
        forget_plans()
        yield chosen
    forget_plans()


@pytest.fixture(autouse=True)
def _two_threads_and_exact_plans(monkeypatch):
    """Most tests call each shape once, and should reach the kernels that a repeated call has."""
    tm.set_num_threads(2)
    monkeypatch.setattr(call, "FEW_PLANS", math.inf)
