#pragma once

// The safetensors format: the header's length in 8 bytes, a JSON header, then the tensors' bytes.

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "support/dtype.hpp"
#include "support/files.hpp"

namespace zt {

inline constexpr std::int64_t safetensors_header_limit_bytes = 100'000'000;
inline constexpr std::size_t dimensions_limit = 8;
inline constexpr std::int64_t elements_limit = std::int64_t{1} << 48U;

struct StoredTensor {
  std::string name;
  std::string dtype;  ///< As the format spells it: "BF16".
  std::vector<std::int64_t> shape;
  Range bytes;  ///< Within the file.
};

/// "F32", "BF16", "F16" or "F64".
std::string stored_name_of(DType dtype);

/// The reverse; nothing for integers and for floats that cannot be trained from.
std::optional<DType> floating_dtype(std::string_view stored_name);

/// The product of the sizes; nothing if one is negative, or the shape is beyond the limits above.
std::optional<std::int64_t> count_elements(std::span<const std::int64_t> shape);

/// Reads and checks a file's header alone. Whatever is wrong with it is an InputError.
std::vector<StoredTensor> read_safetensors_header(const fs::path& path);

/// The files that a model.safetensors.index.json lists, each once.
std::vector<std::string> read_safetensors_index(const fs::path& path);

/// Places tensors one after another by setting their `bytes`, and returns what precedes the first. One that is not
/// floating-point keeps the size that its `bytes` have.
std::string lay_out_safetensors(std::span<StoredTensor> tensors);

/// Writes a range of one file at the end of another.
void append_bytes(const File& from, Range bytes, File& into);

/// Reads `into.count` elements that are stored as `stored` from a byte offset on.
void read_elements(const File& file, std::int64_t offset, DType stored, Elements into);

}  // namespace zt
