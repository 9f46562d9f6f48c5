"""`TilemulConfig`: against `accelerate` on the whole float model, and through a saved folder."""

import copy
import json
import pickle
import shutil
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tiny_models import IDS, decoder, error, logits, randomised
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForCausalLM

import tilemul as tm
from tilemul.torch import accelerate, summary
from tilemul.transformers import TilemulConfig

KEPT = Path(__file__).parent.parent / "data" / "pretrained-version1"
QUERY = "model.layers.1.self_attn.q_proj.weight"


def load(folder, *arguments, kind=AutoModelForCausalLM, **options):
    return kind.from_pretrained(folder, quantization_config=TilemulConfig(*arguments, **options))


def holds_no_floats(model):
    return all(x.held.floats is None for x in model.parameters() if hasattr(x, "held"))


def bert(kind, **changes):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    return randomised(
        kind(transformers.BertConfig(vocab_size=64, num_hidden_layers=1, **sizes, **changes))
    )


def resnet(kind):
    return kind(transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1]))


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit_tensors(file, change):
    with safe_open(file, "pt") as opened:
        metadata = opened.metadata()
    change(tensors := {name: x.clone() for name, x in load_file(file).items()})
    save_file(tensors, file, metadata)


@pytest.fixture
def floats(tmp_path):
    decoder("llama").save_pretrained(tmp_path / "floats")
    return tmp_path / "floats"


@pytest.fixture
def saved(floats, tmp_path):
    load(floats, "int4").save_pretrained(tmp_path / "saved")
    return tmp_path / "saved"


EMBEDDING = {"": "int4", "model.embed_tokens": "int8", "lm_head": "bfloat16"}


@pytest.mark.parametrize(
    ("kind", "dtype", "arguments"),
    [
        ("llama", torch.bfloat16, (EMBEDDING, None, ["model.layers.0.mlp"])),
        ("llama3", torch.float32, ("int8", "int8")),  # tied
        ("gpt2", torch.float32, ("int4", None)),  # inputs first
        ("mixtral", torch.float32, ("int4", "int8", ["model.layers.0.mlp.experts"])),
        ("qwen3moe", torch.float32, ("int8", None)),
        ("gptoss", torch.float32, ("mxfp4", None)),
    ],
)
def test_loading_saving_and_loading_again(kind, dtype, arguments, tmp_path):
    decoder(kind).to(dtype).save_pretrained(tmp_path, max_shard_size="20KB")
    whole = accelerate(AutoModelForCausalLM.from_pretrained(tmp_path), *arguments)
    model = load(tmp_path, *arguments)
    model.save_pretrained(tmp_path / "out", max_shard_size="3KB")
    again, facts = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(facts.values())
    for each in (model, again, copy.deepcopy(again), pickle.loads(pickle.dumps(model))):
        assert holds_no_floats(each)
        assert vars(summary(each)) == vars(summary(whole))
        assert torch.equal(logits(each), logits(whole))

    stored = tm.load(tmp_path / "out")
    assert stored.keys() == dict(model.named_parameters()).keys()
    assert model.get_memory_footprint(False) == sum(x.nbytes for x in stored.values())


def test_other_classes_and_old_names(tmp_path):
    """BERT's first checkpoints call a norm's weight gamma, and repeat the tied table."""
    (model := bert(transformers.BertForMaskedLM)).config.save_pretrained(tmp_path)
    state = {x.replace("Norm.weight", "Norm.gamma"): y for x, y in model.state_dict().items()}
    torch.save(state, tmp_path / "pytorch_model.bin")
    skip = ["bert.encoder.layer.0.output"]
    fast = load(tmp_path, "int4", None, skip, kind=transformers.AutoModelForMaskedLM)
    assert fast.cls.predictions.decoder.weight is fast.bert.embeddings.word_embeddings.weight
    assert holds_no_floats(fast)
    assert torch.equal(logits(fast), logits(accelerate(model, "int4", skip=skip)))

    fast.save_pretrained(tmp_path / "out")
    base = AutoModel.from_pretrained(tmp_path / "out")
    assert torch.equal(base(IDS)[0], fast.bert(IDS)[0])
    assert summary(base).left["encoder.layer.0.output.dense"] == "skipped"
    assert summary(base).swapped["embeddings.word_embeddings"] == "int4"


