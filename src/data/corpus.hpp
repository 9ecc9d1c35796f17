#pragma once

// Tokenizes files of text or of records on all cores, as a stream.

#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "data/chat/format.hpp"
#include "data/files/inputs.hpp"
#include "data/holdout.hpp"
#include "data/tokenizer.hpp"

namespace zt::data {

/// All that decides a file's tokens.
struct Tokenization {
  /// The EOS is the tokenizer's, or else the first of the model's that the tokenizer holds as an added token.
  Tokenization(const Tokenizer& given, const DataConfig& config, std::span<const Token> model_eos_ids);

  Tokenizer tokenizer;
  DataConfig data;
  std::optional<Token> eos;
  ChatFormat chat;
  Side side;

  [[nodiscard]] bool lacks_eos() const { return !tokenizer.is_bytes() && !eos; }
};

inline constexpr std::string_view no_eos_notice =
    "the tokenizer names no EOS token, so nothing ends a document; set eos_token in tokenizer_config.json";

/// Things about some data that the user is told, or that decide how it is cached.
struct DataTraits {
  bool used_chat_format = false;
  bool used_alpaca_prompt = false;
  bool bypassed_chat_format = false;  ///< It had prompts and completions, which are joined as they are.

  void add(const DataTraits& other) {
    used_chat_format |= other.used_chat_format;
    used_alpaca_prompt |= other.used_alpaca_prompt;
    bypassed_chat_format |= other.bypassed_chat_format;
  }
};

/// Whole examples, or documents; that of a text file may run on through many chunks.
struct TokenizedChunk {
  std::size_t file = 0;
  std::vector<FlaggedToken> tokens;
  DataTraits traits;
  Findings findings;
};

inline constexpr std::int64_t whole_files = std::numeric_limits<std::int64_t>::max();

/// Hands the tokens of about the first `look_bytes` of each file to `take`, in order and one call at a time. The error
/// that it throws is the first in the files. Returns how many of the files' stored bytes it read.
std::int64_t tokenize_files(std::span<const InputFile> files, const Tokenization& tokenization, std::int64_t look_bytes,
                            const std::function<void(const TokenizedChunk&)>& take);

}  // namespace zt::data
