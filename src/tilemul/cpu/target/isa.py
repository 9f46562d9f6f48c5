"""The table of instruction sets and their multiply instructions. Every kernel follows from it."""

from functools import lru_cache
from typing import NamedTuple

from ... import system
from ...core.dtypes import BFLOAT16, FLOAT32, FLOAT64, INT8, INT16, INT32, INT64, DType


class Instruction(NamedTuple):
    """Adds to each lane of sums the products of `depth` neighbouring values along K."""

    mnemonic: str  # as assembly shows it; empty where LLVM chooses
    operand: DType
    acc: DType
    depth: int = 1
    intrinsic: str = ""  # empty for plain IR, which also models every intrinsic; {} takes the signs
    accumulates: bool = True  # if not, an add follows, which takes one more register
    rate: float = 2  # vectors of sums a cycle
    latency: int = 4  # cycles from one sum to the next
    signs: str = "mixed"  # of two byte operands: one of each, both the "same", or "any"
    height: int = 1  # rows of a that it takes at once
    in_halves: bool = False  # sums in a lane's two 16-bit halves, so only for small operands
    reduced_range: bool = False  # needs weights that have it
    registers: int = 1  # for a vector of sums; two for complex numbers, and for int64 in halves

    @property
    def has_tile_registers(self) -> bool:
        return self.height > 2


class Isa(NamedTuple):
    name: str
    features: tuple[str, ...]  # LLVM's names
    vector: int  # bytes
    registers: int
    instructions: tuple[Instruction, ...]  # the fastest first
    masked_from: int = 16  # the smallest element, in bytes, that has masked loads
    masked_stores: bool = False  # AVX2 has them too, but AMD's take dozens of cycles
    register: str = "v"  # how LLVM's inline assembly asks for a vector register
    look_up: str = ""  # the intrinsic that picks bytes from a table of 16
    proven: bool = False  # whether this project has run it on real hardware

    def __hash__(self) -> int:
        return hash(self.name)  # planning looks much up by it, and its rows take microseconds

    @property
    def converts_float16(self) -> bool:
        return "f16c" in self.features or "neon" in self.features

    def lanes(self, dtype: DType) -> int:
        return self.vector // dtype.size

    @lru_cache(1024)  # noqa: B019  # sets are few, and never freed
    def instruction(
        self,
        a: DType,
        b: DType,
        acc: DType,
        bytewise: bool = True,
        reduced_range: bool = False,
        tiles: bool = False,
    ) -> Instruction:
        """The fastest way to sum products of `a` and `b`, whose total has the type `sums`."""
        size = max(a.size, b.size)
        if acc.kind == "c":  # two real instructions, each with sums of its own
            real = self.instruction_for(acc.part)
            return real._replace(operand=acc, acc=acc, rate=real.rate / 2, registers=2)
        if acc.is_float:
            wanted = {acc, BFLOAT16} if a == b == BFLOAT16 and acc == FLOAT32 else {acc}
        elif size == 1:
            wanted = {INT8, INT16} if bytewise else {INT16}
        elif size == 2:
            wanted = {FLOAT64}  # 53 bits hold a block's sum exactly
        else:
            wanted = {INT32 if acc.size == 4 else INT64}
        rows = (
            x
            for x in self.instructions
            if x.reduced_range <= reduced_range and x.has_tile_registers <= tiles
        )
        return next(row for row in rows if row.operand in wanted and not row.in_halves)

    def instruction_for_levels(self, middle: int, reduced_range: bool = False) -> Instruction:
        """For rounded activations, times bytes that lie around `middle`."""
        fits = (x for x in self.instructions if x.acc == INT32 and x.depth > 1 and x.height == 1)
        fits = (x for x in fits if x.reduced_range <= reduced_range)
        return next(row for row in fits if middle < 128 or not row.in_halves)

    def instruction_for(self, dtype: DType, reduced_range: bool = False) -> Instruction:
        """What a large product of two matrices of this type uses."""
        acc = FLOAT32 if dtype.is_float and dtype != FLOAT64 else dtype
        return self.instruction(dtype, dtype, acc, reduced_range=reduced_range, tiles=True)

    def extended(
        self, name: str, features: tuple[str, ...], *rows: Instruction, proven: bool = False
    ) -> "Isa":
        """With faster instructions, which make byte instructions that may saturate needless."""
        kept = (row for row in self.instructions if row.mnemonic != "vpmaddubsw")
        more = {"features": (*self.features, *features), "instructions": (*rows, *kept)}
        return self._replace(name=name, proven=proven, **more)  # type: ignore[arg-type]


_FMA = (Instruction("vfmadd", FLOAT32, FLOAT32), Instruction("vfmadd", FLOAT64, FLOAT64))
_INTEGERS = Instruction("", INT32, INT32, accumulates=False, rate=0.5, latency=1)
_LONG_INTEGERS = Instruction("vpmuludq", INT64, INT64, accumulates=False, rate=0.8, registers=2)
_WHOLE_LONG_INTEGERS = _INTEGERS._replace(mnemonic="vpmullq", operand=INT64, acc=INT64, rate=1)
# Bytes are widened to words, because vpmaddubsw saturates.
_WORD_PAIRS = Instruction("vpmaddwd", INT16, INT32, 2, accumulates=False, rate=1.5, latency=1)
# It cannot saturate on levels of up to 7 bits.
_SMALL_BYTES = _WORD_PAIRS._replace(mnemonic="vpmaddubsw", operand=INT8, depth=4, in_halves=True)
# Its pairs are then added by vpmaddwd.
_REDUCED_BYTES = _SMALL_BYTES._replace(in_halves=False, reduced_range=True, rate=1)


