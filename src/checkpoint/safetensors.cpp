#include "checkpoint/safetensors.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <utility>

#include "checkpoint/json_values.hpp"
#include "support/error.hpp"

namespace zt {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

constexpr std::int64_t length_bytes = sizeof(std::uint64_t);
constexpr std::array<std::pair<DType, std::string_view>, 4> floating_dtypes{
    {{DType::f32, "F32"}, {DType::bf16, "BF16"}, {DType::f16, "F16"}, {DType::f64, "F64"}}};

[[noreturn]] void refuse(const fs::path& path, std::string_view cause) {
  throw InputError("{}: not a whole safetensors file: {}; copy or download it again", path.string(), cause);
}

std::string read_header_text(const File& file) {
  if (file.size() < length_bytes) refuse(file.path(), fmt::format("it has only {} bytes", file.size()));
  std::array<char, length_bytes> start{};
  file.read_at(0, std::as_writable_bytes(std::span(start)));
  if (std::string_view(start.data(), start.size()) == "version ") {
    throw InputError("{}: it is a Git LFS pointer, not the weights; run `git lfs pull` in its folder",
                     file.path().string());
  }
  const auto length = std::bit_cast<std::uint64_t>(start);
  if (std::cmp_greater(length, safetensors_header_limit_bytes)) {
    refuse(file.path(),
           fmt::format("its header claims {} bytes, above the limit of {}", length, safetensors_header_limit_bytes));
  }
  if (std::cmp_greater(length, file.size() - length_bytes)) refuse(file.path(), "it is cut short within its header");
  std::string text(length, '\0');
  file.read_at(length_bytes, std::as_writable_bytes(std::span(text)));
  return text;
}

StoredTensor parse_entry(const fs::path& path, const std::string& name, const Json& entry) {
  const auto dtype = json_text(json_member(entry, "dtype"));
  const auto shape = json_counts(json_member(entry, "shape"));
  const auto offsets = json_counts(json_member(entry, "data_offsets"));
  if (!dtype || !shape || !offsets || offsets->size() != 2 || offsets->front() > offsets->back()) {
    refuse(path, fmt::format("tensor {:.200} lacks a valid dtype, shape or data_offsets", name));
  }
  const auto elements = count_elements(*shape);
  if (!elements) {
    refuse(path, fmt::format("tensor {:.200} is above the limit of {} dimensions or {} elements", name,
                             dimensions_limit, elements_limit));
  }
  const Range bytes{offsets->front(), offsets->back()};
  if (const auto floating = floating_dtype(*dtype); floating && bytes.size() != *elements * size_of(*floating)) {
    refuse(path, fmt::format("tensor {:.200} of shape {} in {} has {} bytes", name, *shape, *dtype, bytes.size()));
  }
  return {name, *dtype, *shape, bytes};
}

}  // namespace

std::string stored_name_of(DType dtype) {
  const auto* found = std::ranges::find(floating_dtypes, dtype, &std::pair<DType, std::string_view>::first);
  expect(found != floating_dtypes.end(), "only floating-point tensors are stored");
  return std::string(found->second);
}

std::optional<DType> floating_dtype(std::string_view stored_name) {
  for (const auto& [dtype, name] : floating_dtypes) {
    if (name == stored_name) return dtype;
  }
  return std::nullopt;
}

std::optional<std::int64_t> count_elements(std::span<const std::int64_t> shape) {
  if (shape.size() > dimensions_limit) return std::nullopt;
  std::int64_t elements = 1;
  for (const std::int64_t size : shape) {
    if (size < 0 || (size > 0 && elements > elements_limit / size)) return std::nullopt;
    elements *= size;
  }
  return elements;
}

