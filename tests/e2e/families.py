"""A tiny model of each family, as Transformers' model type and keys."""

from harness import TINY_LLAMA, VOCABULARY

DECODER = {**TINY_LLAMA, "num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2}
NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
GPT2 = {"vocab_size": VOCABULARY, "n_embd": 30, "n_layer": 4, "n_head": 3, "n_positions": 40, "initializer_range": 0.1}
# Within 13 positions, these leave one pair as it is, blend one and slow down the rest.
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0, "original_max_position_embeddings": 8}
IDS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
ALTERNATING = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
# With the usual eps, these two tiny models turn one unit of rounding into 1% of the third step's gradient.
DELTA_NET = {
    "rms_norm_eps": 0.01,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 7,
    "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
}
GEMMA3_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
    "full_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0},
}
GEMMA4 = {**DECODER, **ALTERNATING, "rms_norm_eps": 0.1, "global_head_dim": 24, "final_logit_softcapping": 1.5}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 5.0, 9.0]}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 12}
WIDE_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 20}
LATENTS = {"q_lora_rank": 14, "kv_lora_rank": 9, "qk_rope_head_dim": 4, "qk_nope_head_dim": 7, "v_head_dim": 6}
ROUTED = {
    "qwen3_moe": ("qwen3_moe", {**DECODER, **EXPERTS, "mlp_only_layers": [1]}),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        {**DECODER, **DELTA_NET, **EXPERTS, "head_dim": 16, "shared_expert_intermediate_size": 16},
    ),
    "mixtral": ("mixtral", {**DECODER, **WIDE_EXPERTS}),
    "gemma4-routed": (
        "gemma4_text",
        {
            **GEMMA4,
            "hidden_size_per_layer_input": 0,
            "enable_moe_block": True,
            "num_experts": 8,
            "top_k_experts": 2,
            "moe_intermediate_size": 12,
        },
    ),
    "gpt_oss": ("gpt_oss", {**DECODER, **ALTERNATING, **WIDE_EXPERTS}),
    "deepseek_v3": (
        "deepseek_v3",
        {
            **{key: value for key, value in DECODER.items() if key != "head_dim"},
            **LATENTS,
            "num_key_value_heads": 4,
            "first_k_dense_replace": 1,
            "n_routed_experts": 12,
            "n_group": 3,
            "topk_group": 2,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 12,
            "rope_parameters": {**YARN, "mscale": 1.0, "mscale_all_dim": 0.7},
            "max_position_embeddings": 32,
        },
    ),
}
FAMILIES = {
    "llama2": ("llama", {**DECODER, "num_key_value_heads": 4, "pad_token_id": 0, "rms_norm_eps": 1e-2}),
    "llama3": ("llama", {**DECODER, "rope_parameters": {**LLAMA3_ROPE, "rope_theta": 50.0}}),
    "smollm2": ("llama", {**DECODER, "tie_word_embeddings": True, "pad_token_id": 2, "rope_theta": 100000.0}),
    "mistral": ("mistral", {**DECODER, "sliding_window": 5}),
    "qwen2": ("qwen2", {**DECODER, "use_sliding_window": True, "sliding_window": 4, "max_window_layers": 2}),
    "qwen3": ("qwen3", {**DECODER, "tie_word_embeddings": True}),
    "qwen3_5": ("qwen3_5_text", {**DECODER, **DELTA_NET, "head_dim": 16}),
    "gemma3": ("gemma3_text", {**DECODER, **ALTERNATING, "rope_parameters": GEMMA3_ROPE, "query_pre_attn_scalar": 7}),
    "gemma4": (
        "gemma4_text",
        {**GEMMA4, "hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "gemma4-small": (
        "gemma4_text",
        {
            **GEMMA4,
            "num_hidden_layers": 5,
            "layer_types": ["sliding_attention", "full_attention", *["sliding_attention"] * 2, "full_attention"],
            "num_kv_shared_layers": 3,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 6,
            "vocab_size_per_layer_input": 401,
        },
    ),
    "phi3": (
        "phi3",
        {
            **DECODER,
            **IDS,
            "head_dim": 12,
            "hidden_size": 48,
            "max_position_embeddings": 64,
            "original_max_position_embeddings": 8,
            "rope_parameters": {**LONGROPE, "rope_theta": 50.0, "partial_rotary_factor": 0.5},
        },
    ),
    "smollm3": ("smollm3", {**DECODER, **IDS, "no_rope_layer_interval": 2, "rope_theta": 50.0}),
    "granite": (
        "granite",
        {
            **DECODER,
            "embedding_multiplier": 3.0,
            "attention_multiplier": 0.2,
            "residual_multiplier": 0.4,
            "logits_scaling": 0.4,
        },
    ),
    "olmo3": ("olmo3", {**DECODER, **IDS, **ALTERNATING, "rope_parameters": YARN, "max_position_embeddings": 32}),
    "ministral3": (
        "ministral3",
        {**DECODER, "rope_parameters": {**YARN, "llama_4_scaling_beta": 0.3}, "max_position_embeddings": 32},
    ),
    "gpt2": ("gpt2", {**GPT2, **NO_DROPOUT, "bos_token_id": 0, "eos_token_id": 0}),
    **ROUTED,
}
SGD = {"optimizer.type": "sgd", "optimizer.lr": 0.1, "optimizer.max_grad_norm": 0}


def layout(zero, mode, schedule=None, checkpointing="none"):
    """A schedule makes it a pipeline of two stages."""
    pipeline = {"pipeline.stages": 2, "pipeline.schedule": schedule} if schedule else {}
    return {"zero.stage": zero, "compile.mode": mode, "activation_checkpointing.mode": checkpointing, **pipeline}
