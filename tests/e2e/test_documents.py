"""data.separate_documents: each document of a row starts at position 0, and sees only itself."""

import array
import struct
from itertools import pairwise

import pytest
import torch
from harness import dry_run, random_tokens, refusal, tiny_settings, train, write_tokens
from reference import assert_matches, train_reference
from samples import NO_LABEL, jsonl, rows_of, write, write_megatron

END = 100
DOCUMENTS = [
    [*(48 + token % 40 for token in random_tokens(length, seed=length)), END] for length in (3, 20, 0, 7, 11, 1, 5)
]
STREAM = [token for document in DOCUMENTS for token in document]
STARTS = {sum(map(len, DOCUMENTS[:count])) for count in range(len(DOCUMENTS))}


@pytest.fixture
def settings(tmp_path, llamas):
    return tiny_settings(tmp_path, llamas[True]) | {
        "data.separate_documents": True,
        "data.tokenizer": "bytes",
        "data.train": [
            write(tmp_path / "a.jsonl", jsonl({"text": bytes(document).decode()} for document in DOCUMENTS))
        ],
        "batch.global_size": 4,
        "batch.micro_size": 1,
    }


def starts_in(rows):
    for row in rows:
        assert all(later in (0, earlier + 1) for earlier, later in pairwise(row["positions"]))
    return {13 * row["sample"] + at for row in rows for at, position in enumerate(row["positions"]) if position == 0}


def test_every_kind_of_file_tells_where_its_documents_start(settings, tmp_path):
    expected = rows_of(settings)
    assert starts_in(expected) == STARTS | {13, 26, 39}
    assert [token for row in expected for token in row["labels"]] == STREAM[1:53]
    texts = [write(tmp_path / f"{at}.txt", bytes(document)) for at, document in enumerate(DOCUMENTS)]
    indexed = [write_megatron(tmp_path / "a.bin", DOCUMENTS[:2]), write_megatron(tmp_path / "b.bin", DOCUMENTS[2:])]
    bare = [write_tokens(tmp_path / "c.bin", STREAM[:4]), write_tokens(tmp_path / "d.bin", STREAM[4:])]
    for files in (texts, indexed, bare):
        assert rows_of(settings | {"data.train": files, "model.eos_token_id": END}) == expected

    random_start = tiny_settings(tmp_path) | {"data.separate_documents": True}
    assert "set model.eos_token_id" in refusal(random_start)
    led = [50256 if at in STARTS else token for at, token in enumerate(STREAM)]
    shard = struct.pack("<3i", 20240520, 1, len(led)).ljust(1024, b"\0") + bytes(array.array("H", led))
    llm_c = random_start | {"model.vocab_size": 50257, "data.train": [write(tmp_path / "e.bin", shard)]}
    assert starts_in(rows_of(llm_c, 4)) == starts_in(expected)


def test_a_row_may_have_any_number_of_documents(settings, tmp_path):
    settings |= {"data.train": [write(tmp_path / "a.jsonl", jsonl([{"text": "A"}] * 700))], "data.sequence_length": 600}
    assert rows_of(settings, 1)[0]["positions"] == [0] * 600
    assert "warning" not in train(settings | {"run.steps": 1}).stderr
    examples = write(tmp_path / "b.jsonl", jsonl([{"prompt": "A", "completion": "B"}]))
    assert "separate_documents has no effect" in dry_run(settings | {"data.train": [examples]})["notices"][0]


@pytest.mark.parametrize(
    ("ranks", "layout"), [(1, {"compile.mode": "off"}), (4, {"zero.stage": 3, "pipeline.stages": 2})]
)
def test_it_trains_as_pytorch_does_on_each_piece_alone(settings, ranks, layout):
    settings |= {"optimizer.type": "sgd", "optimizer.lr": 0.1, **layout}
    pieces = list(pairwise(sorted(STARTS | {13, 26, 39, 52})))
    inputs = torch.tensor([(STREAM[begin:end] + [0] * 13)[:13] for begin, end in pieces])
    labels = torch.tensor([(STREAM[begin + 1 : end + 1] + [NO_LABEL] * 13)[:13] for begin, end in pieces])
    assert_matches(train(settings, ranks=ranks), train_reference(settings, batch_of_step=lambda _: (inputs, labels)))