def test_a_new_head_stays_in_floats_and_trains(tmp_path):
    kind = transformers.BertForSequenceClassification
    bert(kind).save_pretrained(tmp_path)
    load(tmp_path, kind=kind).save_pretrained(tmp_path / "out")
    for folder in (tmp_path, tmp_path / "out"):
        options = {"num_labels": 5, "quantization_config": TilemulConfig()}
        with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
            kind.from_pretrained(folder, **options)
        model = kind.from_pretrained(folder, ignore_mismatched_sizes=True, **options)
        assert summary(model).swapped["classifier"] == "float32"
        model(IDS, labels=torch.tensor([4])).loss.backward()
        assert model.classifier.weight.grad.shape == (5, 32)


def test_a_new_head_of_numbered_modules(tmp_path):
    resnet(transformers.ResNetModel).save_pretrained(tmp_path)
    model = load(tmp_path, kind=transformers.ResNetForImageClassification)
    assert summary(model).swapped["classifier.1"] == "float32"


def test_what_is_saved_is_the_model_as_it_is_now(floats):
    model = load(floats, None, None, ["model.layers.0"])
    accelerate(model, "int4", "int8", ["model.layers.1"], calibrate=logits)
    with torch.no_grad():
        model.lm_head.weight[0] += 1e-4
    wanted = logits(model)
    model.save_pretrained(floats)  # over the file that it was read from
    again = AutoModelForCausalLM.from_pretrained(floats)
    assert summary(again).swapped == summary(model).swapped
    assert torch.equal(logits(again), wanted)
    assert torch.equal(logits(model), wanted)


@pytest.mark.parametrize("variant", [None, "small"])
def test_shards_and_a_single_file_replace_each_other(floats, tmp_path, variant):
    model, folder = load(floats, "int4"), tmp_path / "out"
    for size in ("1GB", "5KB", "1GB"):
        model.model.norm.weight.data += 1
        model.save_pretrained(folder, max_shard_size=size, variant=variant)
        again = AutoModelForCausalLM.from_pretrained(folder, variant=variant)
        assert torch.equal(logits(again), logits(model))
        assert tm.load(folder)["model.norm.weight"].tolist() == model.model.norm.weight.tolist()


def test_a_models_base_is_saved_packed_too(floats, tmp_path):
    model = load(floats, skip=["lm_head"])
    model.model.save_pretrained(tmp_path / "base")
    assert torch.equal(AutoModel.from_pretrained(tmp_path / "base")(IDS)[0], model.model(IDS)[0])
    model.save_pretrained(tmp_path / "whole")
    assert torch.equal(
        logits(AutoModelForCausalLM.from_pretrained(tmp_path / "whole")), logits(model)
    )


