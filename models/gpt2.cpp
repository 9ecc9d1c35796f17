// GPT-2: learned positions, layer norm, a plain MLP, and dropout on the embedding, the attention and each branch.

#include <cmath>

#include "models/families.hpp"

namespace zt {
namespace {

struct Gpt2 {
  std::int64_t vocab_size = 0;
  std::int64_t positions = 0;
  std::int64_t width = 0;
  std::int64_t inner_width = 0;
  std::int64_t layers = 0;
  std::int64_t heads = 0;
  Activation activation = Activation::gelu_tanh;
  float eps = 0;
  float deviation = 0;
  float embedding_dropout = 0;
  float attention_dropout = 0;
  float residual_dropout = 0;
  bool scales_by_width = true;
  bool scales_by_depth = false;
  bool tied = true;
};

LinearOptions conv1d(CutBy cut, std::vector<std::int64_t> sections = {}) {
  return {.bias = true, .transposed = true, .cut = cut, .sections = std::move(sections)};
}

/// A branch's last layer starts smaller, so that the residual stream does not grow with depth.
Value project_back(const Scope& module, Value x, const Gpt2& gpt) {
  LinearOptions options = conv1d(CutBy::input);
  options.deviation = gpt.deviation / std::sqrt(static_cast<float>(2 * gpt.layers));
  return dropout(linear(module / "c_proj", x, gpt.width, options), gpt.residual_dropout);
}

Value self_attention(const Scope& module, Value x, const Gpt2& gpt, std::int64_t layer) {
  AttentionOptions options{.head_dim = gpt.width / gpt.heads, .dropout = gpt.attention_dropout};
  if (gpt.scales_by_width) options.scale /= std::sqrt(static_cast<float>(options.head_dim));
  if (gpt.scales_by_depth) options.scale /= static_cast<float>(layer + 1);
  const std::vector widths(3, gpt.width);
  const std::vector<Value> qkv =
      split(linear(module / "c_attn", x, 3 * gpt.width, conv1d(CutBy::output, widths)), widths);
  return project_back(module, attention(qkv[0], qkv[1], qkv[2], options), gpt);
}

Value mlp(const Scope& module, Value x, const Gpt2& gpt) {
  return project_back(
      module, activate(gpt.activation, linear(module / "c_fc", x, gpt.inner_width, conv1d(CutBy::output))), gpt);
}

Value gpt2_block(const Scope& block, Value x, const Gpt2& gpt, std::int64_t layer) {
  x = x + self_attention(block / "attn", layer_norm(block / "ln_1", x, gpt.eps), gpt, layer);
  return x + mlp(block / "mlp", layer_norm(block / "ln_2", x, gpt.eps), gpt);
}

Gpt2 read_gpt2(Settings& settings) {
  // Transformers takes the other families' names for these.
  settings.rename("hidden_size", "n_embd");
  settings.rename("num_attention_heads", "n_head");
  settings.rename("num_hidden_layers", "n_layer");
  settings.rename("max_position_embeddings", "n_positions");
  Gpt2 gpt;
  gpt.width = settings.size("n_embd", 768);
  gpt.heads = settings.size("n_head", 12);
  if (settings.sound()) require_multiple(settings, "n_embd", gpt.width, "n_head", gpt.heads);
  gpt.vocab_size = settings.size("vocab_size", 50257);
  gpt.positions = settings.size("n_positions", 1024);
  gpt.inner_width = settings.optional_size("n_inner").value_or(4 * gpt.width);
  gpt.layers = settings.size("n_layer", 12, 1, most_layers);
  gpt.activation = read_activation(settings, "activation_function", "gelu_new");
  gpt.eps = static_cast<float>(settings.positive("layer_norm_epsilon", 1e-5));
  gpt.deviation = static_cast<float>(settings.positive("initializer_range", 0.02));
  gpt.embedding_dropout = settings.probability("embd_pdrop", 0.1);
  gpt.attention_dropout = settings.probability("attn_pdrop", 0.1);
  gpt.residual_dropout = settings.probability("resid_pdrop", 0.1);
  gpt.scales_by_width = settings.flag("scale_attn_weights", true);
  gpt.scales_by_depth = settings.flag("scale_attn_by_inverse_layer_idx", false);
  gpt.tied = settings.flag("tie_word_embeddings", true);
  settings.refuse("add_cross_attention", "false", "there is no encoder to attend to");
  // Attention is always computed in fp32, and the summary keys belong to other heads.
  settings.pass_on({"reorder_and_upcast_attn", "n_ctx", "summary_type", "summary_use_proj", "summary_activation",
                    "summary_proj_to_labels", "summary_first_dropout"});
  const std::int64_t length = settings.config().data.sequence_length;
  if (length > gpt.positions) {
    settings.complain({"n_positions"},
                      fmt::format("data.sequence_length = {} is beyond the positions that GPT-2 learns, "
                                  "{}; set data.sequence_length to {} or less",
                                  length, settings.show("n_positions"), gpt.positions));
  }
  return gpt;
}

std::optional<Model> build(Settings& settings) {
  const Gpt2 gpt = read_gpt2(settings);
  const SpecialIds tokens = read_special_tokens(settings, gpt.vocab_size, 50256, 50256);
  if (!settings.sound()) return std::nullopt;
  Builder builder(gpt.deviation);
  const Scope root = builder.scope("transformer");

  builder.begin_unit("embedding");
  const Value words = embedding(root / "wte", gpt.vocab_size, gpt.width);
  const Value places = embedding(root / "wpe", gpt.positions, gpt.width, {.by_position = true});
  builder.end_unit(dropout(words + places, gpt.embedding_dropout));
  for (std::int64_t layer = 0; layer < gpt.layers; ++layer) {
    const Value x = builder.begin_unit("block " + std::to_string(layer));
    builder.end_unit(gpt2_block(root / "h" / layer, x, gpt, layer));
  }
  const Value x = layer_norm(root / "ln_f", builder.begin_unit("head"), gpt.eps);
  cross_entropy(
      linear(gpt.tied ? root / "wte" : builder.scope("lm_head"), x, gpt.vocab_size, {.cut = CutBy::vocabulary}));

  Model model = std::move(builder).finish();
  model.longest_sequence = model.trained_length = gpt.positions;
  model.vocab_size = gpt.vocab_size;
  model.hidden_size = gpt.width;
  model.eos_ids = tokens.eos;
  model.files = {.base = "transformer.",
                 .embedding = "transformer.wte.weight",
                 .stale = {".attn.bias", ".attn.masked_bias", "position_ids"},
                 .depth_keys = {"n_layer", "num_hidden_layers"}};
  return model;
}

}  // namespace

const Family gpt2{.type = "gpt2",
                  .architecture = "GPT2LMHeadModel",
                  .build = build,
                  .stores_transposed = true,
                  .lora_target = "c_attn"};

}  // namespace zt
