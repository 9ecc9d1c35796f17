#include "engine/ops/calls.hpp"

#include "support/error.hpp"

namespace zt {

Tensor EagerNode::per_token(const std::int32_t* data) const {
  return aten::view_of(data, at::kInt, options.tokens(), device);
}

Tensor EagerNode::rounded(Out name, const Tensor& result) const {
  return values[node[name]].kind == ValueInfo::Kind::activation ? result.to(aten::scalar_type(options.dtype)) : result;
}

aten::Mask EagerNode::draw(const Mask& mask) const {
  if (call.phase == Phase::evaluate || mask.probability == 0) return {};
  return {mask.probability, mask.site, aten::view_of(call.batch.row_keys, at::kLong, options.rows, device)};
}

Matrix PlacedNode::matrix_of(ValueId id) const {
  if (!id) return {};
  const CompiledUnit& unit = model.units[call.unit];
  const ValueInfo& value = unit.values[id];
  if (value.parameter) {
    const ParameterMemory& memory = call.parameters[value.parameter.value];
    const bool is_weight = value.kind == ValueInfo::Kind::weight;
    void* const data = is_weight ? memory.weights : memory.gradient.data;
    expect(data != nullptr, "a call brings the weights and gradients that its profile lists");
    const DType dtype = model.profile.parameters[value.parameter].is_fp32 ? DType::f32 : model.options.dtype;
    return {data, is_weight ? dtype : memory.gradient.dtype, value.rows, value.columns, value.columns};
  }
  const Place& place = unit.places[id];
  expect(call.regions[place.region] != nullptr, "a call brings the regions that its profile lists");
  const Matrix whole{static_cast<std::byte*>(call.regions[place.region]) + place.offset_bytes,
                     value.dtype_in(model.options.dtype), value.rows_for(1), value.columns, place.stride};
  if (!value.is_per_token()) return whole;
  return whole.block(place.region == Region::scratch ? Range{0, tokens.size() * value.shares}
                                                     : Range{tokens.begin * value.shares, tokens.end * value.shares},
                     {0, value.columns});
}

bool PlacedNode::accumulates(Out name) const {
  const CompiledUnit& unit = model.units[call.unit];
  const ValueId id = node[name];
  if (!id || !unit.values[id].parameter) return false;
  return !call.parameters[unit.values[id].parameter.value].overwrite || unit.places[id].adds || tokens.begin > 0;
}

DropoutMask PlacedNode::draw(const Mask& mask, std::int64_t first) const {
  return call.phase == Phase::evaluate ? DropoutMask{}
                                       : DropoutMask{mask.probability, mask.site, call.batch.row_keys, first};
}

}  // namespace zt