def test_another_state_dict_is_refused(floats, tmp_path):
    state = (model := load(floats)).state_dict()
    with pytest.raises(ValueError, match=f"state_dict.*{QUERY}"):
        model.save_pretrained(tmp_path / "out", state_dict=state | {QUERY: state[QUERY] * 2})
    assert not (tmp_path / "out").exists()
    model.save_pretrained(tmp_path / "out", state_dict=state)
    assert tm.load(tmp_path / "out")[QUERY].format == "int8"


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_an_adapter_is_saved_as_an_ordinary_one(saved, tmp_path):
    peft = pytest.importorskip("peft")
    model, again = (AutoModelForCausalLM.from_pretrained(saved) for _ in range(2))
    model.add_adapter(peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    assert not model.get_parameter(QUERY).held.floats
    assert all(type(x) is np.ndarray for x in tm.load(tmp_path / "adapter").values())
    again.load_adapter(str(tmp_path / "adapter"))
    assert error(logits(again), logits(model)) < 0.02  # the head comes back as floats


def test_a_saved_model_takes_another_precision_and_compiles(saved):
    rounded, model = (
        logits(AutoModelForCausalLM.from_pretrained(saved)),
        load(saved, precision=None),
    )
    assert set(summary(model).swapped.values()) == {"int4"}
    assert 0 < error(rounded, logits(model)) < 0.05
    assert "forward" in vars(load(saved, compile=True))
    with pytest.warns(UserWarning, match="packed already"):
        load(saved, "mxfp4")


def test_gpt_oss_stays_in_mxfp4(tmp_path):
    (model := decoder("gptoss", 64, intermediate_size=32)).save_pretrained(tmp_path)
    generator = torch.Generator().manual_seed(0)
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])

    def to_blocks(tensors):
        for name in [x for x in tensors if x.endswith("_proj")]:
            count, k, n = tensors.pop(name).shape
            codes = torch.randint(16, (count, n, k // 32, 32), generator=generator)
            exponents = torch.randint(120, 124, codes.shape[:-1], generator=generator)
            values = levels[codes % 8] * (1 - codes // 8 * 2) * 2.0 ** (exponents[..., None] - 127)
            model.get_parameter(name).data = values.flatten(2).mT.contiguous()
            tensors[f"{name}_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4).byte()
            tensors[f"{name}_scales"] = exponents.byte()

    edit_tensors(tmp_path / "model.safetensors", to_blocks)
    edit_config(tmp_path, quantization_config={"quant_method": "mxfp4"})
    load(tmp_path, None, None).save_pretrained(tmp_path / "out")
    for fast in (
        load(tmp_path, None, None),
        AutoModelForCausalLM.from_pretrained(tmp_path / "out"),
    ):
        assert summary(fast).swapped["model.layers.1.mlp.experts"] == "mxfp4"
        assert error(logits(fast), logits(model)) < 1e-5


def test_a_pipeline(tmp_path):
    bert(transformers.BertForSequenceClassification).save_pretrained(tmp_path)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good"]
    transformers.BertTokenizer({x: i for i, x in enumerate(words)}).save_pretrained(tmp_path)
    options = {"quantization_config": TilemulConfig()}
    plain = transformers.pipeline("text-classification", str(tmp_path))
    fast = transformers.pipeline("text-classification", str(tmp_path), model_kwargs=options)
    assert set(summary(fast.model).swapped.values()) == {"int8"}
    assert fast("good")[0]["score"] == pytest.approx(plain("good")[0]["score"], abs=0.02)

    library = pytest.importorskip("sentence_transformers")
    library.SentenceTransformer(str(tmp_path), model_kwargs=options).save(str(tmp_path / "out"))
    plain, fast = (library.SentenceTransformer(str(x)) for x in (tmp_path, tmp_path / "out"))
    assert set(summary(fast).swapped.values()) == {"int8"}
    np.testing.assert_allclose(fast.encode("good"), plain.encode("good"), atol=0.1)


def test_the_first_version_opens_on_any_machine(isa):
    model = AutoModelForCausalLM.from_pretrained(KEPT)
    assert set(summary(model).swapped.values()) == {"int4", "int8", "bfloat16"}
    assert_close(logits(model), torch.tensor(np.load(KEPT / "logits.npy")), atol=1e-4, rtol=0)


def test_without_tilemul_a_saved_model_is_refused(saved):
    edit_config(saved, quantization_config={"quant_method": "one that is not registered"})
    with pytest.raises(RuntimeError, match="mismatched"):
        AutoModelForCausalLM.from_pretrained(saved)


def _truncate(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-10])


def _tensors(change):
    return lambda folder: edit_tensors(folder / "model.safetensors", change)


DAMAGE = [
    (_truncate, "tensor '.*truncated"),
    (lambda x: edit_config(x, intermediate_size=64), r"mlp.down_proj.weight.*\(32, 64\)"),
    (lambda x: edit_config(x, vocab_size=65), r"embed_tokens.weight.*\(65, 32\)"),
    (lambda x: edit_config(x, num_hidden_layers=3), r"layers\.2\..*lacks it"),
    (_tensors(lambda x: x.pop(QUERY)), f"{QUERY}.*(lacks it|missing)"),
]


@pytest.mark.parametrize(
    ("damage", "message"),
    [*DAMAGE, (_tensors(lambda x: x[QUERY][3].fill_(torch.nan)), f"{QUERY}.*NaN")],
)
def test_a_damaged_checkpoint(floats, damage, message):
    damage(floats)
    with pytest.raises(ValueError, match=f"model.safetensors.*{message}"):
        load(floats)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        *DAMAGE,
        (lambda x: edit_config(x, num_hidden_layers=1), r"layers\.1\..*no such tensor"),
        (_tensors(lambda x: x.pop(f"{QUERY}:scales")), f"{QUERY}:scales.*missing"),
        (_tensors(lambda x: x[f"{QUERY}:codes"][0, 0].add_(1)), f"{QUERY}:codes.*changed"),
        (_tensors(lambda x: x["model.norm.weight"].zero_()), "model.norm.weight.*changed"),
    ],
)
def test_a_damaged_saved_model(saved, damage, message):
    damage(saved)
    with pytest.raises(ValueError, match=f"model.safetensors.*{message}"):
        AutoModelForCausalLM.from_pretrained(saved)


def test_a_missing_expert(tmp_path):
    decoder("mixtral").save_pretrained(tmp_path)
    name = "model.layers.0.block_sparse_moe.experts.1.w3.weight"
    edit_tensors(tmp_path / "model.safetensors", lambda x: x.pop(name))
    with pytest.raises(ValueError, match=r"model.safetensors.*layers.0.block_sparse_moe.*\(3, 64"):
        load(tmp_path)


def test_a_shard_of_another_model_and_a_later_version(floats, tmp_path):
    for name in ("int4", "mxfp4"):
        load(floats, name).save_pretrained(tmp_path / name, max_shard_size="10KB")
    shutil.copy(next((tmp_path / "mxfp4").glob("model-00002*")), tmp_path / "int4")
    with pytest.raises(ValueError, match=r"model-00002.* was not saved with"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "int4")
    edit_config(tmp_path / "mxfp4", quantization_config={"quant_method": "tilemul", "version": 2})
    with pytest.raises(ValueError, match="version 2"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "mxfp4")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "int3"}, "int3"),
        ({"precision": "fast"}, "precision"),
        ({"weights": "bfloat16", "group": 32}, "group"),
        ({"weights": {"": "int4"}, "group": 0}, "group must"),
        ({"skip": ["lm_haed"]}, "lm_head"),
        ({"weights": {"model.norm": "int8"}}, "nothing can be swapped"),
    ],
)
def test_bad_arguments(floats, options, message):
    with pytest.raises(ValueError, match=message):
        load(floats, **options)


