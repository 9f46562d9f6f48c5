"""`TilemulConfig`, and how it meets the configuration that a checkpoint has already."""

import copy
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from transformers.quantizers.auto import AutoHfQuantizer, register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from .. import pickles
from ..core.dtypes import FLOAT32
from ..dispatch.request import check_precision
from ..weights.codes import format_name, group_size
from ..weights.pack import PACK_FORMATS, describe
from ..weights.packed import Packed

METHOD, VERSION = "tilemul", 1


class Handover:
    """What tilemul's own callers of `from_pretrained` have for the loader, which empties it."""

    def __init__(self) -> None:
        self.packed: dict[str, Packed] = {}  # to stand for the markers of those names
        self.watchers: list[Callable[[str, Any, Packed], None]] = []  # of each weight's floats


@register_quantization_config(METHOD)
class TilemulConfig(QuantizationConfigMixin):
    """Makes `from_pretrained` pack each weight as it is read.

    Args:
        weights: A format, such as "int4"; or a mapping from modules' names to formats.
        precision: As for `tilemul.torch.accelerate`, but by default activations are rounded to
            int8. None leaves them as they are.
        skip, compile: As for `tilemul.torch.accelerate`.
        group: As for `tilemul.pack`.
    """

    def __init__(
        self,
        weights: Any = "int8",
        precision: str | None = "int8",
        skip: Iterable[str] = (),
        compile: bool = False,
        *,
        group: int | None = None,
    ) -> None:
        def named(format: Any) -> str | None:
            return None if format is None else format_name(format, PACK_FORMATS)

        check_precision(precision)
        if isinstance(weights, Mapping):
            weights = {name: named(format) for name, format in weights.items()}
            group_size(group, 1)
        else:
            describe((1, 1), FLOAT32, weights := named(weights), group)
        self.quant_method, self.weights, self.group = METHOD, weights, group and int(group)
        self.precision, self.compile = precision, bool(compile)
        self.skip = [skip] if isinstance(skip, str) else list(skip)
        self.precisions: dict[str, str | None] = {}  # of a saved model's layers that differ
        self.handover = Handover()

    def to_dict(self) -> dict[str, Any]:
        fields = {name: x for name, x in vars(self).items() if name != "handover"}
        return {**copy.deepcopy(fields), "version": VERSION}

    @classmethod
    def from_dict(cls, config_dict: Any, return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        fields = {name: x for name, x in config_dict.items() if name != "quant_method"}
        if (version := fields.pop("version", VERSION)) not in range(1, VERSION + 1):
            raise ValueError(
                f"config.json has tilemul's version {version!r} of quantization_config, "
                f"and this release reads up to {VERSION}"
            )
        precisions = dict(fields.pop("precisions", {}))
        for precision in precisions.values():
            check_precision(precision)
        return super().from_dict(fields, return_unused_kwargs, precisions=precisions, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickles.quantisation_config, (self.to_dict(),)

    def __deepcopy__(self, _: object) -> Any:
        twin = self.from_dict(self.to_dict())
        twin.handover = self.handover
        return twin


def _merged(stored: Any, given: Any) -> Any:
    """Transformers refuses another method's checkpoint, and ignores what is given for one of ours.
    It has no hook for either, so this stands in for its own function."""
    if isinstance(given, TilemulConfig):
        fields = stored if isinstance(stored, dict) else stored.to_dict()
        if fields.get("quant_method") == "mxfp4":
            return given
        if fields.get("quant_method") == METHOD:
            config = TilemulConfig.from_dict(fields)
            if given.weights not in ("int8", config.weights) or set(given.skip) - set(config.skip):
                warnings.warn(
                    "this model is packed already, so weights and skip are ignored", stacklevel=2
                )
            config.update(precision=given.precision, precisions={}, compile=given.compile)
            return config
    return _transformers_merged(stored, given)


_transformers_merged = AutoHfQuantizer.merge_quantization_configs
AutoHfQuantizer.merge_quantization_configs = staticmethod(_merged)
