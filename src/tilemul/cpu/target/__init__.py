"""The hardware: instruction sets, caches, and vector operations on memory."""
