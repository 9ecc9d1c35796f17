#pragma once

// The shapes that a record may have, whatever kind of file it came from.

#include <array>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "config/config.hpp"
#include "data/chat/conversation.hpp"
#include "data/files/inputs.hpp"
#include "data/findings.hpp"

namespace zt::data {

struct Document {
  std::string text;
};

/// A prompt and its completion, which are joined as they are.
struct Completion {
  std::string prompt;
  std::string answer;
};

/// Alpaca's fields. They are a conversation, but also have a prompt of their own for models without a chat format.
struct Instruction {
  Conversation conversation;  ///< It ends with the instruction and its input as one turn, and the answer.
  std::string instruction;
  std::string input;
};

struct ReadyIds {
  std::vector<FlaggedToken> tokens;
};

/// It must not be trained on; the findings say why.
struct LeftOut {};

using Record = std::variant<Document, Completion, Conversation, Instruction, ReadyIds, LeftOut>;

/// A record's JSON. Anything but an object is an InputError that starts with `where`.
jinja::Value parse_object(std::string_view json, std::string_view where);

/// A record that has none of the shapes.
class ShapeError : public InputError {
 public:
  ShapeError(std::string_view place, jinja::Value unknown);

  std::string where;
  jinja::Value object;
};

/// Which kind of file has such records. It throws a ShapeError.
FileKind kind_of_record(const jinja::Value& object, const DataConfig& data, std::string_view where);

/// A record that is broken, or not of the file's kind, is an InputError that starts with `where`.
Record read_record(const jinja::Value& object, const DataConfig& data, FileKind kind, std::string_view where,
                   Findings& findings);

/// Under [dpo]: the example with the chosen answer, and the one with the rejected answer.
std::array<Record, 2> read_pair(const jinja::Value& object, const DataConfig& data, std::string_view where,
                                Findings& findings);

}  // namespace zt::data
