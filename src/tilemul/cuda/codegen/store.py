"""What follows a tile's sums: its place in the work, the epilogue, and the store."""

from functools import partial

from ...core.axes import digits_of
from ...core.counting import ceil_div, round_up
from ...core.dtypes import DType
from ...core.layout import Layout
from ...core.problem import RESULT, Matrices, Problem
from ...jit.convert import convert, element_of
from ...jit.epilogue import apply_epilogue, key_of
from ...jit.ir import I32, I64, Type, Value
from ..schedule import Sizes
from .source import Kernel, Source

_GROUP = 8  # rows of tiles that run together, and so share b in the level-2 cache
_MOST_SCORES = 1 << 24
_FINISH_TILE = 16, 64


def place_tile(source: Source, problem: Problem, rows: int, columns: int) -> None:
    """From `tile`, defines `item`, the tile's `row` and `column`, their ranges `m` and `n` with the
    masks `m_in` and `n_in`."""
    sizes = Sizes.of(problem)
    along_rows = any(t.row == t.dtype.size for t in problem.tensors[::2])  # a, or the result
    m, n = source.size("M", sizes.m, hint=along_rows), source.size("N", sizes.n)
    first, width = "0", n
    if problem.selection:  # a block of columns at a time
        first, width = source.word("first", "first", True), source.size("block", block_of(problem))
    source(
        f"down, across = tl.cdiv({m}, {rows}), tl.cdiv({width}, {columns})",
        "item, tile = tile // (down * across), tile % (down * across)",
        f"top = tile // ({_GROUP} * across) * {_GROUP}",
        f"height, tile = tl.minimum(down - top, {_GROUP}), tile % ({_GROUP} * across)",
        f"row, column = (top + tile % height) * {rows}, {first} + tile // height * {columns}",
        f"m, n = row + tl.arange(0, {rows})[:, None], column + tl.arange(0, {columns})[None, :]",
        f"m_in, n_in = m < {m}, n < {n}",
    )
    source(f"channel = item * {n} + n" if problem.window else "channel = n")


def block_of(problem: Problem) -> int:
    """The columns whose scores `topk` holds at once."""
    most = max(1, _MOST_SCORES // (256 * problem.matrices * problem.m)) * 256
    return min(round_up(problem.n, 256), most)


def batch_offset(source: Source, name: str, problem: Problem, tensor: Matrices) -> str:
    if problem.window or not any(tensor.batch):
        return "0"
    digits = digits_of(zip(problem.batch, tensor.batch, strict=True))
    return source.offset(f"{name}_item", "item", digits, tensor.dtype.size)


def _addresses(source: Source, name: str, problem: Problem, slot: int) -> tuple[str, str]:
    """Of the result or an input, and their mask. Neither has an axis along which it broadcasts."""
    tensor = problem.tensors[slot]
    rows, columns = [(problem.m, tensor.row)], [(problem.n, tensor.column)]
    if problem.window:
        images, runs, lines = zip(problem.batch, tensor.batch, strict=True)
        rows, columns = [images, lines, *rows], [runs, *columns]
    terms = [
        source.pointer(name, element_of(tensor.dtype), slot),
        batch_offset(source, name, problem, tensor),
        "tl.zeros((1, 1), tl.int32)",
    ]
    masks = ["tl.full((1, 1), 1, tl.int1)"]
    for axis, index, digits in (("m", "m", rows), ("n", "channel", columns)):
        if slot == RESULT or any(stride for _, stride in digits):
            terms.append(
                source.offset(f"{name}_{axis}", index, digits_of(digits), tensor.dtype.size)
            )
            masks.append(f"{axis}_in")
    return " + ".join(terms), " & ".join(masks)


def store_tile(source: Source, problem: Problem, total: Value) -> None:
    def read(slot: int, dtype: DType) -> Value:
        tensor, name = problem.tensors[slot], f"input{slot - RESULT}"
        if tensor.by_value:
            bits = source.value(I64, f"{source.word(name, slot)} + tl.zeros((1, 1), tl.int64)")
            return bits.view(Type(tensor.dtype.kind.replace("b", "u"), 64)).to(element_of(dtype))
        addresses, mask = _addresses(source, name, problem, slot)
        stored = source.value(element_of(tensor.dtype), f"tl.load({addresses}, {mask}, 0)")
        return convert(source, stored, tensor.dtype, dtype)

    inputs = [partial(read, slot) for slot in range(RESULT + 1, len(problem.tensors))]
    result, outside = apply_epilogue(
        source, problem.expression, problem.types, total, inputs, [None] * len(inputs)
    )
    if outside is not None:
        with source.block(f"if tl.max(({outside} & m_in & n_in).to(tl.int32)) > 0"):
            source(f"tl.store({source.pointer('overflowed', I32, 'flag')}, 1)")
    if selection := problem.selection:
        key = element_of(problem.tensors[RESULT].dtype)
        result = key_of(result, problem.types.result, key, selection.largest)
        keys = source.pointer("keys", key, "work")
        place = f"{keys} + (item.to(tl.int64) * M + m) * block + (n - first)"
        source(f"tl.store({place}, {result}, m_in & n_in)")
    else:
        addresses, mask = _addresses(source, "out", problem, RESULT)
        source(f"tl.store({addresses}, {result}, {mask})")


def acc_addresses(source: Source, problem: Problem, dtype: DType, padding: int) -> tuple[str, str]:
    """In the workspace, which is [part][item][row][column]; and the stride between parts."""
    batch, m, _, n = Sizes.of(problem)
    m, n = round_up(m, padding), round_up(n, padding)
    start = source.pointer("work", element_of(dtype), "work")
    rows = source.size("work_rows", m, hint=False)
    place = f"{start} + (item.to(tl.int64) * {rows} + m) * {source.stride('work_row', n)} + n"
    return place, source.stride("work_part", batch * m * n)


def generate_epilogue(
    problem: Problem, aligned: bool, dtype: DType, splits: int, padding: int
) -> Kernel:
    """Adds the parts' sums in order, and stores them through the epilogue."""
    source, acc = Source(aligned), element_of(problem.types.acc)
    source("tile = tl.program_id(0).to(tl.int64)")
    place_tile(source, problem, *_FINISH_TILE)
    place, stride = acc_addresses(source, problem, dtype, padding)
    total = source.value(acc, f"tl.zeros({_FINISH_TILE}, tl.{problem.types.acc.name})")
    source(f"place = {place}")
    with source.block(f"for _ in range({source.size('parts', splits, hint=False)})"):
        source(f"{total} += tl.load(place, m_in & n_in, 0).to({total}.dtype)", f"place += {stride}")
    store_tile(source, problem, total)
    return source.kernel(Sizes.of(problem).tiles(*_FINISH_TILE), 4)


def generate_copy(target: Layout) -> Kernel:
    """From a contiguous tensor in slot 0 to one of that layout in slot 1."""
    source, size = Source(aligned=False), target.dtype.size
    element, count = Type("u", 8 * size), target.nbytes // size
    offset = source.offset(
        "to", "i", digits_of(zip(target.shape, target.strides, strict=True)), size
    )
    source(
        "i = tl.program_id(0).to(tl.int64) * 1024 + tl.arange(0, 1024)",
        f"there = i < {source.size('count', count, hint=False)}",
        f"values = tl.load({source.pointer('dense', element, 0)} + i, there)",
        f"tl.store({source.pointer('target', element, 1)} + {offset}, values, there)",
    )
    return source.kernel(ceil_div(count, 1024), 4)
