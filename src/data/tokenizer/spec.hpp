#pragma once

// A tokenizer's files, parsed. Text passes through added tokens, normalizers, pre-tokenizers and then BPE.

#include <bitset>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "data/tokenizer/bpe.hpp"
#include "data/tokenizer/pattern.hpp"
#include "data/tokenizer/unicode.hpp"

namespace zt::data {

inline constexpr std::int64_t tokenizer_file_limit_bytes = std::int64_t{128} << 20U;
inline constexpr std::int64_t token_id_limit = std::int64_t{1} << 21U;
inline constexpr std::size_t tokenizer_step_limit = 16;
/// How many times longer the steps of one direction may make a text, at worst.
inline constexpr std::size_t tokenizer_growth_limit = 4096;

struct Prepend {
  std::string text;
};
struct Replace {
  Pattern pattern;
  std::string with;
};
using Normalizer = std::variant<NormalForm, Prepend, Replace>;

struct Split {
  enum class Behavior : std::uint8_t { isolated, removed, merged_with_previous, merged_with_next, contiguous };
  Pattern pattern;
  Behavior behavior = Behavior::isolated;
  bool invert = false;
};
/// Replaces each space with `mark`, and may start a piece with one.
struct MarkSpaces {
  enum class Prefix : std::uint8_t { never, first, always };
  std::string mark;
  Prefix prefix = Prefix::always;
};
using PreTokenizer = std::variant<Split, MarkSpaces>;

struct AddedToken {
  std::string content;
  Token id = no_token;
  bool special = false;
  bool normalized = false;  ///< Sought in normalized text, not in the original.
  bool single_word = false;
  bool strips_left = false;
  bool strips_right = false;
};

/// Added tokens by what is sought in the text, sorted.
struct AddedTokenSet {
  std::vector<AddedToken> tokens;
  std::bitset<256> first_bytes;
};

struct Decoding {
  bool separates_with_spaces = false;  ///< What the tokenizers library does without a decoder.
  bool byte_level = false;
  bool byte_fallback = false;
  std::vector<Replace> replacements;
  bool drops_first_space = false;
};

/// A file's name, for messages, and its content; that is empty if there is no such file.
struct NamedText {
  std::string name;
  std::string text;
};

struct TokenizerSpec {
  std::string file;
  std::vector<Normalizer> normalizers;
  std::vector<PreTokenizer> pre_tokenizers;
  BpeModel model;
  std::map<Token, AddedToken> added_tokens;
  AddedTokenSet in_original;
  AddedTokenSet in_normalized;
  std::vector<Token> prefix;  ///< What the post-processor puts before a text.
  Decoding decoding;
  std::vector<std::string> spellings;  ///< By id.

  std::map<std::string, Token> named_tokens;     ///< "bos_token", "eos_token", ...
  std::map<std::string, Token> template_tokens;  ///< Those of them that Transformers would show a chat template.
  NamedText chat_template;
  NamedText tool_template;  ///< For conversations with tools, if the model has a template of its own for them.
};

struct TokenizerTexts {
  NamedText tokenizer;
  NamedText settings;                  ///< tokenizer_config.json
  NamedText special_tokens;            ///< special_tokens_map.json
  NamedText model_config;              ///< config.json
  NamedText chat_template;             ///< chat_template.jinja
  NamedText tool_template;             ///< additional_chat_templates/tool_use.jinja
  std::vector<AddedToken> new_tokens;  ///< To add after those of the files.
};

/// Anything broken or unsupported is an InputError that names the file.
TokenizerSpec parse_tokenizer(const TokenizerTexts& texts);

}  // namespace zt::data
