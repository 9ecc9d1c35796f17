"""The CUDA binary and the real LibTorch, on a stand-in for the GPU that checks each call and computes nothing.

A host tensor in a device op fails in LibTorch, a host address in a product, copy or transfer fails in the stand-in,
and the host's reading device memory is a segfault. tests/cuda/hollow has the other rules."""

import json
import re
import shlex
import subprocess
from collections import Counter
from pathlib import Path

import pytest
from gpu_jobs import CUDA_BINARY, needs_cuda_binary, variant_settings
from harness import ROOT, assert_close, config_beside_output, train, zerotrain
from test_parallel import job_of

pytestmark = needs_cuda_binary


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    entries = json.loads((CUDA_BINARY.parent / "compile_commands.json").read_text())
    (command,) = (shlex.split(entry["command"]) for entry in entries if entry["file"].endswith("/nccl.cpp"))
    headers = [word for word in command if word.startswith(("-isystem/", "-idirafter/"))]
    target = tmp_path_factory.mktemp("hollow") / "libhollow.so"
    sources = sorted((ROOT / "tests/cuda/hollow").glob("*.cpp"))
    # LibTorch opens the driver by this name.
    flags = ["-std=c++20", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    # The toolchain's own compiler, which knows where its nccl.h is.
    compiler = Path(command[0]).with_name("g++")
    subprocess.run([compiler, *flags, *headers, *sources, "-o", target], check=True)
    return target


class HollowGpus:
    def __init__(self, library, folder):
        self.folder = folder
        self.env = {"LD_PRELOAD": library, "HOLLOW_GPU_LOG": folder, "HOLLOW_GPUS": 4}

    def dry_run(self, settings, ranks=1):
        command = ["--config", config_beside_output(settings), "--dry-run", "--json", "--nproc-per-node", ranks]
        return json.loads(zerotrain(*command, binary=CUDA_BINARY, env=self.env).stdout)

    def train(self, settings, env=None, arguments=(), **options):
        env = {**self.env, "ZEROTRAIN_SKIP_KERNEL_CHECK": 1, **(env or {})}
        run = train(settings, *arguments, binary=CUDA_BINARY, env=env, **options)
        assert "Warning" not in run.stderr
        return run

    def calls(self, rank=0):
        return (self.folder / f"{rank}.log").read_text().splitlines()

    def step(self, number):
        """The calls between the host's reading one step's loss and the next's."""
        return "\n".join(self.calls()).split("download\nsynchronize\n")[number - 1].splitlines()


@pytest.fixture
def gpus(library, tmp_path):
    return HollowGpus(library, tmp_path)


def write_even_examples(folder, tokens, lines):
    line = json.dumps({"prompt": "a" * (tokens // 2), "completion": "b" * (tokens // 2 + 1)})
    (folder / "examples.jsonl").write_text(f"{line}\n" * lines)


def count(calls, text):
    return sum(text in call for call in calls)


@pytest.mark.parametrize(
    ("variant", "dtype", "mode", "attention"),
    [
        ("plain", "fp32", "off", "fmha_cutlassB"),
        ("packed", "bf16", "off", "fmha_cutlassB"),
        ("dropout", "fp16", "off", "softmax"),
        ("plain", "fp32", "default", "fmha_cutlassB"),
        ("packed", "bf16", "default", "flash_bwd"),
        ("window", "fp16", "default", "flash_bwd"),
        ("dropout", "bf16", "default", "key_and_value_gradients"),
    ],
)
def test_a_steady_step_waits_for_the_device_once_and_takes_no_new_memory(
    gpus, tmp_path, variant, dtype, mode, attention
):
    settings = variant_settings(tmp_path, variant) | {"precision.dtype": dtype, "compile.mode": mode}
    run = gpus.train({**settings, "activation_checkpointing.mode": "full" if variant == "packed" else "none"})
    step = gpus.step(3)
    assert count(step, attention) > 0
    assert count(step, "AdamwStep") > 0
    assert not {"synchronize", "download", "await an event", "allocate", "free", "pin"} & set(step)
    assert count(gpus.calls(), "connect") == 0, "one GPU needs no NCCL"
    assert count(step, "tf32") == 0
    assert run.steps[0]["mfu"] > 0
    if mode == "default" and dtype != "fp32":
        assert count(step, "product widening") > 0, "weight gradients go straight into fp32"
    if variant == "dropout" and mode == "default":
        assert "keeps a GPU from using fused attention" in run.stderr
        ragged = [int(call.split()[-1]) for call in step if " ragged " in call]
        assert 0 < max(ragged) == 80 * 64 * 7, "only the last 7 of 1,031 logits are left to a slow kernel"


@pytest.mark.parametrize(
    ("sm", "variant", "more", "attention"),
    [
        (90, "plain", {}, "cudnn on 11 tensors"),
        (90, "packed", {"data.pack": False}, "cudnn on 11 tensors"),
        (90, "plain", {"data.sequence_length": 40}, "flash_bwd_dq_dk_dv"),
        (90, "packed", {}, "flash_bwd_dq_dk_dv"),
        (90, "plain", {"run.deterministic": True}, "flash_bwd_dq_dk_dv"),
        (80, "plain", {}, "flash_bwd_dq_dk_dv"),
    ],
    ids=["cudnn", "unpacked-examples", "ragged-length", "packed", "deterministic", "ampere"],
)
def test_attention_takes_the_gpus_best_route_and_writes_its_results_in_place(
    gpus, tmp_path, sm, variant, more, attention
):
    settings = variant_settings(tmp_path, variant) | {"precision.dtype": "bf16", "batch.micro_size": 16}
    settings |= {"data.sequence_length": 128, **more}
    gpus.train(settings | {"model.type": "llama"}, {"HOLLOW_GPU_SM": sm})
    step = gpus.step(3)
    assert count(step, attention) >= 4
    assert (count(step, "cudnn") > 0) != (count(step, "flash") > 0)
    assert count(step, "Combine") == 4, "only each block's last residual sum"


@pytest.mark.parametrize("ranks", [1, 2])
def test_what_is_offloaded_moves_as_predicted_beside_replayed_graphs(gpus, tmp_path, ranks):
    settings = variant_settings(tmp_path, "plain") | {"precision.dtype": "bf16", "compile.mode": "reduce-overhead"}
    settings |= {f"offload.{what}": "host" for what in ("optimizer", "weights", "activations")}
    gpus.train(settings, ranks=ranks)
    step = gpus.step(3 if ranks == 1 else 4)
    moved = sum(int(call.split()[1]) for call in step if call.startswith(("fetch ", "offload ")))
    assert moved == gpus.dry_run(settings, ranks)["ranks"][0]["bytes_moved_per_step"] > 0
    assert count(step, "replay") > 0 == count(step, "AdamwStep")
    assert step.count("synchronize") == 1, "before the host takes the norm"
    assert not {"download", "await an event", "allocate", "free", "pin"} & set(step)


@pytest.mark.parametrize(("mode", "ranks"), [("off", 1), ("default", 1), ("reduce-overhead", 1), ("default", 2)])
def test_dpo_with_lora_dropout_takes_no_wait_and_eval_scores_its_best(gpus, tmp_path, mode, ranks):
    settings = variant_settings(tmp_path, "pairs") | {"precision.dtype": "bf16", "compile.mode": mode}
    run = gpus.train(settings | {"checkpoint.keep_best": True, "parallel.tensor": ranks}, ranks=ranks)
    calls = gpus.calls()
    if mode != "off":
        assert count(calls, "weigh_pairs") > 0 < count(calls, "dropout_cu")
    if ranks == 1:
        programs = [text.splitlines() for text in "\n".join(calls).split("download\nsynchronize\n")]
        _, step, _ = (program for program in programs if count(program, "AdamwStep") > 0)
        assert not {"synchronize", "download", "await an event", "allocate", "free", "pin"} & set(step)
    command = ["eval", run.folder / "best", "--config", config_beside_output(settings)]
    scored = zerotrain(*command, binary=CUDA_BINARY, env=gpus.env | {"ZEROTRAIN_SKIP_KERNEL_CHECK": 1})
    assert "validation loss" in scored.stdout and count(gpus.calls(), "product") > 0


def test_fp8_nf4_and_muon_take_no_wait_and_an_older_gpu_refuses_fp8(gpus, tmp_path):
    settings = variant_settings(tmp_path, "plain") | {"precision.dtype": "bf16", "precision.products": "fp8"}
    settings |= {"lora.base_dtype": "nf4", "optimizer.type": "muon", "optimizer.state_dtype": "bf16"}
    assert "needs compute capability 8.9 or later, and the Hollow A100 has 8.0" in gpus.train(settings, status=2).stderr
    gpus.train(settings, {"HOLLOW_GPU_SM": 90})
    step = gpus.step(3)
    for kernel in ("CastRows", "cast_columns", "decode_blocks", "AdvanceMomentum", "DivideByNorm"):
        assert count(step, kernel) > 0, kernel
    assert not {"synchronize", "download", "await an event", "allocate", "free", "pin"} & set(step)
    assert count(gpus.calls(), "connect") == 0, "one GPU needs no NCCL"


@pytest.mark.parametrize(
    ("family", "axes", "ranks"),
    [
        ("qwen3_5_moe", {}, 1),
        ("gemma4-routed", {"parallel.tensor": 2}, 2),
        ("gpt_oss", {"parallel.expert": 2, "zero.stage": 3}, 2),
        ("deepseek_v3", {"parallel.expert": 2, "parallel.context": 2, "parallel.tensor": 2}, 4),
    ],
)
def test_experts_and_the_axes_within_a_block_are_replayed_with_no_wait(gpus, tmp_path, family, axes, ranks):
    settings = job_of(family, tmp_path) | axes | {"run.device": "cuda", "run.steps": 3}
    gpus.train(settings | {"precision.dtype": "bf16", "compile.mode": "reduce-overhead"}, ranks=ranks)
    # Start-up and the save also read from the device.
    step = next(calls for back in range(0, -999, -1) if count(calls := gpus.step(back), "replay"))
    assert count(step, "replay") >= 8
    assert not {"synchronize", "download", "await an event", "allocate", "free", "pin"} & set(step)


def test_flash_attention_gets_the_segments_that_the_rows_hold(gpus, tmp_path):
    # Five examples of 100 tokens and the padding fill a row, and none is longer than one of the kernel's tiles.
    (tmp_path / "even.jsonl").write_text((json.dumps({"prompt": "a" * 50, "completion": "b" * 51}) + "\n") * 100)
    settings = variant_settings(tmp_path, "packed") | {"data.train": [tmp_path / "even.jsonl"], "data.validation": None}
    gpus.train(settings | {"precision.dtype": "bf16", "data.sequence_length": 512, "data.validation_samples": None})
    assert {call.split(" grid ")[1] for call in gpus.step(3) if "flash_fwd" in call} == {"1 12"}


@pytest.mark.parametrize(("variant", "deterministic"), [("packed", False), ("plain", False), ("plain", True)])
def test_the_dry_run_predicts_what_flash_attention_allocates(gpus, tmp_path, variant, deterministic):
    settings = variant_settings(tmp_path, variant) | {"precision.dtype": "bf16", "run.deterministic": deterministic}
    if variant == "packed":
        # The plan is for the fullest rows, so all are alike.
        write_even_examples(tmp_path, tokens=68, lines=240)
    settings |= {"data.sequence_length": 2048, "batch.global_size": 4, "batch.micro_size": 4, "run.steps": 2}
    settings |= {"model.num_attention_heads": 8, "model.head_dim": 128, "model.num_hidden_layers": 1}
    (rank,) = gpus.dry_run(settings)["ranks"]
    assert_close([rank["peak_tensor_bytes"]], [gpus.train(settings).steps[1]["peak_tensor_bytes"]], 0.1)
    if variant == "packed":
        # So many segments go in several calls, each of which takes less than the plan allows.
        write_even_examples(tmp_path, tokens=20, lines=816)
        (rank,) = gpus.dry_run(settings)["ranks"]
        assert rank["peak_tensor_bytes"] >= gpus.train(settings, arguments=["--fresh"]).steps[1]["peak_tensor_bytes"]


def test_tf32_reaches_cublas_and_silences_the_notice(gpus, tmp_path):
    settings = variant_settings(tmp_path, "plain")
    assert "precision.tf32 = true" in gpus.train(settings).stderr
    assert "slow:" not in gpus.train(settings | {"precision.tf32": True, "run.output_dir": tmp_path / "tf32"}).stderr
    assert count(gpus.step(-1), "product plain") == 0 < count(gpus.calls(), "product tf32")


@pytest.mark.parametrize(
    ("layout", "hangs", "blamed", "state"),
    [
        (
            {},
            {0: "2 nccl reduce-scatter", 1: "400 product"},
            [1],
            "its GPU has not finished the work before a reduce-scatter",
        ),
        (
            {"pipeline.stages": 2},
            {
                0: "1 nccl all-gather 4",
                1: "1 nccl all-gather 4",
                2: "1 nccl reduce-scatter",
                3: "1 nccl reduce-scatter",
            },
            [2, 3],
            "its GPU waits in a reduce-scatter among ranks 2, 3",
        ),
    ],
    ids=["device", "link"],
)
def test_a_hang_is_blamed_on_the_rank_that_the_others_wait_for(gpus, tmp_path, layout, hangs, blamed, state):
    settings = variant_settings(tmp_path, "plain") | {"launch.timeout_seconds": 4, **layout}
    env = {f"HOLLOW_GPU_HANG_{rank}": where for rank, where in hangs.items()}
    said = gpus.train(settings, env, ranks=len(hangs), status=1).stderr
    assert int(re.search(r"rank (\d) on \S+ stalled while training", said)[1]) in blamed
    assert state in said


def test_a_job_that_fits_the_card_but_not_what_is_free_is_refused_before_anything_moves(gpus, tmp_path):
    settings = variant_settings(tmp_path, "plain")
    first = gpus.train(settings)
    before = sorted(first.folder.rglob("*"))
    said = gpus.train(settings, {"HOLLOW_GPU_FREE_MIB": 300}, ["--fresh"], status=2).stderr
    assert re.search(r"rank 0 needs 4\d\d MiB, and its GPU has only 300 MiB free; see in nvidia-smi", said)
    assert sorted(first.folder.rglob("*")) == before


def test_the_doctor_does_not_pass_a_job_on_gpus_that_compute_nothing(gpus, tmp_path):
    config = config_beside_output(variant_settings(tmp_path, "packed") | {"precision.dtype": "bf16"})
    env = {**gpus.env, "ZEROTRAIN_SKIP_KERNEL_CHECK": 1}
    report = zerotrain(
        "doctor", "--config", config, "--nproc-per-node", 2, binary=CUDA_BINARY, env=env, status=1
    ).stdout
    assert "2 x Hollow A100" in report
    assert "updates     FAILED" in report
    assert count(gpus.calls(1), "flash_bwd") > 0


@pytest.mark.parametrize(("variant", "dtype"), [("packed", "bf16"), ("plain", "bf16"), ("plain", "fp32")])
def test_graphs_are_recorded_once_for_all_micro_batches_and_then_only_replayed(gpus, tmp_path, variant, dtype):
    settings = variant_settings(tmp_path, variant) | {"precision.dtype": dtype, "compile.mode": "reduce-overhead"}
    settings |= {"batch.global_size": 64, "run.deterministic": variant == "packed", "run.steps": 8}
    settings["data.sequence_length"] = 40 if variant == "packed" else 128
    gpus.train(settings, {"HOLLOW_GPU_SM": 90})
    # Packed rows now and then bring a count or a length that is new, and is recorded.
    step = min((gpus.step(number) for number in (6, 7, 8)), key=len) if variant == "packed" else gpus.step(3)
    assert 0 < gpus.calls().count("capture") < step.count("replay") / 4
    assert {call for call in step if "AdamwStep" not in call and "sum" not in call} == {"upload", "set", "replay"}


@pytest.mark.parametrize(
    ("layout", "kinds"),
    [
        ({"zero.stage": 0, "compile.mode": "off"}, {"all-reduce"}),
        ({"zero.stage": 2, "zero.round_robin_gradients": True}, {"reduce", "broadcast"}),
        (
            {
                "zero.stage": 3,
                "pipeline.stages": 2,
                "compile.mode": "reduce-overhead",
                "model.tie_word_embeddings": True,
            },
            {"reduce-scatter", "all-gather", "send", "receive"},
        ),
    ],
    ids=["zero0", "round-robin", "zero3-pipeline"],
)
def test_ranks_make_matching_nccl_calls_one_at_a_time(gpus, tmp_path, layout, kinds):
    stages = layout.get("pipeline.stages", 1)
    settings = variant_settings(tmp_path, "plain") | {"precision.dtype": "bf16", **layout}
    gpus.train(settings, ranks=2 * stages)
    logs = [gpus.calls(rank) for rank in range(2 * stages)]
    # Kind, members and bytes.
    transfers = [[tuple(call.split()[1:4]) for call in log if call.startswith("nccl")] for log in logs]
    assert kinds <= {kind for kind, _, _ in transfers[0]}
    assert sorted(Counter(map(tuple, transfers)).values()) == [2] * stages, "replicas make the same calls"
    sent, received = (
        Counter(size for of_rank in transfers for k, _, size in of_rank if k == kind) for kind in ("send", "receive")
    )
    assert sent == received
    for log in logs:
        first_kernel = next(index for index, call in enumerate(log) if "product" in call)
        assert count(log[first_kernel:], "connect ") == 0, "all groups connect at start-up"
        links = [
            {(c.split()[1], c.split()[-1]) for c in calls if c.startswith(("nccl send", "nccl receive"))}
            for calls in (log[:first_kernel], log[first_kernel:])
        ]
        assert links[1] <= links[0], "and so do the pipeline's neighbours, in both directions"
        assert log.count("disconnect") == count(log, "connect ") > 0
    alone = gpus.dry_run(variant_settings(tmp_path, "plain"))["ranks"][0]["overhead_bytes"]
    planned = [(rank["overhead_bytes"] - alone) // (700 << 20) for rank in gpus.dry_run(settings, 2 * stages)["ranks"]]
    assert planned == [count(log, "connect ") for log in logs], "the dry-run counts each group"


@pytest.mark.parametrize(("mode", "kernel"), [("default", "matmul"), ("off", "combine")])
def test_the_start_up_check_stops_a_gpu_that_computes_nothing(gpus, tmp_path, mode, kernel):
    settings = variant_settings(tmp_path, "plain") | {"precision.dtype": "bf16", "compile.mode": mode}
    run = gpus.train(settings, env={"ZEROTRAIN_SKIP_KERNEL_CHECK": ""}, status=1)
    assert f"the fused kernel {kernel} does not match" in run.stderr
    assert 'compile.mode = "off"' in run.stderr


def test_the_doctor_finds_wrong_values_and_no_call_that_libtorch_refuses(gpus):
    report = zerotrain("doctor", binary=CUDA_BINARY, env={**gpus.env, "HOLLOW_GPUS": 1}, status=1).stdout
    assert "GPU 0       Hollow A100, 80.0 GiB" in report
    assert "graphs      FAILED" in report
    reasons = [line for line in report.splitlines() if line.startswith("  ") and ": " in line]
    assert len(reasons) == 38 * 3, "all but zero, which is a memset, and fp8, which this GPU lacks"
    assert [line for line in reasons if " and not " not in line] == []
    assert {"all-reduce", "all-gather"} <= {call.split()[1] for call in gpus.calls() if call.startswith("nccl")}


def test_the_doctor_times_gpus_with_calls_that_libtorch_takes(gpus, tmp_path):
    file = tmp_path / "here.toml"
    zerotrain("doctor", "--measure", file, binary=CUDA_BINARY, env={**gpus.env, "HOLLOW_GPUS": 2, "HOLLOW_GPU_SM": 90})
    assert {"reduce-scatter", "all-gather"} <= {call.split()[1] for call in gpus.calls(1) if call.startswith("nccl")}
    settings = variant_settings(tmp_path, "plain")
    assert f"the prediction for {file} was" in gpus.train(settings, arguments=["--hardware", file]).stderr


def test_a_run_on_a_gpu_that_is_built_in_sets_the_prediction_beside_its_time(gpus, tmp_path):
    assert "the prediction for a100-80gb was" in gpus.train(variant_settings(tmp_path, "plain")).stderr


def test_more_ranks_than_gpus_and_a_full_gpu_are_clear_errors(gpus, tmp_path):
    settings = variant_settings(tmp_path, "plain")
    assert "8 ranks, more than its 4 visible GPUs" in gpus.train(settings, ranks=8, status=2).stderr
    assert (
        "GPU 0 (Hollow A100, 80.0 GiB) is out of memory"
        in gpus.train(settings, {"HOLLOW_GPU_FREE_MIB": 1}, status=1).stderr
    )
