"""Greedy generation, end to end: language models against llama.cpp and CTranslate2, and Whisper.

A prompt repeats one passage, which a model that works goes on with. The error is the share of
tokens that do not, so it says nothing of the larger model, whose weights are random.
"""

import random
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .cases import Array, near
from .libraries import import_torch
from .models import kept, pretrained
from .race import Contenders, Prepared

_SMOLLM, _WHISPER = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai/whisper-base"
_BILLION = {
    **{"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 20},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "initializer_range": 0.02},
}
_PASSAGE = np.random.default_rng(0).integers(1000, 9000, 7)
_TRANSCRIBE = [50258, 50259, 50359, 50363]  # start, English, transcribe, no timestamps
_MOST_TOKENS = 8192


class Text(NamedTuple):
    group: str
    prompt: int
    copies: int = 1  # tokens to write. For more than one, the prompt has been read beforehand.
    batch: int = 1
    dtype: str = "int8"
    operations: int = 0
    tolerance: float = 1

    def __str__(self) -> str:
        work = "a token after" if self.copies > 1 else "a prompt of"
        return f"{work} {self.prompt}" + f", for {self.batch} at once" * (self.batch > 1)

    def tokens(self, start: int, stop: int) -> Array:
        return np.tile(_PASSAGE[np.arange(start, stop) % len(_PASSAGE)], (self.batch, 1))

    def error(self, result: Array) -> float:
        return float((result != self.tokens(self.prompt, self.prompt + self.copies)).mean())


_BOTH = (128,), (1024,), (16, 32), (16, 32, 8)
TEXTS = [
    *(Text("smollm", *sizes) for sizes in (*_BOTH, (4096,), (4000, 32))),
    *(Text("llama", *sizes) for sizes in (*_BOTH, (1000, 32))),
]


def drawn(case: Text, rng: random.Random) -> Text:
    return case._replace(prompt=near(case.prompt, rng))


def _folder(group: str) -> str:
    def make(path: Path) -> None:
        import transformers

        config = transformers.AutoConfig.from_pretrained(_SMOLLM, **_BILLION)
        import_torch().manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(path)
        transformers.AutoTokenizer.from_pretrained(_SMOLLM).save_pretrained(path)

    return {"smollm": _SMOLLM, "whisper": _WHISPER}.get(group) or str(kept(group, make))


@lru_cache(1)
def _accelerated(group: str, kind: str, dtype: str, threads: int) -> Any:
    from ..torch import accelerate

    model = pretrained(_folder(group), kind, threads)
    return accelerate(model, *(dtype, "int8") * (dtype != "float32"), compile=True)


def tilemul(case: Text, threads: int) -> Prepared:
    from transformers import DynamicCache

    model = _accelerated(case.group, "AutoModelForCausalLM", case.dtype, threads)
    torch = import_torch()
    prompt = torch.from_numpy(case.tokens(0, case.prompt))
    settings = {"max_new_tokens": case.copies, "eos_token_id": None, "do_sample": False}
    generate = partial(model.generate, prompt, attention_mask=torch.ones_like(prompt), **settings)
    if case.copies > 1:
        model(prompt[:, :-1], cache=(cache := DynamicCache()), logits_to_keep=1)

    def go_on() -> Any:
        tokens = generate(cache=cache)
        cache.crop(-case.copies)
        return tokens

    return go_on if case.copies > 1 else generate, lambda tokens: tokens[:, case.prompt :].numpy()


def _write_gguf(case: Text, path: Path) -> None:
    """Every matrix is in the one format, as tilemul's are."""
    import gguf

    model = pretrained(_folder(case.group), "AutoModelForCausalLM", 0)
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(_MOST_TOKENS)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    kind = gguf.GGMLQuantizationType[{"int8": "Q8_0", "int4": "Q4_0"}[case.dtype]]
    for name, parameter in model.named_parameters():
        x, theirs = parameter.detach().numpy(), names.get_name(name, [".weight"])
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, and not halves
            x = x.reshape(-1, 2, config.head_dim // 2, x.shape[1]).swapaxes(1, 2).reshape(x.shape)
        stored = kind if x.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(theirs, gguf.quantize(x, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp(case: Text, threads: int) -> Prepared:
    """With flash attention, and nothing between its steps but an argmax."""
    from llama_cpp import Llama, llama_get_logits_ith

    if case.batch > 1:
        raise NotImplementedError
    path = kept(f"{case.group}-{case.dtype}.gguf", partial(_write_gguf, case))
    sizes = {"n_ctx": case.prompt + case.copies, "n_threads": threads, "n_threads_batch": threads}
    model = Llama(str(path), flash_attn=True, verbose=False, **sizes)
    prompt, read = case.tokens(0, case.prompt)[0].tolist(), (case.prompt - 1) * (case.copies > 1)
    model.eval(prompt[:read])

    def generate() -> list[int]:
        model.n_tokens, written = read, list[int]()
        for _ in range(case.copies):
            model.eval(written[-1:] or prompt[read:])
            logits = np.ctypeslib.as_array(llama_get_logits_ith(model.ctx, -1), [model.n_vocab()])
            written.append(int(logits.argmax()))
        return written

    return generate, np.asarray


def _converted(group: str) -> str:
    from ctranslate2.converters import TransformersConverter

    convert = TransformersConverter(_folder(group)).convert
    return str(kept(f"{group}-ctranslate2", lambda path: convert(str(path), force=True)))


def ctranslate2(case: Text, threads: int) -> Prepared:
    """In int8, since it has no int4 for CPUs."""
    from ctranslate2 import Generator
    from transformers import AutoTokenizer

    words = AutoTokenizer.from_pretrained(_SMOLLM).convert_ids_to_tokens
    model = Generator(_converted(case.group), compute_type="int8", intra_threads=threads)
    prompts = [words(row) for row in case.tokens(0, case.prompt).tolist()]
    settings = {"max_length": case.copies, "end_token": [], "include_prompt_in_result": False}
    if case.copies > 1:
        settings["static_prompt"], prompts = prompts[0][:-1], [prompts[0][-1:]] * case.batch
    return partial(model.generate_batch, prompts, **settings), lambda results: np.array(
        [x.sequences_ids[0] for x in results]
    )


CONTENDERS: Contenders = {"tilemul": tilemul, "llama_cpp": llama_cpp, "ctranslate2": ctranslate2}


class Speech(NamedTuple):
    """Half a minute of noise, which takes as long as speech would for as many tokens."""

    group: str
    tokens: int
    dtype: str = "float32"
    copies: int = 1
    operations: int = 0
    tolerance: float = 0

    def __str__(self) -> str:
        return f"30 s of sound, {self.tokens} tokens"

    def sound(self) -> Array:
        return np.random.default_rng(0).standard_normal((1, 80, 3000), np.float32) / 3

    def error(self, result: Array) -> float:
        """Whether another number of tokens was written."""
        return float(result.size != self.tokens)


SPEECHES = [Speech("whisper", 60)]
_END = 50257  # of the text


def drawn_speech(case: Speech, rng: random.Random) -> Speech:
    return case._replace(tokens=near(case.tokens, rng))


def transcribe(case: Speech, threads: int) -> Prepared:
    model = _accelerated(case.group, "AutoModelForSpeechSeq2Seq", case.dtype, threads)
    settings = {"max_new_tokens": case.tokens, "language": "en", "min_new_tokens": case.tokens}
    return partial(model.generate, import_torch().from_numpy(case.sound()), **settings), np.asarray


def transcribe_in_ctranslate2(case: Speech, threads: int) -> Prepared:
    from ctranslate2 import StorageView, models

    model = models.Whisper(_converted(case.group), compute_type=case.dtype, intra_threads=threads)
    # It writes at most half of `max_length`.
    settings = {"max_length": 2 * case.tokens, "beam_size": 1, "suppress_tokens": [-1, _END]}
    sound = StorageView.from_array(case.sound())
    return partial(model.generate, sound, [_TRANSCRIBE], **settings), lambda results: np.array(
        results[0].sequences_ids
    )


TRANSCRIBERS: Contenders = {"tilemul": transcribe, "ctranslate2": transcribe_in_ctranslate2}
