"""`zerotrain generate` writes the text that Transformers would."""

import json
import shutil
from collections import Counter

import pytest
import torch
from families import FAMILIES
from harness import ROOT, train, zerotrain
from reference import load_model, save_random_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

VOCABULARY = 331
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\n' + m['content'] + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
PROMPT = "The tide, é"


@pytest.fixture(scope="module")
def tokenizer():
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<|im_end|>", "<|im_start|>", "<pad>", "<s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train([str(ROOT / "configs/corpus/harbour.txt")], trainer)
    bpe.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 3)])
    return PreTrainedTokenizerFast(tokenizer_object=bpe, bos_token="<s>", eos_token="<|im_end|>")


@pytest.fixture
def folder_with(tokenizer, tmp_path):
    """Saves a random model whose large weights make each token depend on all earlier ones."""

    def save(family, chat_template=None):
        model_type, keys = FAMILIES[family]
        keys = keys | {"vocab_size": VOCABULARY, "initializer_range": 0.4}
        if family.startswith("gemma"):
            keys["tie_word_embeddings"] = False  # Or the scaled embedding would only repeat its token.
        folder = save_random_model(tmp_path / family, model_type, keys)
        tokenizer.save_pretrained(folder)
        if chat_template:
            (folder / "chat_template.jinja").write_text(chat_template)
        return folder

    return save


def generate(folder, *arguments, prompt=PROMPT):
    return zerotrain("generate", folder, "--prompt", prompt, *arguments).stdout.removesuffix("\n")


def greedy_ids(folder, ids, count):
    return load_model(folder).generate(torch.tensor([ids]), do_sample=False, max_new_tokens=count)[0].tolist()


def text_of(tokenizer, ids):
    """As a pipe in text mode delivers it."""
    return tokenizer.decode(ids, skip_special_tokens=True).replace("\r\n", "\n").replace("\r", "\n")


@pytest.mark.parametrize("family", FAMILIES)
def test_the_text_is_transformers_greedy_text(folder_with, tokenizer, family):
    folder = folder_with(family)
    ids = greedy_ids(folder, tokenizer(PROMPT).input_ids, 20)
    assert len(set(ids[-20:])) > 3
    assert generate(folder, "--max-new-tokens", 20) == text_of(tokenizer, ids)


def test_a_chat_model_answers_through_its_template_unless_raw(folder_with, tokenizer):
    folder = folder_with("llama3", CHATML)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": PROMPT}]
    ids = AutoTokenizer.from_pretrained(folder).apply_chat_template(messages, add_generation_prompt=True).input_ids
    answer = text_of(tokenizer, greedy_ids(folder, ids, 9)[len(ids) :])
    assert generate(folder, "--max-new-tokens", 9, "--system", "Be brief.") == answer
    raw = text_of(tokenizer, greedy_ids(folder, tokenizer(PROMPT).input_ids, 9))
    assert generate(folder, "--max-new-tokens", 9, "--raw") == raw


def test_the_generation_config_gives_the_end_tokens_and_the_repetition_penalty(folder_with, tokenizer):
    folder, prompt = folder_with("gpt2"), tokenizer(PROMPT).input_ids
    plain = greedy_ids(folder, prompt, 20)
    (folder / "generation_config.json").write_text(json.dumps({"repetition_penalty": 3.0}))
    penalised = greedy_ids(folder, prompt, 20)
    assert penalised[:-3] != plain[:-3]
    settings = {"repetition_penalty": 3.0, "eos_token_id": [0, penalised[-3]]}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    ended = greedy_ids(folder, prompt, 20)
    assert len(ended) < len(penalised)
    assert generate(folder, "--max-new-tokens", 20) == text_of(tokenizer, ended)


def test_draws_follow_the_seed_and_stay_within_top_p(folder_with, tokenizer):
    folder = folder_with("llama3")
    drawn = Counter(generate(folder, "--max-new-tokens", 8, "--temperature", 1, "--seed", seed) for seed in (1, 1, 2))
    assert sorted(drawn.values()) == [1, 2]
    greedy = text_of(tokenizer, greedy_ids(folder, tokenizer(PROMPT).input_ids, 8))
    assert generate(folder, "--max-new-tokens", 8, "--temperature", 1, "--top-p", 0.001) == greedy


def test_a_model_trained_from_a_random_start_ends_where_its_documents_did(settings, tokenizer, tmp_path):
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    (tmp_path / "lines.jsonl").write_text('{"text": "The tide, é comes in."}\n' * 100)
    settings |= {"data.train": [tmp_path / "lines.jsonl"], "data.tokenizer": tmp_path / "tokenizer"}
    settings |= {"model.vocab_size": VOCABULARY, "model.num_hidden_layers": 1, "batch.global_size": 8}
    run = train(settings | {"run.steps": 60, "optimizer.lr": 0.01, "data.sequence_length": 24})
    assert generate(run.folder) == generate(run.final, "--dtype", "bf16") == "The tide, é comes in."

    shutil.rmtree(run.final)
    assert generate(run.folder) == generate(run.folder / "checkpoints/step-60") == "The tide, é comes in."


def test_the_roles_that_a_model_was_trained_with_become_its_chat_template(settings, folder_with, tmp_path):
    turns = [{"role": "user", "content": PROMPT}, {"role": "assistant", "content": "It comes in."}]
    (tmp_path / "chats.jsonl").write_text((json.dumps({"messages": turns}) + "\n") * 10)
    settings = {key: value for key, value in settings.items() if not key.startswith("model.")}
    settings |= {"model.from": folder_with("gpt2", CHATML), "model.eos_token_id": 9, "model.n_layer": 1}
    settings |= {"data.chat.user": {"prefix": "Q'\\ {{", "suffix": "\r\n"}}
    settings |= {"data.chat.assistant": {"prefix": "é:\n", "suffix": "<|im_start|>\n"}}
    settings |= {"data.train": [tmp_path / "chats.jsonl"], "data.sequence_length": 40, "batch.global_size": 2}
    run = train(settings | {"run.steps": 60, "optimizer.lr": 0.02})
    text = AutoTokenizer.from_pretrained(run.final).apply_chat_template(turns, tokenize=False)
    assert text == f"<s>Q'\\ {{{{{PROMPT}\r\né:\nIt comes in.<|im_start|>\n"
    assert json.loads((run.final / "generation_config.json").read_text())["eos_token_id"] == [0, 9, 1]
    assert generate(run.final) == "It comes in."
    refused = zerotrain("generate", run.final, "--prompt", "a", "--system", "b", status=2)
    assert "trained without system turns" in refused.stderr


def test_gpt2_stops_at_its_last_position_and_bad_requests_are_refused(folder_with):
    folder = folder_with("gpt2")
    assert "at most 40 tokens" in zerotrain("generate", folder, "--prompt", PROMPT).stderr

    def refusal(*arguments, prompt=PROMPT):
        done = zerotrain("generate", folder, "--prompt", prompt, *arguments, status=2)
        assert done.stdout == ""
        return done.stderr

    assert "at most 40; shorten it" in refusal(prompt="é" * 30)
    assert "needs a chat template" in refusal("--system", "Be brief.")
    message = refusal("--max-new-tokens", 0, "--seed", 3)
    assert "--max-new-tokens: it must be at least 1" in message
    assert "--seed: it has no effect" in message
    (folder / "tokenizer.json").unlink()
    assert "no tokenizer.json" in refusal()
