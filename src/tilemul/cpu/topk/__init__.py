"""The best of each row of a product, on the loops of `gemm`."""
