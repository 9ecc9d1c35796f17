"""`zerotrain init`, and the commands that it tells a new user to run."""

import json
import shlex
import shutil
import tomllib

import pytest
from harness import ROOT, Run, zerotrain

CORPUS = ROOT / "configs" / "corpus" / "harbour.txt"


def init(folder, *flags, **options):
    return zerotrain("init", *flags, cwd=folder, env={"CUDA_VISIBLE_DEVICES": ""}, **options)


def written(folder):
    return tomllib.loads((folder / "run.toml").read_text())


def planned(folder, *flags):
    return json.loads(zerotrain("--config", folder / "run.toml", "--dry-run", "--json", *flags).stdout)


def follow(folder, done):
    """Runs the commands that init printed, and returns what each put out."""
    commands = [shlex.split(line) for line in done.stderr.split("Next:\n")[1].splitlines()]
    return [zerotrain(*command[1:], cwd=folder).stdout for command in commands]


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    (folder / "my text.txt").write_text("Once upon a time the tide came in. " * 20)
    return folder, follow(folder, init(folder, "--preset=tiny", "--data", "my text.txt", "--steps=150"))


def test_init_dry_run_training_and_generate_follow_one_another_with_no_edit(first_run):
    folder, (report, _, sample) = first_run
    assert "verified" in report
    assert "notice" not in report
    assert "the tide came in" in sample
    lines = (folder / "run.toml").read_text().splitlines()
    assert len(lines) < 40
    assert max(map(len, lines)) <= 80


def test_a_model_is_fine_tuned_on_examples_from_a_config_in_another_folder(first_run, tmp_path):
    (tmp_path / "model").symlink_to(first_run[0] / "runs" / "tiny" / "final")
    (tmp_path / "configs").mkdir()
    example = {"prompt": "Tell me, " * 10, "completion": "the tide went out."}
    (tmp_path / "a.jsonl").write_text((json.dumps(example) + "\n") * 3)
    done = init(tmp_path, "--model=model", "--data=a.jsonl", "--validation=a.jsonl", "--output=configs/run.toml")
    assert "truncated" not in done.stderr
    follow(tmp_path, done)
    run = Run(tmp_path / "configs" / "runs" / "model")
    assert run.column("loss")[-1] < run.column("loss")[0]
    assert run.validation


def test_a_fine_tune_holds_data_out_and_keeps_its_best_with_lora_and_on_pairs(first_run, tmp_path):
    pairs = [{"prompt": f"Tide {n}:", "chosen": " in", "rejected": " out"} for n in range(400)]
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    model = first_run[0] / "runs/tiny/final"
    follow(tmp_path, init(tmp_path, "--model", model, "--data=pairs.jsonl", "--lora", "--steps=3"))
    keys = written(tmp_path)
    run = Run(tmp_path / keys["run"]["output_dir"])
    assert "dpo" in keys and keys["data"]["validation_split"] > 0
    assert run.validation[3] < run.validation[0]
    zerotrain("--config=run.toml", "--fresh", "--set=lora.rank=2", cwd=tmp_path)
    init(tmp_path, "--model", run.folder / "best/adapter", "--data=pairs.jsonl", "--lora", "--output=on.toml")


def test_rows_stay_within_the_length_that_the_model_was_trained_at(first_run, tmp_path):
    model = shutil.copytree(first_run[0] / "runs/tiny/final", tmp_path / "model")
    keys = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(keys | {"max_position_embeddings": 48}))
    init(tmp_path, "--model=model", "--data", CORPUS)
    assert written(tmp_path)["data"]["sequence_length"] == 48


def test_without_flags_it_brings_its_own_text_and_overwrites_nothing(tmp_path):
    (tmp_path / "sample.txt").write_text("mine")
    (tmp_path / "runs" / "tiny").mkdir(parents=True)
    init(tmp_path)
    assert (tmp_path / "sample.txt").read_text() == "mine"
    assert (tmp_path / written(tmp_path)["data"]["train"][0]).read_bytes() == CORPUS.read_bytes()
    assert written(tmp_path)["run"]["output_dir"] == "runs/tiny-2"
    assert planned(tmp_path)["parameters"] < 10**6

    assert "--force" in init(tmp_path, "--steps=7", status=2).stderr
    assert written(tmp_path)["run"]["steps"] != 7
    init(tmp_path, "--steps=7", "--force")
    assert written(tmp_path)["run"]["steps"] == 7


def test_the_settings_follow_the_memory_by_the_planners_figures(tmp_path):
    flags = ["--preset=small", "--data", CORPUS, "--nproc-per-node=4", "--force"]
    init(tmp_path, *flags)
    roomy = planned(tmp_path)
    budget = max(rank["peak_tensor_bytes"] for rank in roomy["ranks"]) * 6 // 10
    init(tmp_path, *flags, f"--device-memory={budget}")
    tight = planned(tmp_path, f"--device-memory={budget}")
    assert (tight["fits"], tight["world_size"], tight["parameters"]) == (True, 4, roomy["parameters"])


def test_lora_is_taken_only_where_all_weights_would_not_fit(first_run, tmp_path):
    flags = ["--model", first_run[0] / "runs/tiny/final", "--data", CORPUS, "--sequence-length=16", "--force"]
    init(tmp_path, *flags)
    assert "lora" not in written(tmp_path)
    # Weights, gradients and two moments take 16 bytes for each parameter.
    budget = 12 * planned(tmp_path)["parameters"]
    assert "LoRA, which changes the result" in init(tmp_path, *flags, f"--device-memory={budget}").stderr
    assert "lora" in written(tmp_path)
    assert planned(tmp_path, f"--device-memory={budget}")["fits"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--data", "absent.txt"], "absent.txt does not exist"),
        (["--model", "./absent", "--data", CORPUS], "no such folder"),
        (["--model", "./absent", "--preset", "tiny"], "give one of them"),
        (["--data", CORPUS, "--sequence-length=50000"], "--sequence-length"),
        (["--data", CORPUS, "--device-memory=1MiB"], "does not fit"),
        (["--output", "absent/run.toml"], "there is no folder absent"),
    ],
)
def test_what_cannot_work_is_refused_and_nothing_is_written(tmp_path, flags, words):
    errors = init(tmp_path, *flags, status=2).stderr
    assert words in errors
    assert "run.toml:" not in errors
    assert list(tmp_path.iterdir()) == []
