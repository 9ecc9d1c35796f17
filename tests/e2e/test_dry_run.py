"""The dry-run's report, --device-memory, --trace and the example configs."""

import json
import re
import shlex
from collections import Counter

import pytest
from harness import ROOT, Run, config_beside_output, dry_run, refusal, train, zerotrain

EXAMPLES = sorted((ROOT / "configs").glob("*.toml"))
# 2 x 101 x 44 in the embedding and the head, 44 in the last norm, and 9,724 in each of 6 blocks.
PARAMETERS = 67_276


def peak(report):
    return max(rank["peak_tensor_bytes"] for rank in report["ranks"])


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_each_example_dry_runs_as_its_first_lines_say_on_one_screen(example, tmp_path):
    flags = shlex.split(re.search(r"^#   zerotrain (.*)", example.read_text(), re.MULTILINE)[1])
    assert flags[:2] == ["--config", f"configs/{example.name}"]
    flags += [] if "--dry-run" in flags else ["--dry-run"]
    lines = zerotrain(*flags, f"--set=run.output_dir={tmp_path / 'out'}", cwd=ROOT).stdout.splitlines()
    assert "verified" in lines[0]
    assert max(map(len, lines)) <= 80
    assert len(lines) <= 44
    assert list(tmp_path.iterdir()) == []


def test_the_quickstart_learns(tmp_path):
    zerotrain("--config", ROOT / "configs/quickstart.toml", f"--set=run.output_dir={tmp_path}", "--set=run.steps=40")
    losses = Run(tmp_path).column("loss")
    assert losses[0] > 5
    assert losses[-1] < 2.6


def test_the_json_describes_the_mesh_and_every_rank(settings):
    report = dry_run(settings | {"pipeline.stages": 2, "pipeline.partition": [4, 2]}, "--nnodes=3", ranks=2)
    assert (report["world_size"], report["data_parallel"], report["pipeline_stages"]) == (6, 3, 2)
    assert (report["parameters"], report["blocks_per_stage"]) == (PARAMETERS, [4, 2])
    assert 0 < report["bubble_fraction"] < 1
    assert all(isinstance(notice, str) for notice in report["notices"])
    assert [rank["rank"] for rank in report["ranks"]] == list(range(6))
    assert Counter(rank["stage"] for rank in report["ranks"]) == {0: 3, 1: 3}
    assert sum(rank["owned_elements"] for rank in report["ranks"]) == PARAMETERS
    for rank in report["ranks"]:
        assert sum(rank["peak_by_purpose"].values()) == rank["peak_tensor_bytes"] > 0
        assert rank["collectives_per_step"] > 0


@pytest.mark.parametrize(("stage", "passes"), [(0, 2), (1, 2), (2, 6 + 1)])
def test_bytes_on_the_wire_follow_the_zero_stage(settings, stage, passes):
    """With 6 micro-batches on 2 ranks, each reduction or gather of the model sends half of it, and some padding."""
    rank = dry_run(settings | {"zero.stage": stage}, ranks=2)["ranks"][0]
    assert rank["bytes_sent_per_step"] == pytest.approx(passes * PARAMETERS * 4 / 2, rel=0.02)


def test_sharding_within_nodes_sends_under_a_quarter_between_them():
    command = ["--config", ROOT / "configs/llama3-8b.toml", "--nnodes=8", "--dry-run", "--set=zero.stage=3"]

    def between_nodes(size):
        ranks = json.loads(zerotrain(*command, "--json", f"--set=zero.shard_size={size}").stdout)["ranks"]
        return sum(rank["bytes_between_nodes_per_step"] for rank in ranks)

    # Of each fp32 gradient, 7 of its 8 holders send their term to one, which sends each of them the sum.
    assert between_nodes(8) == pytest.approx(8_030_261_248 * 4 * 14, rel=1e-3)
    assert between_nodes(8) < between_nodes(0) / 4
    assert "zero.shard_size = 8" in " ".join(zerotrain(*command).stdout.split())


