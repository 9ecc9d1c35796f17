"""Training on real GPUs. Without one, every test here is skipped."""

import pytest
from families import ROUTED
from gpu_jobs import ALIGNED_LLAMA, CUDA_BINARY, MODES, count_gpus, needs_cuda_binary, variant_settings
from harness import TINY_LLAMA, assert_close, assert_same_run, config_beside_output, tiny_settings, train, zerotrain
from reference import assert_matches, save_random_model, train_reference

GPUS = count_gpus()
pytestmark = [pytest.mark.skipif(GPUS == 0, reason="needs an NVIDIA GPU"), needs_cuda_binary]
SGD = {"optimizer.type": "sgd", "optimizer.lr": 0.1, "optimizer.max_grad_norm": 0}
TOLERANCES = {"fp32": 1e-4, "bf16": 3e-2, "fp16": 5e-3}


def on_gpu(settings, **options):
    return train({**settings, "run.device": "cuda"}, binary=CUDA_BINARY, **options)


def from_saved_model(folder, keys):
    return tiny_settings(folder, save_random_model(folder / "model", keys={**keys, "tie_word_embeddings": True}))


def test_the_doctor_passes_every_kernel_on_every_gpu():
    assert "over NCCL" in zerotrain("doctor", "--device", "cuda", binary=CUDA_BINARY).stdout


@pytest.mark.parametrize(
    ("variant", "precision"),
    [
        ("plain", {"precision.dtype": "bf16", "data.sequence_length": 128}),
        ("packed", {"precision.dtype": "bf16"}),
        ("plain", {"precision.tf32": True}),
    ],
    ids=["dense", "packed", "tf32"],
)
def test_the_doctor_passes_a_job(tmp_path, variant, precision):
    config = config_beside_output(variant_settings(tmp_path, variant) | precision)
    assert "updates     ok" in zerotrain("doctor", "--config", config, binary=CUDA_BINARY).stdout


@pytest.mark.parametrize(
    ("mode", "keys", "recipe"),
    [*((mode, ALIGNED_LLAMA, SGD) for mode in MODES), ("default", TINY_LLAMA, {})],
    ids=[*MODES, "ragged-adamw"],
)
def test_fp32_matches_pytorch(tmp_path, mode, keys, recipe):
    settings = {**from_saved_model(tmp_path, keys), **recipe}
    assert_matches(on_gpu({**settings, "compile.mode": mode}), train_reference(settings), updates=recipe is SGD)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4-small", *ROUTED])
def test_a_family_matches_transformers(folder_of, tmp_path, family):
    settings = tiny_settings(tmp_path, folder_of(family)) | SGD
    assert_matches(on_gpu(settings | {"compile.mode": "reduce-overhead"}), train_reference(settings))


@pytest.mark.parametrize(("dtype", "mode"), [("bf16", "off"), ("bf16", "default"), ("fp16", "reduce-overhead")])
def test_16_bits_follow_pytorch(tmp_path, dtype, mode):
    settings = from_saved_model(tmp_path, ALIGNED_LLAMA)
    run = on_gpu({**settings, "precision.dtype": dtype, "compile.mode": mode})
    assert_same_run(run, train_reference(settings), TOLERANCES[dtype])


@pytest.mark.parametrize(
    ("variant", "dtype", "mode"),
    [
        ("plain", "bf16", "reduce-overhead"),
        ("packed", "bf16", "reduce-overhead"),
        ("packed", "fp32", "default"),
        ("window", "fp16", "default"),
        ("dropout", "fp32", "reduce-overhead"),
        ("dropout", "fp16", "default"),
        ("dropout", "fp32", "off"),
    ],
)
def test_the_gpu_trains_what_the_cpu_does(tmp_path, variant, dtype, mode):
    settings = variant_settings(tmp_path, variant)
    expected = train({**settings, "run.device": "cpu", "run.output_dir": tmp_path / "cpu"}, binary=CUDA_BINARY)
    run = on_gpu({**settings, "precision.dtype": dtype, "compile.mode": mode})
    assert_same_run(run, expected, TOLERANCES[dtype])
    assert_close([run.validation[3]], [expected.validation[3]], TOLERANCES[dtype])


@pytest.mark.parametrize("mode", MODES)
def test_dpo_with_lora_dropout_trains_what_the_cpu_does(tmp_path, mode):
    settings = variant_settings(tmp_path, "pairs") | SGD
    expected = train({**settings, "run.device": "cpu", "run.output_dir": tmp_path / "cpu"}, binary=CUDA_BINARY)
    run = on_gpu(settings | {"compile.mode": mode})
    assert_same_run(run, expected, TOLERANCES["fp32"])
    assert_close([run.validation[3]], [expected.validation[3]], TOLERANCES["fp32"])


@pytest.mark.parametrize(
    ("keys", "tolerance"),
    [
        ({f"offload.{what}": "host" for what in ("optimizer", "weights", "activations")}, 1e-4),
        ({"offload.optimizer": "disk", "optimizer.type": "muon", "optimizer.state_dtype": "bf16"}, 1e-3),
        ({"lora.base_dtype": "nf4", "offload.weights": "host"}, 1e-4),
        ({"precision.dtype": "bf16", "precision.products": "fp8"}, 0.1),
    ],
    ids=["host", "disk-muon", "nf4", "fp8"],
)
def test_what_saves_memory_trains_what_the_cpu_does(tmp_path, keys, tolerance):
    settings = variant_settings(tmp_path, "plain") | keys
    expected = train({**settings, "run.device": "cpu", "run.output_dir": tmp_path / "cpu"}, binary=CUDA_BINARY)
    run = on_gpu(settings | {"compile.mode": "reduce-overhead"}, status=None)
    if "needs compute capability" in run.stderr:
        pytest.skip("this GPU has no fp8")
    assert_same_run(run, expected, tolerance)


def test_a_deterministic_run_resumes_to_the_same_bits_under_graphs(tmp_path):
    settings = variant_settings(tmp_path, "packed") | {"precision.dtype": "bf16", "run.deterministic": True}
    whole = on_gpu({**settings, "run.steps": 6, "run.output_dir": tmp_path / "whole"})
    on_gpu(settings)
    resumed = on_gpu({**settings, "run.steps": 6, "compile.mode": "reduce-overhead"})
    assert resumed.column("loss") == whole.column("loss")
    assert resumed.weight_bytes == whole.weight_bytes


@pytest.mark.skipif(GPUS < 2, reason="needs two NVIDIA GPUs")
@pytest.mark.parametrize(
    "layout",
    [
        {"zero.stage": 0},
        {"zero.stage": 2, "zero.round_robin_gradients": True},
        {"zero.stage": 3, "compile.mode": "reduce-overhead"},
        {"pipeline.stages": 2, "pipeline.schedule": "zero_bubble"},
    ],
    ids=["zero0", "round-robin", "zero3", "pipeline"],
)
def test_two_gpus_match_pytorch(tmp_path, layout):
    settings = {**from_saved_model(tmp_path, ALIGNED_LLAMA), **SGD}
    assert_matches(on_gpu({**settings, **layout}, ranks=2), train_reference(settings))
