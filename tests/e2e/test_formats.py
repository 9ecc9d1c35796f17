"""NF4 and fp8, beside plain PyTorch. scripts/library-parity also runs the tests that need bitsandbytes and torchao."""

import functools
import re

import pytest
import torch
from families import SGD, layout
from harness import (
    TINY_LLAMA,
    assert_close,
    assert_same_run,
    config_beside_output,
    dry_run,
    refusal,
    tiny_settings,
    train,
    zerotrain,
)
from peft import PeftModel
from reference import assert_same_updates, load_model, load_weights, loss_of_step, save_random_model, train_reference
from test_lora import as_saved
from test_parallel import job_of, split

QLORA = {"lora.rank": 3, "lora.targets": ["all-linear"], "lora.base_dtype": "nf4"}
FP8 = {"precision.dtype": "bf16", "precision.products": "fp8"}


def is_block_matrix(name, tensor):
    return re.search(r"\.\d+\.", name) and tensor.dim() >= 2 and not re.search("bias|conv1d|lora_", name)


def in_nf4(tensor):
    """The levels are quantiles of the normal distribution, as QLoRA's paper derives them."""
    quantiles = [torch.special.ndtri(torch.linspace(0.9677083, 0.5, count).double())[:-1] for count in (8, 9)]
    levels = torch.cat([-quantiles[0], torch.zeros(1), quantiles[1].flip(0)])
    levels = (levels / levels.max()).float()
    blocks = torch.nn.functional.pad(tensor.flatten(), (0, -tensor.numel() % 64)).view(-1, 64)
    scales = blocks.abs().amax(1, keepdim=True)
    nearest = ((blocks / scales)[..., None] - levels).abs().argmin(-1)
    return (levels[nearest] * scales).flatten()[: tensor.numel()].view_as(tensor)


def quantised(model):
    for name, parameter in model.named_parameters():
        if is_block_matrix(name, parameter):
            parameter.data = in_nf4(parameter.data)
    return model


