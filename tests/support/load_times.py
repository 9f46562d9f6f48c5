"""Prints the time and the private memory that loading takes, each in a process of its own. Linux.

    python tests/support/load_times.py FOLDER [mixtral]

It writes a random Llama of 1.1 billion weights in bfloat16 there, or a Mixtral of 1.3 billion.
"""

import re
import select
import subprocess
import sys
from pathlib import Path

CHILD = """
import sys, time, numpy, torch
from transformers import AutoModelForCausalLM, LlamaForCausalLM, MixtralForCausalLM, logging
from tilemul.transformers import TilemulConfig
logging.disable_progress_bar()
numpy.ones(2 << 30, "u1")  # a virtual machine may take seconds to get unused memory from its host
print(flush=True)
start = time.perf_counter()
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], {options})
took, largest = time.perf_counter() - start, max(x.nbytes for x in model.parameters())
print(took, model.get_memory_footprint(), largest, flush=True)
sys.stdin.readline()
{after}
"""


def write(folder, kind):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_key_value_heads": 4}
    config = AutoConfig.for_model(kind, num_hidden_layers=22 if kind == "llama" else 4, **sizes)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    noise = torch.randn(max(x.numel() for x in model.parameters())).bfloat16() / 50
    for x in model.to_empty(device="cpu").parameters():
        x.data.copy_(noise[: x.numel()].view(x.shape))
    model.save_pretrained(folder)


def measure(title, folder, options="", after=""):
    for file in Path(folder).iterdir():  # so that the disk's speed does not count
        with file.open("rb") as opened:
            while opened.read(1 << 24):
                pass
    code = CHILD.format(options=options, after=after)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, folder], **pipes) as child:

        def private():
            return 1024 * int(
                re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{child.pid}/status").read_text())[1]
            )

        child.stdout.readline()
        peak = before = private()
        while not select.select([child.stdout], [], [], 0.005)[0]:
            peak = max(peak, private())
        took, size, largest = map(float, child.stdout.readline().split())
    print(
        f"{title}: {took:.2f} s, {took / size * 1e9:.2f} s/GB; the model has {size / 1e6:.0f} MB, "
        f"its largest float tensor {largest / 1e6:.0f}, and the peak is {(peak - before) / 1e6:.0f}"
    )


if __name__ == "__main__":
    kind = [*sys.argv, "llama"][2]
    if not (floats := Path(sys.argv[1]) / kind).exists():
        write(floats, kind)
    for format in ("int8", "int4"):
        saved, options = f"{floats}-{format}", f"quantization_config=TilemulConfig({format!r})"
        measure(f"to {format}", floats, options, f"model.save_pretrained({saved!r})")
        measure(f"saved {format}", saved)
