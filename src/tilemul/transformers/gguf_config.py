"""A model's configuration, from a GGUF file's metadata.

Transformers' own mapping gives most of it. Where that leaves out something which the file states,
and so would build another model than llama.cpp runs, it is amended here.
"""

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ..core.formats import Array

# By the file's key: the attribute that a configuration may have for it.
_STATED = {
    "attention.key_length": "head_dim",
    "attention.sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "feed_forward_length": "n_inner",
    "context_length": "n_positions",
}
_ROPE_SCALING = {
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}
_LARGEST_GEMMAS = {"gemma2": 46, "gemma3": 62}  # layers, by which llama.cpp knows them too
_TOKENS = "bos_token_id", "eos_token_id", "pad_token_id"  # whose defaults are another model's
ALIKE = {"gemma": "gemma2"}  # Transformers has no mapping for these, and those others' fit
ROPE_TENSORS = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"


def config_of(
    fields: Any, names: list[str], tokens: Callable[[], int], rope: Mapping[str, Array]
) -> Any:
    """`names` are all the tensors', and `rope` has the values of any `ROPE_TENSORS`."""
    architecture = fields["general.architecture"].contents()
    stated = {
        key.removeprefix(f"{architecture}."): field.contents()
        for key, field in fields.items()
        if key.startswith(f"{architecture}.")
    }
    settings = dict.fromkeys(_TOKENS) | _mapped(architecture, fields, names)
    model_type = settings.pop("model_type")
    if architecture in ALIKE:
        model_type = architecture
    if architecture == "llama" and stated.get("expert_count"):
        model_type = "mixtral"
    if (
        model_type not in CONFIG_MAPPING
        or CONFIG_MAPPING[model_type] not in MODEL_FOR_CAUSAL_LM_MAPPING
    ):
        raise ValueError(
            f"its architecture {architecture!r} is no causal language model of Transformers"
        )

    kind = CONFIG_MAPPING[model_type]
    settings["vocab_size"] = tokens()
    for key, name in _STATED.items():
        is_other = name == "head_dim" and "global_head_dim" in settings  # as Gemma 4's is
        if stated.get(key) and hasattr(kind, name) and not is_other:
            settings.setdefault(name, stated[key])
    if model_type in ("llama", "qwen3"):
        settings["attention_bias"] = "blk.0.attn_q.bias" in names
    if stated.get("block_count") == _LARGEST_GEMMAS.get(architecture, -1):
        settings["query_pre_attn_scalar"] = (
            stated["embedding_length"] // stated["attention.head_count"]
        )
    if "rope.freq_base_swa" in stated and architecture == "gemma3":
        settings["rope_local_base_freq"] = stated["rope.freq_base_swa"]
    if scaling := _rope_scaling(architecture, stated, rope):
        settings["rope_scaling"] = scaling
    config = kind(**settings)
    if ROPE_TENSORS[0] in rope:
        _match_frequencies(config, rope[ROPE_TENSORS[0]])
    return config


def _mapped(architecture: str, fields: Any, names: list[str]) -> dict[str, Any]:
    """Transformers reads only a whole file, and takes seconds over its vocabulary. So it is given
    one with just the metadata and the tensors' names."""
    known, prefix = ALIKE.get(architecture, architecture), f"{architecture}."
    with tempfile.TemporaryDirectory() as folder:
        writer = gguf.GGUFWriter(Path(folder) / "header.gguf", known)
        for key, field in fields.items():
            if key.startswith(prefix) and ".rope.scaling." not in key:  # which it misreads
                writer.add_key_value(
                    f"{known}.{key.removeprefix(prefix)}", field.contents(), *field.types
                )
            elif key.endswith(("_token_id", "general.name")):
                writer.add_key_value(key, field.contents(), *field.types)
        writer.add_token_list(["a", "b"])
        for name in names:
            writer.add_tensor(name, np.zeros(1, np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        try:
            return dict(PreTrainedConfig.get_config_dict(folder, gguf_file="header.gguf")[0])
        except ValueError as error:
            raise ValueError(
                f"Transformers has no mapping for its architecture {architecture!r}"
            ) from error


def _rope_scaling(architecture: str, stated: dict[str, Any], rope: Mapping[str, Array]) -> Any:
    frequencies, short, long = map(rope.get, ROPE_TENSORS)
    scaling = {
        name: stated[f"rope.scaling.{key}"]
        for key, name in _ROPE_SCALING.items()
        if f"rope.scaling.{key}" in stated
    }
    if frequencies is not None:
        # The file has only the result. These are the settings of every Llama 3 but for the factor.
        limits = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
        length = {"original_max_position_embeddings": 8192}
        return {"rope_type": "llama3", "factor": float(frequencies.max()), **limits, **length}
    if short is not None and long is not None:
        factors = {"short_factor": short.tolist(), "long_factor": long.tolist()}
        return {"rope_type": "longrope", **scaling, **factors}
    if (kind := stated.get("rope.scaling.type", "none")) == "none":
        return None
    if kind not in ("linear", "yarn"):
        raise ValueError(f"its rotary embedding has the unknown scaling {kind!r}")
    usual = {"truncate": False} if architecture == "gpt-oss" else {}  # older files do not say
    return {"rope_type": kind, **usual, **scaling}


def _match_frequencies(config: Any, divisors: Array) -> None:
    """Falls back on a kind of scaling that takes each frequency's divisor as it is."""
    theta = config.rope_parameters["rope_theta"]
    wanted = theta ** -np.linspace(0, 1, len(divisors), endpoint=False) / divisors
    if not np.allclose(ROPE_INIT_FUNCTIONS["llama3"](config)[0].numpy(), wanted, 1e-5, 0):
        config.rope_parameters = {
            "rope_type": "longrope",
            "rope_theta": theta,
            "factor": 1.0,
            "original_max_position_embeddings": config.max_position_embeddings,
            **dict.fromkeys(("short_factor", "long_factor"), divisors.tolist()),
        }