def test_a_shard_size_that_does_not_divide_the_ranks_is_told_one_that_does(settings):
    assert "3 would work" in refusal(settings | {"zero.shard_size": 4}, ranks=6)


def test_the_report_draws_memory_and_the_pipeline_and_offers_a_lower_stage(settings):
    settings |= {"pipeline.stages": 2, "pipeline.schedule": "zero_bubble", "zero.stage": 3}
    text = zerotrain("--config", config_beside_output(settings), "--dry-run", "--nproc-per-node=4").stdout
    assert "24 rows = 2 micro x 6 accumulation x 2 data-parallel" in text
    assert len(re.findall(r"^ +\d  \d \+\w+ +P+G+O+A+B* ", text, re.MULTILINE)) == 2
    timeline = re.findall(r"^ +\d  ([FBW.fbw]{72})$", text, re.MULTILINE)
    assert [row[0] for row in timeline] == ["F", "."]
    assert "W" in timeline[1].upper()
    idle = float(re.search(r"([\d.]+)% idle", text)[1])
    assert idle == pytest.approx(100 * dry_run(settings, ranks=4)["bubble_fraction"], abs=0.06)
    assert "every micro-batch" in text
    assert "a lower stage would fit" in text


# How the batch is given, the share of its memory that the job gets, and a key that has to change for that.
SQUEEZES = [
    ({"batch.global_size": 32}, 0.99, "zero.stage"),
    ({"batch.global_size": 32}, 0.3, "batch.micro_size"),
    ({"batch.micro_size": 4, "batch.accumulation_steps": 2}, 0.14, "activation_checkpointing.mode"),
    ({"batch.global_size": 32, "batch.micro_size": 4, "batch.accumulation_steps": 2}, 0.5, "batch.accumulation_steps"),
    (
        {"batch.global_size": 32, "batch.micro_size": 1, "pipeline.stages": 2, "pipeline.partition": [7, 1]},
        0.6,
        "pipeline.partition",
    ),
]


@pytest.mark.parametrize(("batch", "share", "key"), SQUEEZES, ids=[key for _, _, key in SQUEEZES])
def test_the_advice_for_less_memory_fits_at_the_same_global_batch(settings, batch, share, key):
    settings |= {"batch.global_size": None, "batch.micro_size": None, "zero.stage": 0, **batch}
    settings |= {"model.num_hidden_layers": 8, "data.sequence_length": 64}
    budget = int(share * peak(dry_run(settings, ranks=4)))
    flags = ["--config", config_beside_output(settings), "--dry-run", "--json", "--nproc-per-node=4"]
    refused = zerotrain(*flags, f"--device-memory={budget}", status=2)
    advice = shlex.split(refused.stderr.splitlines()[-1])
    assert json.loads(refused.stdout)["changes_that_fit"] == advice[1::2]
    assert key in [assignment.split("=")[0] for assignment in advice[1::2]]
    report = json.loads(zerotrain(*flags, f"--device-memory={budget}", *advice).stdout)
    assert peak(report) <= budget
    assert report["config"]["batch"]["global_size"] == 32


def test_a_real_run_is_refused_before_it_starts_and_then_stays_within_the_advice(settings):
    settings["batch.micro_size"] = 12
    budget = peak(dry_run(settings, ranks=2)) // 2
    refused = train(settings, f"--device-memory={budget}", ranks=2, status=2)
    assert not refused.folder.exists()
    run = train(settings, f"--device-memory={budget}", *shlex.split(refused.stderr.splitlines()[-1]), ranks=2)
    assert max(run.column("peak_tensor_bytes")) <= budget


def test_a_job_beyond_this_machine_is_refused_before_it_allocates(settings):
    settings |= {"model.hidden_size": 2**16, "model.intermediate_size": 2**20, "model.num_hidden_layers": 16}
    refused = train(settings, status=2)
    assert re.search(r"does not fit: it needs [\d.]+ TiB of memory on this machine.*a smaller model", refused.stderr)
    assert not refused.folder.exists()


