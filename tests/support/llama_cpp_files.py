"""Writes GGUF files of the tiny models with llama.cpp's own converter and quantiser.

    python tests/support/llama_cpp_files.py SOURCE OUT

SOURCE is a checkout of llama.cpp, and `llama-quantize` must be on the path. Those in
tests/data/gguf/ were written so. The models have no tokeniser, so their vocabulary is made up.
"""

import json
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

from tiny_models import KINDS, decoder

TOKENS = [f"t{i}" for i in range(64)]


def set_vocab(converter):
    writer = converter.gguf_writer
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(TOKENS)
    writer.add_pad_token_id(0), writer.add_bos_token_id(1), writer.add_eos_token_id(2)


def write(source, model, target, preset):
    sys.path[:0] = [source, f"{source}/gguf-py"]
    import conversion

    kind = conversion.get_model_class(type(model).__name__)
    kind.set_vocab = set_vocab
    kind._SHARED_INPUT_MERGES = ()  # Transformers does not know Qwen3.5's merged tensors
    tokeniser = {"model": {"vocab": TOKENS}, "added_tokens": []}
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        Path(folder, "tokenizer.json").write_text(json.dumps(tokeniser))
        floats = f"{folder}/model.gguf"
        sys.argv = ["", folder, "--outfile", floats, "--outtype", "f32", "--model-name", "tiny"]
        sys.argv += ["--no-mtp"] * hasattr(kind, "opt_num_mtp_layers")
        runpy.run_path(f"{source}/convert_hf_to_gguf.py", run_name="__main__")
        subprocess.run(["llama-quantize", floats, target, preset], check=True, capture_output=True)


if __name__ == "__main__":
    source, folder = sys.argv[1], Path(sys.argv[2])
    for name in KINDS:
        write(source, decoder(name), folder / f"{name}.gguf", "BF16")
    write(source, decoder("gptoss"), folder / "gptoss-MXFP4.gguf", "MXFP4_MOE")
    write(source, decoder("qwen2"), folder / "qwen2-Q4_0.gguf", "Q4_0")
    wide = decoder("llama", 256, num_hidden_layers=1)  # K-quants need rows of 256
    write(source, wide, folder / "llama-Q4_K_M.gguf", "Q4_K_M")
