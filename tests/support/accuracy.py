"""Prints what quantising costs real models, and what it saves. It downloads them the first time.

    python tests/support/accuracy.py [memory] [cosine] [pictures] [perplexity] [SMOLLM2.gguf ...]

The text is the language reference that Python itself carries. Calibration gets another part of it.
"""

import sys
import time
from pydoc_data.topics import topics

import numpy as np
import psutil
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from tilemul import system
from tilemul.bench.models import _pictures
from tilemul.torch import accelerate
from tilemul.transformers import from_gguf

TEXT = " ".join(" ".join(topics.values()).split())
OTHER_TEXT = TEXT[200_000:250_000]
# Weights, precision, and whether they are calibrated.
SETTINGS = [(x, y, z) for x in ("int8", "int4") for z in (False, True) for y in (None, "int8")]


def models(kind, name, calibrate):
    model = kind.from_pretrained(name, dtype=torch.float32)
    yield "float32", model
    for weights, precision, is_calibrated in SETTINGS:
        start = time.perf_counter()
        if not precision:
            model = kind.from_pretrained(name, dtype=torch.float32)
        accelerate(
            model,
            weights,
            precision,
            calibrate=calibrate if is_calibrated and not precision else None,
        )
        took = time.perf_counter() - start
        yield f"{weights}, {precision=}, {is_calibrated=}, in {took:.0f} s", model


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


def perplexity(files=(), name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    ids, others = (
        torch.tensor(AutoTokenizer.from_pretrained(name)(x, verbose=False).input_ids)
        for x in (TEXT[:30000], OTHER_TEXT)
    )

    def calibrate(model):
        for x in others[:8000].view(-1, 1, 500):
            model(x)

    each = ((x, from_gguf(x)) for x in files)
    for setting, model in each if files else models(AutoModelForCausalLM, name, calibrate):
        loss = torch.stack([model(x, labels=x).loss for x in ids[:4096].view(-1, 1, 512)]).mean()
        bits = 8 * model.get_memory_footprint() / model.num_parameters()
        print(
            f"SmolLM2 {setting}: perplexity {loss.exp():.3f}, {bits:.2f} bits a weight", flush=True
        )


def compare(title, vectors):
    _, exact = next(vectors)
    for setting, each in vectors:
        print(f"{title} {setting}: mean cosine {torch.cosine_similarity(each, exact).mean():.5f}")


def cosine(name="sentence-transformers/all-MiniLM-L6-v2"):
    def tokens(text):
        sentences = [x for x in text.split(". ") if 40 < len(x) < 160][:200]
        return AutoTokenizer.from_pretrained(name)(sentences, padding=True, return_tensors="pt")

    inputs, each = tokens(TEXT), models(AutoModel, name, lambda x: x(**tokens(OTHER_TEXT)))
    mask = inputs.attention_mask[..., None]
    compare("MiniLM", ((x, (model(**inputs)[0] * mask).sum(1)) for x, model in each))


def pictures(name="microsoft/resnet-50"):
    """Calibrated on parts of scikit-learn's two photographs, and judged on the benchmark's."""
    from sklearn.datasets import load_sample_images

    photographs = torch.tensor(np.stack(load_sample_images().images)).movedim(3, 1) / 127.5 - 1
    others = [
        photographs[..., y : y + 224, x : x + 224] for y in (0, 200) for x in range(0, 400, 130)
    ]
    inputs = torch.tensor(_pictures(8, np.random.default_rng(0)))
    each = models(AutoModel, name, lambda model: [model(x) for x in others])
    compare("ResNet-50", ((x, model(inputs)[0].mean((2, 3))) for x, model in each))


if __name__ == "__main__":
    with torch.no_grad():
        if files := [x for x in sys.argv[1:] if x.endswith(".gguf")]:
            perplexity(files)
        for measure in (memory, cosine, pictures, perplexity):
            if measure.__name__ in sys.argv or not sys.argv[1:]:
                measure()