std::vector<StoredTensor> read_safetensors_header(const fs::path& path) {
  const File file(path, File::Mode::read);
  const std::string text = read_header_text(file);
  const Json header = parse_json(text, fmt::format("{}: its header", path.string()));
  if (!header.is_object()) refuse(path, "its header is not a JSON object");

  const std::int64_t data_start = length_bytes + std::ssize(text);
  std::vector<StoredTensor> tensors;
  for (auto entry = header.begin(); entry != header.end(); ++entry) {
    if (entry.key() == "__metadata__") continue;
    tensors.push_back(parse_entry(path, entry.key(), entry.value()));
    tensors.back().bytes = tensors.back().bytes.shifted(data_start);
  }
  std::ranges::sort(tensors, {}, [](const StoredTensor& one) { return std::pair(one.bytes.begin, one.bytes.end); });
  std::int64_t end = data_start;
  for (const StoredTensor& tensor : tensors) {
    if (tensor.bytes.begin != end) {
      refuse(path, fmt::format("tensor {:.200} does not start where the one before it ends", tensor.name));
    }
    end = tensor.bytes.end;
  }
  if (end != file.size()) refuse(path, fmt::format("it has {} bytes, and its header describes {}", file.size(), end));
  return tensors;
}

std::vector<std::string> read_safetensors_index(const fs::path& path) {
  const Json index = read_json(path, safetensors_header_limit_bytes);
  const Json* weight_map = json_member(index, "weight_map");
  if (weight_map == nullptr || !weight_map->is_object() || weight_map->empty()) {
    throw InputError("{}: it has no weight_map that lists files; copy or download it again", path.string());
  }
  std::vector<std::string> files;
  for (auto entry = weight_map->begin(); entry != weight_map->end(); ++entry) {
    const std::string name = json_text(&entry.value()).value_or("");
    if (!name.ends_with(".safetensors") || name.find_first_of(std::string_view("/\0", 2)) != std::string::npos) {
      throw InputError("{}: {:.200} is not mapped to a .safetensors file in this folder; copy or download it again",
                       path.string(), entry.key());
    }
    files.push_back(name);
  }
  std::ranges::sort(files);
  files.erase(std::ranges::unique(files).begin(), files.end());
  return files;
}

std::string lay_out_safetensors(std::span<StoredTensor> tensors) {
  // Transformers 4 refuses a file whose metadata does not name a framework.
  std::string header = std::string(length_bytes, '\0') + R"({"__metadata__":{"format":"pt"})";
  std::int64_t end = 0;
  for (StoredTensor& tensor : tensors) {
    const auto elements = count_elements(tensor.shape);
    const auto dtype = floating_dtype(tensor.dtype);
    if (!elements) broken_invariant("a tensor to store has a valid shape", std::source_location::current());
    tensor.bytes = {end, end + (dtype ? *elements * size_of(*dtype) : tensor.bytes.size())};
    end = tensor.bytes.end;
    header +=
        fmt::format(R"(,{}:{{"dtype":{},"shape":[{}],"data_offsets":[{},{}]}})", json_string(tensor.name),
                    json_string(tensor.dtype), fmt::join(tensor.shape, ","), tensor.bytes.begin, tensor.bytes.end);
  }
  header += '}';
  header.resize(round_up(std::ssize(header), alignment_bytes), ' ');
  const std::uint64_t length = header.size() - length_bytes;
  std::memcpy(header.data(), &length, sizeof length);
  for (StoredTensor& tensor : tensors) tensor.bytes = tensor.bytes.shifted(std::ssize(header));
  return header;
}

void append_bytes(const File& from, Range bytes, File& into) {
  std::vector<std::byte> block(std::min(bytes.size(), std::int64_t{1} << 20U));
  for (std::int64_t at = bytes.begin; at < bytes.end; at += std::ssize(block)) {
    const std::span<std::byte> part = std::span(block).first(std::min(std::ssize(block), bytes.end - at));
    from.read_at(at, part);
    into.write(part);
  }
}

void read_elements(const File& file, std::int64_t offset, DType stored, Elements into) {
  if (stored == into.dtype) {
    file.read_at(offset, {static_cast<std::byte*>(into.data), static_cast<std::size_t>(into.bytes())});
    return;
  }
  constexpr std::int64_t chunk_elements = std::int64_t{1} << 18U;
  std::vector<std::byte> chunk(std::min(chunk_elements, into.count) * size_of(stored));
  for (std::int64_t done = 0; done < into.count; done += chunk_elements) {
    const Range part{done, std::min(done + chunk_elements, into.count)};
    file.read_at(offset + (done * size_of(stored)), std::span(chunk).first(part.size() * size_of(stored)));
    convert_on_host(chunk.data(), stored, into.slice(part));
  }
}

}  // namespace zt
