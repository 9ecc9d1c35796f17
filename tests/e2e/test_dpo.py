"""DPO trains what plain PyTorch does with a second, frozen model. scripts/library-parity also holds it to TRL."""

import copy
import json
import math
import random

import pytest
import torch
from families import SGD, layout
from harness import assert_close, assert_same_run, config_beside_output, dry_run, refusal, train, zerotrain
from peft import PeftModel
from reference import (
    Reference,
    assert_matches,
    assert_same_updates,
    load_model,
    load_weights,
    make_optimizer,
    save_random_model,
)
from samples import examples_in, jsonl, rows_of, write
from test_lora import as_saved
from test_parallel import job_of, split
from test_served import CHATML, answered, asked
from tokenizer_kinds import save_tokenizer
from transformers import PreTrainedTokenizerFast

BETA = 0.3
ROW = 32


def made_up_pairs(count, seed=0):
    draw = random.Random(seed)
    text = lambda most: "".join(draw.choices("0123456789ABCDEFabc", k=draw.randint(1, most)))  # noqa: E731
    return [{"prompt": text(3), "chosen": text(6) + "+", "rejected": text(7) + "-"} for _ in range(count)]


PAIRS, HELD_OUT = made_up_pairs(60), made_up_pairs(11, seed=1)


def dpo_job(family, folder):
    return job_of(family, folder) | {
        "data.train": [write(folder / "pairs.jsonl", jsonl(PAIRS))],
        "data.validation": [write(folder / "held-out.jsonl", jsonl(HELD_OUT))],
        "data.tokenizer": "bytes",
        "data.sequence_length": ROW,
        "dpo.beta": BETA,
        "run.steps": 3,
        "optimizer.lr": 0.02,
    }


def log_probability(model, prompt, answer):
    ids = torch.tensor(list((prompt + answer).encode()))
    each = model(input_ids=ids[None, :-1]).logits[0].log_softmax(-1).gather(1, ids[1:, None])
    return each[len(prompt) - 1 :].sum()


def rewards_of(model, frozen, pairs):
    def gain(pair, side):
        with torch.no_grad():
            before = log_probability(frozen, pair["prompt"], pair[side])
        return log_probability(model, pair["prompt"], pair[side]) - before

    return torch.stack([BETA * (gain(pair, "chosen") - gain(pair, "rejected")) for pair in pairs])


def loss_of_rewards(rewards):
    return -torch.nn.functional.logsigmoid(rewards).mean()


def rows_in_order(pack):
    rows, room = [], 0
    for pair in PAIRS:
        length = 2 * len(pair["prompt"]) + len(pair["chosen"]) + len(pair["rejected"]) - 2
        if length > room or not pack:
            rows.append([])
            room = ROW
        rows[-1].append(pair)
        room -= length
    return rows


def train_plainly(settings, model):
    """Returns the run, and its last validation loss."""
    frozen, size = copy.deepcopy(model), settings["batch.global_size"]
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    optimizer = make_optimizer(settings, model, trained)
    result = Reference({name: parameter.detach().clone() for name, parameter in model.named_parameters()})
    rows = rows_in_order(settings.get("data.pack", True))
    for step in range(settings["run.steps"]):
        model.zero_grad()
        rewards = rewards_of(model, frozen, [pair for row in rows[step * size : (step + 1) * size] for pair in row])
        loss = loss_of_rewards(rewards)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained.values(), math.inf)
        optimizer.step()
        figures = {"loss": loss, "grad_norm": norm, "reward_margin": rewards.mean()}
        figures["reward_accuracy"] = rewards.gt(0).double().mean()
        result.steps.append({name: value.item() for name, value in figures.items()})
    result.weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
    return result, loss_of_rewards(rewards_of(model, frozen, HELD_OUT)).item()


