"""What goes wrong around a run is said, and costs nobody their work."""

import json
import os
import shlex
import shutil
import signal

import pytest
import torch
from harness import (
    BINARY,
    Run,
    config_beside_output,
    dry_run,
    random_tokens,
    refusal,
    tiny_settings,
    train,
    write_config,
    write_tokens,
    zerotrain,
)
from jobs import logged_steps
from safetensors.torch import load_file, save_file


def saved_steps(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("checkpoints/step-*"))


def assert_all_finite(folder, dtype):
    for file in folder.rglob("step-*/*.safetensors"):
        for name, tensor in load_file(file).items():
            assert (tensor.to(dtype) if name.startswith("weights/") else tensor).isfinite().all(), (file, name)


# Under the first rate the weights overflow. Under the others they stay finite, and only computing with them tells.
@pytest.mark.parametrize(
    ("dtype", "rate", "more_steps", "ranks"),
    [("fp16", 1e5, 12, 2), ("fp16", 1e3, 1, 1), ("fp16", 1e3, 12, 2), ("fp32", 1e30, 12, 1)],
)
def test_a_diverged_run_fails_and_keeps_its_last_good_checkpoint(settings, dtype, rate, more_steps, ranks):
    settings |= {"precision.dtype": dtype, "checkpoint.every": 1, "checkpoint.keep": 1}
    good = train(settings)
    weights = good.weight_bytes
    settings |= {"optimizer.lr": rate, "run.steps": 3 + more_steps}
    said = train(settings, "--allow-change", "optimizer.lr", ranks=ranks, status=1).stderr
    assert "not finite" in said and "lower optimizer.lr" in said
    assert saved_steps(good.folder) == [3] and good.weight_bytes == weights


def test_a_run_that_diverges_from_its_start_saves_and_exports_nothing_broken(settings):
    settings |= {"precision.dtype": "fp16", "optimizer.lr": 1e5, "run.steps": 15, "checkpoint.every": 2}
    run = train(settings, status=1)
    assert not run.final.exists()
    assert_all_finite(run.folder, torch.float16)


def test_a_number_that_no_loss_depends_on_is_still_not_loaded_saved_or_exported(settings, tmp_path):
    write_tokens(settings["data.train"][0], random_tokens(3000, vocabulary=50))
    model = train(settings | {"run.output_dir": tmp_path / "base", "model.tie_word_embeddings": False}).final
    settings = tiny_settings(tmp_path / "next", model) | {"data.train": settings["data.train"]}
    weights = {name: tensor.clone() for name, tensor in load_file(model / "model.safetensors").items()}

    def plant(value):
        weights["model.embed_tokens.weight"][100, 0] = value
        save_file(weights, model / "model.safetensors")

    plant(float("nan"))
    assert "model.embed_tokens.weight is not finite" in train(settings, status=1).stderr
    plant(1e6)
    in_fp16 = train(settings | {"precision.dtype": "fp16"}, status=1)
    assert "model.embed_tokens.weight" in in_fp16.stderr and saved_steps(in_fp16.folder) == []
    said = zerotrain("export", train(settings).folder, "--to", tmp_path / "half", "--dtype", "fp16", status=2).stderr
    assert "model.embed_tokens.weight is not finite" in said and "--dtype bf16" in said
    assert not list(tmp_path.glob("*half*"))


def test_a_run_that_skipped_every_step_says_so(settings):
    run = train(settings | {"precision.dtype": "fp16", "precision.initial_loss_scale": 2**40})
    assert "every step was skipped" in run.stderr


def test_a_run_is_not_lengthened_at_a_rate_of_0_and_the_advice_works(settings):
    settings |= {"lr_schedule.type": "cosine", "run.steps": 6}
    train(settings)
    settings["run.steps"] = 12
    assert any("would train nothing" in notice for notice in dry_run(settings)["notices"])
    refused = train(settings, status=2)
    assert len(refused.steps) == 6
    program, *advice = shlex.split(refused.stderr.splitlines()[-1])
    zerotrain(*advice, binary=program)
    assert min(refused.column("lr")[6:11]) > 0
    assert "already finished" in train(settings).stderr


