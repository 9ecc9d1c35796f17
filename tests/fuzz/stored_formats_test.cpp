// Seeded mutations of safetensors files, their index, and manifests. Each must load, or be a clear InputError.

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "checkpoint/manifest.hpp"
#include "checkpoint/safetensors.hpp"
#include "tests/fuzz/mutation.hpp"
#include "tests/support/scratch.hpp"

using namespace zt;
using namespace zt::test;
using Catch::Matchers::ContainsSubstring;

namespace {

std::string with_length(const std::string& header) {
  const std::uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header;
}

/// With a checksum that matches, so that the checks behind it are reached.
std::string signed_again(const std::string& rest) {
  return fmt::format("{{\"checksum\": \"{}\",\n{}", checksum_of(std::as_bytes(std::span(rest))), rest);
}

std::string sample_manifest() {
  Manifest manifest{.state = {3, 2, 1024, 1, 48},
                    .shards = {{200, {"a"}, shard_file_name(0)}, {100, {"b"}, shard_file_name(0, true)}}};
  manifest.run.lora = LoraConfig{};
  const std::vector<StoredPiece> halves{{{0, 4}, DType::f32, 0, 128}, {{4, 6}, DType::f32, 1, 92}};
  manifest.tensors = {{"a", {2, 3}, true, {{"weights", halves}, {"first_moment", halves}}}, {"b", {5}}};
  manifest.tensors[1].pieces["weights"] = {{{0, 5}, DType::bf16, 0, 190}};
  return format_manifest(manifest);
}

}  // namespace

TEST_CASE("a mutated safetensors file is refused, or all of its tensors can be read") {
  Scratch scratch;
  std::vector<StoredTensor> tensors{
      {"a", "F32", {2, 3}}, {"b", "BF16", {5}}, {"empty", "F16", {0, 4}}, {"c", "F64", {}}};
  const std::string header = lay_out_safetensors(tensors).substr(8);
  const std::string data(42, 'd');
  survives_mutation(scratch.path().string(), [&](std::uint64_t seed) {
    const fs::path path =
        scratch.write(std::to_string(seed), seed % 5 == 0 ? mutated(with_length(header) + data, seed)
                                                          : with_length(mutated(header, seed)) + data);
    for (const StoredTensor& tensor : read_safetensors_header(path)) {
      const auto dtype = floating_dtype(tensor.dtype);
      if (!dtype) continue;
      std::vector<float> values(count_elements(tensor.shape).value());
      REQUIRE_NOTHROW(read_elements(File(path, File::Mode::read), tensor.bytes.begin, *dtype,
                                    {values.data(), DType::f32, std::ssize(values)}));
    }
  });
}

TEST_CASE("a mutated index is refused, or names only files in its own folder") {
  Scratch scratch;
  const std::string index =
      R"({"metadata": {"total_size": 42}, "weight_map": {"a": "1.safetensors", "b": "2.safetensors"}})";
  survives_mutation(scratch.path().string(), [&](std::uint64_t seed) {
    for (const fs::path name : read_safetensors_index(scratch.write(std::to_string(seed), mutated(index, seed)))) {
      REQUIRE(name == name.filename());
    }
  });
}

TEST_CASE("a mutated manifest is refused, or its pieces tile their tensors within their shards") {
  const std::string text = sample_manifest();
  const std::string rest = text.substr(text.find('\n') + 1);
  REQUIRE(signed_again(rest) == text);
  survives_mutation("manifest.json", [&](std::uint64_t seed) {
    const Manifest manifest = parse_manifest(signed_again(mutated(rest, seed)), "manifest.json");
    for (const SavedTensor& tensor : manifest.tensors) {
      std::int64_t covered = 0;
      for (const StoredPiece& piece : tensor.of(weights_kind)) {
        REQUIRE(piece.offset + (piece.elements.size() * size_of(piece.dtype)) <= manifest.shards.at(piece.shard).bytes);
        covered += piece.elements.size();
      }
      REQUIRE(covered == count_elements(tensor.shape).value());
    }
  });
}

TEST_CASE("a flipped bit anywhere in a manifest is noticed") {
  const std::string text = sample_manifest();
  for (std::size_t at = 0; at < text.size(); ++at) {
    std::string damaged = text;
    damaged[at] = static_cast<char>(static_cast<unsigned char>(damaged[at]) ^ (1U << (at % 8)));
    REQUIRE_THROWS_AS(parse_manifest(damaged, "manifest.json"), InputError);
  }
}

TEST_CASE("the limits on size, nesting and shape are enforced") {
  Scratch scratch;
  const auto read = [&](const std::string& content) { return read_safetensors_header(scratch.write("file", content)); };
  const auto with_shape = [](std::string_view shape) {
    return with_length(fmt::format(R"({{"a": {{"dtype": "F32", "shape": {}, "data_offsets": [0, 4]}}}})", shape)) +
           "1234";
  };
  CHECK(read(with_shape("[1, 1, 1, 1, 1, 1, 1, 1]")).size() == 1);
  CHECK_THROWS_WITH(read(with_shape("[1, 1, 1, 1, 1, 1, 1, 1, 1]")), ContainsSubstring("limit of 8 dimensions"));
  CHECK_THROWS_WITH(read(with_shape("[4294967296, 4294967296]")), ContainsSubstring("limit"));
  CHECK_THROWS_WITH(read(std::string(16, '\xff')), ContainsSubstring("limit of 100000000"));
  CHECK_THROWS_WITH(read(with_length(std::string(100000, '['))), ContainsSubstring("limit of 64"));
  CHECK_THROWS_WITH(parse_manifest(std::string(100000, '['), "manifest.json"), ContainsSubstring("limit of 64"));
  fs::resize_file(scratch / "file", safetensors_header_limit_bytes + 1);
  CHECK_THROWS_WITH(read_safetensors_index(scratch / "file"), ContainsSubstring("limit"));
}
