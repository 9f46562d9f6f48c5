"""Embeds sentences with MiniLM, stores them as int8 in a memory map, and searches them.

It needs no PyTorch: only tilemul's `onnx` extra, and `pip install huggingface_hub "tokenizers<1"`.
"""

import itertools
import tempfile
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import tilemul as tm
from tilemul.onnx import InferenceSession

NAME = "Xenova/all-MiniLM-L6-v2"
WHO = ["A child", "The chef", "Our neighbour", "An astronaut", "The old sailor", "A musician"]
WHAT = ["bakes bread", "repairs a bicycle", "reads a novel", "plants roses", "counts the stars"]
WHERE = ["at dawn", "in the rain", "after midnight", "by the sea", "in a crowded market"]
QUESTIONS = ["Who is gardening in bad weather?", "astronomy from a ship"]

tokenizer = Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json"))
tokenizer.enable_padding()
session = InferenceSession(hf_hub_download(NAME, "onnx/model.onnx"))
sentences = [f"{' '.join(words)}." for words in itertools.product(WHO, WHAT, WHERE)]


def vectors(texts):
    """The mean of each text's tokens, with length 1."""
    rows = [(x.ids, x.attention_mask, x.type_ids) for x in tokenizer.encode_batch(texts)]
    ids, mask, types = np.array(rows, np.int64).swapaxes(0, 1)
    feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}
    sums = session.run(None, feed)[0].sum(1, where=mask[..., None] > 0)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


with tempfile.TemporaryDirectory() as folder:
    # Each vector has its own scale, which the search puts back.
    exact = vectors(sentences)
    scales = abs(exact).max(1) / 127
    np.save(Path(folder, "corpus.npy"), np.rint(exact / scales[:, None]).astype(np.int8))

    corpus = np.load(Path(folder, "corpus.npy"), mmap_mode="r")
    cosines, indices = tm.topk(vectors(QUESTIONS), corpus.T, 3, scale=scales)
    del corpus

for question, scores, found in zip(QUESTIONS, cosines, indices, strict=True):
    print(
        question,
        *(f"  {x:.2f}  {sentences[i]}" for x, i in zip(scores, found, strict=True)),
        sep="\n",
    )
