#include "data/tokenizer/unicode.hpp"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "support/error.hpp"

namespace zt::data {
namespace {

constexpr bool is_ascii(char byte) { return static_cast<unsigned char>(byte) < 0x80U; }

struct Sequence {
  std::size_t size;
  bool valid;
};

/// Measures the sequence at the start of `text`; a broken one ends before its first wrong byte.
Sequence measure_sequence(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return {1, true};
  if (lead < 0xc2 || lead > 0xf4) return {1, false};
  const std::size_t size = 2 + (lead >= 0xe0 ? 1 : 0) + (lead >= 0xf0 ? 1 : 0);
  // The second byte's range rules out overlong forms, surrogates and codes past U+10FFFF.
  unsigned lowest = 0x80;
  unsigned highest = 0xbf;
  if (lead == 0xe0) lowest = 0xa0;
  if (lead == 0xf0) lowest = 0x90;
  if (lead == 0xed) highest = 0x9f;
  if (lead == 0xf4) highest = 0x8f;
  for (std::size_t i = 1; i < size; ++i) {
    if (i == text.size()) return {i, false};
    const auto byte = static_cast<unsigned char>(text[i]);
    if (byte < lowest || byte > highest) return {i, false};
    lowest = 0x80;
    highest = 0xbf;
  }
  return {size, true};
}

/// The tokenizers library normalizes by Unicode 9, so it leaves alone the marks and composites that came later, and
/// moves nothing past them. These ranges hold all of those up to Unicode 17, and nothing that Unicode 9 would touch.
bool is_too_new_to_normalize(char32_t code) {
  using Codes = std::pair<char32_t, char32_t>;
  static constexpr std::array<Codes, 27> ranges{
      {{0x7fd, 0x7fd},     {0x897, 0x8d3},     {0x9fe, 0x9fe},     {0xc3c, 0xc3c},     {0xd3b, 0xd3c},
       {0xeba, 0xeba},     {0x1715, 0x1715},   {0x1abf, 0x1aeb},   {0x1df6, 0x1dfa},   {0x32ff, 0x32ff},
       {0xa7f1, 0xa7f4},   {0xa82c, 0xa82c},   {0xab69, 0xab69},   {0x105c9, 0x107ba}, {0x10d24, 0x10f85},
       {0x11070, 0x11070}, {0x1133b, 0x1133b}, {0x11382, 0x113d0}, {0x1145e, 0x1145e}, {0x11839, 0x11a99},
       {0x11d42, 0x11f42}, {0x1611e, 0x1612f}, {0x16d63, 0x16ff1}, {0x1ccd6, 0x1ccf9}, {0x1e030, 0x1e6f5},
       {0x1f16c, 0x1f16c}, {0x1fbf0, 0x1fbf9}}};
  const auto* found = std::ranges::lower_bound(ranges, code, {}, &Codes::second);
  return found != ranges.end() && found->first <= code;
}

void append_current_form(std::string_view text, NormalForm form, std::string& into) {
  if (text.empty()) return;
  unsigned bits = UTF8PROC_STABLE;
  bits |= form == NormalForm::nfc || form == NormalForm::nfkc ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE;
  if (form == NormalForm::nfkc || form == NormalForm::nfkd) bits |= UTF8PROC_COMPAT;
  const auto options = static_cast<utf8proc_option_t>(bits);
  std::vector<utf8proc_int32_t> codes(text.size());
  const auto decompose = [&] {
    return utf8proc_decompose(reinterpret_cast<const utf8proc_uint8_t*>(text.data()), std::ssize(text), codes.data(),
                              std::ssize(codes), options);
  };
  utf8proc_ssize_t count = decompose();
  if (count > std::ssize(codes)) {
    codes.resize(count);
    count = decompose();
  }
  if (count >= 0) count = utf8proc_normalize_utf32(codes.data(), count, options);
  expect(count >= 0, "text is checked to be UTF-8 before it is normalized");
  for (utf8proc_ssize_t i = 0; i < count; ++i) append_utf8(codes[i], into);
}

void append_normal_form(std::string_view text, NormalForm form, std::string& into) {
  std::size_t done = 0;
  for (std::size_t at = 0; at < text.size();) {
    const Character next = first_character(text.substr(at));
    if (is_too_new_to_normalize(next.code)) {
      append_current_form(text.substr(done, at - done), form, into);
      into += text.substr(at, next.size);
      done = at + next.size;
    }
    at += next.size;
  }
  append_current_form(text.substr(done), form, into);
}

}  // namespace

Character first_character(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return {lead, 1};
  const std::size_t size = std::min<std::size_t>(text.size(), 2 + (lead >= 0xe0 ? 1 : 0) + (lead >= 0xf0 ? 1 : 0));
  char32_t code = lead & (0x7fU >> size);
  for (std::size_t i = 1; i < size; ++i) code = (code << 6U) | (static_cast<unsigned char>(text[i]) & 0x3fU);
  return {code, size};
}

Character last_character(std::string_view text) {
  std::size_t start = text.size() - 1;
  while (start > 0 && is_continuation_byte(text[start])) --start;
  return first_character(text.substr(start));
}

void append_utf8(char32_t code, std::string& into) {
  std::array<char, 4> bytes{};
  into.append(bytes.data(), utf8proc_encode_char(static_cast<utf8proc_int32_t>(code),
                                                 reinterpret_cast<utf8proc_uint8_t*>(bytes.data())));
}

std::size_t valid_utf8_length(std::string_view text) {
  std::size_t at = 0;
  while (at < text.size()) {
    const Sequence next = is_ascii(text[at]) ? Sequence{1, true} : measure_sequence(text.substr(at));
    if (!next.valid) break;
    at += next.size;
  }
  return at;
}

std::string mend_utf8(std::string_view text) {
  std::string mended;
  while (!text.empty()) {
    const Sequence next = measure_sequence(text);
    mended += next.valid ? text.substr(0, next.size) : "\xef\xbf\xbd";
    text.remove_prefix(next.size);
  }
  return mended;
}

bool is_white_space(char32_t code) {
  return code == ' ' || (code >= '\t' && code <= '\r') || code == 0x85 || code == 0xa0 || code == 0x1680 ||
         (code >= 0x2000 && code <= 0x200a) || code == 0x2028 || code == 0x2029 || code == 0x202f || code == 0x205f ||
         code == 0x3000;
}

CharacterClass class_of(char32_t code) {
  if (is_white_space(code)) return CharacterClass::space;
  const char major = utf8proc_category_string(static_cast<utf8proc_int32_t>(code))[0];
  if (major == 'L' || major == 'M') return CharacterClass::letter;
  return major == 'N' ? CharacterClass::number : CharacterClass::other;
}

std::string to_normal_form(std::string_view text, NormalForm form) {
  std::string normal;
  normal.reserve(text.size());
  // ASCII is normal in every form, and joins only with what follows it.
  while (!text.empty()) {
    const auto other = static_cast<std::size_t>(std::ranges::find_if_not(text, is_ascii) - text.begin());
    if (other == text.size()) break;
    const std::size_t begin = other == 0 ? 0 : other - 1;
    const auto end = static_cast<std::size_t>(std::find_if(text.begin() + other, text.end(), is_ascii) - text.begin());
    normal += text.substr(0, begin);
    append_normal_form(text.substr(begin, end - begin), form, normal);
    text.remove_prefix(end);
  }
  return normal.append(text);
}

std::string excerpt(std::string_view text) {
  constexpr std::size_t longest = 60;
  return fmt::format("{:?}{}", mend_utf8(text.substr(0, longest)), text.size() > longest ? "..." : "");
}

}  // namespace zt::data
