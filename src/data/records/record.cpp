#include "data/records/record.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "data/chat/template_input.hpp"
#include "data/holdout.hpp"
#include "data/records/columns.hpp"
#include "data/records/fields.hpp"
#include "data/tokenizer/unicode.hpp"
#include "support/text.hpp"

namespace zt::data {
namespace {

using jinja::Value;

constexpr std::int64_t pytorch_no_label = -100;

enum class Shape : std::uint8_t { conversation, completion, instruction, document, ids, pair };

struct ShapeFields {
  Shape shape;
  std::string_view first;
  std::string_view second;
};

/// Of several that fit, the first counts, unless data.columns names a field of another.
constexpr auto shapes = std::to_array<ShapeFields>({
    {Shape::conversation, "messages", "messages"},
    {Shape::conversation, "conversations", "conversations"},
    {Shape::completion, "prompt", "completion"},
    {Shape::instruction, "instruction", "output"},
    {Shape::document, "text", "text"},
    {Shape::conversation, "conversation", "conversation"},
    {Shape::ids, "input_ids", "input_ids"},
});

const ShapeFields& shape_of(const FieldReader& fields, const Value& object, std::string_view where) {
  static constexpr ShapeFields pair{Shape::pair, "rejected", "chosen"};
  if (fields.data().pairs) {
    if (fields.has(pair.first) && fields.has(pair.second)) return pair;
    throw ShapeError(where, object);
  }
  const auto is_named = [&](std::string_view ours) {
    const auto found = fields.data().columns.find(std::string(ours));
    return found != fields.data().columns.end() && found->second == fields.name_of(ours);
  };
  for (const bool named_only : {true, false}) {
    for (const ShapeFields& shape : shapes) {
      if (!fields.has(shape.first) || !fields.has(shape.second)) continue;
      // A table's cell is empty where its row has no list.
      const bool is_list = shape.shape == Shape::conversation || shape.shape == Shape::ids;
      if (const Value& first = fields.peek(shape.first); is_list && first.text && first.text->bytes.empty()) continue;
      if (!named_only || is_named(shape.first) || is_named(shape.second)) return shape;
    }
  }
  throw ShapeError(where, object);
}

FileKind kind_of(Shape shape) {
  if (shape == Shape::ids) return FileKind::ready_ids;
  return shape == Shape::document ? FileKind::documents : FileKind::examples;
}

/// What a conversation may have beside its turns. ShareGPT's tools, and OpenAI's older "functions", come bare.
Conversation with_setting(FieldReader& fields, std::vector<Turn> turns, bool has_bare_tools = false) {
  Conversation conversation{std::move(turns)};
  const bool has_system = conversation.turns.front().role == "system";
  if (!has_system ||
      (fields.peek("system").text && fields.peek("system").text->bytes == conversation.turns.front().text())) {
    const std::string system = fields.take_text_if_any("system");
    if (!has_system && !system.empty())
      conversation.turns.insert(conversation.turns.begin(), turn_of("system", system));
  }
  for (const std::string_view name : {"tools", "functions"}) {
    for (const Value& item : fields.take_list(name)) {
      const Value tool = unpacked(item);
      if (!tool.fields) throw InputError("each of {} must be an object; mend or remove the line", excerpt(name));
      conversation.tools.push_back(has_bare_tools || name == "functions" ? wrapped_tool(tool) : tool);
    }
  }
  if (const Value more = unpacked(fields.peek("chat_template_kwargs")); more.fields) {
    fields.take("chat_template_kwargs");
    conversation.variables = *more.fields;
  }
  if (const Value documents = unpacked(fields.peek("documents")); documents.items && is_true(documents)) {
    fields.take("documents");
    put(conversation.variables, "documents", documents);
  }
  return conversation;
}

bool has_turns(const FieldReader& fields, std::string_view name) {
  const Value& given = fields.peek(name);
  const Value value = unpacked(given);
  return value.items && (given.items || (is_true(value) && value.items->front()["role"].text));
}

Record read_completion(FieldReader& fields) {
  // A text may well be JSON that looks like turns, so two must.
  if (!has_turns(fields, "prompt") || (fields.peek("prompt").text && !has_turns(fields, "completion"))) {
    std::string prompt = fields.take_text("prompt");
    return Completion{std::move(prompt), fields.take_text("completion")};
  }
  std::vector<Turn> turns;
  append_turns(fields, "prompt", turns);
  for (Turn& turn : turns) turn.trained = false;
  if (has_turns(fields, "completion")) {
    append_turns(fields, "completion", turns);
  } else {
    turns.push_back(turn_of("assistant", fields.take_text("completion")));
  }
  return with_setting(fields, std::move(turns));
}

Instruction read_instruction(FieldReader& fields, std::string_view output = "output") {
  Instruction record{.instruction = fields.take_text("instruction"), .input = fields.take_text_if_any("input")};
  std::vector<Turn> turns;
  for (const Value& round : fields.take_list("history")) {
    if (!round.items || round.items->size() != 2 || !round.items->front().text || !round.items->back().text) {
      throw InputError("\"history\" must hold [question, answer] pairs; mend the line");
    }
    turns.push_back({"user", round.items->front()});
    turns.push_back({"assistant", round.items->back()});
  }
  turns.push_back(turn_of("user", record.instruction + (record.input.empty() ? "" : "\n\n" + record.input)));
  Turn& answer = turns.emplace_back(turn_of("assistant", fields.take_text(output)));
  if (fields.data().columns.contains("reasoning")) answer.reasoning = fields.take_text_if_any("reasoning");
  if (!answer.reasoning.empty()) answer.reasoning_key = reasoning_keys.front();
  record.conversation = with_setting(fields, std::move(turns));
  return record;
}

/// As in Transformers, a label stands at the place of its own token.
ReadyIds read_ids(FieldReader& fields) {
  const std::vector<Value> ids = fields.take_list("input_ids");
  const auto take_beside = [&](std::string_view name) {
    std::vector<Value> values = fields.take_list(name);
    if (!values.empty() && values.size() != ids.size()) {
      throw InputError("it has {} input_ids and {} of {}; give one for each", ids.size(), values.size(), excerpt(name));
    }
    return values;
  };
  const std::vector<Value> labels = take_beside("labels");
  const std::vector<Value> attended = take_beside("attention_mask");
  const std::array masks{take_beside("completion_mask"), take_beside("assistant_masks"), take_beside("loss_mask")};
  ReadyIds record;
  for (std::size_t i = 0; i < ids.size(); ++i) {
    if (!attended.empty() && !is_true(attended[i])) continue;
    if (!ids[i].is(Value::Kind::integer) || ids[i].number < 0 || std::cmp_greater_equal(ids[i].number, begins_flag)) {
      throw InputError("input_ids[{}] is {}, which is no token's id; mend or remove the line", i,
                       excerpt(to_text(ids[i]).bytes));
    }
    bool trained = labels.empty() || labels[i].real != pytorch_no_label;
    if (trained && !labels.empty() && !are_equal(labels[i], ids[i])) {
      throw InputError(
          "labels[{0}] is {1}, and input_ids[{0}] is {2}; as in Transformers, a label is its own token or "
          "-100, so do not shift them",
          i, excerpt(to_text(labels[i]).bytes), ids[i].number);
    }
    for (const std::vector<Value>& mask : masks) trained &= mask.empty() || is_true(mask[i]);
    record.tokens.push_back(static_cast<FlaggedToken>(ids[i].number) | (trained ? trained_flag : 0));
  }
  return record;
}

/// Whether an example means a bad answer, or is about what a text model cannot see.
bool must_be_left_out(FieldReader& fields, const ShapeFields& shape) {
  const auto leave_out = [&](Finding why, std::string_view what) {
    fields.findings().note(why, what);
    return fields.findings().corrected = true;
  };
  for (const std::string_view name :
       {"images", "image", "image_url", "image_path", "videos", "video", "audios", "audio", "pixel_values"}) {
    if (holds_something(fields.peek(name)) && is_true(fields.peek(name)))
      return leave_out(Finding::needs_media, excerpt(name));
  }
  for (const std::string_view name : {"label", "kto_tag"}) {
    const std::optional<bool> good = as_mark(fields.peek(name));
    if (good) fields.take(name);
    if (good == false) return leave_out(Finding::bad_answer, excerpt(name));
  }
  const auto last_words = [](const Value& given) {
    const Value value = unpacked(given);
    const Value last = value.items && is_true(value) ? value.items->back() : value;
    return last.fields ? last[last["value"].text ? "value" : "content"] : last;
  };
  const Value answer = last_words(fields.peek(shape.second));
  const bool is_rejected = answer.text && are_equal(answer, last_words(fields.peek("rejected"))) &&
                           !are_equal(answer, last_words(fields.peek("chosen")));
  return is_rejected && leave_out(Finding::bad_answer, "\"rejected\"");
}

bool has_empty_answer(const Record& record) {
  if (const auto* completion = std::get_if<Completion>(&record)) return completion->answer.empty();
  const auto* instruction = std::get_if<Instruction>(&record);
  const auto* conversation = instruction != nullptr ? &instruction->conversation : std::get_if<Conversation>(&record);
  return conversation != nullptr && std::ranges::any_of(conversation->turns, [](const Turn& turn) {
           return turn.is_answer() && turn.trained && turn.text().empty() && turn.calls.empty();
         });
}

Record read_shape(FieldReader& fields, const ShapeFields& shape) {
  if (shape.shape == Shape::document) return Document{fields.take_text("text")};
  if (shape.shape == Shape::completion) return read_completion(fields);
  if (shape.shape == Shape::instruction) return read_instruction(fields);
  if (shape.shape == Shape::ids) return read_ids(fields);
  std::vector<Turn> turns;
  append_turns(fields, shape.first, turns);
  return with_setting(fields, std::move(turns), shape.first == "conversations");
}

/// One side of a pair. It is an answer to a prompt of any shape, or a whole conversation, or a whole text.
Record read_side(FieldReader& fields, std::string_view side) {
  const auto context = fields.first_of({"prompt", "instruction", "conversations", "messages"});
  std::vector<Turn> answer;
  if (has_turns(fields, side) || fields.peek(side).fields) {
    append_turns(fields, side, answer);
  } else if (context == "instruction") {
    Instruction record = read_instruction(fields, side);
    for (Turn& turn : record.conversation.turns) turn.trained = &turn == &record.conversation.turns.back();
    return record;
  } else if (!context || !has_turns(fields, *context)) {
    return Completion{context ? fields.take_text(*context) : "", fields.take_text(side)};
  } else {
    answer.push_back(turn_of("assistant", fields.take_text(side)));
  }
  std::vector<Turn> turns;
  if (!context || !answer.front().is_answer()) {
    for (const std::string_view repeated : {"prompt", "instruction", "messages"}) fields.take(repeated);
  } else if (has_turns(fields, *context)) {
    append_turns(fields, *context, turns);
  } else {
    turns.push_back(turn_of("user", fields.take_text(*context)));
  }
  for (Turn& turn : turns) turn.trained = false;
  turns.insert(turns.end(), answer.begin(), answer.end());
  return with_setting(fields, std::move(turns), context == "conversations");
}

/// The turns that both sides begin with are the prompt.
void find_shared_prompt(std::vector<Turn>& chosen, std::vector<Turn>& rejected) {
  for (std::size_t i = 0; i + 1 < std::min(chosen.size(), rejected.size()); ++i) {
    if (content_of(chosen[i]) != content_of(rejected[i])) break;
    chosen[i].trained = rejected[i].trained = false;
  }
}

/// Likewise the words of two texts.
void find_shared_prompt(Completion& chosen, Completion& rejected) {
  const auto shared =
      static_cast<std::size_t>(std::ranges::mismatch(chosen.answer, rejected.answer).in1 - chosen.answer.begin());
  const std::size_t cut = std::string_view(chosen.answer).substr(0, shared).find_last_of(" \n");
  if (cut == std::string::npos) throw InputError(R"(it has no prompt; add "prompt", or remove the line)");
  for (Completion* side : {&chosen, &rejected}) *side = {side->answer.substr(0, cut), side->answer.substr(cut)};
}

std::array<Record, 2> read_sides(FieldReader& fields) {
  std::array sides{read_side(fields, "chosen"), read_side(fields, "rejected")};
  if (sides[0].index() != sides[1].index())
    throw InputError("one of its answers is text, and the other is turns; give both in one form");
  if (auto* chosen = std::get_if<Conversation>(&sides[0]))
    find_shared_prompt(chosen->turns, std::get<Conversation>(sides[1]).turns);
  if (!std::holds_alternative<Completion>(sides[0]) || fields.has("prompt")) return sides;
  for (const jinja::Field& field : fields.rest()) {
    if (!field.value.text) continue;
    throw InputError(
        "it has no \"prompt\"; name the field that is one, as with data.columns = {{ instruction = {0} }}, or if both "
        "answers begin with their prompt, set data.ignore_fields = [{0}]",
        excerpt(field.name()));
  }
  find_shared_prompt(std::get<Completion>(sides[0]), std::get<Completion>(sides[1]));
  return sides;
}

/// Calls read(), unless the record is to be left out, and notes what it has not taken.
template <class Result>
Result read_fields(FieldReader& fields, const ShapeFields& shape, std::string_view where, Result left_out,
                   const auto& read) {
  try {
    if (shape.shape != Shape::document && must_be_left_out(fields, shape)) return left_out;
    Result result = read();
    for (const jinja::Field& field : fields.rest())
      fields.findings().note(Finding::unused_field, excerpt(field.name()));
    return result;
  } catch (const InputError& error) {
    throw InputError("{}: {}", where, error.what());
  }
}

}  // namespace

ShapeError::ShapeError(std::string_view place, Value unknown)
    : InputError("{}", explain_shape(place, unknown, {}, true)), where(place), object(std::move(unknown)) {}

Value parse_object(std::string_view json, std::string_view where) {
  Value object;
  try {
    object = jinja::from_json(json, where);
  } catch (const InputError& error) {
    // The parser counts lines from the record's first, and its advice is for whole files.
    const std::string_view text = error.what();
    throw InputError("{}; each record must be one JSON object in UTF-8, so mend or remove this one",
                     replace_all(replace_all(text.substr(0, text.rfind("; ")), " at line 1, column ", " at column "),
                                 " at line ", " at the record's line "));
  }
  if (!object.fields)
    throw InputError("{}: it is a JSON {}, not an object; {}", where, json_type_of(object), known_shapes);
  return object;
}

FileKind kind_of_record(const Value& object, const DataConfig& data, std::string_view where) {
  Findings ignored;
  return kind_of(shape_of(FieldReader(object, data, ignored), object, where).shape);
}

Record read_record(const Value& object, const DataConfig& data, FileKind kind, std::string_view where,
                   Findings& findings) {
  FieldReader fields(object, data, findings);
  const ShapeFields& shape = shape_of(fields, object, where);
  if (kind_of(shape.shape) != kind) {
    throw InputError(
        "{}: the file mixes {} with prompts and answers; put each kind in a file of its own", where,
        kind == FileKind::documents || shape.shape == Shape::document ? "\"text\" documents" : "\"input_ids\"");
  }
  Record record = read_fields<Record>(fields, shape, where, LeftOut{}, [&] { return read_shape(fields, shape); });
  if (has_empty_answer(record)) findings.note(Finding::empty_answer);
  return record;
}

std::array<Record, 2> read_pair(const Value& object, const DataConfig& data, std::string_view where,
                                Findings& findings) {
  FieldReader fields(object, data, findings);
  return read_fields<std::array<Record, 2>>(fields, shape_of(fields, object, where), where, {LeftOut{}, LeftOut{}},
                                            [&] { return read_sides(fields); });
}

}  // namespace zt::data
