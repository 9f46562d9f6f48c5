"""One generated kernel for any chain of element-wise steps, gathers and reductions."""
