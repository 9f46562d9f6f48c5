"""What every back end shares: types, tensors, stores, epilogues and the problem."""
