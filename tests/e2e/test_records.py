"""Records in any container and under any names give the same rows, and no field is passed over in silence."""

import csv
import gzip
import io
import json
import os
import re
import subprocess
import sys
import tomllib

import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest
from harness import BINARY, config_beside_output, dry_run, environment, refusal, train, zerotrain
from samples import examples_in, jsonl, read_megatron, rows_of, show, stream_of, write
from template_sweep import RECORDS, save_tokenizer_for
from test_templates import format_named

TABLE = [
    {"prompt": 'Say "tide", twice;', "completion": "tide\ttide"},
    {"prompt": "Two\nlines \u00e9", "completion": "007"},
    {"prompt": "", "completion": "NA"},
    {"prompt": '[{"a": 1}]', "completion": " 1,5 "},
]
EXPECTED = [(list((row["prompt"] + row["completion"]).encode()), list(row["completion"].encode())) for row in TABLE]
EXPECTED[2] = (list(b"NA"), list(b"A"))


@pytest.fixture
def settings(settings):
    return settings | {
        "model.vocab_size": 300,
        "model.num_hidden_layers": 1,
        "data.sequence_length": 64,
        "data.pack": False,
    }


def delimited(rows, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0], **{"lineterminator": "\n"} | dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def columnar(rows, new_writer, schema=None):
    table = pyarrow.Table.from_pylist(rows)
    table = table.cast(schema or table.schema)
    sink = io.BytesIO()
    with new_writer(sink, table.schema) as writer:
        for first in range(0, len(rows), 3):
            writer.write_table(table.slice(first, 3))
    return sink.getvalue()


def parquet(rows, schema=None):
    return columnar(rows, pyarrow.parquet.ParquetWriter, schema)


OTHER_TYPES = pyarrow.schema({"prompt": pyarrow.large_string(), "completion": pyarrow.binary()})
FILES = {
    "a.jsonl": jsonl(TABLE),
    "array.json": json.dumps(TABLE),
    "spread.json": "\ufeff" + json.dumps(TABLE, indent=2).replace("\n", "\r\n"),
    "objects.json": "\n".join(json.dumps(row, indent=1) for row in TABLE),
    "saved.txt": jsonl(TABLE),
    "a.csv": delimited(TABLE),
    "a.tsv": delimited(TABLE, delimiter="\t"),
    "a.csv.gz": gzip.compress(delimited(TABLE, quoting=csv.QUOTE_ALL).removesuffix("\n").encode()),
    "sheet.csv": "\ufeff;\r\n" + delimited(TABLE, delimiter=";").replace("\n", "\r\n") + ";\r\n\r\n",
    "told.csv": "sep=|\n" + delimited(TABLE, delimiter="|").replace("\n|", "\n\n|\n|"),
    "a.parquet": parquet(TABLE),
    "types.parquet": parquet(TABLE, OTHER_TYPES),
    "stream.arrow": columnar(TABLE, pyarrow.ipc.new_stream),
    "file.arrow": columnar(TABLE, pyarrow.ipc.new_file),
}


def examples_of(settings, tmp_path, name, content, count):
    return examples_in(rows_of(settings | {"data.train": [write(tmp_path / name, content)]}, count))


@pytest.mark.parametrize("name", FILES)
def test_every_container_gives_the_same_rows(settings, tmp_path, name):
    assert examples_of(settings, tmp_path, name, FILES[name], 8) == EXPECTED * 2


def test_long_cells_and_many_rows(settings, tmp_path):
    rows = [{"text": f'{at},"\n' * (30_000 if at == 500 else at % 50)} for at in range(1, 1000) if at % 50 or at == 500]
    settings |= {
        "data.sequence_length": 1000,
        "data.train": [write(tmp_path / "a.csv", delimited(rows, lineterminator="\r\n"))],
    }
    same = bytes(stream_of(settings)).decode() == "".join(row["text"] for row in rows)
    assert same


def test_conversations_with_tools_in_tables(settings, tmp_path):
    save_tokenizer_for(tmp_path / "tokenizer", format_named("plain"))
    settings |= {"data.tokenizer": tmp_path / "tokenizer", "data.sequence_length": 1200}
    records = [{"tools": None} | record for record in RECORDS.values()]
    cells = [{name: json.dumps(value) if value else "" for name, value in record.items()} for record in records]
    expected = examples_of(settings, tmp_path, "a.jsonl", jsonl(records), 7)
    assert len(expected) == 7
    assert examples_of(settings, tmp_path, "a.parquet", parquet(records), 7) == expected
    assert examples_of(settings, tmp_path, "a.csv", delimited(cells), 7) == expected


