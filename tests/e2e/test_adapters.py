"""Adapters as input and as output, and vocabularies that grow."""

import json
import shutil

import pytest
import torch
from families import SGD, layout
from harness import TINY_LLAMA, assert_close, assert_same_run, dry_run, refusal, tiny_settings, train, zerotrain
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from reference import assert_same_updates, load_model, load_weights, loss_of_step, save_random_model, train_reference
from samples import jsonl, write
from test_parallel import job_of, split
from test_served import CHATML, CHATS, FACTS, answered, asked
from test_validation import score
from tokenizer_kinds import save_tokenizer
from transformers import AutoTokenizer

EXPERTS = {"target_modules": ["o_proj"], "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}


def save_adapter(base, folder, **keys):
    """As PEFT writes it, with nothing left at its start. Returns the model."""
    torch.manual_seed(1)
    model = get_peft_model(load_model(base), LoraConfig(task_type="CAUSAL_LM", **{"r": 3, "lora_alpha": 5} | keys))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("llama3", {"target_modules": "all-linear", "use_rslora": True, "modules_to_save": ["lm_head"]}),
        ("smollm2", {"layers_to_transform": [1], "modules_to_save": ["embed_tokens", "lm_head"]}),
        ("gpt2", {"fan_in_fan_out": True}),
        ("qwen3_moe", EXPERTS),
        ("gpt_oss", EXPERTS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.filterwarnings("ignore")
def test_a_run_goes_on_from_pefts_adapter_or_trains_all_of_it_merged(tmp_path, family, keys):
    settings = job_of(family, tmp_path) | {"optimizer.lr": 0.02}
    base, adapter = settings["model.from"], tmp_path / "theirs"
    peft = save_adapter(base, adapter, **keys)
    first = loss_of_step(peft, settings, 1)
    settings |= {"model.from": adapter}
    merged = train(settings | split(2) | {"run.output_dir": tmp_path / "merged"}, ranks=2)
    assert_close(merged.column("loss")[:1], [first], 1e-5)
    assert "is merged into its base" in merged.stderr and not (merged.folder / "adapter").exists()

    run = train(settings | layout(3, "default") | {"lora.dropout": 0}, ranks=2)
    assert_same_run(run, train_reference(settings, peft))
    ours = run.folder / "adapter"
    assert json.loads((ours / "adapter_config.json").read_text())["base_model_name_or_path"] == str(base)
    for_peft = ours / "peft-0.18" if (ours / "peft-0.18").exists() else ours
    loaded = [load_model(run.final), PeftModel.from_pretrained(load_model(base), for_peft)]
    on_first_rows = settings | {"data.validation": settings["data.train"], "data.validation_samples": 8}
    losses = [loss_of_step(model, settings, 1) for model in loaded] + [score(ours, on_first_rows)]
    assert_close(losses, [loss_of_step(peft, settings, 1)] * 3, 1e-5)


def test_an_adapter_beside_full_weights_is_applied_to_them(llamas, tmp_path):
    folder = shutil.copytree(llamas[False], tmp_path / "both")
    save_adapter(llamas[True], folder)
    settings = tiny_settings(tmp_path, folder)
    theirs = loss_of_step(PeftModel.from_pretrained(load_model(llamas[False]), folder), settings, 1)
    assert abs(theirs - loss_of_step(load_model(llamas[False]), settings, 1)) > 1e-3
    assert_close(train(settings).column("loss")[:1], [theirs], 1e-5)


def test_an_adapter_that_cannot_be_continued_as_asked_is_refused_with_the_way_out(llamas, tmp_path):
    adapter = tmp_path / "adapter"
    save_adapter(llamas[False], adapter)
    settings = tiny_settings(tmp_path, adapter)
    assert "the adapter in model.from has 3; leave the key out" in refusal(settings | {"lora.rank": 4})
    assert "v_proj.lora_A.weight has no place" in refusal(settings | {"lora.targets": ["q_proj"]})
    config = json.loads((adapter / "adapter_config.json").read_text())
    narrow = save_random_model(tmp_path / "narrow", keys=TINY_LLAMA | {"hidden_size": 20})
    for change, said in [
        ({"use_dora": True}, "use_dora = true is not supported"),
        ({"init_lora_weights": "pissa"}, "merge_and_unload"),
        ({"r": "three"}, "not valid"),
        ({"base_model_name_or_path": str(tmp_path / "gone")}, "base_model_name_or_path must lead to"),
        ({"base_model_name_or_path": str(narrow)}, "do not fit it"),
    ]:
        write(adapter / "adapter_config.json", json.dumps(config | change))
        assert said in refusal(settings)


@pytest.mark.parametrize(
    ("family", "globs"),
    [
        ("smollm2", ["*lm_head*", "*.2.*norm*"]),
        ("qwen2", ["*.bias", "*.1.mlp.up_proj.*"]),
        ("gpt_oss", ["*.sinks", "*_bias"]),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_what_also_trains_goes_into_the_adapter(folder_of, tmp_path, family, globs):
    base = folder_of(family)
    settings = tiny_settings(tmp_path, base) | SGD | {"lora.targets": ["all-linear"], "lora.also_train": globs}
    run = train(settings | layout(3, "default"), ranks=2)
    loaded = PeftModel.from_pretrained(load_model(base), run.folder / "adapter")
    again = train(
        settings | {"model.from": run.folder / "adapter", "lora.also_train": None, "run.output_dir": tmp_path / "again"}
    )
    trained = loss_of_step(load_model(run.final), settings, 1)
    assert_close([loss_of_step(loaded, settings, 1), again.column("loss")[0]], [trained, trained], 1e-5)
    assert set(load_weights(again.folder / "adapter")) == set(load_weights(run.folder / "adapter"))
    assert sum("lora_" not in name for name in load_weights(run.folder / "adapter")) >= 4


def test_a_checkpoint_whose_factors_come_to_mean_something_else_gets_a_notice(llamas, tmp_path):
    base = shutil.copytree(llamas[False], tmp_path / "base")
    settings = tiny_settings(tmp_path, base) | {"lora.rank": 2, "lora.base_dtype": "nf4", "run.steps": 1}
    branch = settings | {"checkpoint.from": train(settings).folder, "run.output_dir": tmp_path / "on", "run.steps": 2}
    notices = "".join(dry_run(branch | {"lora.alpha": 64, "lora.base_dtype": None})["notices"])
    assert "lora.alpha is 64" in notices and "base is in NF4" in notices and "are not those" not in notices
    model = load_model(base)
    model.model.norm.weight.data += 1
    model.save_pretrained(base)
    for steps in (2, 3):
        assert "are not those that the checkpoint's factors" in train(settings | {"run.steps": steps}).stderr


def test_dropout_is_on_the_factors_input_alone_and_the_same_on_every_layout(tmp_path):
    settings = job_of("llama3", tmp_path) | {"lora.targets": ["all-linear", "lm_head"], "optimizer.lr": 0.5}
    plain = train(settings | {"run.output_dir": tmp_path / "plain"})
    settings |= {"lora.dropout": 0.5}
    eager = train(settings | layout(0, "off") | {"run.output_dir": tmp_path / "eager"})
    run = train(settings | split(2, 2) | layout(1, "default", None, "full"), ranks=4)
    assert_same_run(run, eager)
    assert_close(run.column("loss")[:1], plain.column("loss")[:1], 1e-6)
    assert run.column("grad_norm")[0] > 1.05 * plain.column("grad_norm")[0]
    assert json.loads((run.folder / "adapter/adapter_config.json").read_text())["lora_dropout"] == 0.5


@pytest.mark.parametrize("family", ["llama3", "gpt2", "gemma4-small"])
def test_a_larger_vocabulary_starts_at_the_mean_of_the_old_rows(tmp_path, family):
    settings = job_of(family, tmp_path) | {"model.vocab_size": 131, "optimizer.lr": 0}
    before = load_weights(settings["model.from"])
    after = load_model(train(settings | split(2) | layout(3, "default"), ranks=4).final).state_dict()
    grown = [name for name, tensor in before.items() if tensor.shape != after[name].shape]
    assert grown
    for name in grown:
        old = before[name]
        torch.testing.assert_close(after[name], torch.cat([old, old.mean(0).expand(131 - len(old), -1)]))


@pytest.fixture
def chat_job(tmp_path):
    """On a base model that has a tokenizer with ChatML's marks, and no template."""
    tokenizer, eos = save_tokenizer(tmp_path / "base", "qwen")
    sizes = {"hidden_size": 48, "num_hidden_layers": 2, "head_dim": 24, "tie_word_embeddings": True}
    keys = TINY_LLAMA | sizes | {"vocab_size": tokenizer.get_vocab_size(), "eos_token_id": eos}
    return tiny_settings(tmp_path, save_random_model(tmp_path / "base", keys=keys)) | {
        "data.train": [write(tmp_path / "chats.jsonl", jsonl(CHATS))],
        "data.chat_template": write(tmp_path / "chat.jinja", CHATML),
        "data.sequence_length": 64,
        "data.pack": False,
        "batch.global_size": 8,
        "batch.micro_size": 8,
        "lora.targets": ["all-linear"],
        "optimizer.lr": 0.01,
        "run.steps": 100,
    }


def test_frozen_tokens_that_were_never_trained_get_a_notice(chat_job):
    def notices(**more):
        return "".join(dry_run(chat_job | more)["notices"])

    assert "needs <|im_end|>, which the model seems" in notices()
    assert 'set lora.also_train = ["model.embed_tokens.weight"]' in notices()
    assert "untrained" not in notices(**{"lora.also_train": ["*embed*"]})
    base = chat_job["model.from"]
    tokenizer, model = AutoTokenizer.from_pretrained(base), load_model(base)
    model.generation_config.eos_token_id = [tokenizer.convert_tokens_to_ids("<|im_end|>")]
    model.save_pretrained(base)
    assert "untrained" not in notices()
    assert "needs <|cargo|>" in notices(**{"model.new_tokens": ["<|cargo|>"]})
    model.lm_head.weight.data[tokenizer.convert_tokens_to_ids("<|im_start|>")] = 0
    model.save_pretrained(base)
    assert "needs <|im_start|>, which" in notices()


def test_another_model_is_scored_and_continued_with_its_own_tokens(chat_job, tmp_path):
    settings = chat_job | {"run.steps": 1, "data.validation": chat_job["data.train"], "model.new_tokens": ["<|a|>"]}
    run = train(settings)
    other = settings | {"model.new_tokens": [FACTS[0][1]]}
    assert_close([score(run.final, other)], [run.validation[1]], 1e-5)
    other |= {"checkpoint.from": run.folder, "run.output_dir": tmp_path / "on", "run.steps": 2}
    assert 'rows were trained as ["<|a|>"]' in "".join(dry_run(other)["notices"])


@pytest.mark.filterwarnings("ignore")
def test_lora_learns_new_tokens_and_peft_given_only_the_adapter_produces_them(chat_job, tmp_path):
    write(chat_job["data.chat_template"], CHATML.replace("<|im_end|>", "<|over|>"))
    write(
        chat_job["data.train"][0],
        jsonl({"messages": [asked(q + "<|over|>"), answered("<|cargo|>" + a)]} for q, a in FACTS),
    )
    assert "<|over|>" in "".join(
        dry_run(chat_job | {"model.new_tokens": ["<|over|>"], "lora.also_train": ["*embed*"]})["notices"]
    )
    write(chat_job["data.train"][0], jsonl({"messages": [asked(q), answered("<|cargo|>" + a)]} for q, a in FACTS))
    settings = chat_job | {"model.new_tokens": ["<|cargo|>", "<|over|>"], "lora.also_train": ["*embed*"]}
    run = train(settings)
    adapter = shutil.move(run.folder / "adapter", tmp_path / "alone")
    for folder, model in [
        (run.final, load_model(run.final)),
        (adapter, AutoPeftModelForCausalLM.from_pretrained(adapter)),
    ]:
        tokenizer = AutoTokenizer.from_pretrained(folder)
        for question, answer in FACTS:
            ids = tokenizer.apply_chat_template([asked(question)], add_generation_prompt=True)["input_ids"]
            made = model.generate(input_ids=torch.tensor([ids]), do_sample=False, max_new_tokens=8)[0, len(ids) :]
            assert made[0] == len(tokenizer) - 2
            assert tokenizer.decode(made).startswith(f"<|cargo|>{answer}<|over|>")
    for model in (adapter, run.folder / "checkpoints/step-100"):
        assert zerotrain("generate", model, "--prompt", FACTS[0][0]).stdout.strip() == "<|cargo|>" + FACTS[0][1]
    again = train(
        settings | {"model.from": adapter, "run.steps": 1, "optimizer.lr": 0, "run.output_dir": tmp_path / "again"}
    )
    assert_same_updates(*[load_weights(adapter), load_weights(again.folder / "adapter"), load_weights(adapter)])
    assert "cannot be added to bytes" in refusal(
        settings | {"data.tokenizer": "bytes", "run.output_dir": tmp_path / "no"}
    )
