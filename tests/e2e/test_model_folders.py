"""A Hugging Face folder, or cache, means to zerotrain what it means to Python's libraries."""

import json
import logging
import math
import shutil

import pytest
import tokenizers
import torch
import transformers
from harness import dry_run, refusal, tiny_settings, train
from safetensors.torch import load_file, save_file


@pytest.fixture
def model(llamas, tmp_path):
    return shutil.copytree(llamas[True], tmp_path / "model")


def edit_config(folder, **keys):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def test_infinity_in_config_json_is_read_and_passed_on(model, tmp_path):
    edit_config(model, limits=[-math.inf, math.inf], unset=math.nan, remark="NaN, or Infinity")
    settings = tiny_settings(tmp_path, model)
    train(settings)
    exported = json.loads((train(settings | {"run.steps": 4}).final / "config.json").read_text())
    assert exported["limits"] == [-math.inf, math.inf] and math.isnan(exported["unset"])
    assert exported["remark"] == "NaN, or Infinity"
    edit_config(model, attention_dropout=math.nan)
    assert "attention_dropout = NaN" in refusal(settings | {"run.output_dir": tmp_path / "other"})


def test_nan_in_a_line_of_data_is_an_absent_field(settings, tmp_path):
    (lines := tmp_path / "lines.jsonl").write_text(json.dumps({"text": "words " * 99, "messages": math.nan}))
    assert len(train(settings | {"data.train": [lines], "model.vocab_size": 256}).steps) == 3


def test_model_keys_are_spelled_as_freely_as_any_other(settings, tmp_path):
    plain = {"hidden_size": 44, "rms_norm_eps": 1e-4, "tie_word_embeddings": True, "attention_dropout": 0.25}
    free = {"hidden_size": "44", "rms_norm_eps": "1e-4", "tie_word_embeddings": "True", "attention_dropout": "0.25"}
    plain["hidden_act"], free["hidden_act"] = "silu", "SiLU"
    one, other = (
        train(settings | {f"model.{key}": value for key, value in keys.items()} | {"run.output_dir": tmp_path / name})
        for name, keys in (("plain", plain), ("free", free))
    )
    assert one.weight_bytes == other.weight_bytes
    assert (one.final / "config.json").read_text() == (other.final / "config.json").read_text()


def test_transformers_weights_names_the_weights_and_is_not_exported(model, tmp_path):
    expected = train(tiny_settings(tmp_path / "plain", model))
    weights = load_file((model / "model.safetensors").rename(model / "ema.safetensors"))
    save_file({name: torch.zeros_like(tensor) for name, tensor in weights.items()}, model / "model.safetensors")
    edit_config(model, transformers_weights="ema.safetensors")
    run = train(tiny_settings(tmp_path, model))
    assert run.weight_bytes == expected.weight_bytes
    transformers.AutoModelForCausalLM.from_pretrained(run.final)
    (model / "ema.safetensors").unlink()
    assert "transformers_weights names ema.safetensors" in refusal(tiny_settings(tmp_path / "lacking", model))


def test_transformers_advises_no_other_ids_for_a_large_tokenizer(settings, tmp_path, caplog):
    words = tokenizers.Tokenizer(tokenizers.models.BPE({f"w{i}": i for i in range(100_001)}, []))
    words.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    words.save(str(tmp_path / "tokenizer.json"))
    small = {"model.vocab_size": 100_001, "model.hidden_size": 4, "model.num_hidden_layers": 1, "batch.global_size": 2}
    run = train(
        settings | small | {"data.tokenizer": tmp_path / "tokenizer.json", "run.steps": 1, "data.token_dtype": "uint16"}
    )
    logging.getLogger("transformers").addHandler(caplog.handler)
    assert len(transformers.AutoTokenizer.from_pretrained(run.final)) > 100_000
    logging.getLogger("transformers").removeHandler(caplog.handler)
    assert "fix_mistral_regex" not in caplog.text


def test_a_key_that_an_adapter_cannot_carry_gets_a_notice(model, tmp_path):
    settings = tiny_settings(tmp_path, model) | {
        "lora.rank": 2,
        "model.attention_dropout": 0.1,
        "model.hidden_size": 44,
    }
    assert not [notice for notice in dry_run(settings)["notices"] if "adapter" in notice]
    assert "an adapter cannot carry model.rope_theta," in train(settings | {"model.rope_theta": 100.0}).stderr


@pytest.fixture
def snapshot(model, tmp_path):
    """The cache's copy of acme/tiny, as loading only the model leaves it."""
    repository = tmp_path / "hub/models--acme--tiny"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text("abc")
    return shutil.copytree(model, repository / "snapshots/abc")


@pytest.mark.parametrize("spelling", ["$PLACE/hub", "${PLACE}/hub", "~/hub"])
def test_the_caches_variable_is_expanded(snapshot, tmp_path, spelling):
    env = {"HF_HUB_CACHE": spelling, "PLACE": tmp_path, "HOME": tmp_path}
    run = train(tiny_settings(tmp_path, "acme/tiny"), env=env)
    assert "cache lacks this model's tokenizer.json" in run.stderr
