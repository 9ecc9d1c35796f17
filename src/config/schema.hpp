#pragma once

// Every key of run.toml, declared once. Parsing, checks, notices, resuming and the reference all read this.

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "config/config.hpp"
#include "config/field.hpp"
#include "config/load.hpp"

namespace zt::schema {

inline constexpr std::int64_t most_global_rows = 1'000'000'000;
inline constexpr std::int64_t most_micro_batch_tokens = 1'000'000'000;

enum class OnResume : std::uint8_t { must_match, may_differ };

/// When a key has no effect.
struct Idle {
  bool now = false;
  std::string_view when;  ///< Completes "has no effect ...".
  /// A value that is only the default, spelled out, is worth a notice where it looks like switching something on.
  bool notice_default = false;
};

struct Key {
  std::string name;  ///< "zero.stage"
  Field field;
  std::string_view help;
  OnResume on_resume = OnResume::must_match;
  Idle idle;
};

struct TableHelp {
  std::string_view name;
  std::string_view help;
};

/// In the order of the reference.
std::span<const TableHelp> tables();

/// The keys, bound to the members of `config`, which must outlive them. Those of [lora] and [dpo] are there if they are
/// on.
std::vector<Key> keys_of(Config& config);

/// All keys, holding their defaults.
const std::vector<Key>& default_keys();

/// Null if there is none of that name.
const Key* find_key(const std::vector<Key>& keys, std::string_view name);

/// Whether `name` holds keys: "zero", "data.chat".
bool is_table(std::string_view name);

/// "zero" for "zero.stage".
std::string table_of(std::string_view name);

/// Whether `name` is left to the model to check: a key of its config.json.
bool is_inline_model_key(std::string_view name);

/// What a user who wrote an unknown key is likely to have meant.
struct Suggestion {
  std::string key;     ///< Empty if nothing is close.
  std::string advice;  ///< The way out, to follow "unknown key NAME; ".
};

Suggestion suggest_key(const std::string& unknown);

}  // namespace zt::schema
