"""Lets `threadpoolctl` limit tilemul as it limits BLAS."""

import threadpoolctl


class _Controller(threadpoolctl.LibController):  # type: ignore[misc]
    user_api = "blas"
    internal_api = "tilemul"
    # A controller needs a shared library to be found by. tilemul has none, and always has NumPy's.
    filename_prefixes = ("_multiarray_umath",)

    def get_num_threads(self) -> int:
        from .cpu.runtime import pool

        return pool.get_num_threads()

    def set_num_threads(self, num_threads: int) -> None:
        from .cpu.runtime import pool

        pool.set_num_threads(max(1, min(num_threads, pool.MAX_THREADS)))

    def get_version(self) -> str:
        from . import __version__

        return __version__


threadpoolctl.register(_Controller)
