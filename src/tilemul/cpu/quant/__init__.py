"""Products with quantised weights, on the loops of `gemm`."""
