"""The hooks that `from_pretrained` and `save_pretrained` call."""

from functools import wraps
from inspect import signature
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import register_quantizer

from .. import pickles
from ..core.dtypes import FLOAT32
from ..torch.parameter import PackedWeight
from ..weights.pack import describe
from . import saving
from .config import METHOD, TilemulConfig
from .loading import Loading


@register_quantizer(METHOD)
class Quantiser(HfQuantizer):
    quantization_config: Any
    is_trainable = True  # all but the quantised weights, so adapters too

    def __init__(self, quantization_config: Any, **_: Any) -> None:
        # Transformers then reads one tensor at a time, and hands each to `Loading`.
        super().__init__(quantization_config, pre_quantized=False)
        self._files: list[Path] | None = None
        self._loading: Loading | None = None
        self.spare: dict[str, Any] = {}  # tensors to save that the model has no place for

    def __reduce__(self) -> tuple[Any, ...]:
        return pickles.quantiser, (self.quantization_config,)

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if len(places) > 1 or places & {"disk", "meta"}:
            raise ValueError(
                f"TilemulConfig needs the model on one device, not on {sorted(places)}"
            )

    @property
    def quantized_element_size(self) -> float | None:
        if not isinstance(format := self.quantization_config.weights, str):
            return None
        return describe((1, 1), FLOAT32, format, None).bits / 8

    def _process_model_before_weight_loading(self, model: Any, **facts: Any) -> None:
        self._files = list(map(Path, facts.get("checkpoint_files") or ()))

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any) -> list[Any]:
        if self._files is None:  # an adapter is loaded later
            return weight_conversions
        files, self._files = self._files, None
        self._loading = Loading(model, self.quantization_config, files, weight_conversions)
        return self._loading.conversions

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return self._loading is not None and self._loading.wants(param_name)

    def get_quantize_ops(self) -> Any:
        return self._loading

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        loading, self._loading = self._loading, None
        assert loading
        loading.finish()
        model._weight_conversions = []  # so that Transformers saves the names that it is given
        return model

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Any], dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):  # only the adapter is taken from these
            return model.state_dict(keep_vars=True), {}
        self.quantization_config = saving.config_of(model, self.quantization_config)
        model.config.quantization_config = self.quantization_config
        return saving.state_of(model, self.spare)


@wraps(_footprint_in_floats := PreTrainedModel.get_memory_footprint)
def _footprint(self: Any, *arguments: Any, **named: Any) -> int:
    # Transformers asks the quantiser nothing here, and takes a packed weight for its floats.
    saved = sum(x.nbytes - x.held.nbytes for x in self.parameters() if type(x) is PackedWeight)
    return int(_footprint_in_floats(self, *arguments, **named) - saved)


@wraps(_transformers_save := PreTrainedModel.save_pretrained)
def _save(self: Any, *arguments: Any, **named: Any) -> Any:
    # The quantiser is told neither what the caller gave, nor when the files are written.
    config = getattr(self.config, "quantization_config", None)
    if type(config) is TilemulConfig and not getattr(self, "hf_quantizer", None):
        # A part of a model, such as its base, whose floats would be rounded again when loaded.
        self.hf_quantizer, self._weight_conversions = Quantiser(config), []
    if type(getattr(self, "hf_quantizer", None)) is not Quantiser:
        return _transformers_save(self, *arguments, **named)
    given = signature(_transformers_save).bind(self, *arguments, **named).arguments
    saving.check_state(self, given.get("state_dict") or {})
    result = _transformers_save(self, *arguments, **named)
    is_writer = self.should_save_on_this_rank(given.get("is_main_process", True))
    if is_writer and not getattr(self, "_hf_peft_config_loaded", False):
        saving.remove_outdated(Path(given["save_directory"]), given.get("variant"))
    return result


PreTrainedModel.get_memory_footprint, PreTrainedModel.save_pretrained = _footprint, _save
