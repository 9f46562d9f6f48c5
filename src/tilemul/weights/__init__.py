"""`Packed`: quantising weights, and moving them between devices and their portable form."""
