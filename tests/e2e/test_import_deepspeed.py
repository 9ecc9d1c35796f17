"""`zerotrain import-deepspeed`. scripts/deepspeed-parity compares whole runs with DeepSpeed itself."""

import json
import re
import tomllib

import pytest
from harness import Run, write_config, zerotrain

ZERO2 = """\
// as kept beside a training script
{
  "train_batch_size": 24,  # over all GPUs
  "train_micro_batch_size_per_gpu": 2,
  "gradient_accumulation_steps": 6,
  /* "amp": {"enabled": true}, */
  "optimizer": {"type": "Adam", "params": {"lr": 3e-4, "betas": [0.8, 0.99,], "eps": 1e-6, "weight_decay": 0.01},},
  "gradient_clipping": 0.5,
  "fp16": {"enabled": true, "loss_scale": 0, "initial_scale_power": 12, "loss_scale_window": 500, "hysteresis": 2},
  "zero_optimization": {
    "stage": 2,
    "reduce_bucket_size": 5e8,
    "allgather_bucket_size": 5e8,
    "overlap_comm": false,
    "contiguous_gradients": false,
    "round_robin_gradients": true,
    "offload_optimizer": {"device": "cpu", "pin_memory": true},
  },
  "tensorboard": {"output_path": "logs//run #1"},
  "a_key_of_the_future": [1, 2],
}
"""


@pytest.fixture
def imported(tmp_path):
    """From JSON, as text or as a dict, to the TOML's tables and the reasons by key."""

    def convert(content):
        (tmp_path / "ds.json").write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
        done = zerotrain("import-deepspeed", "ds.json", cwd=tmp_path)
        return tomllib.loads(done.stdout), dict(re.findall(r"^ds\.json:\d+: (\S+) = (.*)", done.stderr, re.MULTILINE))

    return convert


def test_a_zero2_file_with_comments_carries_over_and_the_rest_is_listed(imported):
    tables, reasons = imported(ZERO2)
    assert tables == {
        "batch": {"global_size": 24, "micro_size": 2, "accumulation_steps": 6},
        "optimizer": {
            "type": "adamw",
            "lr": 3e-4,
            "betas": [0.8, 0.99],
            "eps": 1e-6,
            "weight_decay": 0.01,
            "max_grad_norm": 0.5,
        },
        "zero": {
            "stage": 2,
            "reduce_bucket_size": 500_000_000,
            "overlap_comm": False,
            "contiguous_gradients": False,
            "round_robin_gradients": True,
        },
        "offload": {"optimizer": "host"},
        "precision": {
            "dtype": "fp16",
            "main_grad": False,
            "reduce_dtype": "fp16",
            "initial_loss_scale": 4096,
            "loss_scale_window": 500,
        },
    }
    # What may change the result comes first.
    assert list(reasons) == [
        "fp16.hysteresis",
        "a_key_of_the_future",
        "zero_optimization.allgather_bucket_size",
        "zero_optimization.offload_optimizer.pin_memory",
        "tensorboard.output_path",
    ]
    assert "pins the host's memory" in reasons["zero_optimization.offload_optimizer.pin_memory"]
    assert reasons["tensorboard.output_path"].startswith('"logs//run #1": ')
    assert imported("\ufeff" + ZERO2.replace("\n", "\r\n")) == (tables, reasons)


def test_what_the_file_leaves_out_has_deepspeeds_default_and_not_ours(imported):
    tables, reasons = imported({"optimizer": {"type": "adam"}, "scheduler": {"type": "WarmupDecayLR"}})
    assert reasons == {}
    assert tables == {
        "optimizer": {
            "type": "adamw",
            "lr": 1e-3,
            "betas": [0.9, 0.999],
            "eps": 1e-8,
            "weight_decay": 0,
            "max_grad_norm": 1,
        },
        "lr_schedule": {"type": "linear", "warmup_steps": 1000, "warmup_type": "log", "deepspeed_timing": True},
        "zero": {"stage": 0},
    }


def test_auto_is_listed_and_left_to_the_user(imported):
    auto = {
        "train_batch_size": "auto",
        "gradient_clipping": "auto",
        "bf16": {"enabled": "auto"},
        "optimizer": {"type": "AdamW", "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")},
        "scheduler": {"type": "WarmupCosineLR", "params": {"warmup_num_steps": "auto", "cos_min_ratio": 0.1}},
        "zero_optimization": {"stage": "auto", "reduce_bucket_size": "auto"},
    }
    tables, reasons = imported(auto)
    assert tables.keys() == {"optimizer", "lr_schedule", "zero"}
    assert (tables["optimizer"], tables["zero"]) == ({"type": "adamw"}, {"stage": 0})
    assert "set lr_schedule.min_lr" in reasons.pop("scheduler.params.cos_min_ratio")
    assert len(reasons) == json.dumps(auto).count('"auto"')
    assert "set batch.global_size" in reasons["train_batch_size"]


def adam(kind="Adam", **params):
    return {"optimizer": {"type": kind, "params": params}}


