"""The CPU back end: plans a problem, and runs the plan on generated kernels."""
