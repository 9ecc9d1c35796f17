#include "models/routed.hpp"

namespace zt {

Value Routed::apply(const Scope& module, Value x, Value logits, ValueId choice_bias, ValueId expert_scale) const {
  const Routing routing = route(logits, router, choice_bias, expert_scale);
  balance(routing, router, balance_weight);
  return experts(module / "experts", x, routing.weights, options);
}

Routed read_routed(Settings& settings, const Decoder& decoder, std::int64_t layers, SizeKey count, SizeKey chosen,
                   SizeKey width) {
  constexpr std::int64_t most_experts = 4096;
  // Transformers takes either name.
  for (const std::string other : {"num_experts", "num_local_experts"}) {
    if (other != count.name) settings.rename(other, count.name);
  }
  if (settings.is_inline("router_aux_loss_coef"))
    settings.complain({"router_aux_loss_coef"}, "model.router_aux_loss_coef is not read; set experts.balance_weight");
  settings.pass_on({"router_aux_loss_coef"});
  Routed routed{.count = settings.size(count.name, count.usual, 1, most_experts)};
  routed.router.chosen = static_cast<int>(settings.size(chosen.name, chosen.usual, 1, most_experts));
  if (routed.router.chosen > routed.count) {
    settings.complain({chosen.name, count.name},
                      fmt::format("{} is more than {}", settings.show(chosen.name), settings.show(count.name)));
  }
  routed.options = {settings.size(width.name, width.usual), routed.router.chosen, {decoder.activation}};
  routed.balance_weight = static_cast<float>(settings.config().experts.balance_weight /
                                             static_cast<double>(std::max<std::int64_t>(layers, 1)));
  return routed;
}

std::optional<Model> with_sliced_experts(std::optional<Model> model, bool usually,
                                         const std::array<std::string, 3>& names) {
  if (!model) return model;
  model->files.slices = {{"gate_up_proj", {names[0], names[1]}}, {"down_proj", {names[2]}}};
  model->files.usually_sliced = usually;
  return model;
}

}  // namespace zt