BAD_FILES = {
    "ragged.csv": ("prompt,completion\n\na,b\na,b,c\n", "ragged.csv:4: the row has 3 cells"),
    "open.csv": ('prompt,completion\na,"b\nc,d\n', "open.csv:2: a quote is opened and never closed"),
    "unquoted.tsv": ('prompt\tcompletion\nTitle?\t"Jaws" is the film\n', "unquoted.tsv:2: a cell starts with a quote"),
    "escaped.csv": ('text\n"He said \\"hi\\" ok"\n', "double each quote within it"),
    "null.parquet": (parquet([*TABLE, {"prompt": "Q", "completion": None}]), 'its "completion" is null or missing'),
    "latin.csv": (b"prompt,completion\na,\xe9\n", "latin.csv:2: it is not valid UTF-8"),
    "twice.csv": ("text,text\na,b\n", 'two columns are named "text"'),
    "python.csv": ("messages\n\"[{'role': 'user'}]\"\n", "a list written as JSON"),
    "cut.parquet": (parquet(TABLE)[:-9], "cut.parquet: it cannot be read as Parquet"),
    "cut.arrow": (FILES["stream.arrow"][:-40], "cut.arrow: it cannot be read as Arrow"),
    "cut.json": (json.dumps(TABLE)[:-1], "the JSON array does not end"),
    "broken.json": (json.dumps(TABLE, indent=1).replace('"007"', "007"), "broken.json:6: not valid JSON"),
    "wrapped.json": (json.dumps({"data": TABLE}), 'if the records are those in "data"'),
    "shifted.jsonl": ('{"input_ids": [1, 2], "labels": [2, -100]}', "do not shift them"),
    "bad.jsonl": (jsonl([TABLE[0] | {"label": False}]), "mark their answer as a bad one"),
    "picture.jsonl": ('{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', 'content of type "image"'),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_broken_file_is_refused_by_its_row(settings, tmp_path, name):
    content, message = BAD_FILES[name]
    assert message in refusal(settings | {"data.train": [write(tmp_path / name, content)]})


TURNS = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
ROLES = {f"data.chat.{role}": {"prefix": role[0], "suffix": "."} for role in ("system", "user", "assistant")}


@pytest.mark.parametrize(
    ("record", "text"),
    [
        ({"id": "7", "question": "Q", "answer": "A"}, "uQ.aA."),
        ({"Response": "A", "Query": "Q"}, "uQ.aA."),
        ({"input": "Q", "output": "A"}, "uQ.aA."),
        ({"instruction": "Q", "context": "C", "response": "A", "category": "x"}, "uQ\n\nC.aA."),
        ({"system_prompt": "S", "question": "Q", "response": "A"}, "sS.uQ.aA."),
        ({"problem": "Q", "answer": 42}, "uQ.a42."),
        ({"title": "T", "content": "Q", "summary": "A"}, "uQ.aA."),
        ({"frage": "Q", "antwort": "A"}, "uQ.aA."),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "uQ.aA."),
        ({"prompt": TURNS[:1], "chosen": TURNS[1:], "rejected": TURNS[:1]}, "uQ.aA."),
        ({"dialog": TURNS}, "uQ.aA."),
        ({"messages": [{"who": turn["role"], "says": turn["content"]} for turn in TURNS]}, "uQ.aA."),
    ],
)
def test_the_error_has_the_line_that_reads_the_file(settings, tmp_path, record, text):
    settings |= ROLES | {"data.train": [write(tmp_path / "a.jsonl", jsonl([record]))]}
    (line,) = re.findall(r"data\.columns = \{.*\}", refusal(settings))
    ((tokens, _),) = examples_in(rows_of(settings | {"data.columns": tomllib.loads(line)["data"]["columns"]}, 1))
    assert bytes(tokens).decode() == text


@pytest.mark.parametrize(
    "record",
    [
        {"title": "T", "context": "C", "question": "Q", "answers": {"text": ["A"]}},
        {"question": "Q", "subject": "S", "choices": ["A", "B"], "answer": 1},
        {"What is 2+2?": "What is 3+3?", "Four": "Six"},
    ],
)
def test_no_columns_are_guessed_that_would_train_the_wrong_text(settings, tmp_path, record):
    assert "data.columns = " not in refusal(settings | {"data.train": [write(tmp_path / "a.jsonl", jsonl([record]))]})


def test_a_part_of_an_answer_cannot_be_kept_out_of_training(settings, tmp_path):
    answer = TURNS[1] | {"content": [{"type": "text", "text": "A", "train": False}]}
    path = write(tmp_path / "a.jsonl", jsonl([{"messages": [TURNS[0], answer]}]))
    assert "only whole turns can be" in refusal(settings | ROLES | {"data.train": [path]})


