"""Whole numbers of pieces."""


def ceil_div(x: int, y: int) -> int:
    return -(-x // y)


def round_up(x: int, unit: int) -> int:
    return ceil_div(x, unit) * unit


def even_share(total: int, most: int, unit: int) -> int:
    """The size of the fewest equal pieces of at most about `most`, in whole units."""
    total = max(total, 1)
    return round_up(ceil_div(total, ceil_div(total, max(most, 1))), unit)
