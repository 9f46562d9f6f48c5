"""`topk` on a block of keys: each segment gives its best, which are merged with the best so far.

Candidates are (key, index) pairs of int64: for each query the segments' best, and then the earlier
blocks' best. A pass over a segment finds the best that ranks after the last one found.
"""

from ...core.counting import ceil_div
from ...core.dtypes import INT64, DType
from ...core.problem import RESULT, Problem
from ...jit.convert import element_of
from ...jit.epilogue import score_of
from ...jit.ir import I64
from .source import Kernel, Source
from .store import block_of

_CHUNK = 1024
_LEAST, _MOST = (f"tl.full((), {limit}, tl.int64)" for limit in INT64.limits)


def segments_of(problem: Problem) -> tuple[int, int]:
    """How many a block has, and their length."""
    assert problem.selection
    length = max(2 * _CHUNK, 4 * problem.selection.k)
    return ceil_div(block_of(problem), length), length


def generate_select(problem: Problem, merges: bool, index_type: DType | None = None) -> Kernel:
    """A merge with an `index_type` is the last, and writes the results."""
    assert problem.selection
    source, key = Source(aligned=False), problem.tensors[RESULT].dtype
    segments, length = segments_of(problem)
    k, each = source.size("k", problem.selection.k, False), source.size("segments", segments, False)
    source(f"program, pairs = tl.program_id(0).to(tl.int64), ({each} + 1) * {k}.to(tl.int64)")
    if merges:
        source(f"given = {source.pointer('candidates', I64, 'candidates')} + program * pairs * 2")
        source(f"begin, end = 0, pairs - tl.where({source.word('first', 'first')} > 0, 0, {k})")
        found = "tl.load(given + 2 * at, at < end), tl.load(given + 2 * at + 1, at < end)"
    else:
        block, length_name = source.size("block", block_of(problem)), source.size("length", length)
        left = f"{source.size('N', problem.n, False)} - {source.word('first', 'first')}"
        source(f"query, segment = program // {each}, program % {each}")
        source(f"given = {source.pointer('keys', element_of(key), 'work')} + query * {block}")
        source(
            f"begin = segment * {length_name}",
            f"end = tl.minimum(begin + {length_name}, tl.minimum({block}, {left}))",
        )
        found = "tl.load(given + at, at < end).to(tl.int64), first + at"
    source(f"last_key, last_index = {_MOST}, tl.full((), -1, tl.int64)")
    with source.block(f"for place in range({k})"):
        source(f"best_key, best_index = {_LEAST}, {_MOST}")
        with source.block(f"for chunk in range(begin, end, {_CHUNK})"):
            source(
                f"at = chunk + tl.arange(0, {_CHUNK}).to(tl.int64)",
                f"key, index = {found}",
                "later = (key < last_key) | (key == last_key) & (index > last_index)",
                "later &= at < end",
                f"top = tl.max(tl.where(later, key, {_LEAST}))",
                f"where = tl.min(tl.where(later & (key == top), index, {_MOST}))",
                "better = (top > best_key) | (top == best_key) & (where < best_index)",
                "best_key = tl.where(better, top, best_key)",
                "best_index = tl.where(better, where, best_index)",
            )
        source("last_key, last_index = best_key, best_index")
        if index_type:
            keys = source.value(I64, "best_key + tl.zeros((1, 1), tl.int64)").to(element_of(key))
            score = score_of(keys, problem.types.result, problem.selection.largest)
            place = f"program * {k} + place"
            values = source.pointer("values", score.type, "values")
            indices = source.pointer("indices", element_of(index_type), "indices")
            source(f"tl.store({values} + {place} + tl.zeros((1, 1), tl.int32), {score})")
            source(f"tl.store({indices} + {place}, best_index)")
        else:
            target = source.pointer("target", I64, "next" if merges else "candidates")
            start = (
                f"program * pairs + {each} * {k}" if merges else f"query * pairs + segment * {k}"
            )
            source(
                f"pair = {target} + 2 * ({start} + place)",
                "tl.store(pair, best_key)",
                "tl.store(pair + 1, best_index)",
            )
    return source.kernel(problem.matrices * problem.m * (1 if merges else segments), 4)
