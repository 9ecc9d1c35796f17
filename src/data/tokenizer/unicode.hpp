#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace zt::data {

constexpr bool is_continuation_byte(char byte) { return (static_cast<unsigned char>(byte) & 0xc0U) == 0x80U; }

struct Character {
  char32_t code = 0;
  std::size_t size = 0;  ///< In bytes.
};

/// The first character of valid UTF-8 that is not empty.
Character first_character(std::string_view text);
/// The last one.
Character last_character(std::string_view text);

void append_utf8(char32_t code, std::string& into);

/// The length of the longest start of `text` that is valid UTF-8.
std::size_t valid_utf8_length(std::string_view text);

/// Replaces each broken sequence with U+FFFD.
std::string mend_utf8(std::string_view text);

/// Unicode's White_Space property.
bool is_white_space(char32_t code);

enum class CharacterClass : std::uint8_t { letter, number, space, other };

/// Marks count as letters.
CharacterClass class_of(char32_t code);

enum class NormalForm : std::uint8_t { nfc, nfd, nfkc, nfkd };

std::string to_normal_form(std::string_view text, NormalForm form);

/// The start of some input, quoted and on one line, for a message.
std::string excerpt(std::string_view text);

}  // namespace zt::data
