"""The shapes that every contestant trains, and what a run yields."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Workload:
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    vocabulary: int
    sequence: int
    micro: int
    accumulation: int
    timed_steps: int = 3  # After one step that warms up.
    dtype: str = "fp32"
    model_type: str = "llama"
    own_keys: dict[str, int] = field(default_factory=dict)

    def model_keys(self) -> dict[str, int | bool]:
        return {
            **self.own_keys,
            "hidden_size": self.hidden,
            "intermediate_size": self.intermediate,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "vocab_size": self.vocabulary,
            "tie_word_embeddings": True,
        }

    @property
    def experts(self) -> int:
        return self.own_keys.get("num_experts", 0)

    @property
    def tokens_per_replica(self) -> int:
        return self.sequence * self.micro * self.accumulation


DELTA_NET = {"head_dim": 128, "linear_num_key_heads": 4, "linear_num_value_heads": 4}
# Qwen3-30B-A3B's experts, at an eighth of its widths.
EXPERTS = {"head_dim": 64, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 96}
WORKLOADS = {
    "small": Workload(256, 768, 4, 4, 2, 8192, sequence=256, micro=2, accumulation=4, timed_steps=5),
    "135m": Workload(576, 1536, 30, 9, 3, 49152, sequence=256, micro=1, accumulation=2),
    "qwen3.5": Workload(256, 896, 4, 2, 1, 8192, 1024, 1, 2, model_type="qwen3_5_text", own_keys=DELTA_NET),
    "routed": Workload(256, 768, 4, 4, 2, 8192, 256, 4, 4, model_type="qwen3_moe", own_keys=EXPERTS),
}
PIPELINE_MICRO_BATCHES = 8


@dataclass
class Measurement:
    tokens_per_second: float  # Of the run's median timed step.
    peak_rss_bytes: int = 0  # The largest of any rank.
    first_step_seconds: float = 0  # From the command's start until its first step begins.
