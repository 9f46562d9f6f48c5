"""Choosing this process's instruction set, and making sure of one that we have never seen run."""

import os
import sys
import warnings
from functools import cache

from .. import system
from ..jit import cache as disk
from ..jit import compiler
from .target.isa import Isa, usable

_TRIAL_SECONDS = 120
_TRIAL = "import sys; sys.path[:] = sys.argv[2:]; import {} as trial; trial.run(sys.argv[1])"


@cache
def isa() -> Isa:
    """The best that the CPU has, `TILEMUL_ISA` allows, and is known or shown to work."""
    cap, features = os.environ.get("TILEMUL_ISA", "").strip().lower(), compiler.host_features()
    *others, last = usable(features | system.arm_features(), cap)
    return next((x for x in others if _is_permitted(x) and (x.proven or _passes_trial(x))), last)


def _is_permitted(chosen: Isa) -> bool:
    return "amx-tile" not in chosen.features or system.permit_amx()


def _passes_trial(chosen: Isa) -> bool:
    """In a child process, where a crash harms nothing. The verdict is kept in the kernel cache."""
    key = repr(("trial", compiler.toolchain(), compiler.host_name(), system.machine(), chosen))
    if (verdict := disk.fetch(key)) is None:
        with system.NO_FORK:
            import subprocess

            from . import trial

        if getattr(sys, "frozen", False) or "python" not in os.path.basename(sys.executable or ""):
            return False  # a program that embeds Python would be started again
        command = [
            sys.executable,
            "-c",
            _TRIAL.format(trial.__name__),
            chosen.name,
            *map(str, sys.path),
        ]
        try:
            done = subprocess.run(command, input=b"", capture_output=True, timeout=_TRIAL_SECONDS)
        except (OSError, subprocess.TimeoutExpired):
            return False
        # A child that never began, or was stopped from outside, says nothing of the kernels.
        if b"began" not in done.stdout or done.returncode in (-2, -9, -15):
            return False
        disk.keep(key, verdict := b"passed" if b"passed" in done.stdout else b"failed")
        if verdict == b"failed":
            message = (
                f"tilemul's {chosen.name} kernels failed their trial on this CPU, and are not used"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)
    return verdict == b"passed"
