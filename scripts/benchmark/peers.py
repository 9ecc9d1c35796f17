"""The peers, each as a function that sets up one rank and returns its training step.

All train Transformers' model with fused AdamW and clipping at 1, and are given the settings that suit them best.
In bf16, DDP runs under autocast, and the others in their own mixed precision.
"""

import os
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.tensor.parallel as tp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import Replicate, Shard
from transformers import AutoConfig, AutoModelForCausalLM
from workloads import Workload

# Transformers imports a model when it is first used, which would be in every run.
for name in ("llama", "qwen3_5", "qwen3_moe"):
    __import__(f"transformers.models.{name}.modeling_{name}")

Step = Callable[[], None]


@dataclass
class Rank:
    workload: Workload
    device: Any
    compiled: bool
    autocast: bool
    expert_loop: bool = False  # In place of grouped products.

    def model(self) -> Any:
        torch.manual_seed(0)
        config = AutoConfig.for_model(self.workload.model_type, **self.workload.model_keys(), use_cache=False)
        options = {"experts_implementation": "eager"} if self.expert_loop else {}
        model = AutoModelForCausalLM.from_config(config, **options).to(self.device).train()
        for block in model.model.layers if self.compiled else []:
            block.compile()
        return model

    def rows(self, count: int) -> Any:
        return torch.randint(self.workload.vocabulary, (count, self.workload.sequence), device=self.device)

    def loss(self, model: Any) -> Any:
        rows = self.rows(self.workload.micro)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.autocast):
            return model(input_ids=rows, labels=rows).loss


def adamw(parameters: Any) -> Any:
    return torch.optim.AdamW(parameters, lr=3e-4, betas=(0.9, 0.95), weight_decay=0.1, fused=True)


def accumulating(rank: Rank, model: Any, without_sync: Callable[[], Any]) -> Step:
    optimizer = adamw(model.parameters())
    count = rank.workload.accumulation

    def step() -> None:
        for index in range(count):
            with without_sync() if index + 1 < count else nullcontext():
                (rank.loss(model) / count).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=rank.device.type == "cuda" or None)
        optimizer.step()
        optimizer.zero_grad()

    return step


def ddp(rank: Rank) -> Step:
    model = torch.nn.parallel.DistributedDataParallel(
        rank.model(), gradient_as_bucket_view=True, broadcast_buffers=False
    )
    return accumulating(rank, model, model.no_sync)


def fsdp2(rank: Rank) -> Step:
    model = rank.model()
    policy = MixedPrecisionPolicy(*[torch.bfloat16, torch.float32] if rank.workload.dtype == "bf16" else [])
    for block in model.model.layers:
        fully_shard(block, mp_policy=policy)
    return accumulating(rank, fully_shard(model, mp_policy=policy), nullcontext)


def torch_tensor(rank: Rank) -> Step:
    """PyTorch's own, as torchtitan lays it out: with sequence parallelism, and the loss on cut logits."""
    model, mesh = rank.model(), init_device_mesh(rank.device.type, (dist.get_world_size(),))
    by_token, whole = Shard(1), Replicate()
    plan = {
        "model.embed_tokens": tp.RowwiseParallel(input_layouts=whole, output_layouts=by_token),
        "model.layers.*.*layernorm": tp.SequenceParallel(),
        "model.layers.*.self_attn": tp.PrepareModuleInput(
            input_kwarg_layouts={"hidden_states": by_token}, desired_input_kwarg_layouts={"hidden_states": whole}
        ),
        "model.layers.*.mlp": tp.PrepareModuleInput(input_layouts=by_token, desired_input_layouts=whole),
        **{f"model.layers.*.*.{name}_proj": tp.ColwiseParallel() for name in ("[qkv]", "gate", "up")},
        **{f"model.layers.*.*.{name}_proj": tp.RowwiseParallel(output_layouts=by_token) for name in ("o", "down")},
        "model.norm": tp.SequenceParallel(),
        "lm_head": tp.ColwiseParallel(input_layouts=by_token, use_local_output=False),
    }
    tp.parallelize_module(model, mesh, plan)
    model.lm_head.weight = model.model.embed_tokens.weight
    optimizer = adamw(model.parameters())
    positions = torch.arange(rank.workload.sequence, device=rank.device)[None]
    rotation = model.model.rotary_emb(torch.zeros(1, device=rank.device), positions)

    def step() -> None:
        for _ in range(rank.workload.accumulation):
            rows = rank.rows(rank.workload.micro)
            hidden = model.model.embed_tokens(rows)
            for block in model.model.layers:
                hidden = block(hidden, position_embeddings=rotation)
            with tp.loss_parallel():
                (pipeline_loss(model.lm_head(model.model.norm(hidden)), rows) / rank.workload.accumulation).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def start_deepspeed(rank: Rank, model: Any, stage: int) -> Any:
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": rank.workload.micro,
        "gradient_accumulation_steps": rank.workload.accumulation,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": rank.workload.dtype == "bf16"},
        "steps_per_print": 10**9,
        # The default buckets are sized for GPUs, and would be most of a CPU rank's memory.
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 25_000_000, "allgather_bucket_size": 25_000_000},
    }
    return deepspeed.initialize(model=model, optimizer=adamw(model.parameters()), config=config)[0]


