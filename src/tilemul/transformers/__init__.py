"""Loading and saving Transformers' models with packed weights."""

from ..core.extras import require

for _module in ("transformers", "torch", "gguf", "ml_dtypes"):
    require(_module, "transformers")

from . import quantiser  # noqa: E402, F401  # which Transformers' registry then knows
from .config import TilemulConfig  # noqa: E402
from .gguf import from_gguf  # noqa: E402

__all__ = ["TilemulConfig", "from_gguf"]
