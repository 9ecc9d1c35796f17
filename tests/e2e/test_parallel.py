"""Tensor and context parallelism train what PyTorch does, with every other switch."""

import json

import pytest
from families import FAMILIES, NO_DROPOUT, SGD, layout
from harness import (
    ROOT,
    assert_close,
    assert_same_run,
    config_beside_output,
    dry_run,
    in_turn,
    refusal,
    tiny_settings,
    train,
    zerotrain,
)
from peft import PeftModel
from reference import (
    assert_matches,
    assert_same_updates,
    load_model,
    load_weights,
    loss_of_step,
    save_random_model,
    train_reference,
)
from samples import NO_LABEL, jsonl, write
from test_families import train_on_documents
from test_lora import as_saved
from test_memory import SMALL, peak

# The vocabulary of 101 does not divide, and there are 2 key heads or 1.
DIVIDING = {"intermediate_size": 52}
OWN_KEYS = {
    "gpt2": {"n_embd": 32, "n_head": 4},
    **dict.fromkeys(["qwen3_5", "qwen3_5_moe"], DIVIDING | {"linear_num_key_heads": 4, "linear_num_value_heads": 8}),
}


def split(tensor=1, context=1):
    return {"parallel.tensor": tensor, "parallel.context": context}


def job_of(family, folder):
    model_type, keys = FAMILIES[family]
    model = save_random_model(folder / "base", model_type, keys | OWN_KEYS.get(family, DIVIDING))
    return tiny_settings(folder, model) | SGD | {"data.sequence_length": 12, "batch.global_size": 8, "run.steps": 2}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_under_tensor_and_context_with_examples_and_windows_across_the_borders(tmp_path, family):
    settings, reference = train_on_documents(job_of(family, tmp_path), tmp_path, [3, 10, 2, 5, 14], row=16)
    layouts = [
        (split(tensor=4) | layout(1, "default"), 4),
        (split(context=4) | layout(3, "default", None, "full"), 4),
        (split(2, 2) | layout(2, "default", None, "selective"), 4),
    ]
    for number, (how, ranks) in enumerate(in_turn(layouts, family)):
        assert_matches(train(settings | how | {"run.output_dir": tmp_path / str(number)}, ranks=ranks), reference)


@pytest.mark.parametrize(("family", "schedule"), [("qwen3", "zero_bubble"), ("gemma4-small", "interleaved")])
def test_pipeline_context_and_tensor_match_on_eight_ranks(tmp_path, family, schedule):
    settings = job_of(family, tmp_path) | {"data.validation_samples": 8}
    settings["data.validation"] = settings["data.train"]
    run = train(settings | split(2, 2) | layout(3, "default", schedule), ranks=8)
    assert_matches(run, train_reference(settings))
    assert_close([loss_of_step(load_model(run.final), settings, 1)], [run.validation[2]], 1e-5)


def test_labels_in_one_ranks_tokens_count_as_they_do_on_one_rank(tmp_path):
    ids = [[5 + (7 * row + 3 * at) % 90 for at in range(13)] for row in range(8)]
    records = jsonl({"input_ids": row, "labels": [NO_LABEL] * 11 + row[11:]} for row in ids)
    settings = job_of("llama3", tmp_path) | {
        "data.train": [write(tmp_path / "late.jsonl", records)],
        "data.pack": False,
    }
    settings |= {"batch.micro_size": 1, "data.tokenizer": "bytes"}
    alone = train(settings | {"run.output_dir": tmp_path / "alone"})
    assert_same_run(train(settings | split(context=4), ranks=4), alone)


@pytest.mark.parametrize("family", ["gpt2", "phi3"])
def test_lora_matches_peft(tmp_path, family):
    targets = ["all-linear"] if family == "gpt2" else ["all-linear", "lm_head"]
    settings = job_of(family, tmp_path) | {"lora.rank": 3, "lora.targets": targets}
    start = train(settings | {"optimizer.lr": 0, "run.steps": 1, "run.output_dir": tmp_path / "start"})
    peft = PeftModel.from_pretrained(load_model(settings["model.from"]), start.folder / "adapter", is_trainable=True)
    reference = train_reference(settings, peft)
    run = train(settings | split(2, 2) | layout(3, "default"), ranks=4)
    assert_same_run(run, reference)
    assert_same_updates(as_saved(reference.start), load_weights(run.folder / "adapter"), as_saved(reference.weights))
    assert_close([loss_of_step(load_model(run.final), settings, 1)], [loss_of_step(peft, settings, 1)], 1e-5)


