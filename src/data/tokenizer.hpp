#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "config/config.hpp"
#include "data/token.hpp"

namespace zt {

namespace data {
struct TokenizerSpec;
struct TokenizerTexts;
}  // namespace data

/// Text to ids and back. Copies share their tables, and any number of threads may use one.
class Tokenizer {
 public:
  /// Maps byte b to id b.
  static Tokenizer bytes();
  /// Reads a tokenizer.json, or the one in a folder, with the settings and the chat template beside it.
  static Tokenizer load(const std::filesystem::path& file_or_folder);
  /// The same for files that are already read.
  static Tokenizer parse(const data::TokenizerTexts& texts);

  [[nodiscard]] bool is_bytes() const { return spec_ == nullptr; }
  /// One more than the largest id.
  [[nodiscard]] std::int64_t vocab_size() const;
  [[nodiscard]] std::optional<Token> bos() const;
  [[nodiscard]] std::optional<Token> eos() const;
  [[nodiscard]] bool has_chat_template() const;
  [[nodiscard]] bool is_special(Token token) const;
  [[nodiscard]] std::optional<Token> added_token(std::string_view spelling) const;

  /// The tokenizer's own prefix, then the text. A special token's spelling becomes that token.
  [[nodiscard]] std::vector<Token> encode(std::string_view text) const;
  /// Valid UTF-8, with U+FFFD for what is not. Ids that the tokenizer does not have are left out.
  [[nodiscard]] std::string decode(std::span<const Token> tokens, bool skip_special = false) const;
  /// What one token stands for in the middle of a text, which may be part of a character.
  [[nodiscard]] std::string bytes_of(Token token) const;

  /// The parsed files; null for `bytes`.
  [[nodiscard]] const data::TokenizerSpec* spec() const { return spec_.get(); }

 private:
  std::shared_ptr<const data::TokenizerSpec> spec_;
};

/// The tokenizer that a run asks for. `model_folder` is empty without model.from.
Tokenizer open_tokenizer(const DataConfig& data, const std::filesystem::path& model_folder);

/// Whether any of a tokenizer's files is there, in a format that we read or not.
bool has_tokenizer_files(const std::filesystem::path& file_or_folder);

}  // namespace zt
