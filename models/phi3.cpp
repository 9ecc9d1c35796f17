// Phi-3 and Phi-4: Llama with q, k and v in one weight and gate and up in another, partial rotary, and longrope.

#include <nlohmann/json.hpp>
#include <numeric>

#include "models/decoder.hpp"

namespace zt {
namespace {

/// One weight for several outputs.
std::vector<Value> fused_linear(const Scope& module, Value x, const std::vector<std::int64_t>& widths) {
  return split(linear(module, x, std::reduce(widths.begin(), widths.end()), {.cut = CutBy::output, .sections = widths}),
               widths);
}

Value phi_block(const Decoder& decoder, float residual_dropout, const Scope& block, Value x, const Layer& layer) {
  const std::int64_t keys = layer.kv_heads * layer.head_dim;
  const std::vector<Value> qkv = fused_linear(block / "self_attn.qkv_proj", decoder.norm(block / "input_layernorm", x),
                                              {decoder.heads * layer.head_dim, keys, keys});
  x = x + dropout(decoder.out_of_heads(block / "self_attn.o_proj", decoder.attend(qkv[0], qkv[1], qkv[2], layer)),
                  residual_dropout);
  const std::vector<Value> halves =
      fused_linear(block / "mlp.gate_up_proj", decoder.norm(block / "post_attention_layernorm", x),
                   {layer.intermediate_size, layer.intermediate_size});
  return x + dropout(linear(block / "mlp.down_proj", activate(decoder.activation, halves[0]) * halves[1], x.columns,
                            {.cut = CutBy::input}),
                     residual_dropout);
}

/// Transformers 4 takes a table of exactly three keys, with the context beside it.
void record_for_transformers_4(Settings& settings, std::int64_t context) {
  settings.record("original_max_position_embeddings", std::to_string(context));
  if (!settings.has("rope_scaling")) return settings.disinherit("rope_parameters.original_max_position_embeddings");
  Json table = Json::parse(settings.value_of("rope_scaling"));
  table["type"] = table["rope_type"];
  for (const char* key : {"rope_type", "original_max_position_embeddings", "partial_rotary_factor"}) table.erase(key);
  settings.record("rope_scaling", table.dump());
}

std::optional<Model> build(Settings& settings) {
  for (const char* key :
       {"rope_scaling.type", "rope_scaling.rope_type", "rope_parameters.type", "rope_parameters.rope_type"}) {
    // The first releases had other names for it.
    if (settings.value_of(key) == R"("su")" || settings.value_of(key) == R"("yarn")")
      settings.record(key, R"("longrope")");
  }
  const std::string context_key = "rope_parameters.original_max_position_embeddings";
  if (!settings.has(context_key) && !settings.has("rope_scaling.original_max_position_embeddings"))
    settings.assume("original_max_position_embeddings", "4096");
  Decoder decoder = read_decoder(settings, {.vocab_size = 32064,
                                            .hidden_size = 3072,
                                            .intermediate_size = 8192,
                                            .max_positions = 4096,
                                            .eps = 1e-5,
                                            .bos_id = 1,
                                            .eos_id = 32000,
                                            .pad_id = 32000,
                                            .rotary = RotaryDefaults{.share = 1}});
  settings.choice("rope_parameters.rope_type", "default", {"default", "longrope"});
  record_for_transformers_4(settings, settings.size(context_key, 4096));
  const std::int64_t window = settings.optional_size("sliding_window").value_or(0);
  for (Layer& layer : decoder.layers) layer.window = window;
  settings.pass_on({"embd_pdrop"});  // Transformers does not apply it.
  return build_decoder(settings, decoder,
                       {std::bind_front(phi_block, std::cref(decoder), settings.probability("resid_pdrop", 0))});
}

}  // namespace

const Family phi3{.type = "phi3", .architecture = "Phi3ForCausalLM", .build = build, .lora_target = "qkv_proj"};

}  // namespace zt
