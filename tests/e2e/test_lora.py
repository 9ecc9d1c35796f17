"""LoRA trains the adapter that PEFT would, and costs the frozen weights nothing but themselves."""

import json

import pytest
import torch
from families import SGD, layout
from harness import assert_close, assert_same_run, dry_run, tiny_settings, train, zerotrain
from peft import LoraConfig, PeftModel, get_peft_model
from reference import assert_same_updates, load_model, load_weights, loss_of_step, train_reference

LORA = {"lora.rank": 3, "lora.alpha": 5}


def as_saved(weights):
    return {name.replace(".default", ""): tensor for name, tensor in weights.items() if "lora_" in name}


@pytest.mark.parametrize(
    ("family", "targets", "how", "ranks"),
    [
        ("llama3", None, layout(0, "default"), 2),
        ("qwen2", ["all-linear"], layout(1, "default", "zero_bubble", "selective"), 2),
        ("mistral", ["layers.3.mlp.up_proj", "lm_head"], layout(2, "off", "1f1b"), 4),
        ("qwen3", ["k_proj", "o_proj", "down_proj"], layout(3, "default", "interleaved", "full"), 4),
        ("qwen3_5", ["all-linear"], layout(3, "default", None, "selective"), 2),
        ("gemma4-small", ["all-linear"], layout(3, "default", "zero_bubble"), 2),
        ("gemma4-small", ["layers.0.self_attn.v_proj"], layout(0, "off", "1f1b"), 2),
        *[
            (name, None, layout(0, "default"), 1)
            for name in ("gemma3", "gemma4", "phi3", "smollm3", "granite", "olmo3", "ministral3")
        ],
        ("gpt2", None, layout(3, "off"), 2),
        ("gpt2", ["c_proj", "c_fc"], layout(2, "default") | {"zero.round_robin_gradients": True}, 3),
    ],
    ids=lambda value: "-".join(map(str, value.values())) if isinstance(value, dict) else None,
)
def test_lora_matches_peft_and_both_results_load(folder_of, tmp_path, family, targets, how, ranks):
    base = folder_of(family)
    settings = tiny_settings(tmp_path, base) | SGD | LORA | {"lora.targets": targets, "optimizer.lr": 0.5}
    # A rate of 0 gives the random start, which no layout changes.
    start = train(settings | {"optimizer.lr": 0, "run.steps": 1, "run.output_dir": tmp_path / "start"})
    peft = PeftModel.from_pretrained(load_model(base), start.folder / "adapter", is_trainable=True)
    reference = train_reference(settings, peft)

    run = train(settings | how, ranks=ranks)
    assert_same_run(run, reference)
    assert_same_updates(as_saved(reference.start), load_weights(run.folder / "adapter"), as_saved(reference.weights))
    loaded = [load_model(run.final), PeftModel.from_pretrained(load_model(base), run.folder / "adapter")]
    trained = loss_of_step(peft, settings, 1)
    assert_close([loss_of_step(model, settings, 1) for model in loaded], [trained, trained], 1e-5)
    assert trained < 0.999 * run.column("loss")[0]


def test_the_factors_start_as_pefts_do(folder_of, tmp_path):
    base = folder_of("llama3")
    run = train(tiny_settings(tmp_path, base) | {"lora.alpha": 16, "optimizer.lr": 0, "run.steps": 1})
    torch.manual_seed(0)
    theirs = as_saved(dict(get_peft_model(load_model(base), LoraConfig(r=8, lora_alpha=16)).named_parameters()))
    ours = load_weights(run.folder / "adapter")
    assert set(ours) == set(theirs)
    for name, tensor in ours.items():
        assert_close(
            [tensor.norm().item(), tensor.max().item()],
            [theirs[name].norm().item(), theirs[name].max().item()],
            0.15,
            name,
        )
    assert json.loads((run.folder / "adapter/adapter_config.json").read_text())["base_model_name_or_path"] == str(base)


@pytest.mark.parametrize(("zero", "mode"), [(1, "default"), (0, "off")])
def test_frozen_weights_cost_two_bytes_each_in_bf16(settings, zero, mode):
    """A gradient, a moment or an fp32 copy would add at least two more."""
    settings |= LORA | layout(zero, mode) | {"precision.dtype": "bf16", "run.steps": 2, "data.sequence_length": 4}
    settings |= {
        "model.hidden_size": 256,
        "model.intermediate_size": 512,
        "batch.global_size": 1,
        "batch.micro_size": 1,
    }
    parameters = dry_run(settings)["parameters"]
    run = train(settings)
    assert 2 * parameters < max(run.column("peak_tensor_bytes")) < 3 * parameters
    assert sum(file.stat().st_size for file in run.folder.glob("checkpoints/step-2/*")) < 2.5 * parameters


def test_a_lora_run_resumes_on_another_layout_and_exports_both_forms(folder_of, tmp_path):
    settings = tiny_settings(tmp_path, folder_of("smollm2")) | LORA | {"optimizer.lr": 0.03, "run.steps": 4}
    whole = train(settings | {"run.output_dir": tmp_path / "whole"})
    train(settings | layout(3, "default") | {"run.steps": 2}, ranks=2)
    resumed = train(settings | layout(0, "off"))
    assert_same_run(resumed, whole)

    zerotrain("export", resumed.folder, "--to", tmp_path / "again")
    for ours, theirs in [("again", "out/final"), ("again/adapter", "out/adapter")]:
        torch.testing.assert_close(load_weights(tmp_path / ours), load_weights(tmp_path / theirs), rtol=0, atol=0)


def test_a_target_that_is_no_linear_layer_is_refused_with_the_choices(folder_of, tmp_path):
    settings = tiny_settings(tmp_path, folder_of("gpt2")) | {"lora.targets": ["q_proj", "lm_head"]}
    message = train(settings, status=2).stderr
    assert '"q_proj"' in message
    assert '"lm_head"' in message
    assert "c_attn, c_fc, c_proj" in message
