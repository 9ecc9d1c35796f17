#include "report/progress/event_file.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <chrono>
#include <cmath>
#include <string>

#include "support/error.hpp"

namespace zt {
namespace {

static_assert(std::endian::native == std::endian::little, "event files are little-endian");

enum class Wire : std::uint8_t { varint = 0, fixed64 = 1, delimited = 2, fixed32 = 5 };

// Field numbers of TensorBoard's event.proto and summary.proto.
constexpr unsigned event_wall_time = 1;
constexpr unsigned event_step = 2;
constexpr unsigned event_file_version = 3;
constexpr unsigned event_summary = 5;
constexpr unsigned event_session_log = 7;
constexpr unsigned session_log_status = 1;
constexpr unsigned summary_value = 1;
constexpr unsigned value_tag = 1;
constexpr unsigned value_simple_value = 2;
constexpr std::uint64_t status_start = 1;

template <class T>
std::string bytes_of(T value) {
  const auto bytes = std::bit_cast<std::array<char, sizeof value>>(value);
  return {bytes.data(), bytes.size()};
}

std::string varint(std::uint64_t value) {
  std::string bytes;
  for (; value >= 0x80U; value >>= 7U) bytes += static_cast<char>(value | 0x80U);
  return bytes + static_cast<char>(value);
}

std::string key(unsigned field, Wire wire) { return varint((field << 3U) | static_cast<unsigned>(wire)); }

std::string delimited(unsigned field, std::string_view content) {
  return key(field, Wire::delimited) + varint(content.size()) + std::string(content);
}

std::string with_checksum(const std::string& bytes) {
  constexpr std::uint32_t mask = 0xa282ead8U;
  return bytes + bytes_of<std::uint32_t>(std::rotr(crc32c(bytes), 15) + mask);
}

double unix_seconds() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

std::string record(std::int64_t step, const std::string& content) {
  const std::string event = key(event_wall_time, Wire::fixed64) + bytes_of(unix_seconds()) +
                            key(event_step, Wire::varint) + varint(step) + content;
  return with_checksum(bytes_of<std::uint64_t>(event.size())) + with_checksum(event);
}

/// TensorBoard reads files in the order of their names, so a new one must come last whatever the clock says.
fs::path next_file(const fs::path& folder) {
  constexpr std::string_view prefix = "events.out.tfevents.";
  std::error_code error;
  auto stamp = static_cast<std::int64_t>(unix_seconds());
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    const std::string name = entry.path().filename().string();
    std::uint32_t earlier = 0;
    if (name.starts_with(prefix)) std::from_chars(name.data() + prefix.size(), name.data() + name.size(), earlier);
    stamp = std::max(stamp, std::int64_t{earlier} + 1);
  }
  return folder / fmt::format("{}{:010}.zerotrain", prefix, stamp);
}

}  // namespace

std::uint32_t crc32c(std::string_view bytes) {
  std::uint32_t crc = 0xffffffffU;
  for (const char byte : bytes) {
    crc ^= static_cast<unsigned char>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1U) ^ ((crc & 1U) * 0x82f63b78U);
  }
  return ~crc;
}

EventFile::EventFile(const fs::path& folder, std::int64_t resumed_step) : file_(next_file(folder), 0) {
  const std::string start = delimited(event_session_log, key(session_log_status, Wire::varint) + varint(status_start));
  file_.append(record(0, delimited(event_file_version, "brain.Event:2")) + record(resumed_step + 1, start));
}

void EventFile::add(std::int64_t step, std::span<const Scalar> scalars) {
  std::string summary;
  for (const Scalar& scalar : scalars) {
    if (!std::isfinite(scalar.value)) continue;
    summary += delimited(summary_value, delimited(value_tag, scalar.tag) + key(value_simple_value, Wire::fixed32) +
                                            bytes_of(static_cast<float>(scalar.value)));
  }
  file_.append(record(step, delimited(event_summary, summary)));
}

}  // namespace zt
