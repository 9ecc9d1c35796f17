"""The model that plain PyTorch trains: Transformers and torch.optim, in one fp32 process."""

import array
import copy
import re
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

import torch
from harness import TINY_LLAMA, assert_same_run
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import logging

torch.set_num_threads(1)
logging.disable_progress_bar()


def save_random_model(folder, model_type="llama", keys=None, **save_options):
    """Saves a seeded random model whose norms and biases are not the trivial ones. Returns the folder."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **copy.deepcopy(keys or TINY_LLAMA)))
    unsettle(model).save_pretrained(folder, **save_options)
    return folder


def unsettle(model):
    """Also slows DeltaNet's decay, under which a state would otherwise be gone within a few tokens."""
    for name, tensor in model.state_dict().items():
        if tensor.dim() == 1 and tensor.is_floating_point():
            tensor.add_(0.1 * torch.randn_like(tensor))
        if name.endswith("A_log"):
            tensor.copy_(torch.linspace(-6, -1, len(tensor)))
    return model


def load_model(folder, **overrides):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **overrides)


def load_weights(folder):
    return {k: v for file in Path(folder).glob("*.safetensors") for k, v in load_file(file).items()}


def token_rows(settings, key="data.train"):
    """[samples, sequence_length + 1], from headerless uint16 files."""
    tokens = torch.tensor(array.array("H", b"".join(Path(file).read_bytes() for file in settings[key])).tolist())
    length = settings["data.sequence_length"]
    return tokens.unfold(0, length + 1, length)


def loss_of(model, inputs, labels):
    """The mean over the labels that are not -100. labels[i] is what position i predicts. Examples in a list are
    given to the model one at a time."""
    batches = [example[None] for example in inputs] if isinstance(inputs, list) else [inputs]
    logits = torch.cat([model(input_ids=batch).logits.flatten(0, 1) for batch in batches])
    return torch.nn.functional.cross_entropy(logits.float(), torch.cat(list(labels)))


def loss_of_step(model, settings, step):
    """On the rows of one step of the first epoch."""
    size = settings["batch.global_size"]
    rows = token_rows(settings)[(step - 1) * size : step * size]
    with torch.no_grad():
        return loss_of(model, rows[:, :-1], rows[:, 1:]).item()


@dataclass
class Reference:
    start: dict
    weights: dict = field(default_factory=dict)
    steps: list = field(default_factory=list)

    def column(self, name):
        return [step[name] for step in self.steps]


class MuonAndAdamw:
    """torch.optim.Muon on views of the blocks' matrices, one for each that the published files have."""

    def __init__(self, settings, model, parameters):
        halves = 2 if model.config.model_type in ("mixtral", "qwen3_moe", "deepseek_v3") else 1
        self.views = {}
        for name, parameter in parameters.items():
            if re.search(r"\.\d+\.", name) and parameter.dim() >= 2 and not re.search("bias|conv1d", name):
                count = len(parameter) * (halves if name.endswith("gate_up_proj") else 1) if parameter.dim() == 3 else 1
                self.views[parameter] = parameter.detach().view(count, -1, parameter.shape[-1]).unbind()
        rest = {name: parameter for name, parameter in parameters.items() if parameter not in self.views}
        self.adamw = make_optimizer(settings | {"optimizer.type": "adamw"}, model, rest)
        matrices = [view for views in self.views.values() for view in views]
        decay = settings.get("optimizer.weight_decay", 0.1)
        self.muon = torch.optim.Muon(matrices, settings["optimizer.lr"], decay, adjust_lr_fn="match_rms_adamw")

    def step(self):
        for parameter, views in self.views.items():
            for view, gradient in zip(views, parameter.grad.view(-1, *views[0].shape), strict=True):
                view.grad = gradient
        self.muon.step()
        self.adamw.step()


def make_optimizer(settings, model, parameters):
    if settings.get("optimizer.type") == "muon":
        return MuonAndAdamw(settings, model, parameters)
    decay = settings.get("optimizer.weight_decay", 0.1)
    groups = [
        {"params": [p for p in parameters.values() if p.dim() >= 2], "weight_decay": decay},
        {"params": [p for p in parameters.values() if p.dim() < 2], "weight_decay": 0.0},
    ]
    if settings.get("optimizer.type") == "sgd":
        return torch.optim.SGD(groups, lr=settings["optimizer.lr"], momentum=settings.get("optimizer.momentum", 0.0))
    return torch.optim.AdamW(groups, settings["optimizer.lr"], (0.9, 0.95), settings.get("optimizer.eps", 1e-8))


def train_reference(settings, model=None, batch_of_step=None):
    """Trains as `settings` say, unshuffled, at a constant rate. `model` defaults to model.from's, and
    `batch_of_step(k)`, which gives step k's inputs and labels, to the rows of data.train."""
    model = (model or load_model(settings["model.from"])).train()
    for name, parameter in model.named_parameters():
        if any(fnmatchcase(name, glob) for glob in settings.get("model.freeze", [])):
            parameter.requires_grad_(False)
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    optimizer = make_optimizer(settings, model, trained)

    def rows_of_step(step):
        rows, size = token_rows(settings), settings["batch.global_size"]
        chosen = rows[torch.arange((step - 1) * size, step * size) % len(rows)]
        return chosen[:, :-1], chosen[:, 1:]

    result = Reference({name: parameter.detach().clone() for name, parameter in model.named_parameters()})
    for step in range(1, settings["run.steps"] + 1):
        model.zero_grad()
        loss = loss_of(model, *(batch_of_step or rows_of_step)(step))
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(
            trained.values(), settings.get("optimizer.max_grad_norm", 1.0) or float("inf")
        )
        optimizer.step()
        result.steps.append({"loss": loss.item(), "grad_norm": norm.item()})
    result.weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
    return result


def assert_same_updates(start, ours, theirs, relative=1e-3):
    """Each tensor has moved as in `theirs`; one that has not moved there is unchanged to the bit."""
    assert set(ours) == set(theirs)
    for name, expected in theirs.items():
        error, update = (ours[name] - expected).norm(), (expected - start[name]).norm()
        assert error <= relative * update, f"{name}: the update of norm {update:.3g} is off by {error:.3g}"


def assert_matches(run, reference, updates=True):
    """Loss and norm agree at every step and, if `updates`, so does each tensor's change. Ask for that under SGD: where
    a gradient is nearly zero, Adam turns its rounding error into a full step."""
    assert_same_run(run, reference)
    if updates:
        ours = {name: tensor for name, tensor in load_weights(run.final).items() if "layer_scalar" not in name}
        if any(".experts." in name for name in ours):
            # Transformers joins the experts that a file has apart.
            ours = {name: tensor.detach() for name, tensor in load_model(run.final).named_parameters()}
        assert_same_updates(reference.start, ours, reference.weights)
