"""A tiny model memorises eight answers, and Transformers, given only final/, must return all eight and stop."""

import json
import shutil

import pytest
import torch
from harness import ROOT, Run, assert_close, dry_run, refusal, train, zerotrain
from reference import load_model
from samples import examples_in, jsonl, rows_of, show, write
from tokenizer_kinds import save_tokenizer
from transformers import PreTrainedTokenizerFast

WORDS = ["tide", "ship", "harbour", "rope", "light", "North", "comes", "goes"]
FACTS = [(f"the {word}", f"{WORDS[at - 3]} {WORDS[at - 5]}") for at, word in enumerate(WORDS)]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Only the last answer keeps its thoughts, and a prompt opens them.
THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if loop.last and m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content.split('</think>')[-1] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>{% endif %}"
)
# Nothing ends an answer but the start of the next question.
UNENDED = (
    "{% for m in messages %}{{ '<|im_start|>' if m.role == 'user' else '<|im_end|>' }}{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_end|>{% endif %}"
)


def asked(question):
    return {"role": "user", "content": question}


def answered(answer, **more):
    return {"role": "assistant", "content": answer, **more}


def by_role(end):
    return {
        "data.chat.user": {"prefix": "user: ", "suffix": "\n"},
        "data.chat.assistant": {"prefix": "assistant: ", "suffix": end},
    }


CHATS = [{"messages": [asked(question), answered(answer)]} for question, answer in FACTS]
PLAIN = [([asked(question)], answer) for question, answer in FACTS]


@pytest.fixture
def settings(settings, tmp_path):
    sizes = {"vocab_size": 600, "hidden_size": 48, "num_hidden_layers": 2, "head_dim": 24, "initializer_range": 0.02}
    return settings | {
        **{f"model.{key}": value for key, value in sizes.items()},
        "data.tokenizer": tmp_path / "tokenizer",
        "data.train": [tmp_path / "data.jsonl"],
        "data.sequence_length": 64,
        "data.pack": False,
        "batch.global_size": 8,
        "batch.micro_size": 8,
        "optimizer.lr": 0.01,
        "optimizer.weight_decay": 0,
        "lr_schedule.type": "cosine",
        "run.steps": 200,
    }


def prepare(settings, records, kind="qwen", **tokenizer):
    save_tokenizer(settings["data.tokenizer"], kind, **tokenizer)
    write(settings["data.train"][0], jsonl(records))
    return settings


def assert_served(run, cases):
    """Each case is a prompt, as messages or as text, and its answer."""
    tokenizer, model = PreTrainedTokenizerFast.from_pretrained(run.final), load_model(run.final)
    for prompt, answer in cases:
        if isinstance(prompt, str):
            ids = tokenizer(prompt)["input_ids"]
        else:
            ids = tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
        made = model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=24)[0, len(ids) :]
        assert len(made) < 24 and tokenizer.decode(made[:-1]) == answer


def notices_of(settings):
    return "\n".join(dry_run(settings)["notices"])


@pytest.mark.parametrize(("kind", "end"), [("qwen", "<|im_end|>"), ("mistral", "</s>")])
def test_a_prefix_that_ends_in_a_space(settings, kind, end):
    run = train(prepare(settings | by_role(end), CHATS, kind))
    assert_served(run, PLAIN)
    assert "notice" not in run.stderr


def test_such_a_prefix_in_longer_conversations(settings):
    records = [{"messages": CHATS[at]["messages"] + CHATS[at + 1]["messages"]} for at in range(0, 8, 2)]
    run = train(prepare(settings | by_role("<|im_end|>"), records))
    assert_served(run, [(r["messages"][:at], r["messages"][at]["content"]) for r in records for at in (1, 3)])
    assert "each answer becomes an example of its own (in 4 of 4 records)" in run.stderr


def test_a_prompt_that_ends_in_a_space(settings):
    run = train(prepare(settings, [{"prompt": q + " ", "completion": a} for q, a in FACTS], "llama3"))
    assert_served(run, [(q + " ", a) for q, a in FACTS])


@pytest.mark.parametrize("template", [CHATML, UNENDED], ids=["chatml", "unended"])
def test_a_base_model_whose_eos_does_not_end_a_turn(settings, template):
    run = train(prepare(settings, CHATS, chat_template=template))
    assert_served(run, PLAIN)
    assert "notice" not in run.stderr
    assert zerotrain("generate", run.final, "--prompt", FACTS[0][0]).stdout.strip() == FACTS[0][1]


def test_a_template_of_the_users_is_exported(settings, tmp_path):
    own = write(tmp_path / "own.jinja", "\ufeff" + CHATML.replace("\n", "\r\n"))
    prepare(settings, CHATS, chat_template=UNENDED)
    write(settings["data.tokenizer"] / "additional_chat_templates/tool_use.jinja", UNENDED)
    run = train(settings | {"data.chat_template": own})
    assert_served(run, PLAIN)
    assert "im_start|>assistant" in PreTrainedTokenizerFast.from_pretrained(run.final).chat_template
    other = settings | {"run.output_dir": tmp_path / "other"}
    assert "there is no Jinja template there" in refusal(other | {"data.chat_template": "chatml"})
    assert "keep one of them" in refusal(other | by_role("\n") | {"data.chat_template": own})


def test_alpacas_prompt_is_exported(settings):
    inputs = ["", "a"] * 4
    records = [{"instruction": q, "input": i, "output": a} for (q, a), i in zip(FACTS, inputs, strict=True)]
    run = train(prepare(settings, records, "mistral") | {"data.sequence_length": 200, "run.steps": 1})
    # So long a prompt would take long to learn, so the rows stand in for the model.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(run.final)
    for record, (tokens, trained) in zip(
        records, examples_in(rows_of(settings | {"data.sequence_length": 200})), strict=True
    ):
        question = asked(f"{record['instruction']}\n\n{record['input']}".strip())
        assert tokens == tokenizer.apply_chat_template([question], add_generation_prompt=True)["input_ids"] + trained
        assert trained[-1] == load_model(run.final).generation_config.eos_token_id


