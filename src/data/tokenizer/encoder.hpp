#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "data/tokenizer/spec.hpp"

namespace zt::data {

/// Where a piece of text lies in its document, which decides whether a space is put before it.
enum class Place : std::uint8_t {
  start,
  inner,      ///< After an added token, or after a split.
  continued,  ///< After a cut that was made only to share out the work.
};

/// `starts_piece` is false for the rest of a piece that was cut.
std::string normalize(std::span<const Normalizer> normalizers, std::string_view text, bool starts_piece,
                      const MatchScratch& scratch);

/// The parts of `stretches`, which are in order, within `window`, counted from its start.
std::vector<Stretch> within(std::span<const Stretch> stretches, Stretch window);

/// Each place in `text` that spells an added token other than white space, and that token.
std::vector<std::pair<Stretch, const AddedToken*>> find_spellings(const TokenizerSpec* spec, std::string_view text);

/// Encodes valid UTF-8 for one thread. It adds no prefix and no EOS.
class Encoder {
 public:
  /// A null `spec` stands for the `bytes` tokenizer, which takes any bytes.
  explicit Encoder(const TokenizerSpec* spec);

  void append(std::string_view text, Place place, std::vector<Token>& into);

  /// The indices of the tokens that overlap a stretch of text.
  struct Overlap : Stretch {
    bool starts_cleanly = true;  ///< Whether the text before the stretch would have the same tokens by itself.
  };

  /// Encodes a text in whose `plain` stretches, which are in order, a special token's spelling stays text. Returns an
  /// Overlap for each of `wanted`.
  std::vector<Overlap> append_example(std::string_view text, Place place, std::span<const Stretch> plain,
                                      std::span<const Stretch> wanted, std::vector<Token>& into);

  /// The special tokens whose spellings have stayed text since the last call.
  std::set<Token> take_spelled() { return std::exchange(spelled_, {}); }

 private:
  /// A point just after an added token, from where encoding can start afresh.
  struct Anchor {
    std::size_t byte;
    std::size_t token;
  };

  void append_original(std::string_view text, Place place, std::span<const Stretch> plain, std::vector<Token>& into);
  void append_between_added(std::string_view text, Place place, std::span<const Stretch> plain,
                            std::vector<Token>& into);
  void pre_tokenize(std::size_t step, std::string_view text, Place place, std::vector<Token>& into);
  void split(std::size_t step, std::string_view text, Place place, std::vector<Token>& into);

  const TokenizerSpec* spec_;
  std::optional<WordEncoder> words_;
  MatchScratch scratch_;
  std::vector<Anchor> anchors_;
  std::set<Token> spelled_;
};

/// Ids to valid UTF-8.
std::string decode_tokens(const TokenizerSpec& spec, std::span<const Token> tokens, bool skip_special);

/// The bytes that one token stands for in the middle of a text.
std::string bytes_of_token(const TokenizerSpec& spec, Token token);

}  // namespace zt::data
