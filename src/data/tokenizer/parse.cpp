#include <algorithm>
#include <nlohmann/json.hpp>

#include "data/tokenizer/encoder.hpp"
#include "data/tokenizer/spec.hpp"
#include "support/error.hpp"
#include "support/json.hpp"

namespace zt::data {
namespace {

/// What the ByteLevel pre-tokenizer splits at: GPT-2's rule.
constexpr std::string_view gpt2_words = R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
constexpr std::size_t longest_inserted_bytes = 16;

/// A JSON value that knows its file and its name, so that a wrong type makes a clear error.
class Field {
 public:
  Field(const Json* value, std::string_view file, std::string_view name) : value_(value), file_(file), name_(name) {}

  [[nodiscard]] bool exists() const { return value_ != nullptr && !value_->is_null(); }
  [[nodiscard]] bool is_written() const { return value_ != nullptr; }
  [[nodiscard]] bool is_text() const { return exists() && value_->is_string(); }
  [[nodiscard]] bool is_list() const { return exists() && value_->is_array(); }
  [[nodiscard]] bool is_whole_number() const { return exists() && value_->is_number_unsigned(); }
  [[nodiscard]] bool is_zero() const { return exists() && value_->is_number() && value_->get<double>() == 0; }
  [[nodiscard]] std::string_view file() const { return file_; }

  Field operator[](const char* key) const {
    if (!exists()) return {nullptr, file_, key};
    const auto found = members().find(key);
    return {found == members().end() ? nullptr : &found->second, file_, key};
  }
  [[nodiscard]] const Json::object_t& members() const {
    if (!exists() || !value_->is_object()) fail("an object");
    return value_->get_ref<const Json::object_t&>();
  }
  [[nodiscard]] Field child(const Json& value) const { return {&value, file_, name_}; }
  [[nodiscard]] std::vector<Field> items() const {
    if (!exists()) return {};
    if (!is_list()) fail("a list");
    std::vector<Field> all;
    for (const Json& item : value_->get_ref<const Json::array_t&>()) all.push_back(child(item));
    return all;
  }
  [[nodiscard]] const std::string& text() const {
    if (!is_text()) fail("a string");
    return value_->get_ref<const std::string&>();
  }
  /// Text that a step inserts.
  [[nodiscard]] const std::string& short_text() const {
    if (text().size() > longest_inserted_bytes) fail("a string of at most 16 bytes");
    return text();
  }
  [[nodiscard]] bool flag(bool otherwise) const {
    if (exists() && !value_->is_boolean()) fail("true or false");
    return exists() ? value_->get<bool>() : otherwise;
  }
  [[nodiscard]] Token id() const {
    if (!is_whole_number() || value_->get<std::uint64_t>() >= token_id_limit) fail("a whole number below 2,097,152");
    return value_->get<Token>();
  }
  [[noreturn]] void fail(std::string_view expected) const {
    throw InputError("{}: a value of \"{}\" is not {}; mend the file, or fetch it again", file_, name_, expected);
  }
  [[noreturn]] void refuse(std::string_view what, std::string_view supported) const {
    throw InputError(
        "{}: {} is not supported (only {}); tokenize with the tokenizers library, and train on the ids as a .bin file",
        file_, what, supported);
  }

