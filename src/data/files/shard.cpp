#include "data/files/shard.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <limits>
#include <ranges>
#include <vector>

#include "support/error.hpp"
#include "support/numbers.hpp"

namespace zt::data {
namespace {

static_assert(std::endian::native == std::endian::little, "token files are read in the machine's byte order");

constexpr std::int64_t megatron_header_bytes = 34;
/// So many sequences at each end of an index are checked to lie one after another.
constexpr std::int64_t checked_sequences = 65536;
constexpr std::int64_t llm_c_header_bytes = 1024;

template <class T>
std::vector<T> read_array(const File& file, std::int64_t offset, std::int64_t count) {
  std::vector<T> values(count);
  file.read_at(offset, std::as_writable_bytes(std::span(values)));
  return values;
}

template <class T>
T read_value(const File& file, std::int64_t offset) {
  return read_array<T>(file, offset, 1).front();
}

[[noreturn]] void fail_index(const File& index, std::string_view cause) {
  throw InputError("{}: it is not a whole Megatron index of the .bin beside it: {}; copy or make the pair again",
                   index.path().string(), cause);
}

IdWidth width_of_code(const File& index, std::uint8_t code) {
  if (code == 1) return IdWidth::one;
  if (code == megatron_uint16) return IdWidth::two;
  if (code == megatron_int32) return IdWidth::four;
  if (code == 5) return IdWidth::eight;
  fail_index(index, fmt::format("its type code {} is none of uint8, uint16, int32 and int64", code));
}

/// Checks that the sequences `checked` follow one another within the data. Returns the bytes that they cover.
Range check_sequences(const File& index, std::int64_t sequences, Range checked, IdWidth width,
                      std::int64_t data_bytes) {
  if (checked.empty()) return {};
  const auto lengths = read_array<std::int32_t>(index, megatron_header_bytes + (4 * checked.begin), checked.size());
  const auto starts =
      read_array<std::int64_t>(index, megatron_header_bytes + (4 * sequences) + (8 * checked.begin), checked.size());
  Range covered{starts.front(), starts.front()};
  for (std::int64_t i = 0; i < checked.size(); ++i) {
    if (starts[i] != covered.end || starts[i] < 0 || lengths[i] < 0) {
      fail_index(index, fmt::format("sequence {} does not follow the one before it", checked.begin + i));
    }
    if (starts[i] > data_bytes || lengths[i] * bytes_of(width) > data_bytes - starts[i]) {
      fail_index(index, fmt::format("sequence {} ends past the .bin's {} bytes", checked.begin + i, data_bytes));
    }
    covered.end += lengths[i] * bytes_of(width);
  }
  return covered;
}

ShardLayout read_megatron_layout(const File& index, std::int64_t data_bytes) {
  const std::int64_t size = index.size();
  if (size < megatron_header_bytes) fail_index(index, "its header is cut short");
  if (!std::ranges::equal(read_array<char>(index, 0, std::ssize(megatron_magic)), megatron_magic)) {
    fail_index(index, "it does not start with MMIDIDX");
  }
  if (const auto version = read_value<std::uint64_t>(index, 9); version != megatron_version) {
    fail_index(index, fmt::format("its version is {}, and only 1 is known", version));
  }
  const IdWidth width = width_of_code(index, read_value<std::uint8_t>(index, 17));
  const auto sequences = read_value<std::int64_t>(index, 18);
  const auto documents = read_value<std::int64_t>(index, 26);
  const std::int64_t room = size - megatron_header_bytes;
  if (sequences < 0 || documents < 0 || sequences > room / 12 || documents > (room - (12 * sequences)) / 8) {
    fail_index(index,
               fmt::format("{} sequences and {} documents do not fit in its {} bytes", sequences, documents, size));
  }
  const std::int64_t each_end = std::min(sequences, checked_sequences);
  const Range head = check_sequences(index, sequences, {0, each_end}, width, data_bytes);
  const Range tail = check_sequences(index, sequences, {sequences - each_end, sequences}, width, data_bytes);
  if (head.begin != 0 || tail.end != data_bytes || data_bytes % bytes_of(width) != 0) {
    fail_index(index, fmt::format("it covers bytes {} to {}, and the .bin has {}", head.begin, tail.end, data_bytes));
  }
  return {ShardKind::megatron, width, 0, data_bytes / bytes_of(width)};
}

std::optional<ShardLayout> read_llm_c_layout(const File& file) {
  struct Variant {
    std::int32_t magic;
    std::int32_t version;
    IdWidth width;
  };
  constexpr std::array<Variant, 2> variants{{{20240520, 1, IdWidth::two}, {20240801, 7, IdWidth::four}}};
  if (file.size() < 12) return std::nullopt;
  const auto header = read_array<std::int32_t>(file, 0, 3);
  const auto* variant = std::ranges::find(variants, header[0], &Variant::magic);
  if (variant == variants.end()) return std::nullopt;
  if (header[1] != variant->version) {
    throw InputError("{}: it is an llm.c shard of version {}, and only {} is known; make it again with llm.c's scripts",
                     file.path().string(), header[1], variant->version);
  }
  const ShardLayout layout{ShardKind::llm_c, variant->width, llm_c_header_bytes, static_cast<std::uint32_t>(header[2])};
  const std::int64_t expected_bytes = layout.offset_bytes + (layout.tokens * bytes_of(layout.width));
  if (file.size() != expected_bytes) {
    throw InputError("{}: its llm.c header promises {} tokens in {} bytes, and it has {}; copy or download it again",
                     file.path().string(), layout.tokens, expected_bytes, file.size());
  }
  return layout;
}

template <class Stored>
Stored load(const std::byte* stored, std::int64_t index) {
  Stored value = 0;
  std::memcpy(&value, stored + (index * sizeof value), sizeof value);
  return value;
}

template <class Stored>
std::int64_t widen(const std::byte* stored, std::int64_t vocab_size, std::span<std::int32_t> into) {
  for (std::int64_t i = 0; i < std::ssize(into); ++i) {
    const std::uint64_t id = load<Stored>(stored, i);
    if (id >= static_cast<std::uint64_t>(vocab_size)) return i;
    into[i] = static_cast<std::int32_t>(id);
  }
  return -1;
}

template <class Stored>
std::vector<std::byte> narrow(std::span<const FlaggedToken> tokens) {
  std::vector<std::byte> stored(tokens.size() * sizeof(Stored));
  for (std::size_t i = 0; i < tokens.size(); ++i) {
    const auto id = static_cast<Stored>(token_of(tokens[i]));
    std::memcpy(&stored[i * sizeof id], &id, sizeof id);
  }
  return stored;
}

}  // namespace

void mark_documents(std::span<const std::byte> index, IdWidth width, std::int64_t first,
                    std::span<std::int32_t> marks) {
  const auto sequences = load<std::int64_t>(&index[18], 0);
  const auto documents = load<std::int64_t>(&index[26], 0);
  const std::byte* const offsets = index.data() + megatron_header_bytes + (4 * sequences);
  const auto start_of = [&](std::int64_t document) {
    const auto sequence = load<std::int64_t>(offsets, sequences + document);
    const bool exists = sequence >= 0 && sequence < sequences;
    return exists ? load<std::int64_t>(offsets, sequence) / bytes_of(width) : std::numeric_limits<std::int64_t>::max();
  };
  const auto all = std::views::iota(std::int64_t{0}, documents);
  for (auto next = std::ranges::lower_bound(all, first, {}, start_of); next != all.end(); ++next) {
    const std::int64_t start = start_of(*next);
    if (start < first || start - first >= std::ssize(marks)) break;
    marks[start - first] = 0;
  }
}

fs::path megatron_index_of(const fs::path& shard) { return fs::path(shard).replace_extension(".idx"); }

ShardLayout read_shard_layout(const fs::path& path, std::optional<TokenDType> headerless_dtype) {
  const File file(path, File::Mode::read);
  std::error_code ignored;
  if (fs::exists(megatron_index_of(path), ignored)) {
    return read_megatron_layout(File(megatron_index_of(path), File::Mode::read), file.size());
  }
  if (const std::optional<ShardLayout> layout = read_llm_c_layout(file)) return *layout;
  if (!headerless_dtype) {
    throw InputError(
        "{}: it has no header, and the vocabulary exceeds 65,536; set data.token_dtype to \"uint32\" or \"uint16\", "
        "whichever it was written in",
        path.string());
  }
  const IdWidth width = *headerless_dtype == TokenDType::uint16 ? IdWidth::two : IdWidth::four;
  if (file.size() % bytes_of(width) != 0) {
    throw InputError(
        "{}: its {} bytes are not a whole number of uint{} tokens; check data.token_dtype, or copy it again",
        path.string(), file.size(), 8 * bytes_of(width));
  }
  return {ShardKind::headerless, width, 0, file.size() / bytes_of(width)};
}

std::int64_t widen_ids(std::span<const std::byte> stored, IdWidth width, std::int64_t vocab_size,
                       std::span<std::int32_t> into) {
  expect(std::ssize(stored) == std::ssize(into) * bytes_of(width), "there is room for each stored id");
  switch (width) {
    case IdWidth::one:
      return widen<std::uint8_t>(stored.data(), vocab_size, into);
    case IdWidth::two:
      return widen<std::uint16_t>(stored.data(), vocab_size, into);
    case IdWidth::four:
      return widen<std::uint32_t>(stored.data(), vocab_size, into);
    default:
      return widen<std::uint64_t>(stored.data(), vocab_size, into);
  }
}

std::vector<std::byte> narrow_ids(std::span<const FlaggedToken> tokens, IdWidth width) {
  expect(width != IdWidth::eight, "ids are written in at most four bytes");
  if (width == IdWidth::one) return narrow<std::uint8_t>(tokens);
  return width == IdWidth::two ? narrow<std::uint16_t>(tokens) : narrow<std::uint32_t>(tokens);
}

std::int64_t id_at(std::span<const std::byte> stored, IdWidth width, std::int64_t index) {
  switch (width) {
    case IdWidth::one:
      return load<std::uint8_t>(stored.data(), index);
    case IdWidth::two:
      return load<std::uint16_t>(stored.data(), index);
    case IdWidth::four:
      return load<std::int32_t>(stored.data(), index);
    default:
      return load<std::int64_t>(stored.data(), index);
  }
}

}  // namespace zt::data
