"""What the first call costs a new process that has imported NumPy."""

import os
import subprocess
import sys
import tempfile

_PROGRAM = """
import time, numpy as np
a, b = np.ones((100, 300), "float32"), np.ones((300, 203), "float32")
start = time.perf_counter()
import tilemul
tilemul.matmul(a, b, bias=b[0], activation="gelu")
print(time.perf_counter() - start)
"""


def first_call_seconds(runs: int = 5) -> dict[str, float]:
    """Import and one fused call, with the kernel cache empty and then warm; the best of `runs`."""

    def once(cache: str) -> float:
        environment = {**os.environ, "TILEMUL_CACHE_DIR": cache}
        return float(subprocess.check_output([sys.executable, "-c", _PROGRAM], env=environment))

    pairs = []
    for _ in range(runs):
        with tempfile.TemporaryDirectory() as cache:
            pairs.append((once(cache), once(cache)))
    return dict(zip(("cold", "warm"), map(min, zip(*pairs, strict=True)), strict=True))