SPECIAL_CASES = {
    "early": (
        {"zero_optimization": True, "bfloat16": {"enabled": "true"}, "fp32_allreduce": True} | adam(max_grad_norm=3),
        {"zero.stage": 1, "precision.dtype": "bf16", "precision.reduce_dtype": "fp32", "optimizer.max_grad_norm": 3},
        [],
    ),
    "bf16": (
        {"bf16": {"enabled": True}, "fp16": {"enabled": False}, "data_types": {"grad_accum_dtype": "fp32"}}
        | adam(torch_adam=True),
        {"precision.dtype": "bf16", "precision.main_grad": True, "optimizer.weight_decay": 0.01},
        [],
    ),
    "l2": (
        {"fp16": {"enabled": True, "loss_scale": 128}} | adam(adam_w_mode=False, weight_decay=0.1),
        {"precision.initial_loss_scale": 128, "optimizer.weight_decay": 0},
        ["loss_scale", "adam_w_mode", "weight_decay"],
    ),
    "adamw": (
        adam("AdamW", lr=0.5, adam_w_mode=False, weight_decay=0.1) | {"scheduler": {"type": "WarmupDecayLR"}},
        {"optimizer.weight_decay": 0.1, "optimizer.lr": 0.001},
        ["lr"],
    ),
    "sgd": (
        adam("SGD", momentum=0.9, nesterov=True)
        | {"communication_data_type": "bf16", "zero_optimization": {"stage": 7, "cpu_offload": True}},
        {
            "optimizer.type": "sgd",
            "optimizer.momentum": 0.9,
            "precision.reduce_dtype": "bf16",
            "zero.stage": 0,
            "offload.optimizer": "host",
        },
        ["nesterov", "stage"],
    ),
    "infinity": (
        {
            "zero_optimization": {
                "stage": 3,
                "offload_optimizer": {"device": "nvme", "nvme_path": "/local_nvme"},
                "offload_param": {"device": "nvme"},
            },
            "activation_checkpointing": {"cpu_checkpointing": True},
        },
        {
            "offload.optimizer": "disk",
            "offload.folder": "/local_nvme",
            "offload.weights": "host",
            "offload.activations": "host",
        },
        ["device"],
    ),
    "foreign": (
        adam("Lamb", lr=0.01, max_coeff=0.3) | {"scheduler": {"type": "OneCycle", "params": {"cycle_max_lr": 1}}},
        {"optimizer.type": "adamw", "optimizer.lr": 0.01},
        ["max_coeff", "type", "cycle_max_lr", "type"],
    ),
    "mics": ({"zero_optimization": {"stage": 3, "mics_shard_size": 8}}, {"zero.shard_size": 8}, []),
    "hpz": (
        {"zero_optimization": {"stage": 3, "mics_shard_size": -1, "zero_hpz_partition_size": 4}},
        {"zero.shard_size": 4},
        ["zero_hpz_partition_size"],
    ),
    "python": (
        "{'zero_optimization': {stage: 3\n'overlap_comm': False, stage3_prefetch_bucket_size: 0, x: None},"
        "'pipeline': {'stages': 4, 'activation_checkpoint_interval': 1}}",
        {
            "zero.overlap_comm": False,
            "zero.prefetch_units": 0,
            "pipeline.stages": 4,
            "activation_checkpointing.mode": "full",
        },
        [],
    ),
}


@pytest.mark.parametrize(("content", "values", "listed"), SPECIAL_CASES.values(), ids=SPECIAL_CASES)
def test_old_spellings_and_special_cases(imported, content, values, listed):
    tables, reasons = imported(content)
    assert {key: tables[key.split(".")[0]][key.split(".")[1]] for key in values} == values
    assert sorted(name.split(".")[-1] for name in reasons) == sorted(listed)


# The rates of DeepSpeed 0.20.3's schedulers, in thousandths, for an optimizer's rate of 0.004 and 3 steps of warm-up.
@pytest.mark.parametrize(
    ("kind", "params", "rates"),
    [
        ("WarmupLR", {}, [0.0, 0.0, 2.523719, 4.0, 4.0, 4.0, 4.0, 4.0, 4.0]),
        (
            "WarmupDecayLR",
            {"warmup_min_lr": 0.001, "warmup_max_lr": 0.002, "warmup_type": "linear", "total_num_steps": 6},
            [1.0, 1.0, 1.3333333, 1.6666667, 2.0, 1.6666667, 1.3333333, 1.0, 1.0],
        ),
        (
            "WarmupCosineLR",
            {"warmup_min_ratio": 0.25, "cos_min_ratio": 0.1, "total_num_steps": 6},
            [0.0, 1.0, 2.8927893, 4.0, 3.1, 1.3, 0.4, 0.4, 0.4],
        ),
    ],
)
def test_an_imported_file_trains_at_deepspeeds_rates(settings, tmp_path, kind, params, rates):
    scheduler = {"type": kind, "params": {"warmup_num_steps": 3, **params}}
    (tmp_path / "ds.json").write_text(json.dumps({"train_batch_size": 2, **adam(lr=0.004), "scheduler": scheduler}))
    ours = {key: value for key, value in settings.items() if key.startswith(("run.", "model.", "data."))}
    config = write_config(tmp_path / "run.toml", ours | {"run.steps": len(rates)})
    config.write_text(zerotrain("import-deepspeed", tmp_path / "ds.json").stdout + config.read_text())
    zerotrain("--config", config)
    assert [1000 * rate for rate in Run(tmp_path / "out").column("lr")] == pytest.approx(rates, abs=1e-6)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "ds.json:1: not valid JSON: it does not start with {"),
        ('{\n"a": {"b": 1,\n', "ds.json:3: not valid JSON: the file ends too soon"),
        ('{\n"a": 1,\n"a": 2}', "ds.json:3: not valid JSON: a is also set on line 2"),
        ('{\n"train_batch_size": $BATCH}', "ds.json:2: not valid JSON: a value is missing"),
        ('{"a": ' + "[" * 1000, "nests too deeply"),
    ],
    ids=["empty", "cut", "twice", "template", "deep"],
)
def test_bad_syntax_is_refused_with_its_line(tmp_path, content, words):
    (tmp_path / "ds.json").write_text(content)
    done = zerotrain("import-deepspeed", "ds.json", cwd=tmp_path, status=2)
    assert words in done.stderr
    assert done.stdout == ""
