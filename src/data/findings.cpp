#include "data/findings.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "support/json.hpp"
#include "support/wording.hpp"

namespace zt::data {
namespace {

constexpr std::size_t most_tallies = 256;
constexpr std::size_t most_subjects_named = 12;
constexpr std::size_t longest_subject_bytes = 80;

/// `{0}` stands for the subjects and their counts.
std::string_view wording_of(Finding finding) {
  switch (finding) {
    case Finding::used_column:
      break;
    case Finding::unused_field:
      return "these fields are not used: {0}; data.columns reads a field, and data.ignore_fields ends this notice";
    case Finding::bad_answer:
      return "records are left out because they mark their answer as a bad one with {0}; if the field means something "
             "else, list it in data.ignore_fields";
    case Finding::needs_media:
      return "records are left out because they need more than text, in {0}; to train on their text alone, list the "
             "field in data.ignore_fields";
    case Finding::renamed_reasoning:
      return "the chat template knows reasoning by another name, so it is given {0}";
    case Finding::dropped_text:
      return "the chat format does not write {0}; to train on that, set data.chat_template to a template that does";
    case Finding::dropped_from_answer:
      return "the chat template drops {0}; data.split_turns = true trains each answer whole, after the prompt that a "
             "server gives it";
    case Finding::wrote_null:
      return "the chat template writes a null \"content\" as {0}, and that is trained; give \"\" in its place";
    case Finding::spelled_token:
      return "messages spell special tokens, which are trained as plain text and served as tokens: {0}; "
             "data.special_tokens = \"tokens\" makes them tokens";
    case Finding::prompt_differs:
      return "an answer is trained after other tokens than the prompt that a server gives it {0}; data.split_turns = "
             "true trains each answer after exactly that prompt";
    case Finding::end_differs:
      return "the chat template ends earlier answers with a token that no server stops on, {0}; data.split_turns = "
             "true "
             "trains each answer as a last one";
    case Finding::split_at_prefix:
      return "each answer becomes an example of its own {0}, because the tokenizer joins it to the end of "
             "data.chat.assistant.prefix; a prefix that ends in a line break keeps conversations whole";
    case Finding::no_end_token:
      return "no special token ends the answer {0}, so a server will not know where to stop; end it with one, as in "
             "data.chat.assistant.suffix or data.chat_template";
    case Finding::end_not_generated:
      return "the chat template's {{% generation %}} leaves out the token that ends the answer {0}, so the model does "
             "not learn to stop; set data.chat_template to a copy that has the token inside";
    case Finding::doubled_bos:
      return "a prompt spells the BOS token that it is given anyway, so a server sees it twice: {0}; take it out of "
             "the data";
    case Finding::doubled_end:
      return "an answer spells the end token that it is given anyway, so it is there twice: {0}; take it out of the "
             "data";
    case Finding::broken_instruction:
      return "an instruction has an empty line {0}, after which the exported chat template takes a question for "
             "Alpaca's "
             "input; [data.chat] gives a format that has no such doubt";
    case Finding::odd_thoughts:
      return "with the chat template's own text, an answer has <think> twice or never closes it {0}; give reasoning "
             "in \"reasoning_content\", and say whether a record thinks with \"chat_template_kwargs\", such as "
             "{{\"enable_thinking\": true}}";
    case Finding::moved_words:
      return "the chat template writes an answer's words after a later turn, where they are not trained {0}; words "
             "beside a tool call belong in its reasoning, or in the next answer";
    case Finding::broken_arguments:
      return "a tool call's arguments are not JSON, and are trained as they are {0}; mend or remove the record";
    case Finding::same_answers:
      return "the chosen and the rejected answer come to the same tokens {}, so the pair teaches nothing";
    case Finding::empty_answer:
      return "an answer is empty, which teaches the model to say nothing {0}; fill in or remove the record";
  }
  return "";
}

}  // namespace

void Findings::begin_record(std::size_t file, std::int64_t line) {
  file_ = file;
  line_ = line;
  ++records;
}

/// Null if there are too many, as with records that each have fields of their own. Every kind has room for one.
Findings::Tally* Findings::tally_for(Finding finding, const std::string& subject) {
  const bool full = tallies_.size() >= most_tallies && finding != Finding::used_column && count(finding) > 0;
  return full && !has(finding, subject) ? nullptr : &tallies_[{finding, subject}];
}

void Findings::note(Finding finding, std::string_view subject) {
  Tally* tally = tally_for(finding, abridged(subject, longest_subject_bytes));
  if (tally == nullptr || tally->last_record == records) return;
  if (tally->records == 0) *tally = {.file = file_, .line = line_};
  tally->last_record = records;
  ++tally->records;
}

void Findings::add(const Findings& later) {
  for (const auto& [key, more] : later.tallies_) {
    Tally* tally = tally_for(key.first, key.second);
    if (tally == nullptr) continue;
    if (tally->records == 0) {
      *tally = more;
    } else {
      tally->records += more.records;
    }
  }
  records += later.records;
  longest_example = std::max(longest_example, later.longest_example);
  end_tokens.insert(later.end_tokens.begin(), later.end_tokens.end());
  added_tokens.insert(later.added_tokens.begin(), later.added_tokens.end());
  corrected |= later.corrected;
}

void Findings::name_files(const std::vector<std::string>& names) {
  for (auto& [key, tally] : tallies_) tally.file_name = names.at(tally.file);
}

std::int64_t Findings::count(Finding finding) const {
  std::int64_t most = 0;
  for (auto next = tallies_.lower_bound({finding, ""}); next != tallies_.end() && next->first.first == finding;
       ++next) {
    most = std::max(most, next->second.records);
  }
  return most;
}

std::vector<std::string> Findings::notices(bool sampled) const {
  std::vector<std::string> all;
  for (auto next = tallies_.lower_bound({Finding::unused_field, ""}); next != tallies_.end();) {
    const Finding finding = next->first.first;
    const Tally& first = next->second;
    std::vector<std::string> subjects;
    for (; next != tallies_.end() && next->first.first == finding; ++next) {
      const std::string& subject = next->first.second;
      subjects.push_back(fmt::format("{}{}(in {} of {}{})", subject, subject.empty() ? "" : " ", next->second.records,
                                     sampled ? "a sample of " : "", counted(records, "record")));
    }
    if (subjects.size() > most_subjects_named) {
      subjects.resize(most_subjects_named);
      subjects.emplace_back("and more");
    }
    std::string& notice = all.emplace_back(fmt::format("{}:{}: ", first.file_name, first.line));
    notice += fmt::format(fmt::runtime(wording_of(finding)), fmt::format("{}", fmt::join(subjects, ", ")));
    if (finding == Finding::unused_field && has(finding, "\"context\"")) {
      notice += "; beside an instruction, a context is read with data.columns = { input = \"context\" }";
    }
    if (finding == Finding::dropped_text && notice.find("the reasoning in") != std::string::npos) {
      notice += R"(; some do only for a record with "chat_template_kwargs": {"enable_thinking": true})";
    }
  }
  return all;
}

std::string Findings::to_json() const {
  Json found = Json::array();
  for (const auto& [key, tally] : tallies_)
    found.push_back({key.first, key.second, tally.records, tally.file, tally.line});
  return format_json({{"records", records},
                      {"longest_example", longest_example},
                      {"end_tokens", end_tokens},
                      {"added_tokens", added_tokens},
                      {"corrected", corrected},
                      {"found", found}});
}

Findings Findings::from_json(std::string_view text) {
  const Json json = parse_json(text, "the cache of tokenized data");
  Findings findings;
  json.at("records").get_to(findings.records);
  json.at("longest_example").get_to(findings.longest_example);
  json.at("end_tokens").get_to(findings.end_tokens);
  findings.added_tokens = json.value("added_tokens", findings.end_tokens);
  json.at("corrected").get_to(findings.corrected);
  for (const Json& item : json.at("found"))
    findings.tallies_[{item.at(0), item.at(1)}] = {item.at(2), item.at(3), item.at(4)};
  return findings;
}

}  // namespace zt::data