 private:
  const Json* value_;
  std::string_view file_;
  std::string_view name_;
};

/// A component's steps, with its Sequences flattened.
void list_steps(const Field& component, const char* list_key, std::vector<Field>& steps) {
  if (!component.exists()) return;
  if (component["type"].text() == "Sequence") {
    for (const Field& item : component[list_key].items()) list_steps(item, list_key, steps);
    return;
  }
  steps.push_back(component);
  if (steps.size() > tokenizer_step_limit) component.refuse(fmt::format("so long a list of {}", list_key), "16");
}

std::vector<Field> steps_of(const Field& component, const char* list_key) {
  std::vector<Field> steps;
  list_steps(component, list_key, steps);
  return steps;
}

Pattern parse_pattern(const Field& field) {
  return field["Regex"].exists() ? Pattern::regex(field["Regex"].text(), field.file())
                                 : Pattern::literal(field["String"].text(), field.file());
}

Normalizer parse_normalizer(const Field& step) {
  const std::string& type = step["type"].text();
  if (type == "NFC") return NormalForm::nfc;
  if (type == "NFD") return NormalForm::nfd;
  if (type == "NFKC") return NormalForm::nfkc;
  if (type == "NFKD") return NormalForm::nfkd;
  if (type == "Prepend") return Prepend{step["prepend"].short_text()};
  if (type == "Replace") return Replace{parse_pattern(step["pattern"]), step["content"].short_text()};
  step.refuse("the normalizer " + excerpt(type), "NFC, NFD, NFKC, NFKD, Prepend and Replace");
}

Split::Behavior parse_behavior(const Field& field) {
  if (field.text() == "Isolated") return Split::Behavior::isolated;
  if (field.text() == "Removed") return Split::Behavior::removed;
  if (field.text() == "MergedWithPrevious") return Split::Behavior::merged_with_previous;
  if (field.text() == "MergedWithNext") return Split::Behavior::merged_with_next;
  if (field.text() == "Contiguous") return Split::Behavior::contiguous;
  field.fail("Isolated, Removed, MergedWithPrevious, MergedWithNext or Contiguous");
}

MarkSpaces::Prefix parse_prepend_scheme(const Field& metaspace) {
  const Field scheme = metaspace["prepend_scheme"];
  if (!metaspace["add_prefix_space"].flag(true)) return MarkSpaces::Prefix::never;
  if (!scheme.exists() || scheme.text() == "always") return MarkSpaces::Prefix::always;
  if (scheme.text() == "first") return MarkSpaces::Prefix::first;
  if (scheme.text() == "never") return MarkSpaces::Prefix::never;
  scheme.fail("always, first or never");
}

void add_pre_tokenizer(const Field& step, TokenizerSpec& spec) {
  const std::string& type = step["type"].text();
  std::vector<PreTokenizer>& steps = spec.pre_tokenizers;
  if (spec.model.byte_level) step.refuse("a pre-tokenizer after ByteLevel", "before it");
  if (type == "ByteLevel") {
    if (step["add_prefix_space"].flag(true)) steps.emplace_back(MarkSpaces{" ", MarkSpaces::Prefix::always});
    if (step["use_regex"].flag(true)) steps.emplace_back(Split{Pattern::regex(gpt2_words, step.file())});
    spec.model.byte_level = true;
  } else if (type == "Split") {
    steps.emplace_back(
        Split{parse_pattern(step["pattern"]), parse_behavior(step["behavior"]), step["invert"].flag(false)});
  } else if (type == "Digits") {
    steps.emplace_back(
        Split{Pattern::regex(step["individual_digits"].flag(false) ? "\\p{N}" : "\\p{N}+", step.file())});
  } else if (type == "Metaspace") {
    const std::string& mark = step["replacement"].short_text();
    const Pattern at_marks = Pattern::literal(mark, step.file());
    steps.emplace_back(MarkSpaces{mark, parse_prepend_scheme(step)});
    if (step["split"].flag(true)) steps.emplace_back(Split{at_marks, Split::Behavior::merged_with_next});
  } else {
    step.refuse("the pre-tokenizer " + excerpt(type), "ByteLevel, Split, Digits and Metaspace");
  }
}

/// The post-processor's tokens after the text are left out, because a document ends with EOS whatever they are.
void add_post_processor(const Field& step, TokenizerSpec& spec) {
  const std::string& type = step["type"].text();
  if (type == "ByteLevel") return;
  if (type != "TemplateProcessing")
    step.refuse("the post-processor " + excerpt(type), "ByteLevel and TemplateProcessing");
  std::vector<Token> before;
  for (const Field& piece : step["single"].items()) {
    if (piece["Sequence"].exists()) break;
    const Field ids = step["special_tokens"][piece["SpecialToken"]["id"].text().c_str()]["ids"];
    if (!ids.exists()) ids.fail("a list");
    for (const Field& id : ids.items()) before.push_back(id.id());
    if (before.size() > tokenizer_step_limit) step.refuse("so long a prefix", "16 tokens");
  }
  spec.prefix.insert(spec.prefix.begin(), before.begin(), before.end());
}

void add_decoder(const Field& step, Decoding& decoding) {
  const std::string& type = step["type"].text();
  if (type == "ByteLevel") {
    decoding.byte_level = true;
  } else if (type == "ByteFallback") {
    decoding.byte_fallback = true;
  } else if (type == "Replace") {
    decoding.replacements.push_back({parse_pattern(step["pattern"]), step["content"].short_text()});
  } else if (type == "Metaspace") {
    decoding.replacements.push_back({Pattern::literal(step["replacement"].text(), step.file()), " "});
    decoding.drops_first_space = parse_prepend_scheme(step) != MarkSpaces::Prefix::never;
  } else if (type == "Strip" && step["content"].text() == " " && step["start"].id() <= 1 && step["stop"].is_zero()) {
    decoding.drops_first_space = !step["start"].is_zero();
  } else if (type != "Fuse") {
    step.refuse("the decoder " + excerpt(type),
                "ByteLevel, ByteFallback, Replace, Metaspace, Fuse, and Strip of a space");
  }
}

void set_spelling(Token id, const std::string& spelling, TokenizerSpec& spec) {
  if (id >= std::ssize(spec.spellings)) spec.spellings.resize(id + 1);
  spec.spellings[id] = spelling;
}

/// Old files write a merge as "a b", and new ones as ["a", "b"].
std::pair<std::string_view, std::string_view> halves_of(const Field& merge) {
  if (merge.is_text()) {
    const std::string_view both = merge.text();
    const std::size_t space = both.find(' ');
    if (space != std::string_view::npos) return {both.substr(0, space), both.substr(space + 1)};
  } else if (const std::vector<Field> halves = merge.items(); halves.size() == 2) {
    return {halves[0].text(), halves[1].text()};
  }
  merge.fail("a pair of tokens");
}

void parse_merges(const Field& list, BpeModel& model) {
  const std::vector<Field> merges = list.items();
  model.merges = MergeTable(merges.size());
  model.splits_at_marks =
      !model.byte_level && !model.ignore_merges && look_up(model.vocabulary, space_mark) != no_token;
  std::int32_t rank = 0;
  for (const Field& merge : merges) {
    const auto [left, right] = halves_of(merge);
    const Token left_id = look_up(model.vocabulary, left);
    const Token right_id = look_up(model.vocabulary, right);
    const Token result = look_up(model.vocabulary, std::string(left).append(right));
    if (left_id == no_token || right_id == no_token || result == no_token) {
      merge.fail(fmt::format("in the vocabulary: {} with {}", excerpt(left), excerpt(right)));
    }
    model.merges.add(left_id, right_id, {rank++, result});
    if (right.starts_with(space_mark) && !left.ends_with(space_mark)) model.splits_at_marks = false;
  }
}

void parse_model(const Field& field, TokenizerSpec& spec) {
  // The oldest files do not name their model.
  const std::string unnamed = field["merges"].exists() ? "BPE" : "without merges";
  const std::string type = field["type"].exists() ? field["type"].text() : unnamed;
  if (!field.exists()) field.fail("an object");
  if (type != "BPE") field.refuse("the tokenizer model " + excerpt(type), "BPE");
  if (field["dropout"].exists() && !field["dropout"].is_zero()) field.refuse("BPE dropout", "null");
  for (const char* key : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (field[key].exists() && !field[key].text().empty()) field.refuse(key, "an empty one");
  }
  BpeModel& model = spec.model;
  const Field vocabulary = field["vocab"];
  model.vocabulary.reserve(vocabulary.members().size());
  for (const auto& [spelling, value] : vocabulary.members()) {
    const Token id = vocabulary.child(value).id();
    model.vocabulary.emplace(spelling, id);
    set_spelling(id, spelling, spec);
  }
  if (field["unk_token"].exists()) model.unknown = look_up(model.vocabulary, field["unk_token"].text());
  model.fuse_unknown = field["fuse_unk"].flag(false);
  model.ignore_merges = field["ignore_merges"].flag(false);
  const bool falls_back = field["byte_fallback"].flag(false);
  for (unsigned byte = 0; byte < model.byte_tokens.size(); ++byte) {
    std::string spelling = model.byte_level ? "" : fmt::format("<0x{:02X}>", byte);
    if (model.byte_level) append_utf8(character_of_byte(byte), spelling);
    model.byte_tokens[byte] = model.byte_level || falls_back ? look_up(model.vocabulary, spelling) : no_token;
  }
  parse_merges(field["merges"], model);
}

/// Collects added tokens. As in the tokenizers library, one that the vocabulary lacks takes the next free id.
class AddedTokens {
 public:
  explicit AddedTokens(TokenizerSpec& spec)
      : spec_(&spec), next_id_(static_cast<Token>(spec.model.vocabulary.size())) {}

