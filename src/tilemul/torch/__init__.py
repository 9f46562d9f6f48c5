"""Speeding up a PyTorch model in one line."""

from ..core.extras import require

require("torch", "torch")

from .coverage import summary  # noqa: E402
from .swapping import accelerate  # noqa: E402

__all__ = ["accelerate", "summary"]
