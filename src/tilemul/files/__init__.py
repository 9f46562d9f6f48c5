"""Weights on disk: safetensors, read and written, and GGUF, read."""
