"""How each operation maps its tensors onto a batch of matrix products."""
