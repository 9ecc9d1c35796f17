// Seeded mutations of token shards, tokenizer files and chat templates. Each must work, or be a clear InputError.

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "data/files/shard.hpp"
#include "data/jinja/template.hpp"
#include "data/tokenizer/encoder.hpp"
#include "tests/fuzz/mutation.hpp"
#include "tests/support/scratch.hpp"

using namespace zt;
using namespace zt::data;
using namespace zt::test;
using Catch::Matchers::ContainsSubstring;

namespace {

template <class T>
std::string stored(std::initializer_list<T> values) {
  return {reinterpret_cast<const char*>(values.begin()), values.size() * sizeof(T)};
}

/// Overwrites some of the first `header_bytes` with an awkward number, or changes the length.
std::string mutated_binary(std::string bytes, std::size_t header_bytes, std::uint64_t seed) {
  constexpr std::array<std::int64_t, 10> numbers{0, 1, -1, 4, 5, 8, INT32_MAX, INT64_MAX, INT64_MIN, INT64_MAX / 12};
  if (seed % 8 == 0) {
    bytes.resize(mix(seed, 0) % (bytes.size() + 20));
    return bytes;
  }
  const std::size_t width = std::size_t{1} << (mix(seed, 1) % 4);
  return bytes.replace(mix(seed, 2) % (header_bytes - width + 1), width,
                       stored({numbers.at(mix(seed, 3) % numbers.size())}), 0, width);
}

void read_all_ids(const fs::path& shard) {
  const ShardLayout layout = read_shard_layout(shard, TokenDType::uint16);
  const File file(shard, File::Mode::read);
  REQUIRE(layout.offset_bytes + (layout.tokens * bytes_of(layout.width)) == file.size());
  std::vector<std::byte> bytes(layout.tokens * bytes_of(layout.width));
  std::vector<std::int32_t> ids(layout.tokens);
  file.read_at(layout.offset_bytes, bytes);
  if (const std::int64_t bad = widen_ids(bytes, layout.width, 10, ids); bad >= 0) {
    REQUIRE(static_cast<std::uint64_t>(id_at(bytes, layout.width, bad)) >= 10);
  }
}

constexpr std::string_view byte_level_file = R"json({
"added_tokens": [{"id": 7, "content": "<s>", "special": true, "lstrip": true, "rstrip": true},
  {"content": "ba", "single_word": true, "normalized": true}],
"normalizer": {"type": "NFC"},
"pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "Digits", "individual_digits": true},
  {"type": "Split", "pattern": {"Regex": " ?\\p{L}+|\\s+(?!\\S)"}, "behavior": "Isolated", "invert": false},
  {"type": "ByteLevel", "add_prefix_space": true, "use_regex": false}]},
"post_processor": {"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}],
  "special_tokens": {"<s>": {"ids": [7]}}},
"decoder": {"type": "ByteLevel"},
"model": {"type": "BPE", "dropout": null, "ignore_merges": true,
  "vocab": {"a": 0, "b": 1, "\u0120": 2, "ab": 3, "\u0120ab": 4, "1": 5, "aa": 6},
  "merges": [["a", "b"], ["\u0120", "ab"], ["a", "a"]]}})json";

