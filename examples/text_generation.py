"""Streams an answer from SmolLM2, and prints tokens a second for the prompt and for the answer."""

import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

from tilemul.torch import accelerate

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


class TimingStreamer(TextStreamer):
    """`generate` puts the prompt first, and then each new token."""

    def __init__(self, tokenizer):
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times = []

    def put(self, tokens):
        self.times.append(time.perf_counter())
        super().put(tokens)


tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
question = [{"role": "user", "content": "Why is the sky blue?"}]
prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")


def answer(title):
    print(f"{title}:")
    model.generate(**prompt, max_new_tokens=2)  # once compiled, the first call captures the model
    model.generate(**prompt, max_new_tokens=80, streamer=(streamer := TimingStreamer(tokenizer)))
    start, first, *later = streamer.times
    read, written = prompt["input_ids"].shape[1] / (first - start), len(later) / (later[-1] - first)
    print(f"[tokens a second: {read:.0f} for the prompt, {written:.0f} for the answer]\n")


answer("PyTorch")
accelerate(model, weights="int8", precision="int8", compile=True)
answer("tilemul, int8")
