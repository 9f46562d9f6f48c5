"""`tilemul pack` on a model's folder."""

import os

import numpy as np
import pytest
import torch
import transformers
from test_cli import run  # noqa: F401
from test_pretrained import bert, edit_config, resnet
from tiny_models import IDS, decoder, error, logits
from transformers import AutoModel, AutoModelForCausalLM

import tilemul as tm
from tilemul.torch import accelerate, summary
from tilemul.transformers import TilemulConfig


def test_a_models_folder_becomes_a_packed_one(run, tmp_path):  # noqa: F811
    (model := decoder("mixtral")).save_pretrained("in")
    for name in ("tokenizer.json", "1_Pooling/config.json", "onnx/model.onnx", "tf_model.h5"):
        (tmp_path / "in" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "in" / name).write_text("{}")
    report = run("pack in out --format int4 --skip lm_head* --include *embed* --json")
    files = {x.name for x in (tmp_path / "out").iterdir()} - {
        "config.json",
        "generation_config.json",
    }
    assert files == {"model.safetensors", "tokenizer.json", "1_Pooling"}

    name = "model.layers.0.mlp.experts.down_proj"
    exact, found = model.get_parameter(name).detach().mT.numpy(), tm.load("out")[name].unpack()
    outcome = next(x for x in report["tensors"] if x["name"] == name)
    assert outcome["error"] == pytest.approx(
        np.linalg.norm(found - exact) / np.linalg.norm(exact), 1e-4
    )
    accelerate(model, {"": "int4", "model.embed_tokens": "int4"}, "int8", ["lm_head"])
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained("out")), logits(model))

    assert "not empty" in run("pack in out", 1)
    assert "not empty" in run("pack in in", 1)
    assert "packed already" in run("pack out other", 1)
    assert "matches no tensor" in run("pack in other --skip nothing", 1)
    assert "'nowhere'" in run("pack in nowhere/other", 1)
    run("pack in one.safetensors")
    (tmp_path / "in" / "model.safetensors.index.json").write_text("{,}")
    assert "index.json' cannot be loaded: it is not valid JSON" in run("pack in other", 1)
    edit_config(tmp_path / "in", hidden_size="wide")
    assert "config.json" in run("pack in other", 1)
    assert {x.name for x in tmp_path.iterdir()} == {"in", "out", "one.safetensors"}


def test_tensors_that_only_another_class_uses_are_kept(run, tmp_path):  # noqa: F811
    (model := bert(transformers.BertForPreTraining)).save_pretrained("in")
    model.config.architectures = ["BertForMaskedLM"]  # as bert-base-uncased has it
    model.config.save_pretrained("in")
    assert "packed as int8" in run("pack in out")
    base = AutoModel.from_pretrained("out")
    assert summary(base).swapped["encoder.layer.0.output.dense"] == "int8"
    torch.testing.assert_close(
        base(IDS).pooler_output, model.bert(IDS).pooler_output, atol=0.1, rtol=0
    )


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_truncated_pickle_is_named(run, is_zip):  # noqa: F811
    (model := bert(transformers.BertModel)).config.save_pretrained("in")
    torch.save(
        model.state_dict(), path := "in/pytorch_model.bin", _use_new_zipfile_serialization=is_zip
    )
    for size in (5000, 10, 0):
        os.truncate(path, size)
        assert "pytorch_model.bin' cannot be loaded: it is truncated" in run("pack in out", 1)
    with pytest.raises(ValueError, match=r"pytorch_model\.bin.*truncated"):
        AutoModel.from_pretrained("in", quantization_config=TilemulConfig(), dtype=torch.float32)


def test_spare_tensors_under_old_names_or_numbered_ones(run):  # noqa: F811
    (model := bert(transformers.BertForMaskedLM)).config.save_pretrained("old")
    state = {x.replace("Norm.weight", "Norm.gamma"): y for x, y in model.state_dict().items()}
    torch.save(state, "old/pytorch_model.bin")
    run("pack old a --format bfloat16")
    assert error(logits(type(model).from_pretrained("a")), logits(model)) < 0.02

    (model := resnet(transformers.ResNetForImageClassification)).save_pretrained("numbered")
    model.config.architectures = model.config.quantization_config = None
    model.config.save_pretrained("numbered")
    run("pack numbered b")
    assert tm.load("b")["classifier.1.weight"].tolist() == model.classifier[1].weight.tolist()
