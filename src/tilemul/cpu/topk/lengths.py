"""The lengths of a corpus's vectors, which a search finds while its product has them in the cache.

They go to the epilogue's first input, where a negative number is one that is still to be found.
Threads that find the same one store the same bits.
"""

from typing import NamedTuple

from ...core.dtypes import DType
from ...jit.convert import element_of
from ...jit.ir import POINTER, Value, Variable
from ..epilogue import Epilogue
from ..runtime.records import Record
from ..target.caches import CACHE_LINE
from ..target.isa import Isa
from ..target.vectors import Access, add_lanes, load, read, spans, store

_TOGETHER = 8  # sums


class Corpus(NamedTuple):
    vectors: int
    depth: int
    line: int  # bytes from one vector to the next
    step: int
    ahead: int  # bytes to what is fetched meanwhile, so that memory stays busy


class Lengths(NamedTuple):
    is_inverse: bool  # 1 / |x|, and 0 for no length; otherwise |x|^2
    is_along_k: bool  # whether `access` runs along each vector, and not across them
    access: Access

    def find(self, epilogue: Epilogue, corpus: Record, down: bool, count: Value) -> None:
        """Of so many vectors, from the epilogue's first on."""
        function, isa, lengths = epilogue.function, epilogue.isa, epilogue.inputs[0]
        start = (epilogue.bases + 8 * (not down)).load(POINTER)
        start += epilogue.first[not down] * corpus.line
        dtype = lengths.access.dtype
        lanes = min(isa.lanes(dtype), _TOGETHER) if self.is_along_k else isa.lanes(dtype)
        if not self.is_along_k and self.access.columns == "unit":
            lanes *= _TOGETHER  # so that each row of the corpus gives whole cache lines
        add_up = self._along if self.is_along_k else self._across
        with function.loop(0, count, lanes) as at:
            place, left = lengths.start + at * dtype.size, count - at
            with function.when((load(isa, place, lengths.element.vector(lanes), left) < 0).any()):
                if not self.is_along_k:  # then those past a narrow band cost nothing more
                    left = corpus.vectors - (epilogue.first[not down] + at)
                found = add_up(isa, dtype, corpus, start + at * corpus.line, lanes, left)
                if self.is_inverse:
                    found = found.equals(0).select(0, 1 / found.intrinsic("sqrt"))
                store(isa, place, found, left)

    def _along(
        self, isa: Isa, dtype: DType, corpus: Record, start: Value, lanes: int, count: Value
    ) -> Value:
        lines = [start + (count - 1).at_most(i) * corpus.line for i in range(lanes)]
        span, step = isa.lanes(dtype), corpus.step
        sums = [_zeros(start, dtype, span) for _ in lines]
        for k, left in spans(corpus.depth, span):
            for line, total in zip(lines, sums, strict=True):
                (line + (k * step + corpus.ahead)).prefetch(level=2)
                x = read(isa, self.access, line + k * step, step, span, left, dtype)
                total.value = x.times_plus(x, total.value)
        return add_lanes([total.value for total in sums])

    def _across(
        self, isa: Isa, dtype: DType, corpus: Record, start: Value, lanes: int, count: Value
    ) -> Value:
        total = _zeros(start, dtype, lanes)
        with start.function.loop(0, corpus.depth) as k:
            row, size = start + k * corpus.step, lanes * self.access.dtype.size
            for offset in range(size, 2 * size, CACHE_LINE):
                (row + offset).prefetch(level=2)
            x = read(isa, self.access, row, corpus.line, lanes, count, dtype)
            total.value = x.times_plus(x, total.value)
        return total.value


def _zeros(beside: Value, dtype: DType, lanes: int) -> Variable:
    return Variable(beside.function.constant(0, element_of(dtype).vector(lanes)))