@pytest.mark.parametrize(
    ("family", "how", "ranks"),
    [
        ("llama3", layout(3, "default"), 2),
        ("smollm2", layout(1, "default", "zero_bubble") | split(context=2), 4),
        ("gemma4", layout(2, "default", None, "full") | split(2, 2) | {"data.pack": False}, 4),
        ("gpt2", layout(1, "off", "1f1b"), 2),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_dpo_matches_plain_pytorch(tmp_path, family, how, ranks):
    settings = dpo_job(family, tmp_path) | how
    reference, validation = train_plainly(settings, load_model(settings["model.from"]))
    run = train(settings, ranks=ranks)
    assert_matches(run, reference)
    assert_close([run.column("loss")[0], run.validation[3]], [math.log(2), validation], 1e-5)
    for field in ("reward_margin", "reward_accuracy"):
        assert run.column(field)[1:] == pytest.approx(reference.column(field)[1:], abs=1e-4)


def test_after_a_resume_the_reference_is_still_the_starting_model(tmp_path):
    settings = dpo_job("llama3", tmp_path)
    reference, validation = train_plainly(settings, load_model(settings["model.from"]))
    train(settings | {"run.steps": 1, "data.validation": None})
    scores_new_pairs = train(settings | layout(3, "default") | {"run.steps": 2}, ranks=2)
    assert "scoring 11 pairs" in scores_new_pairs.stderr and "scoring 60" not in scores_new_pairs.stderr
    run = train(settings)
    assert "scoring" not in run.stderr
    assert_matches(run, reference)
    scored = zerotrain("eval", run.final, "--config", config_beside_output(settings), "--json").stdout
    assert_close([run.validation[3], json.loads(scored)["val_loss"]], [validation, validation], 1e-5)

    model = load_model(settings["model.from"])
    model.model.norm.weight.data += 1
    model.save_pretrained(settings["model.from"])
    other = settings | {"run.steps": 4, "data.validation_samples": 2}
    assert "is not the model that its run started from" in train(other, status=2).stderr


def test_dpo_with_lora_holds_no_second_model(tmp_path):
    settings = dpo_job("qwen2", tmp_path) | {"lora.rank": 3, "lora.targets": ["all-linear"]}
    start = train(settings | {"optimizer.lr": 0, "run.steps": 1, "run.output_dir": tmp_path / "start"})
    peft = PeftModel.from_pretrained(load_model(settings["model.from"]), start.folder / "adapter", is_trainable=True)
    reference, _ = train_plainly(settings, peft)
    run = train(settings | layout(3, "default"), ranks=2)
    assert_same_run(run, reference)
    assert_same_updates(as_saved(reference.start), load_weights(run.folder / "adapter"), as_saved(reference.weights))

    plain = settings | {"dpo.beta": None, "data.columns": {"completion": "chosen"}}
    held = [dry_run(job, "--fresh")["ranks"][0]["peak_by_purpose"]["parameters"] for job in (settings, plain)]
    assert held[0] == held[1]
    assert_close(
        start.column("peak_tensor_bytes"), [dry_run(settings, "--fresh")["ranks"][0]["peak_tensor_bytes"]], 0.05
    )


def test_the_doctor_proves_a_job_on_pairs(tmp_path):
    config = config_beside_output(dpo_job("qwen3", tmp_path) | split(2))
    assert "trains what one plain process does" in zerotrain("doctor", "--config", config, "--nproc-per-node", 2).stdout


@pytest.fixture
def chats(settings, tmp_path):
    save_tokenizer(tmp_path / "tokenizer", "qwen", chat_template=CHATML)
    keys = {"model.vocab_size": 600, "data.tokenizer": tmp_path / "tokenizer", "data.sequence_length": 128}
    return settings | keys | {"dpo.beta": BETA}


def examples_of(settings, record, **more):
    file = write(settings["run.output_dir"].parent / "one.jsonl", jsonl([record]))
    return examples_in(rows_of(settings | {"data.train": [file]} | more, 1))


def test_each_published_shape_of_a_pair_gives_the_same_examples(chats):
    earlier = [asked("the rope"), answered("holds"), asked("the tide")]
    good, bad = answered("comes"), answered("goes")
    expected = examples_of(chats, {"prompt": earlier, "chosen": [good], "rejected": [bad]})
    decode = PreTrainedTokenizerFast.from_pretrained(chats["data.tokenizer"]).decode
    assert [decode(labels) for _, labels in expected] == ["comes<|im_end|>", "goes<|im_end|>"]
    assert all("holds" in decode(tokens) for tokens, _ in expected)
    whole = {"chosen": [*earlier, good], "rejected": [*earlier, bad]}
    for record in [
        whole,
        whole | {"prompt": "the tide", "messages": whole["chosen"]},
        {"prompt": earlier, "chosen": "comes", "rejected": "goes"},
        {"conversations": earlier, "chosen": good, "rejected": bad},
        {"instruction": "the tide", "history": [["the rope", "holds"]], "chosen": "comes", "rejected": "goes"},
    ]:
        assert examples_of(chats, record) == expected, record
    texts = examples_of(chats, {"prompt": "the tide", "chosen": " comes", "rejected": " goes"})
    assert examples_of(chats, {"chosen": "the tide comes", "rejected": "the tide goes"}) == texts


def test_what_is_no_pair_or_does_not_fit_is_named(chats, tmp_path):
    def with_records(*records):
        return chats | {"data.train": [write(tmp_path / "some.jsonl", jsonl(records))]}

    pair = {"prompt": "the tide", "chosen": " comes", "rejected": " goes"}
    assert "add a [dpo] table" in refusal(with_records(pair) | {"dpo.beta": None})
    assert "some.jsonl:2: [dpo] trains on pairs" in refusal(with_records(pair, {"text": "x"}))
    assert "[dpo] needs records" in refusal(chats)
    asks = {"question": "the tide", "chosen": "it comes", "rejected": "it goes"}
    assert 'data.columns = { instruction = "question" }' in refusal(with_records(asks))
    long = pair | {"prompt": "the tide " * 50}
    assert "1 of 1 pairs are longer than a row" in refusal(with_records(long))
    notices = "\n".join(dry_run(with_records(pair, long, pair | {"rejected": " comes"}))["notices"])
    assert "1 of 3 pairs are left out" in notices and "teaches nothing" in notices


def test_a_run_agrees_with_trl(chats, tmp_path):
    trl = pytest.importorskip("trl")
    from datasets import Dataset

    keys = {key.removeprefix("model."): chats.pop(key) for key in list(chats) if key.startswith("model.")}
    base = save_random_model(tmp_path / "base", keys.pop("type"), keys)
    records = [{side: text if side == "prompt" else " " + text for side, text in pair.items()} for pair in PAIRS[:16]]
    settings = chats | SGD | {"model.from": base, "data.train": [write(tmp_path / "trl.jsonl", jsonl(records))]}
    run = train(settings | {"data.pack": False, "batch.global_size": 4, "run.steps": 4, "optimizer.weight_decay": 0})
    tokenizer = PreTrainedTokenizerFast.from_pretrained(settings["data.tokenizer"])
    tokenizer.pad_token = tokenizer.eos_token
    options = {"use_cpu": True, "bf16": False, "report_to": "none", "logging_steps": 1, "save_strategy": "no"}
    options |= {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_grad_norm": 1e9}
    options |= {"per_device_train_batch_size": 4, "max_steps": 4, "train_sampling_strategy": "sequential"}
    trainer = trl.DPOTrainer(
        load_model(base),
        load_model(base),
        args=trl.DPOConfig(tmp_path / "trl", beta=BETA, **options),
        train_dataset=Dataset.from_list(records),
        processing_class=tokenizer,
    )
    trainer.train()
    theirs = Reference({}, steps=[line for line in trainer.state.log_history if "loss" in line])
    assert_same_run(run, theirs)
    assert run.column("reward_margin") == pytest.approx(theirs.column("rewards/margins"), abs=1e-4)
    assert_same_updates(load_weights(base), load_weights(run.final), trainer.model.state_dict())
