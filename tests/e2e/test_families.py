"""Each family trains the model that Transformers would, from any folder that Transformers writes."""

import json
import shutil
from itertools import accumulate, pairwise

import pytest
import torch
from families import DECODER, FAMILIES, GPT2, LLAMA3_ROPE, NO_DROPOUT, SGD, layout
from harness import (
    assert_close,
    assert_same_run,
    config_beside_output,
    dry_run,
    random_tokens,
    refusal,
    tiny_settings,
    train,
    write_tokens,
)
from reference import (
    assert_matches,
    load_model,
    load_weights,
    loss_of_step,
    save_random_model,
    train_reference,
)
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM


def copy_with(folder, to, **changes):
    """Copies a model, with other keys in its config.json; `...` removes one."""
    shutil.copytree(folder, to)
    config = json.loads((to / "config.json").read_text()) | changes
    (to / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value is not ...}))
    return to


@pytest.mark.parametrize(
    ("family", "how", "ranks"),
    [
        ("llama2", layout(0, "default"), 2),
        ("llama2", layout(2, "off"), 1),
        ("llama3", layout(1, "default", "interleaved", "selective"), 2),
        ("llama3", layout(3, "off"), 2),
        ("smollm2", layout(3, "default", None, "full"), 2),
        ("smollm2", layout(0, "off", "1f1b"), 2),
        ("mistral", layout(2, "default", "gpipe"), 2),
        ("mistral", layout(1, "off", None, "full"), 1),
        ("qwen2", layout(1, "default", "zero_bubble", "full"), 2),
        ("qwen2", layout(2, "off"), 2),
        ("qwen3", layout(2, "default", None, "selective"), 3),
        ("qwen3", layout(0, "off", "interleaved"), 2),
        ("qwen3_5", layout(3, "default", None, "selective"), 2),
        ("qwen3_5", layout(1, "default", "zero_bubble", "full"), 2),
        ("qwen3_5", layout(0, "off", "1f1b"), 2),
        ("gemma3", layout(3, "default", "1f1b", "full"), 4),
        ("gemma4", layout(3, "default", "gpipe", "selective"), 4),
        ("gemma4-small", layout(3, "default", "interleaved", "full"), 4),
        ("gemma4-small", layout(1, "default", "zero_bubble", "selective") | {"pipeline.stages": 3}, 3),
        ("gemma4-small", layout(2, "off", "1f1b", "full"), 2),
        ("phi3", layout(3, "default", "zero_bubble", "selective"), 4),
        ("smollm3", layout(3, "default", "1f1b", "full"), 2),
        ("granite", layout(3, "default", "interleaved", "selective"), 2),
        ("olmo3", layout(3, "default", "gpipe", "full"), 2),
        ("ministral3", layout(3, "default", "1f1b", "selective"), 2),
        ("gpt2", layout(3, "default", "zero_bubble"), 4),
        ("gpt2", layout(1, "off"), 2),
    ],
    ids=lambda value: "-".join(map(str, value.values())) if isinstance(value, dict) else None,
)
def test_each_tensor_of_a_family_moves_as_in_transformers(folder_of, tmp_path, family, how, ranks):
    settings = tiny_settings(tmp_path, folder_of(family)) | SGD
    assert_matches(train(settings | how, ranks=ranks), train_reference(settings))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_under_adamw_and_transformers_loads_the_result(folder_of, tmp_path, family):
    settings = tiny_settings(tmp_path, folder_of(family)) | {"data.validation_samples": 24}
    run = train(settings | {"data.validation": settings["data.train"]})
    assert_matches(run, train_reference(settings), updates=False)
    assert_close([loss_of_step(load_model(run.final), settings, 1)], [run.validation[3]], 1e-5)


def train_on_documents(settings, folder, lengths, row):
    """Packs documents of these lengths into two rows, and gives the run's settings and Transformers' result on each
    piece alone."""
    stream = [token for n in lengths for token in (*(3 + t % 90 for t in random_tokens(n - 1, seed=n)), 100)]
    settings = settings | SGD | {"data.train": [write_tokens(folder / "documents.bin", stream)], "run.steps": 2}
    settings |= {"data.sequence_length": row, "batch.global_size": 2, "batch.micro_size": 2}
    settings |= {"data.separate_documents": True, "model.eos_token_id": 100}
    pieces = list(pairwise(sorted({0, row, 2 * row, *(end for end in accumulate(lengths) if end < 2 * row)})))
    batch = [[torch.tensor(stream[begin + shift : end + shift]) for begin, end in pieces] for shift in (0, 1)]
    return settings, train_reference(settings, batch_of_step=lambda _: batch)


