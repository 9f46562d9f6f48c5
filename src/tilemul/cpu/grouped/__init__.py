"""Products in which each row names its own matrix of a stack."""