def _vnni(bits: int) -> tuple[Instruction, Instruction]:
    return (
        Instruction("vpdpbusd", INT8, INT32, 4, f"x86.avx512.vpdpbusd.{bits}"),
        Instruction("vpdpwssd", INT16, INT32, 2, f"x86.avx512.vpdpwssd.{bits}"),
    )


_GENERIC = Isa(
    "generic",
    features=(),
    vector=16,
    registers=32 if system.architecture() == "aarch64" else 16,
    register={"x86_64": "v", "aarch64": "w"}.get(system.architecture(), ""),
    instructions=(
        *(row._replace(mnemonic="", accumulates=False) for row in (*_FMA, _WORD_PAIRS)),
        _INTEGERS,
        _INTEGERS._replace(operand=INT64, acc=INT64, rate=0.25),
    ),
    proven=True,
)
_AVX2 = Isa(
    "avx2",
    features=("avx2", "fma", "f16c", "bmi2"),
    vector=32,
    registers=16,
    instructions=(
        *_FMA,
        _SMALL_BYTES._replace(intrinsic="x86.avx2.pmadd.ub.sw"),
        _REDUCED_BYTES._replace(intrinsic="x86.avx2.pmadd.ub.sw x86.avx2.pmadd.wd"),
        _WORD_PAIRS._replace(intrinsic="x86.avx2.pmadd.wd"),
        *(_INTEGERS, _LONG_INTEGERS),
    ),
    masked_from=4,
    look_up="x86.avx2.pshuf.b",
    proven=True,
)
_AVX_VNNI = _AVX2.extended("avx_vnni", ("avxvnni",), *_vnni(256), proven=True)
_AVX512 = Isa(
    "avx512",
    features=(*_AVX2.features, "avx512f", "avx512bw", "avx512dq", "avx512vl"),
    vector=64,
    registers=32,
    instructions=(
        *_FMA,
        _SMALL_BYTES._replace(intrinsic="x86.avx512.pmaddubs.w.512", rate=1),
        _REDUCED_BYTES._replace(
            intrinsic="x86.avx512.pmaddubs.w.512 x86.avx512.pmaddw.d.512", rate=0.66
        ),
        _WORD_PAIRS._replace(intrinsic="x86.avx512.pmaddw.d.512", rate=1),
        *(_INTEGERS, _WHOLE_LONG_INTEGERS),
    ),
    masked_from=1,
    masked_stores=True,
    look_up="x86.avx512.pshuf.b.512",
    proven=True,
)
_AVX512_VNNI = _AVX512.extended("avx512_vnni", ("avx512vnni",), *_vnni(512), proven=True)
_AVX512_BF16 = _AVX512_VNNI.extended(
    "avx512_bf16",
    ("avx512bf16",),
    Instruction(
        "vdpbf16ps", BFLOAT16, FLOAT32, 2, "x86.avx512bf16.dpbf16ps.512", rate=1, latency=8
    ),
    proven=True,
)
_AMX = _AVX512_BF16.extended(
    "amx",
    ("amx-tile", "amx-int8", "amx-bf16"),
    Instruction("tdpb", INT8, INT32, 4, "tdpb{}d", rate=16, signs="any", height=16),
    Instruction("tdpbf16ps", BFLOAT16, FLOAT32, 2, "tdpbf16ps", rate=16, height=16),
)
_NEON = _GENERIC._replace(
    name="neon",
    features=("neon",),
    registers=32,
    register="w",
    instructions=(*(row._replace(mnemonic="fmla") for row in _FMA), *_GENERIC.instructions[2:]),
    look_up="aarch64.neon.tbl1.v16i8",
    proven=False,
)
_DOT = Instruction("dot", INT8, INT32, 4, "aarch64.neon.{}dot.v4i32.v16i8", signs="same")
_NEON_DOT = _NEON.extended("neon_dot", ("dotprod",), _DOT)
# Two steps of two rows at once; the last odd step is a dot product.
_MMLA = _DOT._replace(mnemonic="mmla", rate=4, height=2)

# For each architecture, from the least capable to the most.
ISAS = (
    *(_GENERIC, _AVX2, _AVX_VNNI, _AVX512, _AVX512_VNNI, _AVX512_BF16, _AMX),
    *(_NEON, _NEON_DOT, _NEON_DOT.extended("neon_i8mm", ("i8mm",), _MMLA)),
)


def usable(features: frozenset[str], cap: str = "") -> list[Isa]:
    """The sets that such a CPU has, up to `cap`, from the best down."""
    names = [isa.name for isa in ISAS]
    if cap and cap not in names:
        raise ValueError(f"TILEMUL_ISA is {cap!r}; use one of {', '.join(names)}")
    allowed = ISAS[: names.index(cap) + 1] if cap else ISAS
    if cap.startswith("neon"):
        allowed = (_GENERIC, *allowed[names.index("neon") :])
    return [isa for isa in reversed(allowed) if features.issuperset(isa.features)]
