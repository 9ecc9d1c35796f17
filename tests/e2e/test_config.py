"""run.toml and the flags that change it: what is understood, and how the rest is refused."""

import json
import re
import shutil
import subprocess
import tomllib

import pytest
from harness import ROOT, Run, config_beside_output, dry_run, train, write_config, zerotrain

FAULTY = """\
train_batch_size = 8
[run]
output_dir = "out"
steps = 0
[model]
type = "llama"
hidden_size = 30
num_attention_heads = 4
[data]
train = ["absent/*.txt"]
sequence_length = 16
[batch]
global_size = 8
micro_size = 2
[zero]
overlap_com = true
stage = 4
sub_group_size = 1e9
[precision]
dtype = "fp8"
[optimizer]
lr = "fast"
[bf16]
enabled = true
"""


def dry_run_refusal(settings, *arguments):
    return zerotrain("--config", config_beside_output(settings), "--dry-run", *arguments, status=2).stderr


def test_every_error_comes_at_once_with_its_line_and_a_way_out(tmp_path):
    (tmp_path / "run.toml").write_text(FAULTY)
    done = zerotrain("--config", "run.toml", "--nproc-per-node", 3, status=2, cwd=tmp_path)
    errors = dict(re.fullmatch(r"run\.toml:(\d+): (.*)", line).groups() for line in done.stderr.splitlines())
    expected = {
        "1": "DeepSpeed's, and ours is batch.global_size",
        "4": "run.steps = 0 is not valid; it must be a whole number from 1",
        "8": "model.hidden_size = 30 is not a multiple of model.num_attention_heads = 4",
        "10": "absent/*.txt matches no file",
        "13": "batch.global_size = 8 is not a multiple of micro_size 2 x 3 data-parallel ranks; 6 or 12 would work",
        "16": "unknown key zero.overlap_com; did you mean zero.overlap_comm?",
        "17": "from 0 to 3",
        "18": "DeepSpeed's, so remove it: it tunes DeepSpeed's offloading",
        "20": '"fp32", "bf16", "fp16"',
        "22": 'optimizer.lr = "fast" is not valid',
        "24": 'ours is precision.dtype = "bf16"',
    }
    assert errors.keys() == expected.keys()
    for line, text in expected.items():
        assert text in errors[line]
    assert done.stdout == ""
    assert [path.name for path in tmp_path.iterdir()] == ["run.toml"]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", ["run.output_dir is missing", "run.steps or run.epochs", "no model", "data.train", "batch has no size"]),
        (b"[run]\n\noutput_dir = runs/demo\n", ["run.toml:3: not valid TOML"]),
        ("[run]\noutput_dir = \u201cx\u201d\n".encode(), ["run.toml:2:", "curly quote"]),
        ("[run]\n".encode("utf-16"), ["UTF-16"]),
        (b'{"train_batch_size": 8}', ["zerotrain import-deepspeed"]),
    ],
    ids=["empty", "unquoted", "curly", "utf-16", "json"],
)
def test_a_file_that_is_no_config_is_refused_with_the_cause(tmp_path, content, words):
    (tmp_path / "run.toml").write_bytes(content)
    errors = zerotrain("--config", tmp_path / "run.toml", status=2).stderr
    assert [word for word in words if word not in errors] == []


def test_keys_that_contradict_each_other_are_named_together(settings):
    settings |= {"run.epochs": 1, "batch.accumulation_steps": 5, "lr_schedule.type": "cosine", "lr_schedule.min_lr": 1}
    errors = dry_run_refusal(settings)
    assert "run.epochs is set beside run.steps" in errors
    assert "batch.global_size = 24 is not micro_size 2 x accumulation_steps 5" in errors
    assert "lr_schedule.min_lr = 1 is above optimizer.lr = 0.003" in errors
    assert "launch 2 or 4 ranks" in dry_run_refusal(settings, "--set", "pipeline.stages=2", "--nproc-per-node", 3)


@pytest.mark.parametrize(
    ("given", "sizes"),
    [
        ((24, None, 3), (24, 4, 3)),
        ((None, 2, 3), (12, 2, 3)),
        ((None, 5, None), (10, 5, 1)),
    ],
)
def test_the_batch_sizes_that_are_left_out_follow_from_the_others(settings, given, sizes):
    names = ("global_size", "micro_size", "accumulation_steps")
    settings |= {f"batch.{name}": size for name, size in zip(names, given, strict=True)}
    assert dry_run(settings, ranks=2)["config"]["batch"] == dict(zip(names, sizes, strict=True))


