"""Routed experts train what Transformers does, however they are spread over the ranks."""

import json

import pytest
import torch
from families import ROUTED, SGD, layout
from harness import assert_close, assert_same_run, dry_run, in_turn, refusal, tiny_settings, train
from peft import PeftModel
from reference import (
    assert_matches,
    assert_same_updates,
    load_model,
    load_weights,
    loss_of,
    loss_of_step,
    save_random_model,
    token_rows,
    train_reference,
)
from safetensors.torch import save_file
from samples import jsonl, write
from test_families import copy_with
from test_memory import SMALL, peak
from test_parallel import job_of, split
from transformers.integrations.mxfp4 import convert_moe_packed_tensors


def spread(expert):
    return {"parallel.expert": expert}


def with_weights(folder, to, change, **keys):
    """A copy of a model, whose tensors `change` has altered in place."""
    weights = load_weights(copy_with(folder, to, **keys))
    change(weights)
    (to / "model.safetensors").unlink()
    save_file(weights, to / "model.safetensors")
    return to


@pytest.mark.parametrize("family", ROUTED)
def test_a_family_matches_on_one_rank_and_under_expert_parallelism_with_zero_3(folder_of, tmp_path, family):
    settings = tiny_settings(tmp_path, folder_of(family)) | SGD
    reference = train_reference(settings)
    layouts = [({}, 1), (spread(2) | layout(3, "default"), 4), (spread(4) | layout(1, "default", None, "full"), 4)]
    for number, (how, ranks) in enumerate(in_turn(layouts, family)):
        run = train(settings | how | {"run.output_dir": tmp_path / str(number)}, ranks=ranks)
        assert_matches(run, reference)
        assert set(load_weights(run.final)) == set(load_weights(folder_of(family)))


@pytest.mark.parametrize(("family", "schedule"), [("deepseek_v3", "zero_bubble"), ("gpt_oss", "interleaved")])
def test_experts_match_with_tensor_context_and_pipeline_at_once(tmp_path, family, schedule):
    settings = job_of(family, tmp_path)
    how = spread(2) | split(2, 2) | layout(3, "default", schedule, "selective")
    assert_matches(train(settings | how, ranks=8), train_reference(settings))


def test_every_token_may_choose_the_same_experts_and_clipping_sees_all_of_them(folder_of, tmp_path):
    """Three ranks of four get no token, and the other needs two passes."""

    def skew(weights):
        for name, tensor in weights.items():
            if name.endswith("e_score_correction_bias"):
                tensor[:3] += 10

    base = with_weights(folder_of("deepseek_v3"), tmp_path / "skewed", skew)
    settings = tiny_settings(tmp_path, base) | SGD | {"optimizer.max_grad_norm": 0.01, "optimizer.lr": 30.0}
    settings |= {"optimizer.weight_decay": 0}
    run = train(settings | spread(4) | layout(2, "default"), ranks=4)
    assert_matches(run, train_reference(settings))
    assert_close(run.column("busiest_expert"), [12 / 3] * 3, 1e-6)


def test_gpt_oss_clamps_its_gate(folder_of, tmp_path):
    def enlarge(weights):
        for name, tensor in weights.items():
            if name.endswith("gate_up_proj_bias"):
                tensor.copy_(torch.linspace(-9, 9, tensor.shape[1]))

    base = with_weights(folder_of("gpt_oss"), tmp_path / "large", enlarge)
    settings = tiny_settings(tmp_path, base) | SGD | {"run.steps": 1}
    assert_matches(train(settings), train_reference(settings))


def balance_loss(model, examples):
    """The mean over rows and layers, in plain PyTorch."""
    losses = []

    def add(router, inputs, outputs):
        logits = torch.nn.functional.linear(inputs[0].flatten(0, -2), router.weight)
        chosen = logits.topk(model.config.num_experts_per_tok).indices
        shares = torch.nn.functional.one_hot(chosen, logits.shape[1]).sum(1).float().mean(0)
        losses.append(logits.shape[1] * (shares * logits.softmax(-1).mean(0)).sum())

    hooks = [module.register_forward_hook(add) for name, module in model.named_modules() if name.endswith(".gate")]
    for example in examples:
        model(input_ids=example[None])
    for hook in hooks:
        hook.remove()
    return torch.stack(losses).mean()


