#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "config/commented_toml.hpp"
#include "config/deepspeed/import.hpp"
#include "config/schema.hpp"

namespace zt {

/// The books of an import: DeepSpeed's keys, each of which ends up carried or reported, and ours so far. All names
/// are dotted.
class Conversion {
 public:
  static constexpr std::string_view their_default = "DeepSpeed's default";

  /// `root` must outlive it.
  explicit Conversion(const Datum& root) { add_leaves(root, ""); }
  Conversion(const Conversion&) = delete;
  Conversion& operator=(const Conversion&) = delete;

  /// Null if the key is missing or null.
  [[nodiscard]] const Datum* find(const std::string& theirs) const;
  [[nodiscard]] bool is_auto(const std::string& theirs) const;
  /// As find, for a key whose meaning the caller carries over.
  const Datum* take(const std::string& theirs);
  /// Nothing, and a reason, unless it is true or false.
  std::optional<bool> take_flag(const std::string& theirs, std::string_view ours);
  /// Takes a key that says what we do anyway.
  void take_if_same(const std::string& theirs, const Datum& ours);

  void drop(const std::string& theirs, std::string_view reason);
  /// Gives a reason to each key under a table that has not been dealt with.
  void drop_rest_of(const std::string& table, std::string_view reason);

  /// Returns false, and changes nothing, for a value that the key cannot have.
  bool set(const std::string& ours, const Datum& value, std::string_view comment = {});
  /// Sets `ours` to a value that comes from `theirs`, or says why not.
  bool carry_as(const std::string& theirs, const std::string& ours, const Datum& value);
  /// Whether the key was there, and `ours` now has its value.
  bool carry(const std::string& theirs, const std::string& ours);
  /// For a key whose default changes the result.
  void carry_or(const std::string& theirs, const std::string& ours, const Datum& fallback);

  [[nodiscard]] bool has(const std::string& ours) const;
  [[nodiscard]] const Config& config() const { return config_; }
  [[nodiscard]] const std::vector<TomlLine>& lines() const { return lines_; }
  [[nodiscard]] NotCarried not_carried(std::string_view where) const;

 private:
  struct Leaf {
    const Datum* value = nullptr;
    bool carried = false;
    std::string reason;
  };

  void add_leaves(const Datum& table, const std::string& prefix);
  void put(TomlLine line);

  std::map<std::string, Leaf> leaves_;
  std::vector<TomlLine> lines_;
  Config config_;
  std::vector<schema::Key> keys_ = schema::keys_of(config_);
};

}  // namespace zt
