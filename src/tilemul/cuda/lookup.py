"""Chosen columns of packed weights, decoded on their GPU, each as a row."""

from functools import lru_cache

import numpy as np

from ..core.dtypes import FLOAT32
from ..core.formats import Array
from ..core.layout import Layout
from ..interop.dlpack import ForeignOnGpu
from . import driver
from .codegen.lookup import generate_lookup
from .launching import Loaded, Queue
from .memory import Memory
from .weights import Planes


def rows_of(planes: Planes, count: int) -> Layout:
    """Quantised weights come as float32, and plain ones as they are held."""
    held = planes.weights
    return Layout.contiguous(FLOAT32 if held.scheme else held.dtype, (count, held.k))


@lru_cache(256)
def loaded(planes: Planes, count: int) -> Loaded:
    return Loaded(planes.device.device_id, generate_lookup(planes, count))


def launch(queue: Queue, planes: Planes, count: int, indices: int, weights: int, rows: int) -> None:
    """Takes addresses. The indices are contiguous int64."""
    if not count * planes.weights.k:
        return
    kernel = loaded(planes, count)

    def work(stream: int) -> None:
        kernel(stream, {0: indices, 1: weights, 2: rows})
        if type(weights) is Memory:
            weights.used_on(stream)

    queue.run(work)


def fetched(planes: Planes, weights: int, columns: Array) -> Array:
    """On the host."""
    index, layout = planes.device.device_id, rows_of(planes, len(columns))
    indices = Memory.holding(index, np.ascontiguousarray(columns, np.int64))
    rows = Memory.new(index, layout.nbytes)
    queue = Queue([ForeignOnGpu.at(index)])
    launch(queue, planes, len(columns), indices, weights, rows)
    stored = driver.download(index, rows, layout.nbytes)
    return stored.view(layout.dtype.to_numpy()).reshape(layout.shape)