@pytest.mark.parametrize("padded", [False, True], ids=["whole rows", "padded rows"])
def test_the_balance_loss_and_its_gradient_match_pytorch_under_any_layout(tmp_path, padded):
    settings = job_of("qwen3_moe", tmp_path) | {"run.steps": 1, "optimizer.weight_decay": 0}
    rows = list(token_rows(settings)[:8])
    if padded:
        rows = [row[: 3 + number] for number, row in enumerate(rows)]
        records = jsonl({"input_ids": row.tolist(), "labels": row.tolist()} for row in rows)
        settings |= {"data.train": [write(tmp_path / "short.jsonl", records)], "data.pack": False}
        settings |= {"data.tokenizer": "bytes"}
    model = load_model(settings["model.from"])
    inputs = [row[:-1] for row in rows]
    loss, balance = loss_of(model, inputs, [row[1:] for row in rows]), balance_loss(model, inputs)
    (loss + 3 * balance).backward()
    start = {name: tensor.detach() for name, tensor in model.named_parameters()}
    expected = {name: (tensor - 0.1 * tensor.grad).detach() for name, tensor in model.named_parameters()}
    layouts = [
        (layout(0, "off") | {"batch.micro_size": 8}, 1),
        (spread(2) | layout(2, "default", "zero_bubble", "full") | {"batch.micro_size": 1}, 4),
        (spread(2) | split(2, 2) | layout(3, "default", None, "selective"), 4),
    ]
    for number, (how, ranks) in enumerate(layouts):
        how |= {"experts.balance_weight": 3, "run.output_dir": tmp_path / str(number)}
        run = train(settings | how, ranks=ranks)
        assert_close(run.column("loss") + run.column("balance_loss"), [loss.item(), balance.item()], 1e-5)
        ours = {name: tensor.detach() for name, tensor in load_model(run.final).named_parameters()}
        assert_same_updates(start, ours, expected)


def test_a_run_resumes_on_other_numbers_of_expert_ranks(folder_of, tmp_path):
    settings = tiny_settings(tmp_path, folder_of("mixtral")) | {"experts.balance_weight": 0.1, "run.steps": 3}
    whole = train(settings | {"run.output_dir": tmp_path / "whole"})
    for steps, (expert, ranks) in enumerate([(4, 4), (2, 4), (1, 3)], 1):
        run = train(settings | spread(expert) | {"run.steps": steps}, ranks=ranks)
    assert_same_run(run, whole)
    assert_close(*[[loss_of_step(load_model(done.final), settings, 1)] for done in (run, whole)], 1e-5)


@pytest.mark.parametrize(
    ("family", "targets", "adapter"),
    [
        ("qwen3_moe", ["q_proj", "experts.gate_up_proj", "experts.down_proj"], "adapter/peft-0.18"),
        ("gpt_oss", ["experts.gate_up_proj", "experts.down_proj"], "adapter"),
        ("mixtral", ["experts.down_proj"], "adapter/peft-0.18"),
    ],
)
def test_lora_on_the_experts_matches_peft(tmp_path, family, targets, adapter):
    settings = job_of(family, tmp_path) | {"lora.rank": 3, "lora.alpha": 5, "lora.targets": targets}
    settings |= {"optimizer.lr": 1.5, "optimizer.weight_decay": 0, "run.steps": 3}
    start = train(settings | {"optimizer.lr": 0, "run.steps": 1, "run.output_dir": tmp_path / "start"})
    peft = PeftModel.from_pretrained(load_model(settings["model.from"]), start.folder / adapter, is_trainable=True)
    reference = train_reference(settings, peft)
    trained = loss_of_step(peft, settings, 1)
    for number, (how, ranks) in enumerate([(layout(0, "off"), 1), (spread(2) | split(2) | layout(3, "default"), 4)]):
        run = train(settings | how | {"run.output_dir": tmp_path / str(number)}, ranks=ranks)
        assert_same_run(run, reference)
        loaded = [
            load_model(run.final),
            PeftModel.from_pretrained(load_model(settings["model.from"]), run.folder / adapter),
        ]
        assert_close([loss_of_step(model, settings, 1) for model in loaded], [trained, trained], 1e-5)
    assert trained < 0.999 * run.column("loss")[0]


def assert_trains_as(quantised, widened, folder):
    settings = tiny_settings(folder, widened) | SGD | {"run.steps": 1}
    run = train(settings | spread(2) | {"model.from": quantised}, ranks=2)
    assert "quantization_config" not in json.loads((run.final / "config.json").read_text())
    assert_matches(run, train_reference(settings))