def deepspeed_zero(stage: int) -> Callable[[Rank], Step]:
    def set_up(rank: Rank) -> Step:
        engine = start_deepspeed(rank, rank.model(), stage)

        def step() -> None:
            for _ in range(rank.workload.accumulation):
                engine.backward(rank.loss(engine))
                engine.step()

        return step

    return set_up


def as_layers(rank: Rank) -> list[Any]:
    """The model as a sequence for a pipeline: the embedding, the blocks, the last norm, the head."""
    model = rank.model()
    positions = torch.arange(rank.workload.sequence, device=rank.device)[None]
    rotation = model.model.rotary_emb(model.lm_head.weight, positions)

    class Block(torch.nn.Module):  # type: ignore[misc]
        def __init__(self, block: Any) -> None:
            super().__init__()
            self.block = block

        def forward(self, hidden: Any) -> Any:
            return self.block(hidden, position_embeddings=rotation)

    return [model.model.embed_tokens, *map(Block, model.model.layers), model.model.norm, model.lm_head]


def first_stage_layers(workload: Workload) -> int:
    """Splits by compute, as zerotrain does: the head counts for as many blocks as its product is worth."""
    block = workload.hidden * (2 + 2 * workload.kv_heads / workload.heads) + 3 * workload.intermediate
    return 1 + min(workload.layers, round((workload.layers + workload.vocabulary / block) / 2))


def pipeline_loss(logits: Any, labels: Any) -> Any:
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def deepspeed_pipeline(rank: Rank) -> Step:
    from deepspeed.pipe import PipelineModule, TiedLayerSpec

    workload = rank.workload
    layers = as_layers(rank)
    table = (torch.nn.Embedding, workload.vocabulary, workload.hidden)
    layers[0] = TiedLayerSpec("table", *table)
    layers[-1] = TiedLayerSpec("table", *table, forward_fn=lambda tied, x: torch.nn.functional.linear(x, tied.weight))

    class Pipeline(PipelineModule):  # type: ignore[misc]
        def _partition_layers(self, method: str = "") -> None:
            self.parts = [0, first_stage_layers(workload), len(layers)]
            self._set_bounds(*self.parts[dist.get_rank() : dist.get_rank() + 2])

    model = Pipeline(layers, num_stages=2, loss_fn=pipeline_loss)
    for tied in model.tied_modules.values():
        torch.nn.init.normal_(tied.weight, std=0.02)
    engine = start_deepspeed(rank, model, stage=0)
    batches = iter(lambda: (rank.rows(workload.micro), rank.rows(workload.micro)), None)

    def step() -> None:
        engine.train_batch(batches)

    return step


def torch_pipeline(rank: Rank) -> Step:
    workload, first = rank.workload, dist.get_rank() == 0
    layers, split = as_layers(rank), first_stage_layers(workload)
    part = torch.nn.Sequential(*(layers[:split] if first else layers[split:]))
    table = layers[0].weight
    schedule = Schedule1F1B(PipelineStage(part, dist.get_rank(), 2, rank.device), workload.accumulation, pipeline_loss)
    optimizer = adamw(part.parameters())

    def step() -> None:
        rows = rank.rows(workload.micro * workload.accumulation)
        if first:
            schedule.step(rows)
        else:
            schedule.step(target=rows, return_outputs=False)
        dist.all_reduce(table.grad)
        squares = torch.nn.utils.get_total_norm([p.grad for p in part.parameters() if first or p is not table]) ** 2
        dist.all_reduce(squares)
        torch.nn.utils.clip_grads_with_norm_(part.parameters(), 1.0, squares.sqrt())
        optimizer.step()
        optimizer.zero_grad()

    return step


def join_ranks(rank: Rank, through_deepspeed: bool, shared_memory: bool) -> None:
    backend = "nccl" if rank.device.type == "cuda" else "gloo"
    if not through_deepspeed:
        dist.init_process_group(backend)
        return
    import deepspeed

    if not shared_memory:
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    os.environ["LOCAL_SIZE"] = os.environ["WORLD_SIZE"]
    deepspeed.init_distributed(backend)


PEERS: dict[str, Callable[[Rank], Step]] = {
    "ddp": ddp,
    "fsdp2": fsdp2,
    "deepspeed-1": deepspeed_zero(1),
    "deepspeed-2": deepspeed_zero(2),
    "deepspeed-3": deepspeed_zero(3),
    "deepspeed-pipeline": deepspeed_pipeline,
    "torch-pipeline": torch_pipeline,
    "torch-tensor": torch_tensor,
}
