// Qwen3.5: Gated DeltaNet in three layers of four, and in the fourth attention with a gate on its output. Its
// routed sizes have experts, and a shared one with a gate, in place of the MLP.

#include <cmath>

#include "models/routed.hpp"

namespace zt {
namespace {

struct DeltaNet {
  std::int64_t key_heads = 0;
  std::int64_t value_heads = 0;
  std::int64_t key_dim = 0;
  std::int64_t value_dim = 0;
  std::int64_t taps = 0;
};

Value gated_delta_net(const Scope& module, Value x, const DeltaNet& net, float eps) {
  const std::int64_t keys = net.key_heads * net.key_dim;
  const std::int64_t values = net.value_heads * net.value_dim;
  const Value mixed = causal_convolution(
      module / "conv1d",
      linear(module / "in_proj_qkv", x, (2 * keys) + values, {.cut = CutBy::output, .sections = {keys, keys, values}}),
      net.taps);
  const Value gate = linear(module / "in_proj_z", x, values, {.cut = CutBy::output});
  const Value strength =
      activate(Activation::sigmoid, linear(module / "in_proj_b", x, net.value_heads, {.cut = CutBy::output}));
  const Value decay = log_decay(module, linear(module / "in_proj_a", x, net.value_heads, {.cut = CutBy::output}));
  const std::vector<Value> qkv = split(activate(Activation::silu, mixed), {keys, keys, values});
  // A key gets the length 1, and a query 1 / sqrt(key_dim).
  const float share = 1 / static_cast<float>(net.key_dim);
  const Value query = plain_rms_norm(qkv[0], 1e-6F * share, net.key_dim, share);
  const Value key = plain_rms_norm(qkv[1], 1e-6F * share, net.key_dim, std::sqrt(share));
  const Value read =
      rms_norm(module / "norm", delta_rule(query, key, qkv[2], decay, strength, net.key_dim), eps, net.value_dim);
  return linear(module / "out_proj", activate(Activation::silu, gate) * read, x.columns, {.cut = CutBy::input});
}

Value gated_attention(const Scope& module, Value x, const Decoder& decoder, const Layer& layer) {
  const auto project = [&](const char* name, std::int64_t heads) {
    return decoder.into_heads(module / name, x, heads, layer);
  };
  const auto [raw_query, gate] = unzip(project("q_proj", 2 * decoder.heads), layer.head_dim);
  const Value query = decoder.norm(module / "q_norm", raw_query, layer.head_dim);
  const Value key = decoder.norm(module / "k_norm", project("k_proj", layer.kv_heads), layer.head_dim);
  const Value attended = decoder.attend(query, key, project("v_proj", layer.kv_heads), layer);
  return decoder.out_of_heads(module / "o_proj", activate(Activation::sigmoid, gate) * attended);
}

void read_experts(Settings& settings, Decoder& decoder) {
  const Routed routed = read_routed(settings, decoder, std::ssize(decoder.layers), {"num_experts", 256},
                                    {"num_experts_per_tok", 8}, {"moe_intermediate_size", 512});
  const std::int64_t shared = settings.size("shared_expert_intermediate_size", 512);
  decoder.mlp = [routed, shared, &decoder](const Scope& module, Value x, const Layer& /*layer*/) {
    const Value share = activate(Activation::sigmoid, linear(module / "shared_expert_gate", x, 1));
    const Value chosen = routed.apply(module, x, routed.logits(module / "gate", x));
    return chosen + decoder.gated_mlp(module / "shared_expert", x, shared, share);
  };
}

template <bool IsRouted>
std::optional<Model> build(Settings& settings) {
  // For text, all three of its positions are the token's.
  settings.pass_on({"rope_parameters.mrope_section", "rope_parameters.mrope_interleaved"});
  settings.refuse("attn_output_gate", "true", "attention's output always has a gate");
  Decoder decoder = read_decoder(settings, {.vocab_size = 248320,
                                            .hidden_size = IsRouted ? 2048 : 4096,
                                            .intermediate_size = 12288,
                                            .layers = IsRouted ? 40 : 32,
                                            .max_positions = 32768,
                                            .heads = 16,
                                            .kv_heads = IsRouted ? 2 : 4,
                                            .head_dim = 256,
                                            .rotary = RotaryDefaults{.share = 0.25}});
  decoder.qkv_bias = decoder.output_bias = settings.flag("attention_bias", false);
  decoder.norm_offset = 1;
  if (IsRouted) read_experts(settings, decoder);
  constexpr std::int64_t most = 2048;
  const DeltaNet net{
      settings.size("linear_num_key_heads", 16, 1, most), settings.size("linear_num_value_heads", 32, 1, most),
      settings.size("linear_key_head_dim", 128, 1, most), settings.size("linear_value_head_dim", 128, 1, most),
      settings.size("linear_conv_kernel_dim", 4, 1, 64)};
  require_multiple(settings, "linear_num_value_heads", net.value_heads, "linear_num_key_heads", net.key_heads);
  const std::int64_t interval = settings.size("full_attention_interval", 4);
  const std::vector<bool> is_linear =
      read_layer_types(settings, decoder, "linear_attention", {"full_attention_interval"},
                       [&](std::int64_t layer) { return (layer + 1) % interval != 0; });

  const auto block = [&](const Scope& scope, Value x, const Layer& layer) {
    const Value normed = decoder.norm(scope / "input_layernorm", x);
    x = x + (is_linear[layer.index] ? gated_delta_net(scope / "linear_attn", normed, net, decoder.eps)
                                    : gated_attention(scope / "self_attn", normed, decoder, layer));
    return decoder.add_mlp(scope, x, layer);
  };
  std::optional<Model> model = build_decoder(settings, decoder, {block});
  if (model) model->files.carried.emplace_back("mtp.*");
  return IsRouted ? with_sliced_experts(std::move(model), /*usually=*/false) : model;
}

}  // namespace

const Family qwen3_5{"qwen3_5_text",
                     "Qwen3_5ForCausalLM",
                     build<false>,
                     {"qwen3_5", "Qwen3_5ForConditionalGeneration", /*tied_by_default=*/false}};
const Family qwen3_5_moe{"qwen3_5_moe_text",
                         "Qwen3_5MoeForCausalLM",
                         build<true>,
                         {"qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", /*tied_by_default=*/false}};

}  // namespace zt