@pytest.mark.parametrize("family", FAMILIES)
def test_packed_examples_train_as_each_would_alone(folder_of, tmp_path, family):
    settings = tiny_settings(tmp_path, folder_of(family))
    settings, reference = train_on_documents(settings, tmp_path, [3, 9, 2, 5, 11], row=14)
    for mode in ("default", "off"):
        assert_matches(train(settings | {"compile.mode": mode, "run.output_dir": tmp_path / mode}), reference)


@pytest.mark.parametrize("lengths", [[401], [70, 1, 129, 64, 2, 140]], ids=["whole", "packed"])
def test_delta_net_carries_its_state_over_several_chunks(folder_of, tmp_path, lengths):
    settings = tiny_settings(tmp_path, folder_of("qwen3_5")) | {"run.threads": 2}
    settings, reference = train_on_documents(settings, tmp_path, lengths, row=200)
    assert_matches(train(settings), reference)


YARN = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0, "original_max_position_embeddings": 32}


@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}, "hidden_act": "relu"}),
        ("qwen3", {"rope_parameters": YARN, "max_position_embeddings": 128, "attention_bias": True}),
        ("gemma4_text", FAMILIES["gemma4"][1] | {"final_logit_softcapping": 0.05}),
        ("phi3", FAMILIES["phi3"][1] | {"original_max_position_embeddings": 13, "sliding_window": 5}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 17, "tie_word_embeddings": False}),
        ("gpt2", {"scale_attn_weights": False, "activation_function": "gelu"}),
    ],
)
def test_rarer_settings_match_transformers(tmp_path, model_type, keys):
    base = save_random_model(
        tmp_path / "base", model_type, (GPT2 | NO_DROPOUT if model_type == "gpt2" else DECODER) | keys
    )
    settings = tiny_settings(tmp_path, base) | SGD | {"run.steps": 1}
    run = train(settings)
    assert_matches(run, train_reference(settings))


def test_gpt2_draws_the_same_dropout_under_every_layout_and_none_in_validation(folder_of, tmp_path):
    settings = tiny_settings(tmp_path, folder_of("gpt2")) | {f"model.{key}": 0.1 for key in NO_DROPOUT} | SGD
    first = train(settings | {"data.validation": settings["data.train"], "data.validation_samples": 24})
    assert_close([loss_of_step(load_model(first.final), settings, 1)], [first.validation[3]], 1e-5)
    others = [
        (layout(3, "off", None, "full") | {"batch.micro_size": 4}, 2),
        (layout(2, "default", "zero_bubble", "selective") | {"batch.micro_size": 3}, 4),
    ]
    for how, ranks in others:
        assert_same_run(train(settings | how | {"run.output_dir": tmp_path / f"on-{ranks}"}, ranks=ranks), first)


@pytest.mark.parametrize("key", NO_DROPOUT)
def test_each_of_gpt2s_dropouts_changes_the_gradient_as_much_as_in_transformers(folder_of, tmp_path, key):
    """The masks differ, so this compares how far a step on one batch is from the step without dropout."""
    settings = tiny_settings(tmp_path, folder_of("gpt2")) | SGD | {"run.steps": 1, "batch.global_size": 96}
    plain = train_reference(settings).weights
    torch.manual_seed(0)
    theirs = train_reference(settings, load_model(folder_of("gpt2"), **{key: 0.3})).weights
    ours = load_weights(train(settings | {f"model.{key}": 0.3}).final)

    def distance(weights):
        return sum((weights[name] - plain[name]).square().sum().item() for name in plain) ** 0.5

    assert_close([distance(ours)], [distance(theirs)], 0.2)