def test_the_floats_are_never_all_in_memory(tmp_path):
    """The file's bfloat16 is converted, so floats that were kept would be the process's own."""
    decoder("mixtral").bfloat16().save_pretrained(tmp_path)
    live = []

    def watch(name, floats, packed):
        assert not any(x() is not None for x in live)
        live.append(weakref.ref(floats.untyped_storage()))

    (config := TilemulConfig()).handover.watchers.append(watch)
    fast = AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype=torch.float32, quantization_config=config
    )
    assert len(live) == 2 * (4 + 2 * 3) + 1  # an expert at a time
    assert not any(x() is not None for x in live)
    assert holds_no_floats(fast)


class TestAnEmptyModel:
    @staticmethod
    def empty(model):
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(model.config).eval()

    def test_it_takes_a_whole_checkpoint(self, tmp_path):
        decoder("gpt2").save_pretrained(tmp_path)
        (model := load(tmp_path, "int4")).save_pretrained(tmp_path)
        empty = accelerate(self.empty(model), tm.load(tmp_path), "int8")
        assert torch.equal(logits(empty), logits(model))
        assert empty.lm_head.weight is empty.transformer.wte.weight

    @pytest.mark.parametrize("weights", [None, "int8", "all but a buffer"])
    def test_it_is_never_left_empty(self, saved, weights):
        empty = self.empty(decoder("llama"))
        is_whole = weights == "all but a buffer"
        with pytest.raises(
            ValueError, match=f"{'inv_freq' if is_whole else 'weight'}' is on the meta"
        ):
            accelerate(empty, tm.load(saved) if is_whole else weights)
        assert not summary(empty).swapped
        assert all(x.is_meta for x in empty.parameters())
