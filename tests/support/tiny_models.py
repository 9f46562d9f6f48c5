"""Small models of Transformers, with random weights that are the same in every release of it."""

import copy
import zlib

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

IDS = torch.tensor([[5, 17, 2, 40, 9, 33, 21, 8, 60, 3, 3, 11]])
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0}
_LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32, "num_experts": 3}
# By a name for each kind: its `model_type`, and what it has that its class's defaults lack.
KINDS = {
    "llama": ("llama", {}),
    "llama3": (
        "llama",
        {
            "tie_word_embeddings": True,
            "max_position_embeddings": 131072,
            "rope_parameters": {**_LLAMA3, "original_max_position_embeddings": 8192},
        },
    ),
    "stretched": (
        "llama",
        {"rope_parameters": {**_LLAMA3, "original_max_position_embeddings": 16}},
    ),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "gemma": ("gemma", {"head_dim": 16}),
    "gemma2": ("gemma2", {"head_dim": 16, "sliding_window": 4, "final_logit_softcapping": 5.0}),
    "gemma3": (
        "gemma3_text",
        {"head_dim": 16, "sliding_window": 4, "num_hidden_layers": 6}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "qwen35": (
        "qwen3_5_text",
        {"head_dim": 16, "num_hidden_layers": 4, "linear_num_key_heads": 2}
        | {"linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8},
    ),
    "gpt2": ("gpt2", {"n_ctx": 16, "n_positions": 16, "n_inner": 128}),
    "mixtral": ("mixtral", {"num_local_experts": 3}),
    "qwen3moe": ("qwen3_moe", {**_EXPERTS, "head_dim": 16, "norm_topk_prob": True}),
    "gptoss": (
        "gpt_oss",
        {"num_local_experts": 3, "num_experts_per_tok": 2, "head_dim": 16, "sliding_window": 4},
    ),
}


def randomised(model):
    with torch.no_grad():
        for name, x in model.named_parameters():
            values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(x.shape)
            is_matrix = x.ndim > 1 and "bias" not in name
            is_scale = "norm" in name and "emma" not in type(model).__name__
            values = values * (x.shape[-1] ** -0.5 if is_matrix else 0.2) + is_scale
            x.copy_(torch.tensor(values).bfloat16())  # so that a small file can hold them exactly
    return model.eval()


def decoder(kind, width=32, **changes):
    model_type, own = KINDS.get(kind, (kind, {}))
    sizes = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 64}
    tokens = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    config = AutoConfig.for_model(model_type, **copy.deepcopy(sizes | tokens | own | changes))
    return randomised(AutoModelForCausalLM.from_config(config))


def logits(model):
    with torch.no_grad():
        return model(IDS).logits


def error(found, wanted):
    return float((found - wanted).norm() / wanted.norm())
