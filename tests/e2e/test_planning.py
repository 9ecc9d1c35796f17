"""--hardware, `zerotrain plan` and `doctor --measure`."""

import json
import re
import shlex
import tomllib

import pytest
from harness import ROOT, assert_same_run, config_beside_output, dry_run, refusal, train, zerotrain

LLAMA_8B = ["--config", ROOT / "configs/llama3-8b.toml"]
LLAMA_70B = ["--config", ROOT / "configs/llama3-70b.toml"]
PIPED_70B = [*LLAMA_70B, "--nnodes=8", "--unset=parallel", "--unset=pipeline", "--set=pipeline.stages=8"]
PIPED_70B += ["--set=activation_checkpointing.mode=full", "--set=batch.accumulation_steps=16"]


def report(*flags, status=0):
    return json.loads(zerotrain(*flags, "--dry-run", "--json", status=status).stdout)


def as_flags(sets):
    return [f"--set={one}" for one in sets]


def peak(found):
    return max(rank["peak_tensor_bytes"] for rank in found["ranks"])


def hardware_file(folder, text):
    (folder / "mine.toml").write_text(text)
    return folder / "mine.toml"


def test_hardware_sets_the_device_and_its_memory_and_a_newer_gpu_is_quicker(settings):
    settings |= {"model.hidden_size": 4096, "model.intermediate_size": 8192, "batch.micro_size": 24}
    gibibytes = {"rtx4090": 24, "a100-40gb": 40, "a100-80gb": 80, "h100": 80, "h200": 141, "b200": 180}
    found = [dry_run(settings, "--hardware", name) for name in gibibytes]
    assert {one["device"] for one in found} == {"cuda"}
    assert [one["device_memory_bytes"] / 2**30 for one in found] == pytest.approx(list(gibibytes.values()), rel=0.01)
    seconds = [one["predicted_step_seconds"] for one in found[1:]]
    assert seconds == sorted(set(seconds), reverse=True)
    assert dry_run(settings, "--hardware=h100", "--device-memory=33GiB")["device_memory_bytes"] == 33 * 2**30


def test_the_report_the_json_and_the_trace_have_one_time(tmp_path):
    flags = [*LLAMA_8B, "--hardware=h100", "--set=pipeline.stages=2", "--set=zero.stage=3"]
    found = report(*flags, "--trace", tmp_path / "trace.json")
    seconds = found["predicted_step_seconds"]
    parts = [found[f"predicted_{part}_seconds"] for part in ("compute", "transfer", "idle")]
    assert min(parts) > 0 and sum(parts) == pytest.approx(seconds)
    tokens = found["config"]["batch"]["global_size"] * 8192
    assert found["predicted_tokens_per_second"] == pytest.approx(tokens / seconds)
    assert found["predicted_run_seconds"] == pytest.approx(seconds * found["steps"])
    # 6 for each parameter outside the embedding, and 12 for each layer, feature and key that a token sees.
    flops = tokens * (6 * 7.505e9 + 12 * 32 * 4096 * 4096)
    assert found["predicted_mfu"] == pytest.approx(flops / seconds / (8 * 989e12), rel=0.01)
    spans = [event for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if event["ph"] == "X"]
    assert max(span["ts"] + span["dur"] for span in spans) == pytest.approx(1e6 * seconds)
    text = zerotrain(*flags, "--dry-run").stdout
    assert "h100: an estimate from its data sheet" in text
    assert f"{seconds:.2f} s a step" in text
    assert f"{100 * parts[2] / seconds:.0f}% idle pipeline" in text


