"""A model that also sees trains its language model, and comes out whole. What is frozen is written once."""

import copy
import shutil

import pytest
import torch
from families import FAMILIES, SGD, layout
from harness import assert_close, assert_same_run, dry_run, tiny_settings, train, zerotrain
from peft import PeftModel
from reference import assert_same_updates, load_weights, loss_of_step, train_reference, unsettle
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForImageTextToText

TOWER = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
WHOLES = {
    "qwen3_5": (
        "qwen3_5",
        {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 44},
    ),
    "gemma3": ("gemma3", TOWER | {"image_size": 32, "patch_size": 2}),
    "gemma4-small": ("gemma4", TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4}),
    "ministral3": ("mistral3", TOWER | {"model_type": "pixtral", "head_dim": 8, "image_size": 28, "patch_size": 14}),
}


def load_whole(folder):
    model, found = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not found["missing_keys"]
    return model


def save_whole(folder, family):
    text_type, keys = copy.deepcopy(FAMILIES[family])
    model_type, tower = WHOLES[family]
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, text_config={"model_type": text_type, **keys}, vision_config=dict(tower))
    unsettle(AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"do_resize": false}')
    if family == "qwen3_5":
        extra = {"mtp.fc.weight": torch.randn(3, 5).bfloat16()}
        save_file(load_weights(folder) | extra, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("family", WHOLES)
def test_the_language_model_trains_and_the_rest_comes_out_unchanged(tmp_path, family):
    base = save_whole(tmp_path / "base", family)
    settings = tiny_settings(tmp_path, base) | SGD
    reference = train_reference(settings, load_whole(base))
    run = train(settings | layout(3, "default"), ranks=2)
    assert_same_run(run, reference)
    assert_same_updates(reference.start, dict(load_whole(run.final).named_parameters()), reference.weights)
    before, after = load_weights(base), load_weights(run.final)
    assert {name: tensor.dtype for name, tensor in after.items()} == {k: v.dtype for k, v in before.items()}
    assert (run.final / "preprocessor_config.json").read_text() == '{"do_resize": false}'
    language = [t for name, t in reference.start.items() if "language_model" in name or "lm_head" in name]
    assert dry_run(settings)["parameters"] == sum(tensor.numel() for tensor in language)

    adapted = train(settings | {"lora.rank": 3, "optimizer.lr": 0.5, "run.output_dir": tmp_path / "lora"})
    with_adapter = PeftModel.from_pretrained(load_whole(base), adapted.folder / "adapter")
    merged = loss_of_step(load_whole(adapted.final), settings, 1)
    assert_close([loss_of_step(with_adapter, settings, 1)], [merged], 1e-5)
    assert merged < 0.9999 * adapted.column("loss")[0]


def test_frozen_tensors_are_stored_once_and_each_checkpoint_stands_alone(tmp_path):
    base = save_whole(tmp_path / "base", "qwen3_5")
    size = (base / "model.safetensors").stat().st_size
    settings = tiny_settings(tmp_path, base) | {"lora.rank": 1, "checkpoint.every": 1, "checkpoint.keep": 0}
    train(settings | {"run.steps": 2}, ranks=2)
    run = train(settings | {"run.steps": 4}, ranks=2)
    stored = {file.stat().st_ino: file.stat().st_size for file in run.folder.glob("checkpoints/*/*.safetensors")}
    assert size < sum(stored.values()) < 1.2 * size

    expected = load_weights(run.final)
    for gone in (base, run.final, *(run.folder / f"checkpoints/step-{step}" for step in (1, 2, 3))):
        shutil.rmtree(gone)
    zerotrain("export", run.folder, "--to", tmp_path / "again")
    torch.testing.assert_close(load_weights(tmp_path / "again"), expected, rtol=0, atol=0)
