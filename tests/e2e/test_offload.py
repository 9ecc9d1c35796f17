"""What is kept off the device changes no result, and saves what the dry-run says."""

import re

import pytest
from families import SGD, layout
from harness import assert_same_run, config_beside_output, dry_run, refusal, tiny_settings, train, zerotrain
from reference import assert_matches, train_reference
from samples import NO_LABEL, jsonl, write
from test_gpu_plans import plan_8b
from test_memory import SMALL, peak, resident_peak

ALL = {"offload.optimizer": "host", "offload.weights": "host", "offload.activations": "host"}
DISK = {"offload.optimizer": "disk"}


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"precision.dtype": "bf16", "optimizer.state_dtype": "bf16", "optimizer.type": "muon"},
        {
            "precision.dtype": "fp16",
            "precision.main_grad": False,
            "pipeline.stages": 2,
            "model.tie_word_embeddings": True,
        },
        {"zero.shard_size": 2, "activation_checkpointing.mode": "full", "precision.reduce_dtype": "bf16"},
    ],
    ids=["fp32", "bf16-muon", "fp16-pipeline", "hybrid"],
)
def test_at_zero_3_offloading_gives_the_same_bits(settings, tmp_path, more):
    settings |= {"zero.stage": 3} | more
    plain = train(settings, ranks=4)
    for number, how in enumerate([ALL, DISK, {"offload.weights": "host"}]):
        run = train(settings | how | {"run.output_dir": tmp_path / str(number)}, ranks=4)
        assert (run.column("loss"), run.column("grad_norm")) == (plain.column("loss"), plain.column("grad_norm"))
        assert run.weight_bytes == plain.weight_bytes


@pytest.mark.parametrize(
    ("how", "ranks"),
    [
        (ALL, 1),
        (ALL | DISK | layout(0, "off"), 2),
        (DISK | layout(1, "default") | {"zero.round_robin_gradients": True}, 3),
        (ALL | layout(2, "default", "zero_bubble", "selective"), 2),
    ],
    ids=["one-rank", "eager", "round-robin", "zero-bubble"],
)
def test_it_matches_pytorch_on_other_layouts(llamas, tmp_path, how, ranks):
    settings = tiny_settings(tmp_path, llamas[True]) | SGD | {"optimizer.momentum": 0.9}
    assert_matches(train(settings | how, ranks=ranks), train_reference(settings))


@pytest.mark.parametrize("labelled", range(4))
def test_the_gradient_of_each_micro_batch_reaches_the_host(settings, tmp_path, labelled):
    ids = list(range(3, 17))
    rows = [{"input_ids": ids, "labels": ids if row == labelled else [NO_LABEL] * 13 + ids[-1:]} for row in range(4)]
    settings |= SGD | {"data.train": [write(tmp_path / "rows.jsonl", jsonl(rows))], "run.steps": 2, "data.pack": False}
    settings |= {"batch.global_size": 4, "batch.micro_size": 1}
    assert_same_run(train(settings | ALL), train(settings | {"run.output_dir": tmp_path / "plain"}), 1e-5)


def test_a_run_resumes_with_other_offloading_and_leaves_nothing_on_the_disk(settings, tmp_path):
    settings |= {"zero.stage": 3, "precision.dtype": "bf16", "run.steps": 6, "checkpoint.every": 1}
    whole = train(settings | {"run.output_dir": tmp_path / "whole"}, ranks=2)
    for steps, how in ((2, DISK | {"offload.folder": tmp_path / "spill"}), (4, ALL), (6, DISK)):
        resumed = train(settings | how | {"run.steps": steps}, ranks=2)
    assert resumed.weight_bytes == whole.weight_bytes
    assert list((tmp_path / "spill").iterdir()) == []


def test_the_disk_takes_the_moments_out_of_memory_also_while_saving(settings):
    settings |= {"model.hidden_size": 256, "model.intermediate_size": 1024, "model.num_hidden_layers": 24}
    settings |= {"batch.global_size": 2, "batch.micro_size": 1, "run.steps": 2, "run.device": "cpu"}
    moments = 8 * dry_run(settings)["parameters"]
    in_memory = resident_peak("--config", config_beside_output(settings))
    on_disk = resident_peak("--config", config_beside_output(settings | DISK | {"checkpoint.every": 1}), "--fresh")
    assert in_memory - on_disk >= 0.8 * moments


def test_the_dry_run_predicts_what_stays_on_the_device(settings):
    settings |= SMALL | {"model.num_hidden_layers": 8, "model.vocab_size": 512, "batch.micro_size": 1}
    peaks = [dry_run(settings)["ranks"][0]["peak_tensor_bytes"]]
    for key, value in ALL.items():
        settings[key] = value
        peaks.append(dry_run(settings)["ranks"][0]["peak_tensor_bytes"])
    assert peaks == sorted(set(peaks), reverse=True)
    assert peaks[-1] == pytest.approx(peak(train(settings)), rel=0.05)


def test_llama_3_8b_fits_a_small_gpu():
    one_gpu = {"data__sequence_length": 2048, "batch__micro_size": 1, "activation_checkpointing__mode": "full"}

    def rank_of(**keys):
        (rank,) = plan_8b("--nproc-per-node=1", **one_gpu, **keys)["ranks"]
        return rank

    full = rank_of(offload__optimizer="host", offload__weights="host", offload__activations="host")
    assert full["peak_tensor_bytes"] + full["overhead_bytes"] <= 12 * 2**30
    assert full["host_bytes"] == pytest.approx(8.03e9 * (2 + 4 + 12), rel=0.01)
    qlora = rank_of(lora__base_dtype="nf4")
    assert qlora["peak_tensor_bytes"] + qlora["overhead_bytes"] <= 8.5 * 2**30


def test_the_report_says_what_the_host_and_the_disk_need(settings):
    report = zerotrain("--config", config_beside_output(settings | DISK), "--dry-run").stdout
    assert re.search(r"^host .* more on a rank; a node needs", report, re.MULTILINE)
    assert re.search(r"^disk .* a rank in\s", report, re.MULTILINE)


def test_a_folder_that_cannot_hold_the_state_is_refused(settings, tmp_path, shim):
    (tmp_path / "file").write_text("")
    assert "is no folder that you may write in" in refusal(
        settings | DISK | {"offload.folder": tmp_path / "file/spill"}
    )
    small = {"LD_PRELOAD": shim("faulty_disk"), "FREE_BYTES": 100_000}
    assert "the optimizer's state needs" in refusal(settings | DISK, env=small)


@pytest.mark.parametrize(("fault", "cause"), [("full", "No space left"), ("lost", "Input/output error")])
def test_a_failing_disk_ends_the_run_and_leaves_its_checkpoint_whole(
    settings, tmp_path, jobs, faulty_disk, fault, cause
):
    settings |= DISK | {"offload.folder": tmp_path / "spill", "run.steps": 100_000, "checkpoint.every": 2}
    job = jobs.train(settings, env=faulty_disk(fault, "*/spill/*") | {"FAULT_WHILE": tmp_path / "broken"})
    job.wait_for_step(tmp_path / "out", 4)
    (tmp_path / "broken").touch()
    said = job.ends(1)
    assert f"spill: cannot write the optimizer's state: {cause}" in said
    steps = {"run.steps": 2 + len((tmp_path / "out/metrics.jsonl").read_text().splitlines())}
    resumed = train(settings | steps)
    assert "resuming from step" in resumed.stderr
    assert resumed.weight_bytes == train(settings | steps | {"run.output_dir": tmp_path / "whole"}).weight_bytes
