"""Fused attention: one pass over blocks of keys, with a running softmax."""