constexpr std::string_view sentence_piece_file = R"json({
"added_tokens": [{"id": 0, "content": "<unk>", "special": true}, {"id": 1, "content": "<s>", "normalized": true}],
"normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "\u2581"},
  {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"}]},
"pre_tokenizer": {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": "first", "split": false},
"decoder": {"type": "Sequence", "decoders": [{"type": "Replace", "pattern": {"String": "\u2581"}, "content": " "},
  {"type": "ByteFallback"}, {"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
"model": {"type": "BPE", "unk_token": "<unk>", "fuse_unk": true, "byte_fallback": true,
  "vocab": {"<unk>": 0, "<s>": 1, "<0x31>": 2, "a": 3, "b": 4, "\u2581": 5, "ab": 6, "\u2581ab": 7},
  "merges": ["a b", "\u2581 ab"]}})json";

constexpr std::string_view settings_file = R"json({"bos_token": "<s>", "eos_token": {"content": "</s>", "lstrip": true},
"added_tokens_decoder": {"12": {"content": "<x>", "special": false}}, "additional_special_tokens": ["<y>"],
"chat_template": [{"name": "default", "template": "t"}]})json";

TokenizerSpec parse(std::string_view file, std::string_view settings = "") {
  return parse_tokenizer({{"tokenizer.json", std::string(file)}, {"tokenizer_config.json", std::string(settings)}});
}

void encode_and_decode(const TokenizerSpec& spec) {
  constexpr std::string_view text = "aaab ab  <s> ba 11 e\u0301\u2581\U0001f600<x>\nx abab</s>";
  const std::array<Stretch, 1> middle{{{4, 15}}};
  std::vector<Token> tokens = spec.prefix;
  const auto found = Encoder(&spec).append_example(text, Place::start, middle, middle, tokens);
  REQUIRE(std::max(found.at(0).begin, found.at(0).end) <= tokens.size());
  REQUIRE(std::ranges::all_of(tokens, [&](Token id) { return id >= 0 && id < std::ssize(spec.spellings); }));
  const std::string decoded = decode_tokens(spec, tokens, false);
  REQUIRE(valid_utf8_length(decoded) == decoded.size());
}

constexpr std::string_view chat_template = R"({#- A comment #}
{%- set ns = namespace( last = none , seen = [ 1 , 2 ] ) %}{% set pair = { 'a' : ( 1 , 'x' ) } %}
{%- for turn in messages [ :: -1 ] if turn.role != 'system' %}
  {%- if turn.role in [ 'user' ] and not turn.content.startswith( '<' ) %}{% set ns.last = loop.index0 % 2 %}
  {%- elif turn.content is string %}{{ turn.content.split( ' ' , 1 ) [ -1 ] | trim ~ '\u00e9\n' }}{% continue %}
  {%- else %}{{ raise_exception( 'no' ) }}{% endif %}
  {%- for key , value in [ pair [ 'a' ] ] %}{{ key + 7 // 2 if key > 0 else value [ 0 : 1 ] }}{% endfor %}
{%- endfor %}{% set text %}{{ messages | selectattr( 'role' , 'eq' , 'user' ) | list | length }}{% endset %}
{{- pair | tojson( indent = 1 ) | length }}{{ pair | dictsort | map( 'first' ) | list }}{{ '{} %s' .format( 2 ** 0.5 > 1 ) % 'a b' .rsplit( ) | last | indent( 2 , true ) }}
{{- range( 1 , 5 , 2 ) | join( text.replace( '1' , '-' ) ) }}{{ pair.get( 'b' , ns.last ) | default( 0 ) }})";

std::string render(std::string_view source) {
  using namespace jinja;
  const auto turn = [](const char* role, const std::string& content) {
    const Value quoted = text_value(Text{content, {{{0, content.size()}}}});
    return dict({{text_value("role"), text_value(role)}, {text_value("content"), quoted}});
  };
  const Value messages = list({turn("user", "Wh\u00ff?"), turn("assistant", "Just so ")});
  const Text text = jinja::render(parse_template(source), {{text_value("messages"), messages}});
  REQUIRE(std::ranges::all_of(text.quotes,
                              [&](Stretch one) { return one.begin <= one.end && one.end <= text.bytes.size(); }));
  return text.bytes;
}

std::string repeated(std::string_view text, int count) {
  std::string all;
  for (int i = 0; i < count; ++i) all += text;
  return all;
}

}  // namespace

TEST_CASE("a mutated Megatron index is refused, or describes exactly its .bin") {
  Scratch scratch;
  const std::string index = std::string(megatron_magic) + stored({megatron_version}) + stored({megatron_uint16}) +
                            stored<std::int64_t>({3, 4}) + stored<std::int32_t>({2, 0, 6}) +
                            stored<std::int64_t>({0, 4, 4, 0, 1, 2, 3});
  const fs::path shard = scratch.write("a.bin", stored<std::uint16_t>({1, 2, 3, 4, 5, 6, 7, 8}));
  survives_mutation(scratch.path().string(), [&](std::uint64_t seed) {
    fs::remove(scratch / "a.idx");
    scratch.write("a.idx", mutated_binary(index, index.size(), seed));
    read_all_ids(shard);
  });
}

TEST_CASE("a mutated llm.c shard is refused, or all of its ids can be read") {
  Scratch scratch;
  const std::string shard =
      stored<std::int32_t>({20240801, 7, 3}) + std::string(1012, '\0') + stored<std::int32_t>({1, 2, -3});
  survives_mutation(scratch.path().string(), [&](std::uint64_t seed) {
    read_all_ids(scratch.write(fmt::format("{}.bin", seed), mutated_binary(shard, 12, seed)));
  });
}

TEST_CASE("a mutated tokenizer is refused, or encodes to its own ids and decodes to UTF-8") {
  for (const std::string_view file : {byte_level_file, sentence_piece_file}) {
    encode_and_decode(parse(file, settings_file));
    survives_mutation("tokenizer", [&](std::uint64_t seed) {
      encode_and_decode(seed % 4 == 0 ? parse(file, mutated(std::string(settings_file), seed))
                                      : parse(mutated(std::string(file), seed), settings_file));
    });
  }
}

TEST_CASE("a mutated chat template is refused, or writes a text") {
  constexpr std::array<std::string_view, 20> words{"0",   "-9", "2147483647", "''", "[]",   "{}",      "none",
                                                   "ns",  "x",  "messages",   "*",  "turn", "loop",    "pair",
                                                   "not", "%",  "'\u00ff'",   "in", "(",    "range(3)"};
  CHECK(render(chat_template) == "so\u00e9\n425['a']True   b1-31");
  survives_mutation("the chat template", [&](std::uint64_t seed) {
    render(mend_utf8(mutated(std::string(chat_template), seed, words, " ", " ")));
  });
}

TEST_CASE("the limits on tokenizer files are enforced") {
  const auto with = [](std::string_view more) {
    return parse(fmt::format(R"({{"model": {{"vocab": {{"a": 0}}, "merges": []}}, {}}})", more));
  };
  const auto normalizers = [&](std::string_view step, int count) {
    return with(fmt::format(R"("normalizer": {{"type": "Sequence", "normalizers": [{}{}]}})",
                            repeated(std::string(step) + ",", count - 1), step));
  };
  constexpr std::string_view prepend = R"({"type": "Prepend", "prepend": "a"})";
  CHECK(normalizers(prepend, 16).normalizers.size() == 16);
  CHECK_THROWS_WITH(normalizers(prepend, 17), ContainsSubstring("16"));
  CHECK_THROWS_WITH(normalizers(R"({"type": "Replace", "pattern": {"String": "a"}, "content": "aaaaaaaaaaaaaaaa"})", 4),
                    ContainsSubstring("limit of 4096 times"));
  CHECK_THROWS_WITH(normalizers(fmt::format(R"({{"type": "Replace", "pattern": {{"Regex": "{}"}}, "content": ""}})",
                                            repeated("a", 16385)),
                                1),
                    ContainsSubstring("limit of 16 KiB"));
  CHECK_THROWS_WITH(parse(R"({"model": {"vocab": {"a": 2097152}, "merges": []}})"), ContainsSubstring("2,097,152"));
  CHECK_THROWS_WITH(with("\"x\": " + repeated("[", 100000)), ContainsSubstring("limit of 64"));
}

TEST_CASE("the limits on chat templates are enforced") {
  CHECK_THROWS_WITH(render(std::string((1U << 20U) + 1, 'a')), ContainsSubstring("1 MiB"));
  CHECK_THROWS_WITH(render("{{ " + repeated("(", 10000)), ContainsSubstring("64 levels"));
  CHECK_THROWS_WITH(render(repeated("{% if 1 %}", 10000)), ContainsSubstring("64 levels"));
  CHECK_THROWS_WITH(render("{{ " + repeated("not ", 10000) + "1 }}"), ContainsSubstring("so long an expression"));
  CHECK_THROWS_WITH(render("{% set x = 1 %}" + repeated("{% set x = [x] %}", 100)), ContainsSubstring("nested"));
  CHECK_THROWS_WITH(render("{% set x = 1 %}" + repeated("{% set x = [x, x] %}", 60)),
                    ContainsSubstring("so large a value"));
  CHECK_THROWS_WITH(render("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}"), ContainsSubstring("so deeply"));
  CHECK_THROWS_WITH(render("{{ 65536 ** 4 }}"), ContainsSubstring("so large a number"));
}
