"""Prints what quantising costs real models, and what it saves. It downloads them the first time.

The text is the language reference that Python itself carries.
"""

import time
from pydoc_data.topics import topics

import psutil
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from tilemul import system
from tilemul.torch import accelerate

TEXT = " ".join(" ".join(topics.values()).split())
SETTINGS = [None, ("int8", None), ("int8", "int8"), ("int4", None), ("int4", "int8")]


def models(kind, name):
    for setting in SETTINGS:
        model = kind.from_pretrained(name, dtype=torch.float32).eval()
        yield setting, accelerate(model, *setting) if setting else model


def memory(name="google-bert/bert-base-uncased"):
    def resident():
        model(torch.arange(30000).view(-1, 250)[:1])
        system.release_free_memory()
        return psutil.Process().memory_info().rss / 1e6

    for weights in (None, "int8", "int4"):
        model = AutoModel.from_pretrained(name).eval()
        sum(x.sum() for x in model.parameters())  # brings mapped weights into memory
        before, start = resident(), time.perf_counter()
        accelerate(model, weights)
        took = time.perf_counter() - start
        print(f"bert-base {weights}: {took:.1f} s, {resident() - before:+.0f} MB resident")


def perplexity(name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    ids = AutoTokenizer.from_pretrained(name)(TEXT[:30000], return_tensors="pt").input_ids
    windows = ids[0, :4096].view(-1, 1, 512)
    for setting, model in models(AutoModelForCausalLM, name):
        loss = torch.stack([model(x, labels=x).loss for x in windows]).mean()
        print(f"SmolLM2 {setting}: perplexity {loss.exp():.3f}")


def cosine(name="sentence-transformers/all-MiniLM-L6-v2"):
    sentences = [x for x in TEXT.split(". ") if 40 < len(x) < 160][:200]
    tokens = AutoTokenizer.from_pretrained(name)(sentences, padding=True, return_tensors="pt")
    sums = [
        (setting, (model(**tokens)[0] * tokens.attention_mask[..., None]).sum(1))
        for setting, model in models(AutoModel, name)
    ]
    for setting, each in sums[1:]:
        print(
            f"MiniLM {setting}: mean cosine {torch.cosine_similarity(each, sums[0][1]).mean():.5f}"
        )


if __name__ == "__main__":
    with torch.no_grad():
        memory(), cosine(), perplexity()
