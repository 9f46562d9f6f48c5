"""From a call's arguments to its launch: checking, planning, and the fast path for repeats."""
