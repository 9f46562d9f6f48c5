"""The microkernel for a result with too few columns to fill a vector."""

from typing import NamedTuple

from ...core.dtypes import DType
from ...jit.convert import convert, element_of
from ...jit.ir import Module, Value, Variable
from ..target.caches import CACHE_LINE
from ..target.instructions import settled, zero_acc
from ..target.isa import Instruction, Isa
from ..target.vectors import add_lanes, load
from .microkernel import Band, apart, update


class DotMicrokernel(NamedTuple):
    """Each step multiplies vectors along K; their lanes are added up at the end."""

    instruction: Instruction
    rows: int
    columns: int
    chains: int  # independent accumulators for each element, to hide the latency
    a: DType
    b: DType
    acc: DType
    prefetch: bool  # whether to fetch later lines of b
    clamped: bool = False  # as for a `Microkernel`

    def generate(self, module: Module, isa: Isa) -> None:
        _generate(module, isa, self)


def _generate(module: Module, isa: Isa, spec: DotMicrokernel) -> None:
    band = Band(module, isa, spec.acc, clamped=spec.clamped)
    function, instruction = band.function, spec.instruction
    lanes, span = isa.lanes(instruction.acc), isa.lanes(instruction.operand)
    zero = zero_acc(isa, instruction, function)

    with band.tiles(spec.rows, spec.columns) as (a_rows, b, acc, _):
        b_lines = apart(b, band.b_vector, spec.columns)
        chains = [[[Variable(zero) for _ in b_lines] for _ in a_rows] for _ in range(spec.chains)]

        def advance(chain: int, k: Value, count: Value | None = None) -> None:
            def read(line: Value, dtype: DType) -> Value:
                stored = load(isa, line + k * dtype.size, element_of(dtype).vector(span), count)
                return convert(isa, stored, dtype, instruction.operand)

            update(
                instruction,
                chains[chain],
                lambda row: read(a_rows[row], spec.a),
                lambda i: read(b_lines[i], spec.b),
            )

        unroll, next_tile = max(2, spec.chains), band.strides.ahead_pass
        unrolled, whole = band.k & -(unroll * span), band.k & -span
        with function.loop(0, unrolled, unroll * span) as k:
            for line in b_lines if spec.prefetch else ():
                for offset in range(0, unroll * span * spec.b.size, CACHE_LINE):
                    (line + (k * spec.b.size + next_tile + offset)).prefetch(level=2)
            for i in range(unroll):
                advance(i % spec.chains, k + i * span)
        with function.loop(unrolled, whole, span) as k:
            advance(0, k)
        with function.when(whole < band.k):
            advance(0, whole, band.k - whole)

        pieces: list[tuple[int, int, Value, Value | None]] = []
        for row in range(spec.rows):
            first, *others = (
                [settled(instruction, x.value) for x in chain[row]] for chain in chains
            )
            vectors = [sum(rest, one) for one, *rest in zip(first, *others, strict=True)]
            for i in range(0, spec.columns, lanes):
                pieces.append((row, i, add_lanes(vectors[i : i + lanes]), None))
        band.keep(acc, pieces, band.continued)
