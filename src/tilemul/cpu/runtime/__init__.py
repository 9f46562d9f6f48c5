"""Programs, the threads that run them, and the only code that knows CPython's insides."""