def test_values_are_understood_as_people_spell_them(settings):
    settings |= {
        "precision.dtype": "BF16",
        "precision.reduce_dtype": "bfloat16",
        "optimizer.lr": 1,
        "optimizer.eps": "3e-4",
        "zero.stage": "2",
        "zero.reduce_bucket_size": 5e8,
        "pipeline.schedule": "Zero-Bubble",
    }
    config = dry_run(settings)["config"]
    assert config["precision"]["dtype"] == config["precision"]["reduce_dtype"] == "bf16"
    assert (config["optimizer"]["lr"], config["optimizer"]["eps"]) == (1.0, 3e-4)
    assert (config["zero"]["stage"], config["zero"]["reduce_bucket_size"]) == (2, 500_000_000)
    assert config["pipeline"]["schedule"] == "zero_bubble"


def test_set_reads_a_value_as_its_keys_type_and_unset_restores_the_default(settings, tmp_path):
    settings |= {"lora.rank": 2, "optimizer.weight_decay": 0.5, "data.train": ["../tokens.bin"]}
    file = write_config(tmp_path / "folder" / "run.toml", settings)
    sets = ["run.epochs=2", "run.output_dir=123", "data.validation=tokens.bin", "optimizer.betas=[0.5, 0.6]"]
    sets += ["model.freeze=*.mlp.*", "model.tie_word_embeddings=true", "zero.stage=3", "zero.stage=0"]
    flags = [f"--set={assignment}" for assignment in sets] + ["--unset=lora", "--unset=optimizer.weight_decay"]
    config = json.loads(zerotrain("--config", file, "--dry-run", "--json", *flags, cwd=tmp_path).stdout)["config"]
    assert config["run"]["epochs"] == 2
    assert "steps" not in config["run"]
    assert config["run"]["output_dir"] == str(tmp_path / "123")
    assert config["data"]["train"] == config["data"]["validation"] == [str(tmp_path / "tokens.bin")]
    assert (config["optimizer"]["betas"], config["optimizer"]["weight_decay"]) == ([0.5, 0.6], 0.1)
    assert (config["model"]["freeze"], config["model"]["tie_word_embeddings"]) == (["*.mlp.*"], True)
    assert config["zero"]["stage"] == 0
    assert "lora" not in config


def test_a_bad_override_is_blamed_on_its_flag(settings):
    errors = dry_run_refusal(
        settings, "--set=zero.stage", "--set=zero.stag=2", "--set=run.seed=x", "--unset=optimiser.lr"
    )
    assert "--set: zero.stage is not of the form table.key=value" in errors
    assert "--set: unknown key zero.stag; did you mean zero.stage?" in errors
    assert '--set: run.seed = "x" is not valid' in errors
    assert "--unset: unknown key optimiser.lr; did you mean optimizer.lr?" in errors


def test_a_value_for_a_whole_table_is_refused_though_a_later_set_names_one_of_its_keys(settings):
    assert "[zero] is a table" in dry_run_refusal(settings, "--set=zero=3", "--set=zero.overlap_comm=false")


def test_a_schedule_without_a_pipeline_gets_a_notice(settings):
    notices = dry_run(settings | {"pipeline.schedule": "interleaved", "pipeline.chunks": 3})["notices"]
    assert {notice.split(" has no effect")[0] for notice in notices} == {"pipeline.schedule", "pipeline.chunks"}


def test_a_key_without_effect_gets_a_notice(settings):
    assert dry_run(settings, ranks=2)["notices"] == []
    settings |= {"zero.stage": 0, "zero.round_robin_gradients": True, "zero.contiguous_gradients": True}
    notices = dry_run(settings | {"optimizer.momentum": 0.9}, ranks=2)["notices"]
    idle = {notice.split(" has no effect")[0] for notice in notices}
    assert idle == {"zero.round_robin_gradients", "zero.contiguous_gradients", "optimizer.momentum"}


def test_fresh_moves_the_earlier_run_aside_and_a_dry_run_does_not(settings, tmp_path):
    first = train(settings).column("loss")
    settings["optimizer.lr"] = 0.03
    assert "optimizer.lr is 0.003 there and 0.03 here" in dry_run(settings)["notices"][0]
    assert dry_run(settings, "--fresh")["notices"] == []
    assert len(list(tmp_path.rglob("metrics.jsonl"))) == 1
    second = train(settings, "--fresh").column("loss")
    kept = [Run(file.parent).column("loss") for file in tmp_path.rglob("metrics.jsonl")]
    assert first != second
    assert sorted(kept) == sorted([first, second])