def test_fp8_weights_are_widened_by_their_blocks_scales(folder_of, tmp_path):
    def in_blocks(tensor):
        generator = torch.Generator().manual_seed(tensor.numel())
        scales = (1 + torch.rand(-(-len(tensor) // 8), -(-tensor.shape[1] // 16), generator=generator)) / 500
        each = scales.repeat_interleave(8, 0).repeat_interleave(16, 1)[: len(tensor), : tensor.shape[1]]
        return (tensor / each).to(torch.float8_e4m3fn), scales, each

    def quantise(weights, widen=False):
        for name in [name for name in weights if name.endswith("_proj.weight")]:
            values, scales, each = in_blocks(weights[name])
            weights |= {name: values.float() * each} if widen else {name: values, f"{name}_scale_inv": scales}

    keys = {"quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [8, 16]}}
    quantised = with_weights(folder_of("deepseek_v3"), tmp_path / "fp8", quantise, **keys)
    widened = with_weights(folder_of("deepseek_v3"), tmp_path / "wide", lambda weights: quantise(weights, True))
    assert_trains_as(quantised, widened, tmp_path)


def test_mxfp4_weights_are_widened_as_transformers_widens_them(tmp_path):
    base = save_random_model(
        tmp_path / "base", "gpt_oss", ROUTED["gpt_oss"][1] | {"hidden_size": 64, "intermediate_size": 32}
    )

    def quantise(weights, widen=False):
        torch.manual_seed(0)
        for name in sorted(name for name in weights if name.endswith("_proj")):
            experts, inputs, outputs = weights.pop(name).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
            wide = convert_moe_packed_tensors(blocks, scales).float().contiguous()
            weights |= {name: wide} if widen else {f"{name}_blocks": blocks, f"{name}_scales": scales}

    quantised = with_weights(base, tmp_path / "mxfp4", quantise, quantization_config={"quant_method": "mxfp4"})
    assert_trains_as(
        quantised, with_weights(base, tmp_path / "wide", lambda weights: quantise(weights, True)), tmp_path
    )


@pytest.mark.parametrize("part", ["0.gate_proj", "5.up_proj", "7.down_proj"])
def test_a_missing_expert_is_refused_by_name(folder_of, tmp_path, part):
    lost = f"model.layers.2.mlp.experts.{part}.weight"
    base = with_weights(folder_of("qwen3_moe"), tmp_path / "partial", lambda weights: weights.pop(lost))
    assert f"{lost} is missing" in refusal(tiny_settings(tmp_path, base))


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_16_bits_stay_close_to_fp32(folder_of, tmp_path, dtype):
    settings = tiny_settings(tmp_path, folder_of("mixtral")) | {"run.steps": 2, "experts.balance_weight": 0.5}
    wide = train(settings | {"run.output_dir": tmp_path / "wide"})
    run = train(settings | spread(2) | {"precision.dtype": dtype, "precision.initial_loss_scale": 256}, ranks=2)
    assert_same_run(run, wide, 2e-2)


@pytest.fixture
def routed(settings):
    keys = {"type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
    return settings | {f"model.{key}": value for key, value in keys.items()}


def test_a_random_router_without_a_balance_loss_gets_a_notice(routed):
    def mentions(settings):
        return any("experts.balance_weight" in notice for notice in dry_run(settings)["notices"])

    assert mentions(routed)
    assert not mentions(routed | {"experts.balance_weight": 0.01})


@pytest.mark.parametrize("expert", [1, 2])
def test_the_dry_run_gives_the_memory(routed, expert):
    routed |= SMALL | spread(expert) | {"model.moe_intermediate_size": 256}
    predicted = dry_run(routed, ranks=2)["ranks"][0]["peak_tensor_bytes"]
    assert peak(train(routed, ranks=2)) == pytest.approx(predicted, rel=0.05)


@pytest.mark.parametrize(
    ("changes", "ranks", "words"),
    [
        (spread(3), 3, "8 experts"),
        (spread(4), 2, "parallel.expert = 4"),
        (spread(2) | {"compile.mode": "off"}, 2, "parallel.expert"),
        ({"model.num_experts_per_tok": 9}, 1, "is more than model.num_experts = 8"),
        ({"model.router_aux_loss_coef": 0.1}, 1, "set experts.balance_weight"),
    ],
)
def test_what_cannot_be_routed_is_refused(routed, changes, ranks, words):
    assert words in refusal(routed | changes, ranks=ranks)


def test_expert_ranks_without_experts_are_refused(settings):
    assert "parallel.expert" in refusal(settings | spread(2), ranks=2)