def test_amounts_of_memory_have_units(settings):
    for text, size in {"1.5GiB": 3 * 2**29, "24 GB": 24 * 10**9}.items():
        assert dry_run(settings, "--device-memory", text)["device_memory_bytes"] == size
    assert "such as 80GiB" in train(settings, "--dry-run", "--device-memory=lots", status=2).stderr


def spans_by_rank(file):
    """A trace's spans, after a check that none overlap within a row, where viewers would drop them."""
    spans, ends = {}, {}
    for event in json.loads(file.read_text())["traceEvents"]:
        if event["ph"] == "X":
            row = event["pid"], event["tid"]
            assert event["dur"] >= 0
            assert event["ts"] >= ends.get(row, 0) - 0.002
            ends[row] = event["ts"] + event["dur"]
            spans.setdefault(event["pid"], []).append(event)
    return spans


def test_the_planned_and_the_measured_trace_show_the_same_work_on_every_rank(settings, tmp_path):
    settings |= {"pipeline.stages": 2, "zero.stage": 3, "run.steps": 5}
    dry_run(settings, "--trace", tmp_path / "plan.json", ranks=4)
    train(settings, "--trace", tmp_path / "run.json", ranks=4)
    planned, measured = spans_by_rank(tmp_path / "plan.json"), spans_by_rank(tmp_path / "run.json")
    assert planned.keys() == measured.keys() == {0, 1, 2, 3}
    for rank in planned:
        plan, run = (Counter(span["cat"] for span in spans[rank]) for spans in (planned, measured))
        for kind in ("forward", "backward", "gather", "reduce", "send", "receive", "update"):
            assert run[kind] == 3 * plan[kind] > 0, (plan, run)


def test_a_trace_that_cannot_be_written_is_refused_before_the_run(settings, tmp_path):
    refused = train(settings, "--trace", tmp_path / "absent" / "trace.json", status=2)
    assert "--trace: cannot write" in refused.stderr
    assert not refused.folder.exists()


def test_a_trace_may_lie_in_an_output_dir_that_does_not_exist_yet(settings):
    trace = settings["run.output_dir"] / "trace.json"
    train(settings, "--trace", trace)
    assert spans_by_rank(trace).keys() == {0}


def test_a_trace_replaces_an_earlier_trace_and_no_other_file(settings, tmp_path):
    dry_run(settings, "--trace", tmp_path / "plan.json")
    dry_run(settings, "--trace", tmp_path / "plan.json", ranks=2)
    assert spans_by_rank(tmp_path / "plan.json").keys() == {0, 1}
    data = settings["data.train"][0]
    tokens = data.read_bytes()
    assert "is not a trace" in train(settings, "--dry-run", "--trace", data, status=2).stderr
    assert data.read_bytes() == tokens


def test_a_dry_run_refuses_a_checkpoint_from_that_the_run_would_refuse(settings, tmp_path):
    branch = settings | {"run.output_dir": tmp_path / "branch", "checkpoint.from": settings["run.output_dir"]}
    assert "no such folder" in train(branch, "--dry-run", status=2).stderr
    train(settings)
    assert "this run ends at step 3" in train(branch, "--dry-run", status=2).stderr
    assert "from step 3" in dry_run(branch | {"run.steps": 5})["notices"][0]


@pytest.mark.parametrize(("vocabulary", "advice"), [(101, "more micro-batches"), (50_000, "do not share out evenly")])
def test_more_micro_batches_are_advised_only_where_they_would_fill_the_pipeline(settings, vocabulary, advice):
    settings |= {"pipeline.stages": 3, "batch.global_size": 4, "model.vocab_size": vocabulary}
    assert advice in dry_run(settings, ranks=3)["notices"][0]


def test_thousands_of_narrowed_buckets_are_verified_in_little_more_memory_than_one(settings):
    settings |= {"model.vocab_size": 20_000, "precision.reduce_dtype": "bf16"}
    many = dry_run(settings | {"zero.reduce_bucket_size": 128}, ranks=2)
    assert many["ranks"][0]["collectives_per_step"] > 20_000
    assert peak(many) <= 1.1 * peak(dry_run(settings, ranks=2))
