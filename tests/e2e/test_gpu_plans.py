"""What a dry-run says of a job for GPUs, on any machine."""

import json
import random
import re

import pytest
from gpu_jobs import variant_settings
from harness import ROOT, dry_run, zerotrain

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def plan_8b(*arguments, status=0, **keys):
    sets = [f"--set={key.replace('__', '.')}={json.dumps(value)}" for key, value in keys.items()]
    command = ["--config", ROOT / "configs/llama3-8b.toml", "--dry-run", "--json", *sets, *arguments]
    return json.loads(zerotrain(*command, env=NO_GPU, status=status).stdout)


def buffers(report):
    return report["ranks"][0]["peak_by_purpose"]["buffers"]


@pytest.mark.parametrize("rows", [16, 256])
def test_packing_plans_for_the_segments_that_the_data_has_and_never_for_much_more_memory(tmp_path, rows):
    def plan(shortest, longest, pack=True):
        draw = random.Random(0)
        lines = [json.dumps({"prompt": "q", "completion": "a" * draw.randint(shortest, longest)}) for _ in range(3000)]
        (tmp_path / "chats.jsonl").write_text("\n".join(lines))
        data = {"data__train": [str(tmp_path / "chats.jsonl")], "data__sequence_length": 512, "data__pack": pack}
        return plan_8b(batch__micro_size=rows, **data)

    unpacked, long, tiny = plan(1, 400, pack=False), plan(200, 400), plan(1, 2)
    assert buffers(unpacked) < buffers(long) < buffers(tiny) <= 1.5 * buffers(unpacked)
    assert not [notice for notice in tiny["notices"] if "slow" in notice]


def test_fitting_counts_the_cuda_context_and_each_of_nccls_groups():
    report = plan_8b()
    tensors, overhead = (max(rank[key] for rank in report["ranks"]) for key in ("peak_tensor_bytes", "overhead_bytes"))
    assert overhead > 1.5 * 2**30
    assert plan_8b(f"--device-memory={tensors + overhead}")["fits"]
    refused = plan_8b(f"--device-memory={tensors + overhead - 1}", status=2)
    assert plan_8b(f"--device-memory={tensors + overhead - 1}", *(f"--set={s}" for s in refused["changes_that_fit"]))[
        "fits"
    ]
    alone = plan_8b("--nproc-per-node=1")["ranks"][0]["overhead_bytes"]
    piped = plan_8b(pipeline__stages=2)["ranks"][0]["overhead_bytes"]
    assert piped - alone == 3 * (overhead - alone) > 0


def test_deterministic_attention_is_planned_with_its_copies_of_the_gradient():
    # One row of 32 heads leaves 132 multiprocessors to 5 blocks a head, each with its own fp32 sums.
    assert buffers(plan_8b(run__deterministic=True)) - buffers(plan_8b()) == pytest.approx(
        4 * 8192 * 4096 * 4, rel=0.02
    )


@pytest.mark.parametrize(
    ("variant", "change", "cause", "mend"),
    [
        ("plain", {"precision.dtype": "fp32"}, "tensor cores", {"precision.tf32": True}),
        ("packed", {"precision.dtype": "fp32", "precision.tf32": True}, "packing", {"precision.dtype": "bf16"}),
        ("window", {"precision.dtype": "fp32", "precision.tf32": True}, "window", {"precision.dtype": "bf16"}),
        ("dropout", {}, "dropout", {"model.attn_pdrop": 0}),
        ("plain", {"model.head_dim": 12}, "head size of 12", {"model.head_dim": 16}),
        ("plain", {"compile.mode": "off"}, "each op", {"compile.mode": "default"}),
        ("plain", {"run.deterministic": True}, "atomic", {"run.deterministic": False}),
        ("plain", {"zero.overlap_comm": False}, "idles", {"zero.overlap_comm": True}),
    ],
)
def test_each_slow_path_has_a_notice_that_names_the_key_that_ends_it(tmp_path, variant, change, cause, mend):
    def slow(settings):
        return [notice for notice in dry_run(settings, ranks=2)["notices"] if notice.startswith("slow")]

    settings = variant_settings(tmp_path, variant) | {"precision.dtype": "bf16", **change}
    (notice,) = slow(settings)
    assert cause in notice
    assert next(iter(mend)) in notice
    assert slow(settings | mend) == []
    assert slow(settings | {"run.device": "cpu"}) == []


def test_tf32_says_where_it_has_no_effect(settings):
    settings["precision.tf32"] = True
    assert dry_run(settings)["notices"] == ["precision.tf32 has no effect on a CPU"]
    assert "no effect unless" in dry_run(settings | {"precision.dtype": "bf16", "run.device": "cuda"})["notices"][0]


def test_many_ranks_are_advised_larger_buckets_and_few_are_not():
    def advice(report):
        return re.findall(r"zero.reduce_bucket_size = (\d+) takes (\d+)", " ".join(report["notices"]))

    before = plan_8b("--nnodes=8", zero__stage=3)
    ((size, promised),) = advice(before)
    after = plan_8b("--nnodes=8", zero__stage=3, zero__reduce_bucket_size=int(size))
    assert after["ranks"][0]["collectives_per_step"] == int(promised) < before["ranks"][0]["collectives_per_step"] / 5
    assert advice(after) == advice(plan_8b(zero__stage=3)) == []


def test_init_writes_a_bucket_size_for_many_ranks(tmp_path):
    zerotrain("init", "--preset=large", "--nproc-per-node=64", "--device-memory=80GiB", cwd=tmp_path, env=NO_GPU)
    assert "reduce_bucket_size = 256" in (tmp_path / "run.toml").read_text()
