"""What the first-use checks of kernels share, and the lookup's own. See dispatch/proof.py."""

import numpy as np

from ..core import formats
from ..core.counting import ceil_div
from ..core.formats import Parts, Scheme
from . import discovery, lookup
from .memory import Memory
from .weights import Planes, laid_out, planes_for

proved: set[object] = set()


def prove_lookup(planes: Planes) -> None:
    """Raises RuntimeError if it is wrong on a few columns of the same height. They must agree in
    every bit."""
    held, index = planes.weights._replace(n=3, filter=()), planes.device.device_id
    if (index, held) in proved:
        return
    rng, columns = np.random.default_rng(0), np.array([2, 0, -2, 0])
    if held.scheme:
        parts = random_parts(held.scheme, held.group, held.k, held.n, rng)
        values = formats.values(held.scheme.format, held.group, parts)
        parts["codes"] = formats.squeeze(parts["codes"], held.bits)
    else:
        values = rng.integers(0, 100, (held.k, held.n)).astype(held.dtype.to_numpy())
        parts = {"values": values}
    small = planes_for(planes.device, held)
    rows = lookup.fetched(small, Memory.holding(index, laid_out(small, parts)), columns)
    if rows.tobytes() != values.T[columns].tobytes():
        raise refusal(index, f"the lookup of {held.format or held.dtype.name} columns")
    proved.add((index, held))


def refusal(index: int, what: object) -> RuntimeError:
    return RuntimeError(
        f"a CUDA kernel gave wrong results in its first check on {discovery.gpu(index).name}, "
        f"so it was not used: {what}"
    )


def random_parts(scheme: Scheme, group: int, k: int, n: int, rng: np.random.Generator) -> Parts:
    parts = {"codes": rng.integers(0, min(2**scheme.format.bits, 80), (k, n), np.uint8)}
    for name, dtype in scheme.fields:
        parts[name] = rng.integers(1, 3, (ceil_div(k, group), n)).astype(dtype.to_numpy())
    return parts
