"""Sentence embeddings with MiniLM, before and after `accelerate`."""

import timeit

import torch
from transformers import AutoModel, AutoTokenizer

from tilemul.torch import accelerate

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "A cat sleeps on the warm windowsill.",
    "The kitten is napping in the sun.",
    "Interest rates rose again last quarter, and mortgages followed them.",
    "The central bank has made borrowing dearer.",
]


@torch.inference_mode()
def embed(model, batch):
    """The mean over each sentence's tokens, at unit length."""
    tokens = model(**batch).last_hidden_state * batch["attention_mask"][..., None]
    return torch.nn.functional.normalize(tokens.sum(1))


def milliseconds(model, batch):
    return 1000 * min(timeit.repeat(lambda: embed(model, batch), number=1, repeat=10))


if __name__ == "__main__":
    tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModel.from_pretrained(NAME)
    query, batch = (
        tokenizer(texts, padding=True, return_tensors="pt")
        for texts in (SENTENCES[0], SENTENCES * 8)
    )
    exact, before = embed(model, batch), [milliseconds(model, x) for x in (query, batch)]

    accelerate(model, weights="int8", precision="int8", compile=True)
    fast, after = embed(model, batch), [milliseconds(model, x) for x in (query, batch)]

    for title, theirs, ours in zip(("One sentence", "32 sentences"), before, after, strict=True):
        print(f"{title}: {theirs:.2f} ms in PyTorch, {ours:.2f} ms compiled with int8")
    print(f"Least cosine to float32: {(exact * fast).sum(1).min():.4f}")
    print(f"Similarities:\n{(fast[:4] @ fast[:4].T).numpy().round(2)}")
