#pragma once

// What Gemma 3 and 4 share.

#include "models/decoder.hpp"

namespace zt {

/// Reads all but rotary, the layers' types and the scale of attention.
Decoder read_gemma(Settings& settings, std::int64_t vocab_size, std::int64_t layers);

/// The factor on an embedding of this width, which Transformers rounds to the model's dtype.
float embedding_scale(const Settings& settings, std::int64_t width);

/// A block with a norm before and after each branch.
Value sandwich_block(const Decoder& decoder, const Scope& block, Value x, const Layer& layer,
                     const std::function<Value(Value)>& attention, const std::function<Value(Value)>& beside_mlp = {});

}  // namespace zt
