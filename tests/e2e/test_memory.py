"""Memory as the allocator and the kernel count it, which does not depend on timing."""

import subprocess
import sys

import pytest
from harness import (
    BINARY,
    config_beside_output,
    dry_run,
    environment,
    random_tokens,
    tiny_settings,
    train,
    write_tokens,
)

SMALL = {
    "model.vocab_size": 8192,
    "model.hidden_size": 256,
    "model.intermediate_size": 768,
    "model.num_hidden_layers": 4,
    "model.num_attention_heads": 4,
    "model.num_key_value_heads": 2,
    "model.head_dim": 64,
    "model.tie_word_embeddings": True,
    "data.sequence_length": 256,
    "batch.global_size": None,
    "batch.micro_size": 2,
    "batch.accumulation_steps": 2,
    "run.steps": 1,
}


def peak(run):
    return run.steps[-1]["peak_tensor_bytes"]


def resident_peak(*arguments):
    """The most bytes that any one process of a command ever held. A child starts with its parent's peak, so a small
    Python stands between this one and the binary."""
    measure = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-S", "-c", measure, BINARY, *map(str, arguments)]
    return 1024 * int(subprocess.check_output(command, env=environment(), timeout=300))


def test_no_rank_holds_the_whole_model_while_it_loads_saves_or_exports(settings, tmp_path):
    job = {"batch.global_size": 4, "batch.micro_size": 1, "zero.stage": 3, "optimizer.type": "sgd", "run.steps": 1}
    job |= {"run.device": "cpu"}
    sizes = {"model.hidden_size": 256, "model.intermediate_size": 512, "model.num_hidden_layers": 32}
    model = train(settings | job | sizes).final
    weights = sum(file.stat().st_size for file in model.glob("*.safetensors"))
    peaks = {}
    for ranks in (1, 4):
        config = config_beside_output(tiny_settings(tmp_path / str(ranks), model) | job)
        peaks[ranks] = resident_peak("--config", config, "--nproc-per-node", ranks)
    # Weights and gradients fall to a quarter, which saves 1.5 times the weights. One whole copy would leave 0.5.
    assert peaks[1] - peaks[4] > weights, peaks
    assert resident_peak("export", tmp_path / "4/out", "--to", tmp_path / "export") < peaks[1] - 1.5 * weights


def test_each_zero_stage_saves_most_of_what_it_promises(settings, tmp_path):
    settings |= {"model.num_hidden_layers": 16, "model.hidden_size": 96, "model.intermediate_size": 250}
    settings |= {"batch.global_size": 8, "batch.micro_size": 1, "run.steps": 2}
    parameters = dry_run(settings)["parameters"]
    peaks = [peak(train({**settings, "zero.stage": s, "run.output_dir": tmp_path / str(s)}, ranks=4)) for s in range(4)]
    # Three quarters of the two moments, then of the gradients, then of the weights.
    for stage, bytes_per_parameter in ((1, 8), (2, 4), (3, 4)):
        assert peaks[stage - 1] - peaks[stage] >= 0.7 * 0.75 * bytes_per_parameter * parameters, peaks


@pytest.mark.parametrize(
    "changes",
    [
        {"zero.stage": 0},
        {"zero.stage": 1},
        {"zero.stage": 2},
        {"zero.stage": 3},
        {"precision.dtype": "bf16"},
        {"pipeline.stages": 2},
        {"activation_checkpointing.mode": "full"},
        {"data.sequence_length": 64},
        {"model.type": "qwen3_5_text", "model.linear_num_key_heads": 2, "model.linear_num_value_heads": 4},
        {
            "model.type": "gemma4_text",
            "model.hidden_size_per_layer_input": 16,
            "model.vocab_size_per_layer_input": 8192,
            "pipeline.stages": 2,
        },
    ],
    ids=str,
)
def test_the_dry_run_predicts_the_measured_peak(settings, changes):
    settings |= SMALL | changes
    predicted = max(rank["peak_tensor_bytes"] for rank in dry_run(settings, ranks=2)["ranks"])
    assert predicted == pytest.approx(peak(train(settings, ranks=2)), rel=0.05)


@pytest.mark.parametrize("mode", ["off", "default"])
def test_memory_and_allocations_stay_flat_for_a_thousand_steps(settings, mode):
    settings |= {"run.steps": 1000, "model.num_hidden_layers": 1, "batch.global_size": 2, "batch.micro_size": 1}
    steps = train({**settings, "compile.mode": mode, "zero.stage": 3}, ranks=2).steps
    assert len({(step["peak_tensor_bytes"], step["allocations"]) for step in steps[2:]}) == 1
    assert steps[-1]["peak_rss_bytes"] - steps[100]["peak_rss_bytes"] < 2**21
    assert (steps[-1]["allocations"] == 0) == (mode == "default")


def test_logits_never_exist_for_all_tokens_at_once(settings, tmp_path):
    tokens = write_tokens(tmp_path / "wide.bin", random_tokens(2049, 128_000), "I")
    settings |= {"model.vocab_size": 128_000, "model.hidden_size": 48, "model.num_hidden_layers": 1, "run.steps": 1}
    settings |= {"data.train": [tokens], "data.token_dtype": "uint32", "batch.global_size": 1, "batch.micro_size": 1}
    short, long = (
        peak(train({**settings, "data.sequence_length": n, "run.output_dir": tmp_path / str(n)})) for n in (512, 2048)
    )
    assert long - short < 0.05e9
