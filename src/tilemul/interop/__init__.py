"""Reading the tensors of each array library where they lie, and making results in it."""
