#include "models/decoder.hpp"

#include <cmath>

namespace zt {
namespace {

Value self_attention(const Scope& module, Value x, const Decoder& decoder, std::int64_t window) {
  const std::int64_t head_dim = decoder.head_dim;
  Value query = linear(module / "q_proj", x, decoder.heads * head_dim, {.bias = decoder.qkv_bias});
  Value key = linear(module / "k_proj", x, decoder.kv_heads * head_dim, {.bias = decoder.qkv_bias});
  const Value value = linear(module / "v_proj", x, decoder.kv_heads * head_dim, {.bias = decoder.qkv_bias});
  if (decoder.qk_norm) {
    query = rms_norm(module / "q_norm", query, decoder.eps, head_dim);
    key = rms_norm(module / "k_norm", key, decoder.eps, head_dim);
  }
  query = rotary(query);
  key = rotary(key);
  const float scale = 1 / std::sqrt(static_cast<float>(head_dim));
  const Value attended = attention(query, key, value, {head_dim, window, scale, decoder.attention_dropout});
  return linear(module / "o_proj", attended, x.columns, {.bias = decoder.output_bias});
}

Value gated_mlp(const Scope& module, Value x, const Decoder& decoder) {
  const LinearOptions options{.bias = decoder.mlp_bias};
  const Value gate = linear(module / "gate_proj", x, decoder.intermediate_size, options);
  const Value up = linear(module / "up_proj", x, decoder.intermediate_size, options);
  return linear(module / "down_proj", activate(decoder.activation, gate) * up, x.columns, options);
}

Value decoder_block(const Scope& block, Value x, const Decoder& decoder, std::int64_t window) {
  x = x + self_attention(block / "self_attn", rms_norm(block / "input_layernorm", x, decoder.eps), decoder, window);
  return x + gated_mlp(block / "mlp", rms_norm(block / "post_attention_layernorm", x, decoder.eps), decoder);
}

void read_heads(Settings& settings, const DecoderDefaults& defaults, Decoder& decoder) {
  decoder.heads = settings.size("num_attention_heads", 32);
  decoder.kv_heads = settings.optional_size("num_key_value_heads", defaults.kv_heads).value_or(decoder.heads);
  const std::optional<std::int64_t> head_dim = settings.optional_size("head_dim", defaults.head_dim);
  decoder.head_dim = head_dim.value_or(decoder.hidden_size / decoder.heads);
  if (!settings.sound()) return;

  require_multiple(settings, "num_attention_heads", decoder.heads, "num_key_value_heads", decoder.kv_heads);
  if (!head_dim && decoder.hidden_size % decoder.heads != 0) {
    require_multiple(settings, "hidden_size", decoder.hidden_size, "num_attention_heads", decoder.heads);
  } else if (decoder.head_dim % 2 != 0 || decoder.head_dim * decoder.heads > Settings::largest_size) {
    settings.complain(
        {"head_dim", "hidden_size", "num_attention_heads"},
        fmt::format("{} heads of head_dim {} cannot be built: rotary needs an even head_dim, and their product may be "
                    "at most {}; change model.head_dim, model.hidden_size or model.num_attention_heads",
                    decoder.heads, decoder.head_dim, Settings::largest_size));
  }
  // Not every version of Transformers takes a null for these.
  if (!head_dim) settings.record("head_dim", std::to_string(decoder.head_dim));
  if (!settings.has("num_key_value_heads")) settings.record("num_key_value_heads", std::to_string(decoder.kv_heads));
}

}  // namespace

Decoder read_decoder(Settings& settings, const DecoderDefaults& defaults) {
  Decoder decoder;
  decoder.hidden_size = settings.size("hidden_size", 4096);
  read_heads(settings, defaults, decoder);
  decoder.vocab_size = settings.size("vocab_size", defaults.vocab_size);
  decoder.intermediate_size = settings.size("intermediate_size", defaults.intermediate_size);
  decoder.windows.resize(settings.size("num_hidden_layers", 32, 1, most_layers));
  decoder.activation = read_activation(settings, "hidden_act", "silu");
  decoder.eps = static_cast<float>(settings.positive("rms_norm_eps", 1e-6));
  decoder.deviation = static_cast<float>(settings.positive("initializer_range", 0.02));
  decoder.attention_dropout = settings.probability("attention_dropout", 0);
  decoder.tied = settings.flag("tie_word_embeddings", false);
  const std::int64_t max_positions = settings.size("max_position_embeddings", defaults.max_positions);
  decoder.rotary = read_rotary(settings, decoder.head_dim, max_positions);
  decoder.tokens = read_special_tokens(settings, decoder.vocab_size, defaults.bos_id, defaults.eos_id);

  const std::int64_t length = settings.config().data.sequence_length;
  if (decoder.rotary.longest_sequence > 0 && length > decoder.rotary.longest_sequence) {
    settings.complain({"rope_parameters.rope_type"},
                      fmt::format("dynamic rotary scaling is not supported beyond {}, and data.sequence_length is {}; "
                                  "shorten the sequence, or use linear or yarn scaling",
                                  settings.show("max_position_embeddings"), length));
  }
  return decoder;
}

void read_layer_windows(Settings& settings, Decoder& decoder) {
  // Transformers derives layer_types from these keys and then saves it, so it is stale once one of them changes.
  for (const char* key : {"num_hidden_layers", "use_sliding_window", "sliding_window", "max_window_layers"}) {
    if (settings.is_inline(key)) settings.disinherit("layer_types");
  }
  const bool slides = settings.flag("use_sliding_window", false);
  const std::int64_t window = settings.optional_size("sliding_window", 4096).value_or(0);
  const std::int64_t full_layers = settings.size("max_window_layers", 28, 0);
  const std::vector<std::string> types = settings.choices("layer_types", {"full_attention", "sliding_attention"});
  if (!slides && window > 0 && settings.is_inline("sliding_window")) {
    settings.complain({"sliding_window"},
                      settings.show("sliding_window") + " has no effect unless model.use_sliding_window = true");
  }
  if (!types.empty() && types.size() != decoder.windows.size()) {
    settings.complain({"layer_types"}, fmt::format("{} has {} entries, but {}", settings.name_of("layer_types"),
                                                   types.size(), settings.show("num_hidden_layers")));
    return;
  }
  for (std::int64_t layer = 0; slides && layer < std::ssize(decoder.windows); ++layer) {
    if (types.empty() ? layer >= full_layers : types[layer] == "sliding_attention") decoder.windows[layer] = window;
  }
}

std::optional<Model> build_decoder(const Settings& settings, const Decoder& decoder) {
  if (!settings.sound()) return std::nullopt;
  Builder builder(decoder.deviation);
  const Scope root = builder.scope("model");
  const Scope table = root / "embed_tokens";

  builder.begin_unit("embedding");
  builder.end_unit(embedding(table, decoder.vocab_size, decoder.hidden_size,
                             {.padding_index = decoder.tokens.padding.value_or(-1)}));
  for (std::int64_t layer = 0; layer < std::ssize(decoder.windows); ++layer) {
    const Value x = builder.begin_unit("block " + std::to_string(layer));
    builder.end_unit(decoder_block(root / "layers" / layer, x, decoder, decoder.windows[layer]));
  }
  const Value x = rms_norm(root / "norm", builder.begin_unit("head"), decoder.eps);
  cross_entropy(linear(decoder.tied ? table : builder.scope("lm_head"), x, decoder.vocab_size));

  Model model = std::move(builder).finish();
  model.rotation = decoder.rotary.rotation;
  model.longest_sequence = decoder.rotary.longest_sequence;
  model.vocab_size = decoder.vocab_size;
  model.hidden_size = decoder.hidden_size;
  model.eos_ids = decoder.tokens.eos;
  model.files = {.base = "model.",
                 .embedding = table.path + ".weight",
                 .stale = {"rotary_emb.inv_freq", "position_ids"},
                 .depth_keys = {"num_hidden_layers"}};
  return model;
}

}  // namespace zt
