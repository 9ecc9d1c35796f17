"""Muon follows torch.optim.Muon under every layout, and moments in bf16 do not depend on the layout."""

import pytest
import torch
from families import layout
from harness import assert_same_run, dry_run, tiny_settings, train
from reference import assert_matches, assert_same_updates, load_model, load_weights, train_reference
from safetensors.torch import load_file
from test_parallel import job_of, split

# With this eps, AdamW's share of the model does not turn rounding errors into full steps.
MUON = {"optimizer.type": "muon", "optimizer.lr": 0.01, "optimizer.eps": 1e-3, "optimizer.max_grad_norm": 0.5}


@pytest.fixture
def in_fp32(monkeypatch):
    """PyTorch's iteration always rounds to bf16, and this takes that one step out."""
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)


@pytest.mark.usefixtures("in_fp32")
@pytest.mark.parametrize(("stage", "accumulation"), [(0, 4), (1, 1), (2, 4), (3, 1), (3, 4)])
def test_whole_matrices_are_orthogonalised_once_a_step(llamas, tmp_path, stage, accumulation):
    settings = tiny_settings(tmp_path, llamas[True]) | MUON | {"batch.micro_size": 8 // accumulation}
    run = train(settings | {"zero.stage": stage, "zero.reduce_bucket_size": 3000}, ranks=3)
    assert_matches(run, train_reference(settings))


@pytest.mark.usefixtures("in_fp32")
@pytest.mark.parametrize(
    ("family", "how", "ranks"),
    [
        ("phi3", split(2, 2) | layout(1, "default"), 4),
        ("gpt2", split(2) | layout(3, "default", "zero_bubble"), 4),
        ("qwen3_5", layout(2, "off") | {"zero.shard_size": 2, "offload.optimizer": "disk"}, 4),
        ("mixtral", split(2) | layout(3, "default") | {"parallel.expert": 2}, 4),
        ("gpt_oss", split(2) | layout(0, "default") | {"parallel.expert": 2}, 4),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_matrix_is_the_published_one_on_every_axis(tmp_path, family, how, ranks):
    settings = job_of(family, tmp_path) | MUON
    assert_matches(train(settings | how, ranks=ranks), train_reference(settings))


def test_in_bf16_it_follows_pytorchs_own_iteration(llamas, tmp_path):
    settings = tiny_settings(tmp_path, llamas[False]) | MUON
    run = train(settings | {"precision.dtype": "bf16"}, ranks=2)
    assert_same_run(run, train_reference(settings), 0.02)
    # fp32 gradients leave only the iteration's rounding.
    exact = train(settings | {"run.output_dir": tmp_path / "fp32"})
    reference = train_reference(settings)
    assert_same_updates(reference.start, load_weights(exact.final), reference.weights, 0.1)


def test_muon_resumes_on_another_layout_and_keeps_one_moment(llamas, tmp_path):
    settings = tiny_settings(tmp_path, llamas[True]) | MUON | {"run.steps": 4}
    whole = train(settings | {"run.output_dir": tmp_path / "whole"})
    train(settings | layout(3, "default") | {"run.steps": 2}, ranks=3)
    assert_same_run(train(settings | layout(1, "default", "1f1b"), ranks=4), whole)
    parameters = dict(load_model(llamas[True]).named_parameters())
    matrices = sum(p.numel() for name, p in parameters.items() if "proj" in name)
    rest = sum(p.numel() for p in parameters.values()) - matrices
    assert dry_run(settings)["ranks"][0]["peak_by_purpose"]["optimizer"] == pytest.approx(
        4 * matrices + 8 * rest, rel=0.02
    )


def saved_moments(run):
    """Of each tensor, in any order."""
    found = {}
    for file in run.folder.glob("checkpoints/*/rank-*.safetensors"):
        for key, tensor in load_file(file).items():
            kind, name, _ = key.split("/")
            if kind != "weights":
                found.setdefault((kind, name), []).append(tensor)
    return {key: torch.cat(parts).sort().values for key, parts in found.items()}


def test_moments_in_bf16_round_alike_on_every_layout_and_resume_to_the_same_bits(tmp_path):
    settings = job_of("phi3", tmp_path) | {
        "optimizer.type": "adamw",
        "optimizer.lr": 0.003,
        "optimizer.state_dtype": "bf16",
    }
    alone = saved_moments(train(settings | {"run.steps": 1, "run.output_dir": tmp_path / "alone"}))
    how = settings | split(2) | {"zero.stage": 3}
    spread = saved_moments(train(how | {"run.steps": 1}, ranks=4))
    assert {moment.dtype for moment in alone.values()} == {torch.bfloat16}
    # Other draws would change a third of them; the gradients' rounding changes a few.
    assert sum((alone[key] != spread[key]).sum() for key in alone) < 0.01 * sum(map(len, alone.values()))

    whole = train(how | {"run.steps": 3, "run.output_dir": tmp_path / "whole"}, ranks=4)
    assert train(how | {"run.steps": 3}, ranks=4).weight_bytes == whole.weight_bytes
    assert_same_run(whole, train_reference(settings | {"run.steps": 3}), 1e-3)
