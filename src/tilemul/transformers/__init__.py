"""Loading and saving Transformers' models with packed weights."""

from ..core.extras import require

require("transformers", "transformers")