def test_a_file_changes_its_base_and_a_slow_network_shows_in_what_crosses_it(tmp_path):
    slow = hardware_file(tmp_path, '\ufeffversion = 1\r\nbase = "h100"\r\nnetwork.gigabytes_per_second = 1\r\n')

    def seconds(hardware, *sets):
        return report(*LLAMA_8B, "--nnodes=2", "--hardware", hardware, *as_flags(sets))["predicted_step_seconds"]

    assert seconds(slow, "zero.stage=3") > 5 * seconds("h100", "zero.stage=3")
    assert seconds(slow, "zero.stage=3", "zero.shard_size=8") < seconds(slow, "zero.stage=3") / 3


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("run.steps = 3", ["no hardware file"]),
        ("version = 2", ["version 2"]),
        ('version = 1\nbase = "h10"', ["base must name", "h100"]),
        ("version = 1\nteraflops.fp32 = 1", ["teraflops.bf16 is missing", 'base = "h100"']),
        ('version = 1\nbase = "H100"\nefficiency.products = 72', ["products = 72 is not valid"]),
        (
            'version = 1\nbase = "h100"\n[network]\ngigabyte_per_second = 1\nlatency_microseconds = nan',
            ["mine.toml:4", "did you mean network.gigabytes_per_second", "mine.toml:5", "a number from 0"],
        ),
    ],
)
def test_a_bad_hardware_file_is_told_what_is_wrong(settings, tmp_path, text, words):
    errors = refusal(settings, "--dry-run", "--hardware", hardware_file(tmp_path, text))
    assert [word for word in words if word not in errors] == []


def test_hardware_that_cannot_run_the_job_is_refused(settings):
    assert "b200" in refusal(settings, "--dry-run", "--hardware=h900")
    fp8 = settings | {"precision.dtype": "bf16", "precision.products": "fp8"}
    assert "a100-80gb has 8.0" in refusal(fp8, "--dry-run", "--hardware=a100-80gb")
    assert "add --dry-run" in refusal(settings | {"run.device": "cpu"}, "--hardware=h100")


def test_listed_layouts_fit_take_the_time_of_their_dry_runs_and_need_no_layout_to_start_from():
    # 4 rows do not go round 8 ranks, and the weights alone would not fit.
    flags = [*LLAMA_8B, "--hardware=a100-40gb", "--unset=batch", "--set=batch.global_size=4", "--set=zero.stage=0"]
    layouts = json.loads(zerotrain("plan", *flags, "--json").stdout)["layouts"]
    seconds = [layout["predicted_step_seconds"] for layout in layouts]
    assert len(layouts) == 10 and seconds == sorted(seconds)
    for layout in layouts[::3]:
        found = report(*flags, *as_flags(layout["set"]))
        assert (found["fits"], found["config"]["batch"]["global_size"]) == (True, 4)
        assert (found["predicted_step_seconds"], peak(found)) == (
            layout["predicted_step_seconds"],
            layout["peak_tensor_bytes"],
        )
    text = zerotrain("plan", *flags).stdout
    assert max(map(len, text.splitlines())) <= 80
    assert shlex.split(text.split("others.\n")[1].replace("\\\n", ""))[1::2] == layouts[0]["set"]


def test_a_configs_own_layout_is_not_listed_where_the_model_does_not_allow_it(settings):
    flags = [
        "--config",
        config_beside_output(settings | {"parallel.tensor": 3}),
        "--hardware=cpu",
        "--nproc-per-node=3",
    ]
    layouts = json.loads(zerotrain("plan", *flags, "--json").stdout)["layouts"]
    assert layouts and all("parallel.tensor=1" in layout["set"] for layout in layouts)


def test_the_leanest_layout_is_found_where_it_fits_to_the_byte():
    flags = [*LLAMA_8B, "--hardware=h100", "--nproc-per-node=1", "--set=data.sequence_length=512"]
    lean = as_flags(f"offload.{what}=host" for what in ("optimizer", "weights", "activations"))
    (rank,) = report(*flags, *lean)["ranks"]
    budget = f"--device-memory={rank['peak_tensor_bytes'] + rank['overhead_bytes']}"
    assert report(*flags, budget, *as_flags(report(*flags, budget, status=2)["changes_that_fit"]))["fits"]


