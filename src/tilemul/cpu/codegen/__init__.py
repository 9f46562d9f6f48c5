"""The generators of the CPU's native code, imported only when the kernel cache misses."""
