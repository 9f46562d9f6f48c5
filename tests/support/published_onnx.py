"""Runs published ONNX files beside ONNX Runtime, and prints their errors, times and memory.

It downloads 180 MB the first time. Each engine is timed in a process of its own.
"""

import json
import os
import subprocess
import sys
import tempfile
import time

import numpy as np
from huggingface_hub import hf_hub_download
from onnx_models import peer

from tilemul.onnx import InferenceSession

MINILM = "Xenova/all-MiniLM-L6-v2"
VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
OPEN = """
import json, sys, time, numpy, psutil
from {engine} import InferenceSession
session = InferenceSession(sys.argv[1], **{options})
feeds = [{{name: numpy.array(x, "f4" if name == "scales" else "i8") for name, x in feed.items()}}
         for feed in json.load(sys.stdin)]
session.run(None, feeds[0])
found = [time.time(), psutil.Process().memory_info().rss]
for _ in range(2):
    start = time.perf_counter()
    for feed in feeds[1:]:
        session.run(None, feed)
    found.append(time.perf_counter() - start)
print(found)
"""
rng = np.random.default_rng(0)


def text(batch, tokens):
    ids = rng.integers(1000, 20000, (batch, tokens))
    mask = (np.arange(tokens) < tokens - np.c_[:batch]).astype(np.int64)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}


def sentence(length):
    """Phonemes with a blank after each, and no noise."""
    ids = rng.integers(14, 60, (1, length)) * (np.arange(length) % 2)
    return {"input": ids, "input_lengths": np.array([length]), "scales": np.float32([0, 1, 0])}


def measured(engine, path, feeds, cache=None, **options):
    """Seconds to the first answer, bytes then, and seconds for the other feeds, twice over."""
    command = sys.executable, "-c", OPEN.format(engine=engine, options=options), path
    given = json.dumps([{name: x.tolist() for name, x in feed.items()} for feed in feeds])
    settings = os.environ | ({"TILEMUL_CACHE_DIR": cache} if cache else {})
    start = time.time()
    found = json.loads(subprocess.check_output(command, input=given, text=True, env=settings))
    return found[0] - start, *found[1:]


if __name__ == "__main__":
    floats, codes = (hf_hub_download(MINILM, f"onnx/model{x}.onnx") for x in ("", "_quantized"))
    voice, texts = hf_hub_download(*VOICE), [text(1, 12), text(3, 40)]
    for path, feeds in ((floats, texts), (codes, texts), (voice, [sentence(41), sentence(121)])):
        ours, theirs = InferenceSession(path), peer(path)
        pairs = [(ours.run(None, x)[0], theirs.run(None, x)[0]) for x in feeds]
        errors = [f"{np.linalg.norm(x - y) / np.linalg.norm(y):.0e}" for x, y in pairs]
        print(os.path.basename(path), "differs by", *errors, ours.summary().fallbacks)

    int8 = {"weights": "int8", "precision": "int8"}
    for name, path, options in (
        ("float32", floats, {}),
        ("int8", floats, int8),
        ("codes", codes, {}),
    ):
        with tempfile.TemporaryDirectory() as cache:
            cold, *warm = (
                measured("tilemul.onnx", path, texts[:1], cache, **options) for _ in range(4)
            )
        for state, (seconds, size, *_) in (("no", cold), ("a warm", min(warm))):
            print(f"MiniLM, {name}, {state} kernel cache: {seconds:.2f} s, {size / 1e6:.0f} MB")

    sentences = [sentence(n) for n in rng.permutation(range(41, 241, 8))]
    for engine in ("tilemul.onnx", "onnxruntime") * 2:
        new, again = (
            1000 * x / (len(sentences) - 1) for x in measured(engine, voice, sentences)[2:]
        )
        print(f"The voice, {engine}: {new:.0f} ms for a new length, {again:.0f} ms for a known one")
