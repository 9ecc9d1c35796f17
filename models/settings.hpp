#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "config/config.hpp"
#include "support/error.hpp"
#include "support/json.hpp"

namespace zt {

/// The keys of a folder's config.json, with the config's inline keys over them. A dot reaches into a table.
///
/// Reading a key declares it: its value, default or not, goes into `json()`, and an inline key that nothing reads is
/// unknown. A bad value is reported and read as the default, so that one pass finds every problem.
class Settings {
 public:
  /// No width, count or length may exceed this.
  static constexpr std::int64_t largest_size = std::int64_t{1} << 24;

  /// These describe the folder that the model came from, and not the trained model.
  static constexpr std::array keys_of_the_folder{"_name_or_path",          "auto_map",
                                                 "transformers_version",   "transformers_weights",
                                                 "transformers.js_config", "quantization_config"};

  /// `folder` is empty if there are only inline keys. A config.json that cannot be read is an InputError.
  Settings(const Config& config, const std::filesystem::path& folder, Problems& problems);
  Settings(const Settings&) = delete;
  Settings& operator=(const Settings&) = delete;
  ~Settings();

  std::int64_t size(const std::string& key, std::int64_t fallback, std::int64_t least = 1,
                    std::int64_t most = largest_size);
  /// A size that may be null.
  std::optional<std::int64_t> optional_size(const std::string& key, std::optional<std::int64_t> fallback = {});
  double positive(const std::string& key, double fallback);
  std::optional<double> optional_positive(const std::string& key);
  /// At least 0 and below 1.
  float probability(const std::string& key, double fallback);
  bool flag(const std::string& key, bool fallback);
  std::string choice(const std::string& key, const std::string& fallback, const std::vector<std::string>& allowed);
  /// A list of choices; empty if it is missing.
  std::vector<std::string> choices(const std::string& key, const std::vector<std::string>& allowed);
  /// A list of numbers that are not negative; empty if it is missing.
  std::vector<double> numbers(const std::string& key);
  /// One id or a list. Those outside the vocabulary are dropped if inherited, and a problem if inline.
  std::vector<std::int32_t> token_ids(const std::string& key, std::optional<std::int64_t> fallback,
                                      std::int64_t vocab_size);

  /// Declares keys that do not change the arithmetic, and only pass on to the trained model's config.json.
  void pass_on(const std::vector<std::string>& keys);
  /// Refuses a key unless it is missing, null, or has the value `harmless`, which is JSON text.
  void refuse(const std::string& key, const std::string& harmless, const std::string& reason);
  /// Has the keys of the table `from`, or the value `from`, be read as `to`.
  void rename(const std::string& from, const std::string& to);
  /// Gives a key or a table a default, which is JSON text.
  void assume(const std::string& key, const std::string& value);
  /// For a model that is more than a language model: from here on the keys are those of its text_config.
  void enter_text_config(bool tied_by_default);
  [[nodiscard]] bool is_text_config() const { return outer_ != nullptr; }
  /// Forgets what the folder says about a key.
  void disinherit(const std::string& key);
  /// Sets a key for `json()`; the value is JSON text.
  void record(const std::string& key, const std::string& value);
  /// A key's value as JSON text; "null" if it is missing. Of a table, the key `without` is left out.
  [[nodiscard]] std::string value_of(const std::string& key, const std::string& without = "") const;
  [[nodiscard]] bool has(const std::string& key) const { return value_of(key) != "null"; }
  [[nodiscard]] bool is_inline(const std::string& key) const;

  /// The key as the user spelled it: model.KEY if inline.
  [[nodiscard]] std::string name_of(const std::string& key) const;
  /// "model.hidden_size = 30", and says so if that is only the default.
  [[nodiscard]] std::string show(const std::string& key) const;
  /// Reports a problem at the first of `keys` that is inline, or else at the folder's file.
  void complain(const std::vector<std::string>& keys, const std::string& text);
  [[nodiscard]] bool sound() const { return problems_.lines().size() == earlier_problems_; }
  /// Reports the inline keys that nothing has read.
  void report_unknown_keys(const std::string& type);

  [[nodiscard]] std::string json() const;
  [[nodiscard]] const Config& config() const { return config_; }

 private:
  struct Entry;

  /// Declares a key, and gives it the fallback if it is missing.
  Json& read(const std::string& key, const Json& fallback);
  void reject(const std::string& key, const Json& fallback, const std::string& wanted);
  void insert(const std::string& key, const Json& value, const std::string& inline_key);
  void erase(const std::string& key, bool inline_too);
  /// The entry for `key`, or those of the table `key`.
  [[nodiscard]] std::vector<std::string> keys_under(const std::string& key) const;

  const Config& config_;
  Problems& problems_;
  std::size_t earlier_problems_;
  std::string file_;
  std::map<std::string, std::unique_ptr<Entry>> entries_;
  std::vector<std::string> declared_;
  std::unique_ptr<Json> outer_;  ///< All of config.json, if the keys are its text_config's.
};

}  // namespace zt
