"""`from_gguf`, on files that llama.cpp wrote: see tests/support/llama_cpp_files.py."""

from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from tiny_models import KINDS, decoder, error, logits
from transformers import AutoModelForCausalLM

import tilemul as tm
from tilemul.torch import summary
from tilemul.transformers import from_gguf

DATA = Path(__file__).parent.parent / "data" / "gguf"


def rewritten(name, path, change=lambda fields, tensors: None, **options):
    reader = gguf.GGUFReader(DATA / name)
    fields = {
        key: (x.contents(), *x.types) for key, x in reader.fields.items() if "GGUF" not in key
    }
    tensors = {x.name: (x.data, x.tensor_type) for x in reader.tensors}
    change(fields, tensors)
    writer = gguf.GGUFWriter(path, fields.pop("general.architecture")[0], **options)
    for key, field in fields.items():
        writer.add_key_value(key, *field)
    for key, (data, kind) in tensors.items():
        writer.add_tensor(key, data, raw_dtype=kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("kind", KINDS)
def test_the_model_that_was_converted_comes_back(kind):
    model = from_gguf(DATA / f"{kind}.gguf")
    assert "bfloat16" in summary(model).swapped.values()
    assert error(logits(model), logits(decoder(kind))) < 1e-5


@pytest.mark.parametrize(
    ("name", "formats"), [("llama-Q4_K_M", {"q4_k", "q6_k"}), ("qwen2-Q4_0", {"int4", "int8"})]
)
def test_the_files_codes_give_what_transformers_loader_does(name, formats, tmp_path):
    pytest.importorskip("accelerate")  # which that loader asks for
    model = from_gguf(DATA / f"{name}.gguf")
    plain = AutoModelForCausalLM.from_pretrained(
        DATA, gguf_file=f"{name}.gguf", dtype=torch.float32
    )
    assert set(summary(model).swapped.values()) == formats
    assert "model.embed_tokens" in summary(model).swapped
    assert error(logits(model), logits(plain)) < 1e-5
    assert 0 < error(logits(from_gguf(DATA / f"{name}.gguf", "int8")), logits(plain)) < 0.05
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), logits(model))


def test_experts_stay_in_mxfp4(tmp_path):
    def decode(_, tensors):
        for name, (data, kind) in tensors.items():
            tensors[name] = gguf.dequantize(data, kind), gguf.GGMLQuantizationType.F32

    model = from_gguf(DATA / "gptoss-MXFP4.gguf")
    assert summary(model).swapped["model.layers.0.mlp.experts"] == "mxfp4"
    plain = from_gguf(rewritten("gptoss-MXFP4.gguf", tmp_path / "plain.gguf", decode))
    assert error(logits(model), logits(plain)) < 1e-5


def test_a_split_file_with_a_long_vocabulary(tmp_path):
    def lengthen(fields, tensors):
        _, *types = fields["tokenizer.ggml.tokens"]
        fields["tokenizer.ggml.merges"] = [f"{i} é" for i in range(5000)], *types
        fields["tokenizer.ggml.scores"] = [0.5] * 5000, types[0], gguf.GGUFValueType.FLOAT32

    options = {"split_max_tensors": 8, "small_first_shard": True}
    rewritten("llama.gguf", tmp_path / "m.gguf", lengthen, **options)
    parts = sorted(tmp_path.iterdir())
    for path in (parts[0], parts[-1], tmp_path):
        assert error(logits(from_gguf(path)), logits(decoder("llama"))) < 1e-5
    parts[0].write_bytes(parts[0].read_bytes()[:30000])
    with pytest.raises(ValueError, match=r"00001-of.*truncated"):
        from_gguf(tmp_path)


def _set(key, value):
    return lambda fields, _: fields.update({key: (value, *fields[key][1:])})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (_set("general.architecture", "rwkv6"), "architecture 'rwkv6'"),
        (_set("general.architecture", "t5"), "architecture 't5'"),
        (_set("llama.feed_forward_length", 64), r"blk.0.ffn_down.weight.*needs \(32, 64\)"),
        (_set("llama.block_count", 1), r"blk\.1\..*no place"),
        (_set("llama.block_count", 3), r"blk\.2\..*missing"),
        (_set("llama.attention.head_count", 0), ""),
        (lambda _, tensors: tensors.pop("blk.1.attn_k.weight"), "blk.1.attn_k.weight.*missing"),
        (lambda _, tensors: tensors.pop("token_embd.weight"), "token_embd.weight.*missing"),
    ],
)
def test_a_file_that_disagrees_with_its_metadata(change, message, tmp_path):
    with pytest.raises(ValueError, match=f"bad.gguf.*{message}"):
        from_gguf(rewritten("llama.gguf", tmp_path / "bad.gguf", change))


def test_another_kind_of_file(tmp_path):
    tm.save(tmp_path / "x.gguf", {"a": np.ones(1)})
    with pytest.raises(ValueError, match="not a GGUF file"):
        from_gguf(tmp_path / "x.gguf")
