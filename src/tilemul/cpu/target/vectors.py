"""Loading and storing vectors: whole, in part or strided, and never past an operand's page."""

import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ...core.dtypes import DType
from ...core.problem import Matrices
from ...jit.convert import convert, element_of
from ...jit.ir import I32, I64, U8, Operand, Type, Value
from .caches import PAGE
from .isa import Isa


class Access(NamedTuple):
    """How a vector of a tensor is reached. `columns` is "value" for a number that is passed itself,
    or else says whether the stride between lanes is "unit", "zero" or "any"."""

    dtype: DType
    byte_swapped: bool
    columns: str
    repeats: bool = False  # whether every row is the same memory, as a bias's are

    @classmethod
    def of(cls, tensor: Matrices, n: int, repeats: bool = False) -> "Access":
        if tensor.by_value:
            columns = "value"
        elif tensor.column == tensor.dtype.size or n == 1:
            columns = "unit"
        else:
            columns = "any" if tensor.column else "zero"
        return cls(tensor.dtype, tensor.byte_swapped, columns, repeats)

    @classmethod
    def along_rows(cls, tensor: Matrices, n: int) -> "Access":
        """For sums. A stride of 0 is gathered like any other, so a short vector ends in zeros."""
        is_unit = tensor.column == tensor.dtype.size or n <= 1
        return cls(tensor.dtype, tensor.byte_swapped, "unit" if is_unit else "any")


def first_lanes(count: Value, lanes: int) -> Value:
    return count.function.lane_numbers(lanes) < count.at_most(lanes).to(I32)


def load(isa: Isa, address: Value, type: Type, count: Value | None = None) -> Value:
    """A vector, or its first `count` lanes (at least one) and zeros."""
    if count is None:
        return address.load(type)
    function, size = address.function, type.bits // 8
    mask, zeros = first_lanes(count, type.lanes), function.constant(0, type)
    if size >= isa.masked_from:
        return function.call(
            type, f"llvm.masked.load.{type.suffix}.p0", address, mask.for_parts(type), zeros
        )

    def copied() -> Value:
        copy = function.reserve(type)
        with function.loop(0, count.at_most(type.lanes) * size) as byte:
            (copy + byte).store((address + byte).load(U8))
        return copy.load(type)

    # Memory is mapped by the page, so reading on within one cannot fault.
    within_page = (address.to(I64) & (PAGE - 1)) <= PAGE - size * type.lanes
    return mask.select(function.choose(within_page, lambda: address.load(type), copied), zeros)


