import hashlib
import json
import os
import shutil

import pytest
from harness import ROOT, Run, assert_close, assert_same_run, tiny_settings, train, write_tokens, zerotrain
from kills import survive_kills


@pytest.fixture(scope="module")
def finished_once(tmp_path_factory):
    settings = tiny_settings(tmp_path_factory.mktemp("finished")) | {"run.steps": 4, "checkpoint.every": 2}
    return settings, train(settings)


@pytest.fixture
def finished(finished_once, tmp_path):
    """The settings of this test's own copy of a 4-step run that saved steps 2 and 4, and the original run."""
    settings, run = finished_once
    return settings | {"run.output_dir": shutil.copytree(run.folder, tmp_path / "out")}, run


def saved(settings):
    return sorted(path.name for path in (settings["run.output_dir"] / "checkpoints").iterdir())


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != "lock")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def flip_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def assert_same_bits(ours, theirs):
    for field in ("step", "loss", "grad_norm", "lr"):
        assert ours.column(field) == theirs.column(field), field
    assert ours.weight_bytes == theirs.weight_bytes != []


def test_a_checkpoint_resumes_under_any_layout(settings, tmp_path):
    settings |= {"run.steps": 8, "model.tie_word_embeddings": True, "model.freeze": ["model.layers.1.mlp.*"]}
    unbroken = train(settings | {"run.output_dir": tmp_path / "unbroken"})
    train(settings | {"run.steps": 2, "zero.stage": 3}, ranks=4)
    train(settings | {"run.steps": 4, "zero.round_robin_gradients": True, "compile.mode": "off"}, ranks=3)
    train(settings | {"run.steps": 6, "pipeline.stages": 2, "zero.reduce_bucket_size": 1000}, ranks=2)
    resumed = train(settings)
    assert "resuming from step 6" in resumed.stderr
    assert_same_run(resumed, unbroken)


def test_a_checkpoint_resumes_from_and_into_hybrid_sharding(settings, tmp_path):
    settings |= {"run.steps": 8, "model.freeze": ["model.layers.1.mlp.*"]}
    unbroken = train(settings | {"run.output_dir": tmp_path / "unbroken"})
    train(settings | {"run.steps": 2, "zero.stage": 3, "zero.shard_size": 2}, ranks=4)
    train(settings | {"run.steps": 4, "pipeline.stages": 3}, ranks=3)
    train(settings | {"run.steps": 6, "zero.stage": 1, "zero.shard_size": 2}, ranks=4)
    assert_same_run(train(settings | {"zero.stage": 2, "zero.shard_size": 3}, ranks=6), unbroken)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_twenty_steps_equal_ten_and_ten_bit_for_bit_also_from_inside_warm_up(settings, tmp_path, dtype):
    settings |= {
        "run.steps": 20,
        "model.attention_dropout": 0.1,
        "data.shuffle": True,
        "batch.global_size": 4,
        "precision.dtype": dtype,
        "lr_schedule.type": "cosine",
        "lr_schedule.warmup_steps": 6,
        "lr_schedule.total_steps": 20,
    }
    if dtype == "fp16":
        settings |= {"precision.initial_loss_scale": 2**22, "precision.loss_scale_window": 4}
    unbroken = train(settings | {"run.output_dir": tmp_path / "unbroken"}, ranks=2)
    for steps in (3, 10, 20):
        resumed = train(settings | {"run.steps": steps}, ranks=2)
    assert_same_bits(resumed, unbroken)
    if dtype == "fp16":
        assert resumed.column("loss_scale") == unbroken.column("loss_scale")
        assert 0 < sum(step.get("skipped", False) for step in resumed.steps) < 20


def test_a_finished_run_says_so_and_another_run_in_its_folder_is_refused(finished):
    settings, _ = finished
    folder = settings["run.output_dir"]
    before = contents(folder)
    assert "already finished" in train(settings).stderr
    refusal = train(settings | {"optimizer.lr": 0.007}, status=2).stderr
    for part in ("optimizer.lr", "0.007", "0.003", "output_dir", "--fresh", "--allow-change"):
        assert part in refusal
    assert contents(folder) == before

    changed = train(settings | {"optimizer.lr": 0.007, "run.steps": 5}, "--allow-change", "optimizer.lr")
    assert changed.column("lr") == [0.003] * 4 + [0.007]


def test_other_content_in_the_same_data_file_is_refused(settings):
    train(settings)
    write_tokens(settings["data.train"][0], [1] * 3000)
    assert "data.train" in train(settings | {"run.steps": 4}, status=2).stderr


def test_an_edit_to_the_models_own_config_is_refused(finished_once, tmp_path):
    model = shutil.copytree(finished_once[1].final, tmp_path / "model")
    settings = tiny_settings(tmp_path, model)
    train(settings)
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.25, "transformers_version": "9"}))
    refusal = train(settings, status=2).stderr
    assert "config.json: for rms_norm_eps it has 0.25" in refusal
    assert "transformers_version" not in refusal
    assert train(settings | {"run.steps": 4}, "--allow-change", "model.from").column("step") == [1, 2, 3, 4]