@pytest.mark.parametrize(
    ("family", "how", "ranks"),
    [
        ("llama3", layout(3, "default", None, "full"), 4),
        ("phi3", split(2, 2) | layout(3, "default"), 4),
        ("gpt2", layout(1, "off", "1f1b") | {"offload.weights": "host"}, 4),
        ("gpt_oss", split(2) | layout(3, "default") | {"parallel.expert": 2}, 4),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_qlora_matches_peft_on_the_quantised_base_and_final_scores_what_the_run_reported(tmp_path, family, how, ranks):
    settings = job_of(family, tmp_path) | QLORA | {"optimizer.lr": 0.02, "data.validation_samples": 8}
    settings["data.validation"] = settings["data.train"]
    start = train(settings | {"optimizer.lr": 0, "run.steps": 1, "run.output_dir": tmp_path / "start"})
    base = quantised(load_model(settings["model.from"]))
    torch.testing.assert_close(load_model(start.final).state_dict(), base.state_dict(), rtol=1e-6, atol=0)
    reference = train_reference(settings, PeftModel.from_pretrained(base, start.folder / "adapter", is_trainable=True))

    run = train(settings | how, ranks=ranks)
    assert_same_run(run, reference)
    assert_same_updates(as_saved(reference.start), load_weights(run.folder / "adapter"), as_saved(reference.weights))
    assert_close([loss_of_step(load_model(run.final), settings, 1)], [run.validation[2]], 2e-6)


def test_nf4_takes_four_and_a_half_bits_is_sharded_and_resumes_to_the_same_bits(tmp_path):
    keys = TINY_LLAMA | {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
    settings = tiny_settings(tmp_path, save_random_model(tmp_path / "base", keys=keys)) | QLORA
    settings |= {
        "precision.dtype": "bf16",
        "zero.stage": 3,
        "lora.targets": None,
        "data.sequence_length": 12,
        "batch.global_size": 4,
        "batch.micro_size": 1,
    }
    parameters = dry_run(settings)["parameters"]
    whole = train(settings | {"run.output_dir": tmp_path / "whole"}, ranks=2)
    assert (
        0.5625 * parameters
        < sum(f.stat().st_size for f in whole.folder.glob("checkpoints/step-3/frozen*"))
        < 0.6 * parameters
    )
    held = [dry_run(settings, ranks=ranks)["ranks"][0]["peak_by_purpose"]["parameters"] for ranks in (1, 4)]
    assert held[1] < 0.65 * held[0] < 0.65 * 0.62 * parameters

    train(settings | {"run.steps": 1}, ranks=2)
    assert train(settings, ranks=2).weight_bytes == whole.weight_bytes
    other = train(settings | split(2) | {"run.steps": 4}, ranks=2)
    for name, tensor in load_weights(whole.final).items():
        assert "q_proj" in name or "v_proj" in name or torch.equal(tensor, load_weights(other.final)[name])


def test_nf4_equals_bitsandbytes(tmp_path):
    theirs = pytest.importorskip("bitsandbytes.functional")
    base = save_random_model(tmp_path / "base", keys=TINY_LLAMA | {"hidden_size": 300, "intermediate_size": 701})
    ours = load_weights(train(tiny_settings(tmp_path, base) | QLORA | {"optimizer.lr": 0, "run.steps": 1}).final)
    for name, tensor in load_weights(base).items():
        expected = tensor
        if is_block_matrix(name, tensor):
            expected = theirs.dequantize_4bit(*theirs.quantize_4bit(tensor.flatten(), blocksize=64, quant_type="nf4"))
        assert torch.equal(ours[name].flatten(), expected.flatten()), name


def rounded(tensor, dtype):
    scale = torch.finfo(dtype).max / tensor.abs().max().float().clamp_min(1e-12)
    return (tensor.float() * scale).to(dtype).float() / scale


class Fp8Linear(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.operands = [rounded(operand, torch.float8_e4m3fn) for operand in (x, weight)]
        return torch.nn.functional.linear(*context.operands).to(x.dtype)

    @staticmethod
    def backward(context, gradient):
        x, weight = context.operands
        narrow = rounded(gradient, torch.float8_e5m2)
        return (narrow @ weight).to(gradient.dtype), (narrow.flatten(0, 1).T @ x.flatten(0, 1)).to(gradient.dtype)


def plain_fp8(model):
    for layer in model.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.forward = lambda x, layer=layer: Fp8Linear.apply(x, layer.weight)
    return model


def torchao_fp8(model):
    float8 = pytest.importorskip("torchao.float8")
    float8.convert_to_float8_training(model.model.layers, config=float8.Float8LinearConfig(emulate=True))
    return model


def first_gradients(run):
    """A first step of SGD with momentum leaves them in the checkpoint."""
    saved = load_weights(run.folder / "checkpoints/step-1")
    return {key.split("/")[1]: tensor for key, tensor in saved.items() if key.startswith("first_moment/")}


def rounding_once(model, fused):
    """As zerotrain's ops do. Otherwise bf16's rounding tips fp8's, and two layers on the errors are unrelated."""

    def mlp(module, x):
        gate, up = module.gate_up_proj(x).float().chunk(2, -1)
        return module.down_proj((torch.nn.functional.silu(gate) * up).to(x.dtype))

    def norm(module, x):
        return torch.rms_norm(x.float(), x.shape[-1:], module.weight.float(), module.variance_epsilon).to(x.dtype)

    for name, module in model.named_modules():
        if name.endswith("norm") or (fused and name.endswith("mlp")):
            module.forward = functools.partial(mlp if name.endswith("mlp") else norm, module)
    return model


@pytest.mark.parametrize("convert", [plain_fp8, torchao_fp8])
@pytest.mark.parametrize("mode", ["off", "default"])
def test_fp8_follows_its_emulation_in_pytorch(tmp_path, convert, mode):
    """On an MLP, with attention silenced. Phi-3 has gate and up stacked in its files, so the scales are the same."""
    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 32, "num_hidden_layers": 1, "pad_token_id": 0}
    base = save_random_model(tmp_path / "base", "phi3", TINY_LLAMA | sizes)
    silenced = load_model(base)
    silenced.model.layers[0].self_attn.o_proj.weight.data.zero_()
    silenced.save_pretrained(base)
    settings = tiny_settings(tmp_path, base) | SGD | FP8 | {"compile.mode": mode, "run.steps": 1}
    settings |= {"batch.micro_size": 24, "optimizer.momentum": 0.5, "optimizer.weight_decay": 0}
    settings |= {"optimizer.max_grad_norm": 0}
    ours = first_gradients(train(settings))
    errors = []
    for model in (convert(load_model(base).bfloat16()), load_model(base).bfloat16()):
        train_reference(settings, rounding_once(model, fused=mode == "default"))
        gradients = {name: p.grad.flatten() for name, p in model.named_parameters() if "mlp" in name}
        errors.append(max((ours[name] - theirs).norm() / theirs.norm() for name, theirs in gradients.items()))
    assert errors[0] < 0.1 * errors[1], errors


def test_fp8_resumes_to_the_same_bits_and_validates_as_it_is_served(settings, tmp_path):
    settings |= FP8 | {"run.steps": 20, "data.validation": settings["data.train"], "data.validation_samples": 24}
    settings |= layout(3, "default", "zero_bubble", "selective") | {"model.num_hidden_layers": 2}
    whole = train(settings | {"run.output_dir": tmp_path / "whole"}, ranks=4)
    train(settings | {"run.steps": 10}, ranks=4)
    resumed = train(settings, ranks=4)
    assert (resumed.column("loss"), resumed.weight_bytes) == (whole.column("loss"), whole.weight_bytes)
    assert_close([loss_of_step(load_model(whole.final), settings, 1)], [whole.validation[20]], 3e-4)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("gpt2", FP8 | split(2)),
        ("qwen3_moe", FP8 | QLORA | {"optimizer.type": "muon", "parallel.expert": 2}),
        (
            "llama3",
            {
                "optimizer.type": "muon",
                "precision.dtype": "fp16",
                "precision.main_grad": False,
                "offload.optimizer": "disk",
            },
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_doctor_proves_jobs_in_these_formats(tmp_path, family, keys):
    config = config_beside_output(job_of(family, tmp_path) | keys)
    assert "updates     ok" in zerotrain("doctor", "--config", config, "--nproc-per-node", 2).stdout


def test_fp8_needs_bf16(settings):
    assert 'does not go with fp32; set precision.dtype = "bf16"' in refusal(settings | {"precision.products": "fp8"})