@pytest.mark.parametrize(
    ("family", "old_keys"),
    [
        ("llama3", {"rope_theta": 50, "rope_scaling": LLAMA3_ROPE, "eos_token_id": [2, 5], "pretraining_tp": 1}),
        ("llama2", {"rope_scaling": {"type": "linear", "factor": 2.0}, "num_key_value_heads": ...}),
        ("qwen2", {"rope_theta": 1e6, "rope_scaling": None, "layer_types": ..., "use_sliding_window": False}),
    ],
)
def test_a_config_as_transformers_4_wrote_it_means_the_same(folder_of, tmp_path, family, old_keys):
    old = copy_with(
        folder_of(family), tmp_path / "old", rope_parameters=..., dtype=..., torch_dtype="float32", **old_keys
    )
    settings = tiny_settings(tmp_path, old) | SGD | {"run.steps": 1}
    run = train(settings)
    assert_matches(run, train_reference(settings))
    written = json.loads((run.final / "config.json").read_text())
    assert written["rope_theta"] == written["rope_parameters"]["rope_theta"] == old_keys.get("rope_theta", 10000)
    scaling = {"rope_type" if key == "type" else key: value for key, value in (old_keys["rope_scaling"] or {}).items()}
    assert written["rope_scaling"] == (scaling or None)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_weights_are_read_exactly(folder_of, tmp_path, dtype):
    load_model(folder_of("qwen2")).to(dtype).save_pretrained(tmp_path / "half", max_shard_size="40KB")
    settings = tiny_settings(tmp_path, tmp_path / "half") | SGD | {"run.steps": 1}
    assert_matches(train(settings), train_reference(settings))


@pytest.mark.parametrize(
    ("family", "mode"),
    [("gpt2", "default"), ("gpt2", "off"), ("qwen3", "default"), ("qwen3_5", "default"), ("gemma3", "default")],
)
def test_bf16_stays_close_to_transformers_in_fp32(folder_of, tmp_path, family, mode):
    settings = tiny_settings(tmp_path, folder_of(family)) | {"run.steps": 2}
    assert_same_run(
        train(settings | {"precision.dtype": "bf16", "compile.mode": mode}), train_reference(settings), 1e-2
    )


def test_gpt2_loads_from_the_names_and_buffers_of_its_first_release(folder_of, tmp_path):
    old = copy_with(folder_of("gpt2"), tmp_path / "old")
    weights = {name.removeprefix("transformer."): tensor for name, tensor in load_weights(old).items()}
    (old / "model.safetensors").unlink()
    save_file(weights | {"h.0.attn.bias": torch.ones(1, 1, 40, 40).tril()}, old / "model.safetensors")
    settings = tiny_settings(tmp_path, folder_of("gpt2")) | SGD | {"run.steps": 1}
    assert_matches(train(settings | {"model.from": old}), train_reference(settings))


def test_inline_keys_override_the_folders(folder_of, tmp_path):
    keys = {"num_hidden_layers": 2, "rms_norm_eps": 0.05, "sliding_window": 2}
    settings = tiny_settings(tmp_path, folder_of("mistral")) | SGD | {"run.steps": 1}
    run = train(settings | {f"model.{key}": value for key, value in keys.items()}, "--set", "model.rope_theta=20")
    rope = {"rope_type": "default", "rope_theta": 20.0}
    assert_matches(run, train_reference(settings, load_model(folder_of("mistral"), rope_parameters=rope, **keys)))
    assert "last 2 blocks" in run.stderr
    assert AutoConfig.from_pretrained(run.final).rope_parameters == rope


@pytest.mark.parametrize("family", ["qwen2", "gemma3", "gpt2"])
def test_a_random_start_is_spread_as_transformers_spreads_it(tmp_path, family):
    model_type, keys = FAMILIES[family]
    keys = {key: value for key, value in keys.items() if not key.endswith("token_id")}
    settings = {key: value for key, value in tiny_settings(tmp_path).items() if not key.startswith("model.")}
    settings |= {f"model.{key}": value for key, value in {"type": model_type, **keys}.items()}
    run = train(settings | {"optimizer.lr": 0, "run.steps": 1})
    config = AutoConfig.from_pretrained(run.final)
    assert family != "gpt2" or config.eos_token_id is None, "GPT-2's 50256 is outside this vocabulary"
    torch.manual_seed(0)
    theirs, ours = dict(AutoModelForCausalLM.from_config(config).named_parameters()), load_weights(run.final)
    assert set(ours) == set(theirs)
    for name, tensor in ours.items():
        expected = theirs[name].norm().item()
        if name.endswith("c_proj.weight"):
            # GPT-2's paper and Transformers 4 start these smaller. Transformers 5.9 means to, but matches no name.
            expected = config.initializer_range * (tensor.numel() / (2 * config.n_layer)) ** 0.5
        assert_close([tensor.norm().item()], [expected], 0.15, name)
    assert_close(run.column("loss"), [loss_of_step(load_model(run.final), settings, 1)], 1e-5)