def test_the_first_and_the_last_layout_train_the_same_model(settings, tmp_path):
    settings |= {"run.device": "cpu", "data.sequence_length": 16, "model.intermediate_size": 52}
    flags = ["--config", config_beside_output(settings), "--hardware=cpu", "--nproc-per-node=2", "--json"]
    layouts = json.loads(zerotrain("plan", *flags).stdout)["layouts"]
    first, last = (
        train(settings | {"run.output_dir": tmp_path / str(i)}, *as_flags(layouts[i]["set"]), ranks=2) for i in (0, -1)
    )
    assert layouts[0]["set"] != layouts[-1]["set"]
    assert_same_run(first, last)


def test_a_stage_that_is_a_little_too_full_gives_a_block_away_where_sharding_more_would_be_slow(tmp_path):
    slow = hardware_file(tmp_path, 'version = 1\nbase = "h100"\nnode.gigabytes_per_second = 5')
    flags = [*LLAMA_8B, "--set=pipeline.stages=4", "--set=activation_checkpointing.mode=selective", "--hardware", slow]
    flags += ["--nproc-per-node=4", "--set=batch.accumulation_steps=32", "--device-memory=1TiB"]
    first = report(*flags)["ranks"][0]
    budget = first["peak_tensor_bytes"] + first["overhead_bytes"] - 1
    assert report(*flags, f"--device-memory={budget}", status=2)["changes_that_fit"] == ["pipeline.partition=[7,9,9,7]"]


def test_zero_bubble_says_what_it_costs_under_checkpointing():
    notice = next(n for n in report(*PIPED_70B, "--set=pipeline.schedule=zero_bubble")["notices"] if "zero_bubble" in n)
    own, other = map(float, re.findall(r"([\d.]+) GiB", notice))
    assert other == pytest.approx(peak(report(*PIPED_70B)) / 2**30, rel=0.01)
    assert own > 2 * other


def test_where_no_layout_fits_what_changes_the_result_is_offered_as_such(tmp_path):
    shape = tomllib.loads((ROOT / "configs/llama3-70b.toml").read_text())["model"]
    (tmp_path / "config.json").write_text(json.dumps({"model_type": shape.pop("type"), **shape}))
    flags = [*LLAMA_70B, "--unset=model", "--unset=parallel", "--unset=pipeline", f"--set=model.from={tmp_path}"]
    flags += [
        "--set=data.tokenizer=bytes",
        "--set=batch.accumulation_steps=1",
        "--nproc-per-node=1",
        "--hardware=rtx4090",
    ]
    refused = zerotrain("plan", *flags, "--json", status=2)
    assert json.loads(refused.stdout)["layouts"] == []
    assert "LoRA on an NF4 base fits, but changes the result" in refused.stderr
    assert report(*flags, *shlex.split(refused.stderr.splitlines()[-1]))["fits"]


def test_the_doctor_writes_a_file_that_a_dry_run_and_a_run_take(settings, tmp_path):
    settings["run.device"] = "cpu"
    config = config_beside_output(settings)
    assert "no hardware file" in zerotrain("doctor", "--device=cpu", "--measure", config, status=2).stderr
    assert "run" in tomllib.loads(config.read_text())

    file = tmp_path / "here.toml"
    zerotrain("doctor", "--device=cpu", "--measure", file, "--nproc-per-node=2")
    figures = tomllib.loads(file.read_text())
    assert {"teraflops", "memory", "efficiency", "node"} < figures.keys() and "network" not in figures
    flags = ["--config", config, "--dry-run", "--hardware", file]
    assert "measured, but not its [network] links" in " ".join(zerotrain(*flags, "--nnodes=2").stdout.split())
    found = dry_run(settings, "--hardware", file)
    assert (found["device"], found["hardware_source"]) == ("cpu", "measured")
    summary = re.search(
        r"step +[\d.]+ m?s; the prediction for \S+ was ([\d.]+) (m?)s", train(settings, "--hardware", file).stderr
    )
    assert float(summary[1]) / (1000 if summary[2] else 1) == pytest.approx(found["predicted_step_seconds"], rel=0.01)