def test_a_disk_that_is_full_for_a_while_costs_no_step_and_no_line(settings, jobs, faulty_disk, tmp_path):
    folder, flag = settings["run.output_dir"], tmp_path / "full"
    job = jobs.train(
        settings | {"run.steps": 1_000_000}, env=faulty_disk("full", f"{folder}/*") | {"FAULT_WHILE": flag}
    )
    job.wait_for_step(folder, 2)
    flag.touch()
    job.wait_until(lambda: "metrics.jsonl: cannot write it: No space left" in job.said)
    os.kill(job.pid, signal.SIGTERM)
    job.wait_until(lambda: any(folder.glob("checkpoints/.step-*/new/*")))
    flag.unlink()
    assert job.ends(75).count("metrics.jsonl: cannot write") == 1
    (last,) = saved_steps(folder)
    assert Run(folder).column("step") == list(range(1, last + 1))


def test_a_disk_without_room_for_the_checkpoints_is_refused_at_the_start(settings, shim, tmp_path):
    first = train(settings | {"run.output_dir": tmp_path / "first"})
    size = sum(file.stat().st_size for file in first.folder.glob("checkpoints/*/*.safetensors"))
    disk = {"LD_PRELOAD": shim("faulty_disk"), "FREE_BYTES": int(2.5 * size)}
    settings |= {"checkpoint.every": 1}
    said = refusal(settings, env=disk)
    assert "3 checkpoints" in said and "checkpoint.keep = 1" in said
    assert "3 checkpoints" in zerotrain("--config", config_beside_output(settings), "--dry-run", env=disk).stdout
    train(settings | {"checkpoint.keep": 1}, env=disk)
    assert "already finished" in train(settings, env=disk | {"FREE_BYTES": 0}).stderr


