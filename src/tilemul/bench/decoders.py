"""One pass through a language model or a speech model, against PyTorch alone."""

import random
from typing import Any, NamedTuple

import numpy as np

from .cases import Array, near
from .libraries import import_torch
from .models import accelerated, pretrained
from .race import Contenders, Prepared

_MODELS = {
    "smollm": ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM"),
    "whisper": ("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq"),
}


class Pass(NamedTuple):
    group: str
    tokens: int
    earlier: int = 0  # tokens in the cache, for one step of decoding
    dtype: str = "float32"
    copies: int = 1
    operations: int = 0

    def __str__(self) -> str:
        size = f"a token after {self.earlier}" if self.earlier else f"{self.tokens} tokens"
        return f"{self.group}: {size}"

    @property
    def tolerance(self) -> float:
        """Any quantised result counts, and its error is shown."""
        return 1e-4 if self.dtype == "float32" else 2

    def model(self, threads: int = 0) -> Any:
        return pretrained(*_MODELS[self.group], threads)

    def call(self, model: Any) -> Any:
        torch = import_torch()
        noise = torch.Generator().manual_seed(0)
        ids = torch.randint(1000, 9000, (1, self.earlier + self.tokens), generator=noise)
        if self.group == "whisper":
            sound = torch.randn(1, 80, 3000, generator=noise) / 3
            return lambda: model(sound, decoder_input_ids=ids)[0]
        if not self.earlier:
            return lambda: model(ids)[0]
        cache = model(ids[:, :-1]).past_key_values

        def step() -> Any:
            logits = model(ids[:, -1:], past_key_values=cache)[0]
            cache.crop(-1)
            return logits

        return step

    def error(self, result: Array) -> float:
        """Relative and in norm, against PyTorch's own float32."""
        expected = self.call(self.model())().numpy()
        return float(np.linalg.norm(result - expected) / np.linalg.norm(expected))


PASSES = [Pass("smollm", 128), Pass("smollm", 1, 128), Pass("whisper", 16)]


def drawn(case: Pass, rng: random.Random) -> Pass:
    return case._replace(tokens=near(case.tokens, rng))


def tilemul(case: Pass, threads: int) -> Prepared:
    return case.call(accelerated(case.model(threads), case.dtype)), np.asarray


def eager(case: Pass, threads: int) -> Prepared:
    """In float32, whatever tilemul uses."""
    return case.call(case.model(threads)), np.asarray


CONTENDERS: Contenders = {"tilemul": tilemul, "torch": eager}