def test_inherited_token_ids_outside_the_vocabulary_are_dropped(folder_of, tmp_path):
    ids = {"bos_token_id": 128000, "eos_token_id": [128001, 7, 9], "pad_token_id": 128004}
    base = copy_with(folder_of("llama3"), tmp_path / "base", **ids)
    (base / "generation_config.json").write_text(json.dumps(ids))
    final = train(tiny_settings(tmp_path, base) | {"run.steps": 1}).final
    for name in ("config.json", "generation_config.json"):
        assert [json.loads((final / name).read_text()).get(key) for key in ids] == [None, [7, 9], None]
    load_model(final)


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("mistral", {"model_type": "gemma2"}, ["gemma2", "the nearest is gemma3", "qwen3"]),
        ("llama2", {"architectures": ["LlamaForSequenceClassification"]}, ["LlamaForSequenceClassification"]),
        (
            "llama2",
            {"hidden_act": "mish", "quantization_config": {"bits": 4}, "partial_rotary_factor": 0.5},
            ["hidden_act", "mish", "quantization_config", "partial_rotary_factor"],
        ),
        ("llama2", {"rope_scaling": {"type": "longrope"}}, ["longrope", "short_factor of 5 numbers"]),
        ("gemma3", {"attn_logit_softcapping": 50.0}, ["attn_logit_softcapping"]),
        ("gemma4-small", {"num_kv_shared_layers": 4}, ["num_kv_shared_layers", "no earlier layer"]),
        ("llama2", {"rope_scaling": {"type": "dynamic", "factor": 2}, "max_position_embeddings": 8}, ["dynamic"]),
        ("gpt2", {"add_cross_attention": True, "n_positions": 8}, ["add_cross_attention", "sequence_length to 8"]),
        ("qwen3", {"intermediate_size": 54}, ["gate_proj.weight", "[53, 44]", "[54, 44]"]),
    ],
)
def test_what_would_change_the_arithmetic_is_refused_by_name(folder_of, tmp_path, family, changes, named):
    message = refusal(tiny_settings(tmp_path, copy_with(folder_of(family), tmp_path / "changed", **changes)))
    for words in [str(tmp_path / "changed"), *named]:
        assert words in message


def test_a_folder_with_only_its_config_is_planned_but_not_trained(folder_of, tmp_path):
    bare = copy_with(folder_of("gemma4-small"), tmp_path / "bare", max_position_embeddings=12)
    (bare / "model.safetensors").unlink()
    report = dry_run(tiny_settings(tmp_path, bare))
    assert report["parameters"] == load_model(folder_of("gemma4-small")).num_parameters()
    assert any("beyond the 12 positions" in notice for notice in report["notices"])
    assert "safetensors" in refusal(tiny_settings(tmp_path, bare))


def test_bad_inline_keys_are_refused_together_with_their_lines(settings):
    message = refusal(settings | {"model.hiden_act": "silu", "model.num_key_value_heads": 3, "model.eos_token_id": 101})
    lines = config_beside_output(settings | {"model.hiden_act": "silu"}).read_text().splitlines()
    line = 1 + lines.index('hiden_act = "silu"')
    assert f"out.toml:{line}: unknown key model.hiden_act; did you mean model.hidden_act?" in message
    assert "not a multiple of model.num_key_value_heads = 3" in message
    assert "from 0 to 100" in message


def test_pickled_weights_are_refused_with_the_command_that_converts_them(folder_of, tmp_path):
    pickled = copy_with(folder_of("llama2"), tmp_path / "pickled")
    torch.save(load_weights(pickled), pickled / "pytorch_model.bin")
    (pickled / "model.safetensors").unlink()
    message = refusal(tiny_settings(tmp_path, pickled))
    assert "pytorch_model.bin: pickled weights are refused" in message
    assert "save_pretrained" in message
