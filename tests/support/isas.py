"""Running any instruction set on this CPU."""

from tilemul import system
from tilemul.cpu.target import isa as isas
from tilemul.jit import compiler


def runnable(isa):
    """The set itself if this CPU has it. If not, a model: the same vectors, registers and
    plans, with each intrinsic in plain IR, compiled for this CPU."""
    present = isas.usable(compiler.host_features() | system.arm_features())
    if isa in present and (isa.name != "amx" or system.permit_amx()):
        return isa
    native = next(x for x in present if x.name != "amx")
    return isa._replace(
        features=native.features,
        look_up="",
        register="",  # none here holds such a vector
        masked_from=native.masked_from,  # LLVM would spend seconds emulating each wider mask
        instructions=tuple(row._replace(intrinsic="") for row in isa.instructions),
    )
