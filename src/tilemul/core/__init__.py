"""What every back end shares: types, layouts, stores, expressions and the problem."""