def test_turns_as_pairs_and_as_one_printed_object(settings, tmp_path):
    record = {"conversation": [{"human": "Q", "assistant": "A"}, {"human": "R", "assistant": "B"}]}
    found = examples_of(settings | ROLES, tmp_path, "a.json", json.dumps(record, indent=4), 1)
    assert found == [(list(b"uQ.aA.uR.aB."), list(b"A.B."))]


def test_unused_fields_are_named_and_counted_in_one_notice(settings, tmp_path):
    records = [
        {"instruction": "Q", "output": "A", "id": at, "context": "C" * (at % 2), "label": True} for at in range(6)
    ]
    settings |= {"data.train": [write(tmp_path / "a.jsonl", jsonl(records))], "data.sequence_length": 300}

    def notices(**keys):
        return [line for line in dry_run(settings | keys)["notices"] if "Alpaca" not in line]

    (notice,) = notices()
    assert '"context" (in 3 of 6 records), "id" (in 6 of 6 records); data.columns' in notice
    assert notices(**{"data.columns": {"input": "context"}, "data.ignore_fields": ["i?"]}) == []
    assert "data.columns.input has no effect" in notices(**{"data.columns.input": "contxt"})[1]
    write(tmp_path / "a.jsonl", jsonl([TABLE[0] | {"label": 0}]))
    assert notices(**{"data.ignore_fields": ["label"]}) == []
    assert "trained as plain text" in notices(**{"data.train": [write(tmp_path / "log.txt", '{"a": 1}\n' * 50)]})[0]


def test_ready_ids_need_no_tokenizer(settings, tmp_path, llamas):
    records = [
        {"input_ids": [5, 6, 7, 8], "labels": [-100, -100, 7, 8]},
        {"input_ids": [0, 5, 6, 7, 8], "attention_mask": [0, 1, 1, 1, 1], "completion_mask": [0, 0, 0, 1, 1]},
        {"input_ids": [5, 6, 7]},
    ]
    settings = {key: value for key, value in settings.items() if not key.startswith("model.")} | {
        "model.from": llamas[True]
    }
    assert examples_of(settings, tmp_path, "a.jsonl", jsonl(records), 3) == [([5, 6, 7, 8], [7, 8])] * 2 + [
        ([5, 6, 7], [6, 7])
    ]
    assert "notice" not in train(settings | {"data.train": [tmp_path / "a.jsonl"]}).stderr
    assert (
        "id 999"
        in show(settings | {"data.train": [write(tmp_path / "b.jsonl", '{"input_ids": [1, 999]}')]}, status=2).stderr
    )


def test_init_writes_the_columns_and_a_length_that_holds_the_examples(tmp_path):
    write(tmp_path / "a.csv", delimited([{"question": "Q" * length, "answer": "A"} for length in (5, 700, 9)]))
    said = zerotrain("init", "--data", "a.csv", cwd=tmp_path).stderr
    data = tomllib.loads((tmp_path / "run.toml").read_text())["data"]
    assert data["columns"] == {"prompt": "question", "completion": "answer"} and data["sequence_length"] == 768
    assert "truncated" not in said


def test_tokenize_reads_a_tables_column(tmp_path):
    file = write(tmp_path / "a.parquet", parquet([{"content": "ab"}, {"content": "c"}]))
    command = ["tokenize", file, "--tokenizer", "bytes", "--to", tmp_path / "shard"]
    assert "--column" in zerotrain(*command, status=2).stderr
    zerotrain(*command, "--column", "content")
    assert read_megatron(tmp_path / "shard") == [[97, 98], [99]]


def test_a_parquet_file_ten_times_larger_takes_no_more_memory_and_other_files_do_not_load_arrow(settings, tmp_path):
    def run(file, **variables):
        command = [BINARY, "data", "--config", config_beside_output(settings | {"data.train": [file]})]
        # A child starts with its parent's peak of memory, so a small process has to be that parent.
        measure = "import os, sys; print(os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)[2].ru_maxrss)"
        return subprocess.run(
            [sys.executable, "-c", measure, *command],
            env=environment(**variables),
            capture_output=True,
            text=True,
            check=True,
        )

    peaks = []
    for rows in (6_000, 60_000):
        table = pyarrow.table({"text": [os.urandom(500).hex() for _ in range(rows)]})
        pyarrow.parquet.write_table(table, tmp_path / "a.parquet", row_group_size=rows)
        done = run(tmp_path / "a.parquet", ZEROTRAIN_DATA_CACHE=tmp_path / "cache")
        assert f"of {(rows * 1000 - 1) // 64} in an epoch" in done.stdout
        peaks.append(int(done.stdout.split()[-1]) * 1024)
    assert peaks[1] - peaks[0] < 54_000_000 / 5
    loaded = run(write(tmp_path / "a.jsonl", jsonl(TABLE)), LD_DEBUG="libs").stderr
    assert "libtorch" in loaded and "libarrow" not in loaded