@pytest.mark.parametrize(
    ("name", "count"), [("SLURM_JOB_ID", "SLURM_RESTART_COUNT"), ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")]
)
def test_fresh_holds_over_restarts_until_it_has_been_carried_out(settings, name, count):
    rank = {"RANK": 0, "WORLD_SIZE": 1}
    train(settings, "--fresh", env=rank | {name: 1, count: 0})
    # Job 2's first start died before it had done anything.
    assert "moved the earlier run" in train(settings, "--fresh", env=rank | {name: 2, count: 1}).stderr
    train(settings | {"run.steps": 4})  # By hand, while that job waits in the queue.
    again = train(settings | {"run.steps": 5}, "--fresh", env=rank | {name: 2, count: 2})
    assert "resuming from step 4" in again.stderr and not (again.folder / "earlier-2").exists()


def test_fresh_holds_when_our_own_launcher_restarts_ranks_that_had_not_begun(settings, jobs):
    train(settings)
    job = jobs.train(settings, "--fresh", "--max-restarts", 1)
    job.wait_until(lambda: job.children)
    os.kill(job.children[0], signal.SIGKILL)
    said = job.ends()
    assert said.index("restarting all ranks") < said.index("moved the earlier run")


def test_edits_to_a_runs_files_outlive_its_continuation(settings):
    run = train(settings)
    generation, config = run.final / "generation_config.json", run.folder / "config.toml"
    generation.write_text(edited := json.dumps({"temperature": 0.3}))
    config.write_text(annotated := config.read_text() + "# the good one\n")
    for steps in (4, 5):
        before = run.weight_bytes
        assert "stays as it is" in train(settings | {"run.steps": steps}).stderr
        assert generation.read_text() == edited and run.weight_bytes != before
    assert (run.folder / "earlier-1/config.toml").read_text() == annotated
    assert [path.name for path in run.folder.glob("*earlier*")] == ["earlier-1"]

    (run.final / "model.safetensors").write_text("quantised")
    assert "held model.safetensors" in train(settings | {"run.steps": 6}).stderr
    assert (run.folder / "final-earlier/model.safetensors").read_text() == "quantised"


def overwrite(path):
    with path.open("r+b") as file:
        file.write(b"\1\0" * 100)


@pytest.mark.parametrize("change", [lambda path: os.truncate(path, 0), lambda path: os.truncate(path, 5998), overwrite])
def test_data_that_changes_under_the_run_ends_it_with_the_files_name(settings, jobs, change):
    job = jobs.train(settings | {"run.steps": 1_000_000})
    job.wait_for_step(settings["run.output_dir"], 2)
    change(settings["data.train"][0])
    assert f"{settings['data.train'][0]}: it changed while it was in use" in job.ends(1, within=30)


def test_data_that_is_touched_or_removed_under_the_run_is_still_the_same(settings, jobs):
    folder = settings["run.output_dir"]
    job = jobs.train(settings | {"run.steps": 1_000_000})
    for act in (os.utime, os.remove, str):
        job.wait_for_step(folder, logged_steps(folder) + 3)
        act(settings["data.train"][0])


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_export_leaves_nothing_for_good(settings, jobs, faulty_disk, tmp_path, sent):
    exports = tmp_path / "exports"
    command = ["export", train(settings).folder, "--to", exports / "model"]
    job = jobs.run(BINARY, *command, env=faulty_disk("100", "*/model.safetensors"))
    job.wait_until(lambda: any(exports.glob(".*/model.safetensors")))
    assert "another process" in zerotrain(*command, status=2).stderr
    os.kill(job.pid, sent)
    job.ends(-sent, within=10)
    assert sent == signal.SIGKILL or not list(exports.iterdir())
    zerotrain(*command)
    assert [path.name for path in exports.iterdir()] == ["model"]


def test_an_interrupted_tokenize_leaves_nothing(jobs, faulty_disk, tmp_path):
    (text := tmp_path / "a.txt").write_text("Some words.")
    shards = tmp_path / "shards"
    slow = faulty_disk("100", "*.idx.partial")
    job = jobs.run(BINARY, "tokenize", text, "--tokenizer", "bytes", "--to", shards / "a", env=slow)
    job.wait_until(lambda: any(shards.glob("*.idx.partial")))
    os.kill(job.pid, signal.SIGTERM)
    job.ends(-signal.SIGTERM, within=10)
    assert not list(shards.iterdir())


def test_a_name_cannot_steer_the_terminal(settings, tmp_path):
    name = "a\x1b]0;title\x07\x9b2J"
    shown = r"a\x1b]0;title\x07\x9b2J"
    write_tokens(tmp_path / f"shards/{name}.bin", [5000] * 100)
    assert shown in refusal(settings | {"data.train": [tmp_path / "shards/*.bin"]})
    config = write_config(tmp_path / name / "run.toml", settings | {"run.output_dir": "out"})
    for flags in (["--dry-run"], []):
        done = zerotrain("--config", config, *flags)
        assert not set(done.stdout + done.stderr) & set("\x1b\x07\x9b")
    assert shown in done.stderr


def test_a_project_that_is_moved_whole_resumes(settings, tmp_path):
    shutil.copytree(train(settings).final, tmp_path / "here/base")
    relative = tiny_settings(tmp_path / "here", "./base") | {"run.output_dir": "out", "data.train": ["tokens.bin"]}
    zerotrain("--config", write_config(tmp_path / "here/run.toml", relative))
    there = (tmp_path / "here").rename(tmp_path / "there")
    assert "resuming from step 3" in zerotrain("--config", there / "run.toml", "--set", "run.steps=4").stderr
    write_tokens(there / "tokens.bin", [1] * 3000)
    assert "data.train" in zerotrain("--config", there / "run.toml", "--set", "run.steps=5", status=2).stderr