  /// `field` is a token's description, or a special token's spelling.
  Token add(const Field& field, bool special_by_default) {
    AddedToken token{.content = (field.is_text() ? field : field["content"]).text(), .special = special_by_default};
    if (token.content.empty()) return no_token;
    if (const Token known = look_up(ids_, token.content); known != no_token) {
      if (special_by_default) spec_->added_tokens[known].special = true;
      return known;
    }
    if (!field.is_text()) {
      token.special = special_by_default || field["special"].flag(false);
      token.normalized = field["normalized"].flag(!token.special);
      token.single_word = field["single_word"].flag(false);
      token.strips_left = field["lstrip"].flag(false);
      token.strips_right = field["rstrip"].flag(false);
    }
    token.id = look_up(spec_->model.vocabulary, token.content);
    if (token.id == no_token) token.id = next_id_;
    next_id_ = std::max(next_id_, token.id + 1);
    ids_.emplace(token.content, token.id);
    set_spelling(token.id, token.content, *spec_);
    spec_->added_tokens[token.id] = token;
    return token.id;
  }

  [[nodiscard]] Token find(std::string_view content) const { return look_up(ids_, content); }

 private:
  TokenizerSpec* spec_;
  Vocabulary ids_;
  Token next_id_;
};

void add_tokens_of_settings(const Field& settings, AddedTokens& added, TokenizerSpec& spec) {
  if (const Field listed = settings["added_tokens_decoder"]; listed.exists()) {
    // The keys are ids in decimal, so a shorter one is a smaller one.
    std::map<std::pair<std::size_t, std::string_view>, const Json*> in_order;
    for (const auto& [id, value] : listed.members()) in_order[{id.size(), id}] = &value;
    for (const auto& [id, value] : in_order) added.add(listed.child(*value), false);
  }
  for (const char* name : {"bos_token", "eos_token", "unk_token", "pad_token"}) {
    const Token id = settings[name].exists() ? added.add(settings[name], true) : no_token;
    if (id != no_token) spec.named_tokens.emplace(name, id);
  }
  for (const char* name : {"additional_special_tokens", "extra_special_tokens"}) {
    if (!settings[name].is_list()) continue;
    for (const Field& token : settings[name].items()) added.add(token, true);
  }
}

/// Some folders, GPT-2's among them, leave BOS and EOS to the model's config or to convention.
void name_missing_tokens(const Field& settings, const Field& model_config, const AddedTokens& added,
                         TokenizerSpec& spec) {
  spec.template_tokens = spec.named_tokens;
  for (const std::string name : {"bos_token", "eos_token"}) {
    const std::string key = name + "_id";
    const Field outer = model_config[key.c_str()];
    const Field listed = outer.exists() ? outer : model_config["text_config"][key.c_str()];
    const Field first = listed.is_list() && !listed.items().empty() ? listed.items().front() : listed;
    if (first.is_whole_number() && spec.added_tokens.contains(first.id())) spec.named_tokens.emplace(name, first.id());
  }
  for (const char* spelling : {"<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>"}) {
    if (const Token id = added.find(spelling); id != no_token) spec.named_tokens.emplace("eos_token", id);
  }
  if (spec.prefix.size() == 1) spec.named_tokens.emplace("bos_token", spec.prefix.front());
  // For a template they stand for the defaults of a family's class. The generic class has none, and a null clears one.
  const std::string owner = settings["tokenizer_class"].is_text() ? settings["tokenizer_class"].text() : "";
  if (owner.starts_with("PreTrainedTokenizer") || owner == "TokenizersBackend") return;
  for (const auto& [name, id] : spec.named_tokens) {
    if (!settings[name.c_str()].is_written()) spec.template_tokens.emplace(name, id);
  }
}

void index_added_tokens(TokenizerSpec& spec) {
  const MatchScratch scratch;
  for (auto [id, token] : spec.added_tokens) {
    if (token.normalized) token.content = normalize(spec.normalizers, token.content, true, scratch);
    if (token.content.empty()) continue;
    AddedTokenSet& set = token.normalized ? spec.in_normalized : spec.in_original;
    set.first_bytes.set(static_cast<unsigned char>(token.content.front()));
    set.tokens.push_back(std::move(token));
  }
  for (AddedTokenSet* set : {&spec.in_original, &spec.in_normalized}) {
    std::ranges::sort(set->tokens, {}, &AddedToken::content);
  }
}

/// Files of their own take the place of all templates in the settings.
void choose_chat_templates(const TokenizerTexts& texts, const Field& settings, TokenizerSpec& spec) {
  spec.chat_template = texts.chat_template;
  spec.tool_template = texts.tool_template;
  if (!spec.chat_template.text.empty() || !spec.tool_template.text.empty()) return;
  const Field inline_template = settings["chat_template"];
  if (inline_template.is_text()) {
    spec.chat_template = {texts.settings.name, inline_template.text()};
    return;
  }
  for (const Field& named : inline_template.items()) {
    if (named["name"].text() == "default") spec.chat_template = {texts.settings.name, named["template"].text()};
    if (named["name"].text() == "tool_use") spec.tool_template = {texts.settings.name, named["template"].text()};
  }
}

/// Each step works on what the last one made, so a few short replacements could fill the memory.
void check_growth(const TokenizerSpec& spec) {
  constexpr std::size_t growth_of_normal_form = 11;  // NFKD, for U+FDFA.
  std::size_t growth = 1;
  const auto grow = [&](std::size_t factor) {
    growth *= std::max<std::size_t>(factor, 1);
    if (growth <= tokenizer_growth_limit) return;
    throw InputError("{}: its steps can grow a text past the limit of {} times; mend the file, or fetch it again",
                     spec.file, tokenizer_growth_limit);
  };
  for (const Normalizer& step : spec.normalizers) {
    if (std::holds_alternative<NormalForm>(step)) grow(growth_of_normal_form);
    if (const auto* replace = std::get_if<Replace>(&step)) grow(replace->with.size());
  }
  for (const PreTokenizer& step : spec.pre_tokenizers) {
    if (const auto* marks = std::get_if<MarkSpaces>(&step)) grow(marks->mark.size());
  }
  growth = 1;
  for (const Replace& step : spec.decoding.replacements) grow(step.with.size());
}

Json parse_if_present(const NamedText& file) { return file.text.empty() ? Json() : parse_json(file.text, file.name); }

}  // namespace

TokenizerSpec parse_tokenizer(const TokenizerTexts& texts) {
  TokenizerSpec spec;
  spec.file = texts.tokenizer.name;
  const Json json = parse_json(texts.tokenizer.text, texts.tokenizer.name);
  const Field root(&json, texts.tokenizer.name, "the file");
  for (const Field& step : steps_of(root["pre_tokenizer"], "pretokenizers")) add_pre_tokenizer(step, spec);
  parse_model(root["model"], spec);
  for (const Field& step : steps_of(root["normalizer"], "normalizers"))
    spec.normalizers.push_back(parse_normalizer(step));
  for (const Field& step : steps_of(root["post_processor"], "processors")) add_post_processor(step, spec);
  for (const Field& step : steps_of(root["decoder"], "decoders")) add_decoder(step, spec.decoding);
  spec.decoding.separates_with_spaces = !root["decoder"].exists();
  check_growth(spec);

  const Json settings_json = parse_if_present(texts.settings);
  const Json special_json = parse_if_present(texts.special_tokens);
  const Json model_json = parse_if_present(texts.model_config);
  const Field settings(&settings_json, texts.settings.name, "the file");
  const Field special_tokens(&special_json, texts.special_tokens.name, "the file");
  AddedTokens added(spec);
  for (const Field& token : root["added_tokens"].items()) added.add(token, false);
  // Transformers lets special_tokens_map.json win only over settings too old to list their added tokens.
  if (!settings["added_tokens_decoder"].exists()) add_tokens_of_settings(special_tokens, added, spec);
  add_tokens_of_settings(settings, added, spec);
  for (const AddedToken& token : texts.new_tokens) {
    const Json described{{"content", token.content}, {"special", token.special}, {"normalized", false}};
    added.add(Field(&described, "model.new_tokens", "a token"), false);
  }
  for (const Token id : spec.prefix) {
    if (id >= std::ssize(spec.spellings)) root["post_processor"].fail("a token of the vocabulary");
  }
  name_missing_tokens(settings, Field(&model_json, texts.model_config.name, "the file"), added, spec);
  index_added_tokens(spec);
  choose_chat_templates(texts, settings, spec);
  return spec;
}

}  // namespace zt::data
