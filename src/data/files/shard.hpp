#pragma once

// Files of token ids: headerless, llm.c's, and Megatron's .bin with its .idx.

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "config/config.hpp"
#include "data/token.hpp"
#include "support/files.hpp"

namespace zt::data {

/// How ids are stored, always little-endian. The values are the sizes in bytes.
enum class IdWidth : std::uint8_t { one = 1, two = 2, four = 4, eight = 8 };

constexpr std::int64_t bytes_of(IdWidth width) { return static_cast<std::int64_t>(width); }

inline constexpr std::int64_t uint16_ids = 65536;

enum class ShardKind : std::uint8_t { headerless, llm_c, megatron };

/// Where in a file its ids are.
struct ShardLayout {
  ShardKind kind = ShardKind::headerless;
  IdWidth width = IdWidth::two;
  std::int64_t offset_bytes = 0;
  std::int64_t tokens = 0;
};

inline constexpr std::string_view megatron_magic{"MMIDIDX\0\0", 9};
inline constexpr std::uint64_t megatron_version = 1;
inline constexpr std::uint8_t megatron_int32 = 4;
inline constexpr std::uint8_t megatron_uint16 = 8;

/// The .idx that would be beside a .bin.
fs::path megatron_index_of(const fs::path& shard);

/// Reads and checks a shard's header or index. A headerless file is an error without `headerless_dtype`.
ShardLayout read_shard_layout(const fs::path& path, std::optional<TokenDType> headerless_dtype);

/// Sets marks[i] to 0 where a document of a shard starts at token `first + i`. `index` is the content of a Megatron
/// index that read_shard_layout has accepted.
void mark_documents(std::span<const std::byte> index, IdWidth width, std::int64_t first, std::span<std::int32_t> marks);

/// Widens stored ids. Returns the index of the first that is not in [0, vocab_size), or -1.
std::int64_t widen_ids(std::span<const std::byte> stored, IdWidth width, std::int64_t vocab_size,
                       std::span<std::int32_t> into);

/// The tokens as a file stores them, without their flags. They must fit the width.
std::vector<std::byte> narrow_ids(std::span<const FlaggedToken> tokens, IdWidth width);

/// One stored id. Four and eight bytes are read as signed.
std::int64_t id_at(std::span<const std::byte> stored, IdWidth width, std::int64_t index);

}  // namespace zt::data
