#include "data/tokenizer.hpp"

#include <algorithm>
#include <array>

#include "data/tokenizer/encoder.hpp"
#include "data/tokenizer/load.hpp"
#include "support/error.hpp"
#include "support/files.hpp"
#include "support/folders.hpp"
#include "support/text.hpp"

namespace zt {
namespace {

using namespace data;

constexpr std::int64_t byte_values = 256;

/// A dangling link does not.
bool leads_somewhere(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(path, ignored);
}

fs::path main_file_of(const fs::path& location) { return is_folder(location) ? location / "tokenizer.json" : location; }

NamedText read_if_present(const fs::path& path) {
  return {path.string(), leads_somewhere(path) ? read_text(path, tokenizer_file_limit_bytes) : ""};
}

[[noreturn]] void fail_to_find(const fs::path& folder) {
  if (leads_somewhere(folder / "tokenizer.model") || leads_somewhere(folder / "vocab.json")) {
    throw InputError(
        "{}: it has no tokenizer.json, only an older format; convert that with: python -c \"import sys, transformers "
        "as t; t.AutoTokenizer.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[1])\" {}",
        folder.string(), shell_word(folder.string()));
  }
  throw InputError(
      "{}: it has no tokenizer.json, which text needs; set data.tokenizer to a folder that has one, or to \"bytes\"",
      folder.string());
}

void require_utf8(std::string_view text) {
  if (valid_utf8_length(text) == text.size()) return;
  throw InputError("the text {} is not valid UTF-8; give it in UTF-8", excerpt(text));
}

std::optional<Token> named_token(const TokenizerSpec* spec, const std::string& name) {
  if (spec == nullptr || !spec->named_tokens.contains(name)) return std::nullopt;
  return spec->named_tokens.at(name);
}

}  // namespace

namespace data {

NamedText read_template(const fs::path& file) {
  NamedText named = read_if_present(file);
  if (valid_utf8_length(named.text) < named.text.size()) {
    throw InputError("{}: it is not valid UTF-8; save it as UTF-8", named.name);
  }
  return named;
}

TokenizerTexts read_tokenizer_texts(const fs::path& file_or_folder) {
  const fs::path file = main_file_of(file_or_folder);
  const fs::path folder = file.parent_path();
  if (is_folder(file_or_folder) && !leads_somewhere(file)) fail_to_find(folder);
  return {{file.string(), read_text(file, tokenizer_file_limit_bytes)},
          read_if_present(folder / "tokenizer_config.json"),
          read_if_present(folder / "special_tokens_map.json"),
          read_if_present(folder / "config.json"),
          read_template(folder / "chat_template.jinja"),
          read_template(folder / "additional_chat_templates" / "tool_use.jinja")};
}

std::optional<TokenizerTexts> read_run_tokenizer(const DataConfig& data, const fs::path& model_folder) {
  const fs::path location = data.tokenizer.empty() ? model_folder : fs::path(data.tokenizer);
  if (location.empty() || data.tokenizer == "bytes") return std::nullopt;
  TokenizerTexts texts = read_tokenizer_texts(location);
  if (data.new_tokens.empty()) return texts;
  // What the chat format writes is special, so that no message can forge it. All else is meant to stand in messages.
  std::string format = data.chat_template.empty() ? "" : read_template(data.chat_template).text;
  for (const auto& [role, around] : data.chat) format += around.prefix + '\0' + around.suffix + '\0';
  for (const std::string& token : data.new_tokens)
    texts.new_tokens.push_back({.content = token, .special = format.find(token) != std::string::npos});
  return texts;
}

}  // namespace data

Tokenizer Tokenizer::bytes() { return {}; }

Tokenizer Tokenizer::load(const fs::path& file_or_folder) { return parse(read_tokenizer_texts(file_or_folder)); }

Tokenizer Tokenizer::parse(const TokenizerTexts& texts) {
  Tokenizer tokenizer;
  tokenizer.spec_ = std::make_shared<const TokenizerSpec>(parse_tokenizer(texts));
  return tokenizer;
}

std::int64_t Tokenizer::vocab_size() const { return is_bytes() ? byte_values : std::ssize(spec_->spellings); }
std::optional<Token> Tokenizer::bos() const { return named_token(spec(), "bos_token"); }
std::optional<Token> Tokenizer::eos() const { return named_token(spec(), "eos_token"); }
bool Tokenizer::has_chat_template() const { return !is_bytes() && !spec_->chat_template.text.empty(); }

bool Tokenizer::is_special(Token token) const {
  return !is_bytes() && spec_->added_tokens.contains(token) && spec_->added_tokens.at(token).special;
}

std::optional<Token> Tokenizer::added_token(std::string_view spelling) const {
  if (is_bytes()) return std::nullopt;
  for (const auto& [id, token] : spec_->added_tokens) {
    if (token.content == spelling) return id;
  }
  return std::nullopt;
}

std::vector<Token> Tokenizer::encode(std::string_view text) const {
  if (!is_bytes()) require_utf8(text);
  std::vector<Token> tokens = is_bytes() ? std::vector<Token>{} : spec_->prefix;
  Encoder(spec()).append(text, Place::start, tokens);
  return tokens;
}

std::string Tokenizer::decode(std::span<const Token> tokens, bool skip_special) const {
  if (!is_bytes()) return decode_tokens(*spec_, tokens, skip_special);
  std::string text;
  for (const Token token : tokens) text += bytes_of(token);
  return mend_utf8(text);
}

std::string Tokenizer::bytes_of(Token token) const {
  if (!is_bytes()) return bytes_of_token(*spec_, token);
  return token >= 0 && token < byte_values ? std::string(1, static_cast<char>(token)) : "";
}

Tokenizer open_tokenizer(const DataConfig& data, const fs::path& model_folder) {
  const std::optional<TokenizerTexts> texts = read_run_tokenizer(data, model_folder);
  return texts ? Tokenizer::parse(*texts) : Tokenizer::bytes();
}

bool has_tokenizer_files(const fs::path& file_or_folder) {
  constexpr std::array companions{"tokenizer_config.json",
                                  "special_tokens_map.json",
                                  "chat_template.jinja",
                                  "added_tokens.json",
                                  "tokenizer.model",
                                  "vocab.json",
                                  "merges.txt"};
  const fs::path file = main_file_of(file_or_folder);
  return leads_somewhere(file) ||
         std::ranges::any_of(companions, [&](const char* name) { return leads_somewhere(file.parent_path() / name); });
}

}  // namespace zt
