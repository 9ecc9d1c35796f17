"""Every combination of settings trains the model that plain PyTorch would."""

import itertools
import os
from collections import Counter

import pytest
import torch
from harness import assert_close, assert_same_run, tiny_settings, train, write_tokens
from jobs import read_process
from reference import (
    assert_matches,
    load_model,
    load_weights,
    loss_of,
    token_rows,
    train_reference,
)

SGD = {"optimizer.type": "sgd", "optimizer.lr": 0.1, "optimizer.max_grad_norm": 0}
FACTORS = {
    "ranks": [1, 2, 3, 4],
    "tied": [False, True],
    "zero.stage": [0, 1, 2, 3],
    "pipeline.stages": [1, 2],
    "compile.mode": ["off", "default"],
    "activation_checkpointing.mode": ["none", "selective", "full"],
    "zero.round_robin_gradients": [False, True],
    "zero.overlap_comm": [False, True],
    "zero.contiguous_gradients": [False, True],
}


def pairwise_cases():
    """A few cases in which every two values that can occur together do."""
    cases = [dict(zip(FACTORS, values, strict=True)) for values in itertools.product(*FACTORS.values())]
    # Ranks are counted as replicas too, so that each pair is also seen where there is something to shard.
    pairs = [
        (
            case,
            {(a, b, sharded) for a, b in itertools.combinations(case.items(), 2) for sharded in {False, replicas > 1}},
        )
        for case in cases
        if case["ranks"] % case["pipeline.stages"] == 0
        for replicas in [case["ranks"] // case["pipeline.stages"]]
    ]
    missing = set().union(*(covered for _, covered in pairs))
    while missing:
        case, covered = max(pairs, key=lambda candidate: len(candidate[1] & missing))
        missing -= covered
        yield pytest.param(case, id="-".join(str(value) for value in case.values()))


@pytest.fixture(scope="module")
def check(llamas, tmp_path_factory):
    """Trains with a layout, and holds the run against PyTorch's for the same model and recipe."""
    references = {}

    def run(layout, recipe, ranks, tied=True):
        settings = {**tiny_settings(tmp_path_factory.mktemp("parity"), llamas[tied]), **recipe}
        key = repr((tied, recipe))
        if key not in references:
            references[key] = train_reference(settings)
        ours = train({**settings, **layout}, ranks=ranks)
        assert_matches(ours, references[key], updates=recipe.get("optimizer.type") == "sgd")
        return ours

    return run


@pytest.mark.parametrize("case", list(pairwise_cases()))
@pytest.mark.parametrize("recipe", [{}, SGD], ids=["adamw", "sgd"])
def test_settings_match_pytorch_pairwise(check, case, recipe):
    layout = {key: value for key, value in case.items() if "." in key}
    check({**layout, "zero.reduce_bucket_size": 3000}, recipe, case["ranks"], case["tied"])


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_the_last_pipeline_stage_reduces_its_accumulated_gradients(check, stage):
    check({"zero.stage": stage, "pipeline.stages": 2, "batch.micro_size": 3}, SGD, ranks=4)


@pytest.mark.parametrize(
    ("schedule", "zero", "stages", "ranks"),
    [
        ("1f1b", 1, 3, 3),
        ("gpipe", 1, 3, 3),
        ("interleaved", 1, 3, 3),
        ("zero_bubble", 1, 3, 3),
        ("gpipe", 2, 2, 4),
        ("interleaved", 3, 2, 4),
        ("zero_bubble", 3, 2, 4),
    ],
)
def test_every_schedule_matches_pytorch(check, schedule, zero, stages, ranks):
    check({"pipeline.schedule": schedule, "pipeline.stages": stages, "zero.stage": zero}, SGD, ranks)


@pytest.mark.parametrize(
    ("stage", "ranks", "size", "more"),
    [
        (1, 4, 2, {}),
        (2, 6, 3, {"zero.round_robin_gradients": True}),
        (3, 6, 2, {"zero.overlap_comm": False}),
        (1, 8, 2, {"pipeline.stages": 2, "compile.mode": "off"}),
        (3, 8, 2, {"pipeline.stages": 2, "pipeline.partition": [4, 2]}),
    ],
)
def test_hybrid_sharding_matches_pytorch(check, stage, ranks, size, more):
    check({"zero.stage": stage, "zero.shard_size": size, "zero.reduce_bucket_size": 3000, **more}, SGD, ranks)


def test_uneven_stages_with_fewer_micro_batches_than_stages_match(check):
    check({"pipeline.stages": 3, "pipeline.partition": [1, 4, 1], "batch.micro_size": 12}, SGD, ranks=3)


def test_gathering_does_not_detach_a_parameter_from_its_gradient(check, llamas):
    run = check({"zero.stage": 3, "compile.mode": "off"}, {**SGD, "optimizer.weight_decay": 0}, ranks=3, tied=False)
    start = load_weights(llamas[False])
    assert [name for name, tensor in load_weights(run.final).items() if torch.equal(tensor, start[name])] == []


def test_round_robin_with_buckets_smaller_than_a_tensor_decays_the_right_ones(check):
    layout = {"zero.stage": 2, "zero.round_robin_gradients": True, "zero.reduce_bucket_size": 300}
    check(layout, {**SGD, "optimizer.weight_decay": 0.5, "optimizer.momentum": 0.9}, ranks=3)


def test_clipping_uses_the_global_norm_and_counts_a_tied_weight_once(check):
    recipe = {**SGD, "optimizer.lr": 10.0, "optimizer.weight_decay": 0, "optimizer.max_grad_norm": 0.01}
    check({"zero.stage": 2, "pipeline.stages": 2}, recipe, ranks=4)


@pytest.mark.parametrize("mode", ["off", "default"])
def test_frozen_weights_stay_as_they_were_and_serve_recomputation(check, mode):
    recipe = {**SGD, "model.freeze": ["model.embed_tokens.*", "model.layers.0.*"]}
    layout = {"zero.stage": 3, "activation_checkpointing.mode": "full", "compile.mode": mode}
    check(layout, recipe, ranks=2, tied=False)


def test_transformers_gives_the_export_our_validation_loss(llamas, tmp_path):
    settings = tiny_settings(tmp_path, llamas[True])
    settings["data.validation"] = settings["data.train"]
    settings["data.validation_samples"] = 31
    run = train({**settings, "zero.stage": 3, "pipeline.stages": 2}, ranks=4)
    rows = token_rows(settings)[:31]
    assert_close([run.validation[3]], [loss_of(load_model(run.final), rows[:, :-1], rows[:, 1:]).item()], 1e-5)


def test_the_same_command_gives_the_same_bits_and_threads_change_only_rounding(settings, tmp_path):
    settings |= {"model.attention_dropout": 0.1, "data.shuffle": True, "zero.stage": 2, "run.threads": 2}
    first, second = (train({**settings, "run.output_dir": tmp_path / name}, ranks=3) for name in "ab")
    assert first.column("loss") == second.column("loss")
    assert first.weight_bytes == second.weight_bytes
    assert_same_run(first, train({**settings, "run.threads": 1}))


@pytest.mark.parametrize("mode", ["off", "default"])
def test_main_grad_keeps_a_long_accumulation_exact(settings, tmp_path, mode):
    one_sample = write_tokens(tmp_path / "one.bin", [(7 * i) % 101 for i in range(14)])
    settings |= {"data.train": [one_sample], "run.steps": 1, "batch.micro_size": 1}
    settings |= {"precision.dtype": "bf16", "compile.mode": mode, "model.num_hidden_layers": 1}

    def norm(rows, main_grad):
        changes = {"batch.global_size": rows, "precision.main_grad": main_grad}
        return train({**settings, **changes, "run.output_dir": tmp_path / f"{rows}-{main_grad}"}).steps[0]["grad_norm"]

    exact = norm(1, True)
    assert abs(norm(256, True) / exact - 1) < 1e-3
    assert abs(norm(256, False) / exact - 1) > 5e-3


def test_an_fp16_overflow_uses_up_its_step_and_is_logged(settings):
    settings |= {"precision.dtype": "fp16", "precision.initial_loss_scale": 2**27, "run.steps": 14}
    steps = train(settings, ranks=2).steps
    assert steps[0]["skipped"] is True
    assert steps[0]["grad_norm"] is None
    assert steps[1]["loss_scale"] == 2**26
    assert steps[-1]["grad_norm"] > 0
    assert [step["step"] for step in steps] == list(range(1, 15))


def test_a_loss_that_is_not_finite_ends_the_run_with_its_cause(settings):
    run = train({**settings, **SGD, "optimizer.lr": 1e30}, ranks=2, status=1)
    assert "not finite" in run.stderr
    assert not run.final.exists()


def test_a_second_thread_takes_a_share_of_the_work(jobs, settings):
    wide = {"model.hidden_size": 512, "model.intermediate_size": 512, "model.num_hidden_layers": 1}
    job = jobs.train({**settings, **wide, "run.steps": 10**6, "run.threads": 2})

    def ticks_by_thread():
        stats = {thread: read_process(job.pid, f"task/{thread}/stat") for thread in os.listdir(f"/proc/{job.pid}/task")}
        return Counter({thread: int(stat.rpartition(") ")[2].split()[11]) for thread, stat in stats.items() if stat})

    job.wait_for_step(settings["run.output_dir"], 1)
    before = ticks_by_thread()
    job.wait_until(lambda: (ticks_by_thread() - before).total() >= 60)
    spent = ticks_by_thread() - before
    assert max(spent.values()) < 0.9 * spent.total()