def text_job(settings, folder, start="", newline="\n"):
    """A job on a text and on documents in JSONL, with all files in `folder`, saved as some editor would."""
    files = {
        "a.txt": "The tide comes in, caf\u00e9 by caf\u00e9.\nThe tide goes out.\n" * 4,
        "b.jsonl": "".join(json.dumps({"text": f"boat {i} of the fleet"}) + "\n" for i in range(9)),
    }
    changes = {"model.vocab_size": 256, "data.train": list(files), "run.output_dir": "out", "optimizer.lr": 0.0025}
    config = write_config(folder / "run.toml", settings | changes)
    files["run.toml"] = config.read_text()
    for name, text in files.items():
        spaced = text if newline == "\n" or name == "a.txt" else "\n" + text.replace("\n", "\n\n")
        (folder / name).write_text(start + spaced, encoding="utf-8", newline=newline)
    return config


@pytest.fixture(scope="session")
def comma_locale(tmp_path_factory):
    """Variables for a locale that writes 0,5. Where none can be built, they name one that is not installed."""
    folder = tmp_path_factory.mktemp("locales")
    if shutil.which("localedef"):
        subprocess.run(["localedef", "-i", "de_DE", "-f", "ISO-8859-1", folder / "de_DE"], capture_output=True)
    return {"LOCPATH": folder, "LC_ALL": "de_DE", "LANG": "de_DE"}


def test_a_bom_crlf_blank_lines_odd_paths_and_another_locale_give_the_same_run(settings, tmp_path, comma_locale):
    plain = text_job(settings, tmp_path / "plain")
    odd = text_job(settings, tmp_path / "m\u00f6we \u9d0e [1]", start="\ufeff", newline="\r\n")
    zerotrain("--config", plain)
    zerotrain("--config", odd, env=comma_locale | {"ZEROTRAIN_DATA_CACHE": tmp_path / "cache"})
    ours, expected = Run(odd.parent / "out"), Run(plain.parent / "out")
    assert ours.column("lr") == [0.0025] * 3
    assert ours.column("loss") == expected.column("loss")
    assert ours.weight_bytes == expected.weight_bytes


def test_a_run_resumes_from_its_own_config_despite_quotes_and_backslashes_in_paths(settings, tmp_path):
    config = text_job(settings, tmp_path / 'it\'s "a" back\\nslash\t#1')
    zerotrain("--config", config, "--set=run.steps=4", "--set=run.output_dir=whole", cwd=tmp_path)
    zerotrain("--config", config, "--set=run.steps=2")
    saved = config.parent / "out" / "config.toml"
    assert tomllib.loads(saved.read_text())["data"]["train"][0] == str(config.parent / "a.txt")
    before = Run(saved.parent).steps
    zerotrain("--config", saved, "--set=run.steps=4", cwd="/")
    assert Run(saved.parent).steps[:2] == before
    assert Run(saved.parent).weight_bytes == Run(tmp_path / "whole").weight_bytes


@pytest.mark.parametrize(("form", "file"), [("markdown", "config.md"), ("json-schema", "config.schema.json")])
def test_the_committed_reference_is_not_stale(form, file):
    committed = (ROOT / "docs" / file).read_text(encoding="utf-8")
    way_out = f"run: scripts/zerotrain reference --format {form} > docs/{file}"
    assert zerotrain("reference", "--format", form).stdout == committed, way_out


def test_the_json_schema_has_every_key_with_the_default_that_a_run_takes(settings):
    tables = json.loads(zerotrain("reference", "--format", "json-schema").stdout)["properties"]
    compared = 0
    for table, values in dry_run(settings)["config"].items():
        assert tables[table]["additionalProperties"] == (table == "model")
        for key, value in values.items():
            if f"{table}.{key}" not in settings and key != "accumulation_steps":
                assert tables[table]["properties"][key]["default"] == value
                compared += 1
    assert compared > 30


def test_the_reference_describes_one_key_or_suggests_another():
    assert zerotrain("reference", "zero.stage").stdout.startswith("zero.stage = 1\n")
    assert "did you mean zero.stage?" in zerotrain("reference", "zero.stag", status=2).stderr


def test_help_and_the_reference_fit_80_columns():
    pages = [zerotrain(*words).stdout for words in (["--help"], ["init", "--help"], ["reference"])]
    assert all(word in pages[0] for word in ("--dry-run", "import-deepspeed", "Examples:"))
    assert [line for page in pages for line in page.splitlines() if len(line) > 80] == []


def test_bash_completes_commands_flags_choices_and_files(tmp_path):
    (tmp_path / "run.toml").touch()
    (tmp_path / "completion").write_text(zerotrain("completion", "bash").stdout)
    offers = {"imp": "import-deepspeed", "--dry": "--dry-run", "init --preset ti": "tiny", "--config ru": "run.toml"}
    for typed, offered in offers.items():
        script = f"source ./completion; COMP_WORDS=(zerotrain {typed}); COMP_CWORD={len(typed.split())}; _zerotrain"
        reply = subprocess.check_output(["bash", "-c", script + '; echo "${COMPREPLY[@]}"'], cwd=tmp_path, text=True)
        assert reply.split() == [offered]