def test_fresh_moves_the_earlier_run_aside_whole(finished):
    settings, original = finished
    assert train(settings | {"run.steps": 1, "optimizer.lr": 0.5}, "--fresh").column("lr") == [0.5]
    assert contents(settings["run.output_dir"] / "earlier-1") == contents(original.folder)
    assert saved(settings) == ["step-1"]


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("rank-00000.safetensors", lambda path: os.truncate(path, 5000)),
        ("rank-00000.safetensors", flip_byte),
        ("manifest.json", flip_byte),
    ],
    ids=["truncated shard", "flipped shard", "flipped manifest"],
)
def test_a_damaged_checkpoint_gets_a_warning_and_the_last_whole_one_is_taken(finished, name, damage):
    settings, original = finished
    damage(settings["run.output_dir"] / "checkpoints/step-4" / name)
    resumed = train(settings)
    assert "warning: passing over the damaged checkpoint step-4" in resumed.stderr
    assert "resuming from step 2" in resumed.stderr
    assert_same_bits(resumed, original)
    assert saved(settings) == ["step-2", "step-4"]


def test_a_folder_whose_checkpoints_are_all_damaged_is_refused_and_left_alone(finished):
    settings, _ = finished
    for shard in settings["run.output_dir"].glob("checkpoints/*/*.safetensors"):
        flip_byte(shard)
    before = contents(settings["run.output_dir"])
    assert "--fresh" in train(settings, ranks=2, status=2).stderr
    assert contents(settings["run.output_dir"]) == before


@pytest.mark.parametrize(
    "glob", ["*/.step-2.*/rank-*", "*/.step-4.*/manifest.json", "*/metrics.jsonl", "*/.export*/model.safetensors"]
)
def test_a_kill_in_the_middle_of_a_write_costs_only_the_unsaved_steps(finished_once, tmp_path, faulty_disk, glob):
    settings, unbroken = finished_once
    settings = settings | {"run.output_dir": tmp_path / "out"}
    killed = train(settings, env=faulty_disk("kill", glob), status=None)
    assert not killed.final.exists()
    assert_same_bits(train(settings), unbroken)
    assert not list(killed.folder.rglob("*.partial"))


def test_a_full_disk_on_one_rank_is_a_clear_error_and_the_only_checkpoint_survives(settings, faulty_disk):
    settings |= {"run.steps": 6, "checkpoint.every": 2, "checkpoint.keep": 1}
    failed = train(settings, ranks=2, env=faulty_disk("full", "*/.step-4.*/rank-00001.*"), status=1)
    assert any("rank 1" in line and "No space left" in line for line in failed.stderr.splitlines()), failed.stderr
    assert "resuming from step 2" in train(settings, ranks=2).stderr
    assert saved(settings) == ["step-6"]


def test_a_slow_save_trips_no_timeout_and_meanwhile_a_second_job_is_refused(settings, jobs, faulty_disk):
    settings |= {"checkpoint.every": 1, "launch.timeout_seconds": 5}
    folder = settings["run.output_dir"]
    job = jobs.train(settings, "--nproc-per-node", 2, env=faulty_disk("20", "*/.step-1.*/rank-00001.safetensors"))
    # Training goes on while the first is written.
    job.wait_for_step(folder, 2)
    assert not (folder / "checkpoints/step-1").exists()
    assert "in use by another job" in train(settings, "--fresh", status=2).stderr
    job.ends()
    assert saved(settings) == ["step-2", "step-3"]
    assert Run(folder).column("step") == [1, 2, 3]


def test_seeded_accidents_end_in_the_bits_of_an_unbroken_run(tmp_path):
    assert survive_kills(tmp_path, kills=4, seed=1)["accidents"] == 4


def test_checkpoint_from_branches_a_run(finished_once, tmp_path):
    settings, original = finished_once
    branch = {"run.output_dir": tmp_path / "out", "checkpoint.from": original.folder / "checkpoints/step-2"}
    run = train(settings | branch)
    assert run.column("loss") == original.column("loss")[2:]
    assert run.weight_bytes == original.weight_bytes


@pytest.mark.parametrize("version", [1, 2])
def test_a_checkpoint_of_each_format_still_exports_and_resumes(tmp_path, version):
    fixture = ROOT / f"tests/checkpoint/format-{version}"
    expected = json.loads((fixture / "expected.json").read_text())
    folder = shutil.copytree(fixture, tmp_path / "fixture")
    zerotrain("export", folder / "out", "--to", tmp_path / "model")
    weights = (tmp_path / "model/model.safetensors").read_bytes()
    data = weights[8 + int.from_bytes(weights[:8], "little") :]
    assert hashlib.sha256(data).hexdigest() == expected["weights_sha256"]
    zerotrain("--config", folder / "run.toml", "--set", "run.steps=4")
    assert_close(Run(folder / "out").column("loss"), expected["losses_of_steps_3_and_4"], 1e-5)
