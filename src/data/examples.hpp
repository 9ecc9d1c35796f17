#pragma once

// From records to tokens. On the way it checks that a server would prompt and stop as training does.

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "data/corpus.hpp"
#include "data/files/chunker.hpp"
#include "data/records/record.hpp"
#include "data/tokenizer/encoder.hpp"

namespace zt::data {

/// Tokenizes chunks for one thread.
class ChunkEncoder {
 public:
  explicit ChunkEncoder(const Tokenization& tokenization);

  TokenizedChunk encode(const Chunk& chunk, const InputFile& file);

 private:
  /// An example's tokens are in `tokens_`. These are its answers', and those that are trained.
  struct Encoded {
    std::vector<Encoder::Overlap> answers;
    std::vector<Encoder::Overlap> trained;
  };

  [[nodiscard]] std::vector<Record> read(const jinja::Value& object, FileKind kind, std::string_view where,
                                         Findings& findings) const;
  void add_record(const Record& record);
  void add_pair(const Record& chosen, const Record& rejected);
  void note_added_tokens();
  void add_text(std::string_view text, bool starts, bool ends);
  void add_completion(const Completion& completion, bool plain);
  void add_conversation(const Conversation& conversation);
  void add_ids(std::span<const FlaggedToken> tokens);
  Encoded encode_example(const ExampleText& example);
  void add_example(const ExampleText& example, const Encoded& encoded, std::optional<Token> last);
  void check_end(std::span<const FlaggedToken> through_answer, bool stops);
  void finish_example(std::size_t first);
  [[nodiscard]] std::string spelling_of(Token token) const;

  const Tokenization* tokenization_;
  const TokenizerSpec* spec_;
  Encoder encoder_;
  std::vector<Token> prefix_;
  std::vector<Token> tokens_;
  TokenizedChunk result_;
};

}  // namespace zt::data