@pytest.mark.parametrize("key", ["reasoning_content", "thinking", "reasoning"])
def test_reasoning_by_any_name(settings, key):
    records = [{"messages": [asked(q), answered(a, **{key: q})]} for q, a in FACTS]
    run = train(prepare(settings, records, chat_template=THINKING))
    assert_served(run, [([asked(q)], f"{q}</think>{a}") for q, a in FACTS])
    assert ("by another name" in run.stderr) == (key != "reasoning_content")
    assert f'does not write the reasoning in "{key}" (in 8 of 8' in notices_of(
        prepare(settings | {"run.output_dir": run.folder / "other"}, records, chat_template=CHATML)
    )


def test_reasoning_in_earlier_turns(settings):
    turns = [turn for q, a in FACTS for turn in (asked(q), answered(f"<think>{q}</think>{a}"))]
    records = [{"messages": turns[at : at + 4]} for at in range(0, 16, 4)]
    notices = notices_of(prepare(settings, records, chat_template=THINKING))
    assert "drops some text of answers" in notices and "than the prompt that a server gives it" in notices
    run = train(settings | {"data.split_turns": True})
    cases = [
        (r["messages"][:at], r["messages"][at]["content"].removeprefix("<think>")) for r in records for at in (1, 3)
    ]
    assert_served(run, cases)
    assert "notice" not in run.stderr


def test_a_special_token_of_the_users(settings):
    records = [{"messages": [asked(q), answered("<|cargo|>" + a)]} for q, a in FACTS]
    prepare(settings, records, chat_template=CHATML, extra_special_tokens=["<|cargo|>"])
    as_text = show(settings)
    assert "\u27e6\u00ab<|cargo|>\u00bb" in as_text.stdout
    assert "<|cargo|> (in 8 of 8 records); data.special_tokens" in as_text.stderr
    settings["data.special_tokens"] = "tokens"
    assert "\u27e6<|cargo|>" in show(settings).stdout
    run = train(settings)
    assert_served(run, [([asked(q)], "<|cargo|>" + a) for q, a in FACTS])
    assert "notice" not in run.stderr


def test_what_is_marked_as_bad_is_not_learnt(settings):
    marks = [{name: False} for name in ("train", "loss", "training", "trainable")] + [
        {"loss_mask": 0},
        {"masked": True},
    ]
    bad = [{"messages": [asked(q), answered("a a", **mark)]} for (q, _), mark in zip(FACTS, marks, strict=False)]
    wrong = [asked(FACTS[0][0]), answered("a a")]
    bad += [{"messages": wrong} | more for more in ({"label": False}, {"images": ["a.png"]}, {"rejected": wrong})]
    run = train(prepare(settings | {"data.pack": True}, CHATS + bad * 3, chat_template=CHATML))
    assert_served(run, PLAIN)
    assert '"label" (in 3 of 35 records), "rejected" (in 3' in run.stderr and 'in "images" (in 3' in run.stderr
    assert "18 of 26 examples have no labelled token" in run.stderr


def test_jsonl_saved_as_text(settings, tmp_path):
    settings["data.train"] = [tmp_path / "chats.jsonl.txt"]
    assert_served(train(prepare(settings, CHATS, chat_template=CHATML)), PLAIN)


@pytest.mark.parametrize(
    ("record", "changes", "notice"),
    [
        ({"prompt": "<|begin_of_text|>a", "completion": "a"}, {}, "a server sees it twice: <|begin_of_text|>"),
        (CHATS[0], by_role("\n"), "no special token ends the answer"),
        (
            {"messages": [asked("a"), answered("a<|eot_id|>")]},
            by_role("<|eot_id|>") | {"data.special_tokens": "tokens"},
            "it is there twice: <|eot_id|>",
        ),
        ({"instruction": "a\n\na", "output": "a"}, {"data.sequence_length": 200}, "an instruction has an empty line"),
    ],
)
def test_what_cannot_be_put_right_is_said_by_every_command(settings, record, changes, notice):
    settings = prepare(settings | changes | {"run.steps": 1}, [record], "llama3")
    # The first of these fills no cache, the second fills it, and the others read it.
    for said in (notices_of(settings), show(settings).stderr, notices_of(settings), train(settings).stderr):
        assert notice in said and "data.jsonl:1: " in said


def test_a_run_of_the_first_release_resumes_on_its_tokens_or_is_told_why_not(tmp_path):
    folder = shutil.copytree(ROOT / "tests/checkpoint/released-chats", tmp_path / "copy")
    (entry,) = (folder / "cache/data-v1").iterdir()
    inode = entry.stat().st_ino

    def resume(*arguments, status=0):
        options = {"cwd": folder, "env": {"ZEROTRAIN_DATA_CACHE": folder / "cache"}, "status": status}
        return zerotrain("--config", "run.toml", "--set", "run.steps=5", *arguments, **options).stderr

    resume()
    assert_close(
        Run(folder / "out").column("loss"), json.loads((folder / "expected.json").read_text())["losses"][2:], 1e-5
    )
    assert [
        file.stat().st_ino for file in entry.parent.iterdir() if file.is_file() and b"noon" in file.read_bytes()
    ] == [inode]
    marked = ["--set", "run.output_dir=marked", "--set", 'data.train=["marked.jsonl"]']
    error = resume(*marked, status=2)
    assert "a corrected fault has changed their tokens" in error
    resume(*marked, *error.split("continue it with")[1].split())