def test_a_run_with_dropout_resumes_across_any_change_of_the_axes(tmp_path):
    settings = job_of("gpt2", tmp_path) | {f"model.{key}": 0.1 for key in NO_DROPOUT}
    settings |= {"optimizer.momentum": 0.9, "run.steps": 4, "model.freeze": ["*.h.1.*"]}
    whole = train(settings | {"run.output_dir": tmp_path / "whole"})
    for steps, (how, ranks) in enumerate([(split(tensor=2), 4), (split(tensor=4), 4), (split(2, 2), 4), ({}, 1)], 1):
        run = train(settings | how | {"run.steps": steps}, ranks=ranks)
    assert_same_run(run, whole)
    assert_same_updates(load_weights(settings["model.from"]), load_weights(run.final), load_weights(whole.final))


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_16_bits_stay_close_to_fp32(tmp_path, dtype):
    settings = job_of("qwen3", tmp_path)
    run = train(settings | split(2, 2) | {"precision.dtype": dtype, "precision.initial_loss_scale": 256}, ranks=4)
    assert_same_run(run, train_reference(settings), 1e-2)


@pytest.mark.parametrize("family", ["qwen3_5", "gpt2"])
def test_the_doctor_checks_the_axes(tmp_path, family):
    config = config_beside_output(job_of(family, tmp_path) | split(2, 2))
    report = zerotrain("doctor", "--config", config, "--device", "cpu", "--nproc-per-node", 4).stdout
    assert "x 2 context x 2 tensor" in report
    assert "updates     ok" in report


def test_activations_fall_in_step_with_each_axis_as_the_dry_run_says(settings):
    settings |= SMALL | {"data.sequence_length": 512, "batch.accumulation_steps": 1, "model.num_hidden_layers": 8}
    (whole,) = dry_run(settings)["ranks"]
    for how, ranks in [(split(tensor=2), 2), (split(context=2), 2), (split(2, 2), 4)]:
        predicted = dry_run(settings | how, ranks=ranks)["ranks"][0]
        # Context ranks keep attention's output twice: by head, and by token.
        outputs = (
            (how["parallel.context"] > 1) * 8 * 2 * 512 * 256 * 4 // how["parallel.context"] // how["parallel.tensor"]
        )
        share = whole["peak_by_purpose"]["activations"] // ranks
        assert share <= predicted["peak_by_purpose"]["activations"] <= share + outputs * how["parallel.tensor"]
    assert peak(train(settings | how, ranks=ranks)) == pytest.approx(predicted["peak_tensor_bytes"], rel=0.05)


def test_the_dry_run_counts_the_bytes_of_the_activations(settings):
    settings |= SMALL | {"batch.accumulation_steps": 1, "zero.stage": 0}
    report = dry_run(settings | split(context=2), ranks=2)
    # Half of a rank's q, k, v and output go to the other, and their gradients back; then all weights' gradients.
    swapped = 4 * 2 * (2 * 256 // 2) * (256 + 128 + 128 + 256) * 4 // 2
    assert report["ranks"][0]["bytes_sent_per_step"] == pytest.approx(swapped + 4 * report["parameters"], rel=1e-3)


def test_the_long_context_example_fits_32_gib_on_8_gpus():
    config = ROOT / "configs/long-context.toml"
    report = json.loads(zerotrain("--config", config, "--dry-run", "--json", "--device-memory", "32GiB").stdout)
    assert (report["fits"], report["world_size"], report["config"]["data"]["sequence_length"]) == (True, 8, 131072)


@pytest.mark.parametrize(
    ("changes", "ranks", "words"),
    [
        (
            split(tensor=3),
            3,
            "heads are not a multiple of parallel.tensor 3 x parallel.context 1 = 3; "
            "set parallel.tensor to one of 1, 2, 4",
        ),
        (split(tensor=2) | {"model.intermediate_size": 53}, 2, "53 input columns of an MLP's"),
        (
            split(context=4)
            | {"model.hidden_size": 48, "model.num_attention_heads": 12, "model.num_key_value_heads": 3},
            4,
            "3 key heads are neither a multiple nor a divisor",
        ),
        (split(2, 2) | {"data.sequence_length": 13}, 4, "= 4; 12 or 16 would work"),
        (
            split(2, 2),
            6,
            "parallel.context = 2 x parallel.tensor = 2 does not divide the 6 ranks of this job; launch 4 or 8",
        ),
        (split(context=2) | {"compile.mode": "off"}, 2, "runs without parallel.context"),
    ],
)
def test_what_cannot_be_split_is_refused_with_values_that_work(settings, changes, ranks, words):
    settings |= {"model.num_attention_heads": 4, "model.intermediate_size": 48, "data.sequence_length": 12}
    assert words in refusal(settings | changes, ranks=ranks)
