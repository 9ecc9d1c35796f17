#pragma once

// The types that a key can have. Each binds a member of a Config to its reading, its writing and its description.

#include <array>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "config/config.hpp"
#include "config/datum.hpp"

namespace zt::schema {

/// How the text after "--set KEY=" is understood.
enum class Shape : std::uint8_t { literal, text, list };

struct Field {
  std::string expects;  ///< "a whole number from 0 to 3"
  std::string json;     ///< Its JSON Schema.
  Shape shape = Shape::literal;
  std::vector<std::string> choices;
  /// Stores a value, or returns false and changes nothing. Relative paths start at `folder`.
  std::function<bool(const Datum& value, const std::filesystem::path& folder)> read;
  /// Null if it is not set.
  std::function<Datum()> write;
};

/// A range of real numbers, each of whose ends may be left out.
struct Interval {
  double low = 0;
  double high = 0;
  bool without_low = false;
  bool without_high = false;
};

Field flag(bool& member);
Field whole(int& member, int low, int high);
Field whole(std::int64_t& member, std::int64_t low, std::int64_t high);
Field whole(std::optional<std::int64_t>& member, std::int64_t low, std::int64_t high);
/// From 1, with 0 standing for "not set".
Field size(std::int64_t& member, std::int64_t high);
Field real(double& member, Interval interval);
Field real(std::optional<double>& member, Interval interval);
Field real_pair(std::array<double, 2>& member, Interval interval);
Field word(std::string& member);
Field words(std::vector<std::string>& member, bool may_be_empty);
Field path(std::filesystem::path& member);
Field dtype(DType& member);
Field model_source(std::string& member);
Field tokenizer_source(std::string& member, const std::string& model_from);
Field data_sources(std::vector<DataSource>& member, bool for_training);
Field partition(PipelineConfig& member);
Field column(std::map<std::string, std::string>& member, const std::string& ours);
Field role_text(std::map<std::string, RoleFormat>& member, const std::string& role, std::string RoleFormat::* part);

/// One of `names`, in any case and with "-" or "_". `get` gives -1 for "not set".
Field one_of(std::vector<std::string> names, std::function<int()> get, std::function<void(int)> set);

/// `names` are in the order of the enum's values.
template <class Enum>
Field choice(Enum& member, std::vector<std::string> names) {
  return one_of(
      std::move(names), [&member] { return static_cast<int>(member); },
      [&member](int index) { member = static_cast<Enum>(index); });
}

template <class Enum>
Field choice(std::optional<Enum>& member, std::vector<std::string> names) {
  return one_of(
      std::move(names), [&member] { return member ? static_cast<int>(*member) : -1; },
      [&member](int index) { member = static_cast<Enum>(index); });
}

/// A finite number, or text that spells one.
std::optional<double> as_number(const Datum& value);
/// The same for a whole number, which may be spelled 5e8.
std::optional<std::int64_t> as_whole(const Datum& value);
/// A boolean, or text that spells one in any case.
std::optional<bool> as_flag(const Datum& value);

/// Whether `name` has the form of a Hugging Face hub id: NAME or OWNER/NAME.
bool is_hub_id(std::string_view name);

}  // namespace zt::schema