def store(isa: Isa, address: Value, vector: Value, count: Value | None = None) -> None:
    """A vector, or its first `count` lanes."""
    function, (_, bits, lanes) = address.function, vector.type
    if count is None:
        address.store(vector)
    elif isa.masked_stores:
        name = f"llvm.masked.store.{vector.type.suffix}.p0"
        function.call(None, name, vector, address, first_lanes(count, lanes).for_parts(vector.type))
    else:  # one store for each bit of the count
        count = count.at_most(lanes)
        with function.when(count.equals(lanes)):
            address.store(vector)
        while lanes > 1:
            lanes //= 2
            low, high = vector.shuffle(range(lanes)), vector.shuffle(range(lanes, 2 * lanes))
            wanted = (count & lanes).differs(0)
            with function.when(wanted):
                address.store(low)
            address, vector = address + (count & lanes) * (bits // 8), wanted.select(high, low)


def gather(address: Value, stride: Value, type: Type, count: Value | None = None) -> Value:
    """As `load`, with `stride` bytes between lanes."""
    return pick(lambda lane: address + stride * lane, type, count)


def pick(address: Callable[[Operand], Value], type: Type, count: Value | None = None) -> Value:
    """As `load`, from each lane's own address."""
    indices = [i if count is None else (count - 1).at_most(i) for i in range(type.lanes)]
    lanes = [address(i).load(type.vector(0)) for i in indices]
    vector = lanes[0].function.vector(lanes)
    return vector if count is None else first_lanes(count, type.lanes).select(vector, 0)


def scatter(address: Value, stride: Value, vector: Value, count: Value | None = None) -> None:
    # Lanes past the count land on the last element, and are then overwritten by its own.
    for i in reversed(range(vector.type.lanes)):
        (address + stride * (i if count is None else (count - 1).at_most(i))).store(vector.lane(i))


def in_order(vector: Value, byte_swapped: bool) -> Value:
    """Changes between the other byte order and this machine's, if `swapped`."""
    if not byte_swapped:
        return vector
    return vector.view(Type("u", vector.type.parts.bits)).intrinsic("bswap").view(vector.type)


def read(
    isa: Isa,
    access: Access,
    address: Value,
    stride: Value,
    lanes: int,
    count: Value | None,
    dtype: DType,
) -> Value:
    """A tensor's elements as a vector of that type. A stride of 0 fills every lane."""
    type = element_of(access.dtype).vector(lanes)
    if access.columns == "unit":
        stored = load(isa, address, type, count)
    elif access.columns == "zero":
        stored = address.load(type.vector(0)).splat(lanes)
    else:
        stored = gather(address, stride, type, count)
    return convert(isa, in_order(stored, access.byte_swapped), access.dtype, dtype)


def write(
    isa: Isa, access: Access, address: Value, stride: Value, vector: Value, count: Value | None
) -> None:
    """A vector that has the tensor's type already."""
    stored = in_order(vector, access.byte_swapped)
    if access.columns == "unit":
        store(isa, address, stored, count)
    else:
        scatter(address, stride, stored, count)


def joined(vectors: list[Value]) -> Value:
    """End to end, as one vector."""
    lanes = len(vectors) * vectors[0].type.lanes
    while len(vectors) > 1:
        pairs = zip(vectors[0::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [x.shuffle(range(2 * x.type.lanes), y) for x, y in pairs]
    return vectors[0].shuffle(range(lanes))


def interleave(vectors: list[Value]) -> Value:
    """Lane 0 of each vector, then lane 1 of each, and so on; their number is a power of two."""
    depth, (_, bits, lanes) = len(vectors), vectors[0].type
    whole = joined(vectors)

    def transposed(vector: Value, run: int) -> Value:
        """Transposes each `depth` runs of `run` lanes."""
        span = depth * run
        return vector.shuffle(
            i - i % span + i % depth * run + i % span // depth for i in range(vector.type.lanes)
        )

    if (depth, bits, lanes) != (4, 8, 16):
        return transposed(whole, lanes)
    # Bytes cannot cross 128-bit quarters in one instruction, so words cross first.
    return transposed(transposed(whole.view(I32), 4).pinned().view(Type("u", 8)), 4).to(whole.type)


def exchange(x: Value, y: Value, span: int) -> tuple[Value, Value]:
    """Swaps x's odd runs of `span` lanes with y's even ones: one stage of a transposition."""
    lanes = x.type.lanes
    low = (i + lanes - span if i & span else i for i in range(lanes))
    high = (i + lanes if i & span else i + span for i in range(lanes))
    return x.shuffle(low, y), x.shuffle(high, y)


def transpose(rows: list[Value]) -> list[Value]:
    """Transposes a square, with as few shuffles as can be across x86's 128-bit halves."""
    lanes = len(rows)
    near = min(lanes, 128 // rows[0].type.bits)
    zips = [
        [i - i % near + half + i % near // 2 + i % 2 * lanes for i in range(lanes)]
        for half in (0, near // 2)
    ]
    for _ in range(near.bit_length() - 1):
        pairs = [(rows[i], rows[i + near // 2]) for i in range(lanes) if i % near < near // 2]
        rows = [x.shuffle(picks, y) for x, y in pairs for picks in zips]
    for span in (near << stage for stage in range((lanes // near).bit_length() - 1)):
        for i in (i for i in range(lanes) if not i & span):
            rows[i], rows[i + span] = exchange(rows[i], rows[i + span], span)
    return rows


def add_lanes(vectors: list[Value]) -> Value:
    return fold_lanes(vectors, operator.add)


def fold_lanes(vectors: list[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """Lane i of the result is vector i's lanes combined, in one order however many there are."""
    count, lanes = len(vectors), vectors[0].type.lanes
    for stage in range(lanes.bit_length() - 1):
        pairs = zip(vectors[0::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [combine(*exchange(x, y, 1 << stage)) for x, y in pairs]
    return vectors[0].shuffle(range(count))


def spans(length: Value, lanes: int) -> Iterator[tuple[Value, Value | None]]:
    """Code to cover a length, written twice: gives each vector's start, and the last one's
    count."""
    function, whole = length.function, length & -lanes
    with function.loop(0, whole, lanes) as at:
        yield at, None
    with function.when(whole < length):
        yield whole, length - whole
