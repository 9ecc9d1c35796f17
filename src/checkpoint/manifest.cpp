#include "checkpoint/manifest.hpp"

#include <fmt/ranges.h>
#include <xxhash.h>

#include <algorithm>
#include <limits>
#include <map>
#include <set>
#include <utility>

#include "checkpoint/json_values.hpp"
#include "checkpoint/safetensors.hpp"

namespace zt {
namespace {

constexpr std::string_view format_name = "zerotrain checkpoint";
/// All that the format can hold.
constexpr std::array all_kinds{"weights", "first_moment", "second_moment"};

std::string checksum_line(std::string_view checksum) { return fmt::format("{{\"checksum\": \"{}\",\n", checksum); }

std::string nf4_name(int block) { return fmt::format("NF4/{}", block); }

using OrderedJson = nlohmann::ordered_json;

std::string on_one_line(const OrderedJson& json) {
  return json.dump(-1, ' ', false, OrderedJson::error_handler_t::replace);
}

OrderedJson json_of(const RunState& state) {
  OrderedJson json{{"step", state.step},
                   {"updates", state.updates},
                   {"loss_scale", state.loss_scale},
                   {"steps_since_scale_change", state.steps_since_scale_change},
                   {"samples_consumed", state.samples_consumed}};
  const Validations& seen = state.validations;
  if (!seen.last_step) return json;
  OrderedJson& into =
      json["validations"] = {{"data", seen.data}, {"last_step", *seen.last_step}, {"since_best", seen.since_best}};
  if (seen.best_step) into.update({{"best_step", *seen.best_step}, {"best_loss", seen.best_loss}});
  return json;
}

OrderedJson json_of(const RunDescription& run) {
  OrderedJson lora;
  if (run.lora) {
    lora = {{"rank", run.lora->rank},
            {"alpha", run.lora->alpha},
            {"targets", run.lora->targets},
            {"dropout", run.lora->dropout},
            {"also_train", run.lora->also_train}};
  }
  OrderedJson new_tokens = OrderedJson::array();
  for (const NewToken& token : run.new_tokens)
    new_tokens.push_back({{"content", token.content}, {"id", token.id}, {"special", token.special}});
  return {{"config_toml", run.config_toml},
          {"model_config", run.model_config},
          {"data_fingerprint", run.data_fingerprint},
          {"schedule_steps", run.schedule_steps},
          {"dtype", stored_name_of(run.dtype)},
          {"lora", lora},
          {"model_from", run.model_from},
          {"model_folder", run.model_folder},
          {"tokenizer", run.tokenizer},
          {"chat_template", run.chat_template},
          {"end_tokens", run.end_tokens},
          {"file_prefixes", std::map(run.file_prefixes.begin(), run.file_prefixes.end())},
          {"file_slices", run.file_slices},
          {"new_tokens", new_tokens},
          {"base_fingerprint", run.base_fingerprint}};
}

OrderedJson json_of(const ShardFile& shard) {
  return {{"file", shard.file}, {"bytes", shard.bytes}, {"checksums", shard.checksums}};
}

OrderedJson json_of(const SavedTensor& tensor) {
  OrderedJson json{{"name", tensor.name}, {"shape", tensor.shape}, {"adapter", tensor.adapter}};
  if (tensor.is_fp32) json["fp32"] = true;
  if (tensor.with_adapter) json["with_adapter"] = true;
  for (const char* kind : all_kinds) json[kind] = OrderedJson::array();
  for (const auto& [kind, pieces] : tensor.pieces) {
    expect(json.contains(kind), "the checkpoint's format has a place for each kind of state");
    for (const StoredPiece& piece : pieces) {
      const std::string encoding = piece.nf4_block > 0 ? nf4_name(piece.nf4_block) : stored_name_of(piece.dtype);
      json[kind].push_back(
          OrderedJson::array({piece.elements.begin, piece.elements.end, encoding, piece.shard, piece.offset}));
      if (piece.window.is_whole()) continue;
      OrderedJson& window = json[kind].back().emplace_back(OrderedJson::array({piece.window.period}));
      for (const Range& run : piece.window.runs) window.insert(window.end(), {run.begin, run.end});
    }
  }
  return json;
}

/// A line for each item, which also keeps a large manifest from being one tree in memory.
template <class Item>
std::string list_of(const std::vector<Item>& items) {
  std::string text = "[";
  for (const Item& item : items) text += (&item == items.data() ? "\n  " : ",\n  ") + on_one_line(json_of(item));
  return text + "]";
}

/// Typed access to a manifest's JSON, which refuses whatever is absent or of another type.
struct Reader {
  std::string_view where;

  [[noreturn]] void refuse(std::string_view cause) const { throw InputError("{}: {}", where, cause); }

  template <class T>
  [[nodiscard]] T required(std::optional<T> value, std::string_view what) const {
    if (!value) refuse(fmt::format("its {} is missing or not valid", what));
    return *std::move(value);
  }
  [[nodiscard]] const Json& member(const Json& object, const char* key, bool (Json::*is_right)() const noexcept) const {
    const Json* value = json_member(object, key);
    if (value == nullptr || !(value->*is_right)()) refuse(fmt::format("its {} is missing or not valid", key));
    return *value;
  }
  [[nodiscard]] std::int64_t count(const Json& object, const char* key) const {
    return required(json_count(json_member(object, key)), key);
  }
  [[nodiscard]] std::string text(const Json& object, const char* key) const {
    return required(json_text(json_member(object, key)), key);
  }
  [[nodiscard]] double number(const Json& object, const char* key) const {
    return member(object, key, &Json::is_number).get<double>();
  }
  [[nodiscard]] bool flag_if_any(const Json& object, const char* key) const {
    return object.contains(key) && member(object, key, &Json::is_boolean).get<bool>();
  }
  [[nodiscard]] std::vector<std::string> texts(const Json& object, const char* key) const {
    std::vector<std::string> all;
    for (const Json& item : member(object, key, &Json::is_array)) all.push_back(required(json_text(&item), key));
    return all;
  }
  [[nodiscard]] DType dtype(const Json* value) const {
    return required(floating_dtype(json_text(value).value_or("")), "dtype");
  }
};

RunState parse_state(const Reader& read, const Json& state) {
  Validations seen;
  if (const Json* json = json_member(state, "validations")) {
    seen = {read.text(*json, "data"), read.count(*json, "last_step"), json_count(json_member(*json, "best_step"))};
    if (seen.best_step) seen.best_loss = read.number(*json, "best_loss");
    seen.since_best = read.count(*json, "since_best");
  }
  return {read.count(state, "step"),
          read.count(state, "updates"),
          read.number(state, "loss_scale"),
          read.count(state, "steps_since_scale_change"),
          read.count(state, "samples_consumed"),
          seen};
}

RunDescription parse_run(const Reader& read, const Json& json) {
  RunDescription run{.config_toml = read.text(json, "config_toml"),
                     .model_config = read.text(json, "model_config"),
                     .data_fingerprint = read.text(json, "data_fingerprint"),
                     .schedule_steps = read.count(json, "schedule_steps"),
                     .dtype = read.dtype(json_member(json, "dtype")),
                     .model_from = read.text(json, "model_from"),
                     .model_folder = read.text(json, "model_folder"),
                     .tokenizer = read.text(json, "tokenizer"),
                     .chat_template = json_text(json_member(json, "chat_template")).value_or(""),
                     .end_tokens = json_counts(json_member(json, "end_tokens")).value_or(std::vector<std::int64_t>())};
  run.base_fingerprint = json_text(json_member(json, "base_fingerprint")).value_or("");
  if (json.contains("file_prefixes")) {
    for (const auto& [ours, theirs] : read.member(json, "file_prefixes", &Json::is_object).items()) {
      run.file_prefixes.emplace_back(ours, read.required(json_text(&theirs), "file_prefixes"));
    }
  }
  if (json.contains("file_slices")) {
    const Json& slices = read.member(json, "file_slices", &Json::is_object);
    for (const auto& [whole, parts] : slices.items()) run.file_slices[whole] = read.texts(slices, whole.c_str());
  }
  if (const Json* lora = json_member(json, "lora"); lora != nullptr && !lora->is_null()) {
    const std::int64_t rank = read.count(*lora, "rank");
    if (rank < 1 || rank > std::numeric_limits<int>::max()) read.refuse("its LoRA rank is not valid");
    run.lora = LoraConfig{};
    run.lora->rank = static_cast<int>(rank);
    run.lora->alpha = read.number(*lora, "alpha");
    run.lora->targets = read.texts(*lora, "targets");
    if (lora->contains("dropout")) run.lora->dropout = read.number(*lora, "dropout");
    if (lora->contains("also_train")) run.lora->also_train = read.texts(*lora, "also_train");
  }
  if (json.contains("new_tokens")) {
    for (const Json& token : read.member(json, "new_tokens", &Json::is_array))
      run.new_tokens.push_back(
          {read.text(token, "content"), read.count(token, "id"), read.flag_if_any(token, "special")});
  }
  return run;
}

Window parse_window(const Reader& read, const Json& json) {
  const std::vector<std::int64_t> numbers = read.required(json_counts(&json), "window");
  if (numbers.size() < 3 || numbers.size() % 2 == 0) read.refuse("a window is not [period, begin, end, ...]");
  Window window{numbers.front()};
  for (std::size_t at = 1; at < numbers.size(); at += 2) window.runs.push_back({numbers[at], numbers[at + 1]});
  return window;
}

StoredPiece parse_piece(const Reader& read, const Json& piece) {
  if (!piece.is_array() || piece.size() < 5 || piece.size() > 6)
    read.refuse("a piece is not [begin, end, dtype, shard, offset], with or without a window");
  const auto count = [&](std::size_t index) { return read.required(json_count(&piece[index]), "piece"); };
  int nf4_block = nf4_scale_values;
  while (nf4_block > 0 && json_text(&piece[2]) != nf4_name(nf4_block)) nf4_block /= 2;
  return {{count(0), count(1)},
          nf4_block > 0 ? DType::i32 : read.dtype(&piece[2]),
          count(3),
          count(4),
          piece.size() == 6 ? parse_window(read, piece[5]) : Window{},
          nf4_block};
}

SavedTensor parse_tensor(const Reader& read, const Json& json) {
  SavedTensor tensor{read.text(json, "name"), read.required(json_counts(json_member(json, "shape")), "shape"),
                     read.member(json, "adapter", &Json::is_boolean).get<bool>()};
  tensor.is_fp32 = read.flag_if_any(json, "fp32");
  tensor.with_adapter = read.flag_if_any(json, "with_adapter");
  for (const char* kind : all_kinds) {
    for (const Json& piece : read.member(json, kind, &Json::is_array)) {
      tensor.pieces[kind].push_back(parse_piece(read, piece));
    }
  }
  return tensor;
}

/// The version comes before the checksum, because a later format is free to change everything else.
void check_envelope(const Reader& read, const Json& json, bool intact) {
  if (read.text(json, "format") != format_name) read.refuse("it is not a zerotrain checkpoint's manifest");
  const std::int64_t version = read.count(json, "version");
  if (version > checkpoint_version) {
    throw NewerFormatError(
        "{}: it has checkpoint format version {}, and zerotrain {} reads up to version {}; use a newer zerotrain",
        read.where, version, ZT_VERSION, checkpoint_version);
  }
  if (!intact) read.refuse("it does not match its own checksum");
}

Manifest parse_fields(const Reader& read, std::string_view text) {
  const std::size_t second_line = text.find('\n') + 1;
  Manifest manifest{.checksum = checksum_of(std::as_bytes(std::span(text.substr(second_line))))};
  const bool intact = text.substr(0, second_line) == checksum_line(manifest.checksum);
  const Json json = parse_json(text, read.where, intact ? manifest_limit_bytes : json_values_limit);
  check_envelope(read, json, intact);
  manifest.state = parse_state(read, read.member(json, "state", &Json::is_object));
  manifest.run = parse_run(read, read.member(json, "run", &Json::is_object));
  for (const Json& shard : read.member(json, "shards", &Json::is_array)) {
    const std::string file =
        read.count(json, "version") == 1 ? shard_file_name(std::ssize(manifest.shards)) : read.text(shard, "file");
    if (!file.ends_with(".safetensors") || file.find_first_of(std::string_view("/\0", 2)) != std::string::npos)
      read.refuse("a shard is not a file in its folder");
    manifest.shards.push_back({read.count(shard, "bytes"), read.texts(shard, "checksums"), file});
  }
  for (const Json& tensor : read.member(json, "tensors", &Json::is_array)) {
    manifest.tensors.push_back(parse_tensor(read, tensor));
  }
  return manifest;
}

bool tiles(std::span<const StoredPiece> pieces, std::int64_t elements, std::span<const ShardFile> shards) {
  std::vector<Window> windows;
  std::vector<std::int64_t> ends;
  for (const StoredPiece& piece : pieces) {
    if (windows.empty() || windows.back() != piece.window) {
      windows.push_back(piece.window);
      ends.push_back(0);
    }
    if (piece.elements.begin != ends.back() || piece.elements.empty() || piece.elements.end > elements) return false;
    if (piece.shard >= std::ssize(shards) || piece.elements.size() % std::max(piece.nf4_block, 1) != 0) return false;
    if (piece.offset + (stored_count(piece) * size_of(piece.dtype)) > shards[piece.shard].bytes) return false;
    ends.back() = piece.elements.end;
  }
  return tile(windows, elements) &&
         std::ranges::equal(windows, ends, {}, [&](const Window& window) { return window.count_before(elements); });
}

void check_consistency(const Reader& read, const Manifest& manifest) {
  for (const ShardFile& shard : manifest.shards) {
    if (shard.bytes == 0 || std::ssize(shard.checksums) != ceil_div(shard.bytes, checksum_block_bytes)) {
      read.refuse("a shard's checksums do not cover it");
    }
  }
  std::set<std::string_view> names;
  for (const SavedTensor& tensor : manifest.tensors) {
    if (!names.insert(tensor.name).second) read.refuse(fmt::format("it lists {:.200} twice", tensor.name));
    const std::int64_t elements = read.required(count_elements(tensor.shape), "shape");
    for (const StateKind kind : all_kinds) {
      if (kind != weights_kind && tensor.of(kind).empty()) continue;
      if (elements == 0 || !tiles(tensor.of(kind), elements, manifest.shards)) {
        read.refuse(fmt::format("its shards do not cover the {} of {:.200} exactly once", kind, tensor.name));
      }
    }
  }
}

}  // namespace

std::string shard_file_name(std::int64_t rank, bool frozen) {
  return fmt::format("{}-{:05}.safetensors", frozen ? "frozen" : "rank", rank);
}

std::string name_in_files(std::string_view name, const Prefixes& prefixes) {
  for (const auto& [ours, theirs] : prefixes) {
    const std::size_t at = name.find(ours);
    if (at == 0 || (at != std::string_view::npos && ours.starts_with('.')))
      return std::string(name).replace(at, ours.size(), theirs);
  }
  return std::string(name);
}

std::string name_of_slice(std::string_view whole, std::int64_t expert, std::string_view part) {
  return fmt::format("{}.{}.{}.weight", whole.substr(0, whole.rfind('.')), expert, part);
}

std::string checksum_of(std::span<const std::byte> bytes) {
  return fmt::format("{:016x}", XXH3_64bits(bytes.data(), bytes.size()));
}

std::vector<SavedTensor> list_tensors(const Parameters& parameters) {
  std::vector<SavedTensor> tensors;
  for (const Parameter& parameter : parameters) {
    for (const NamedTensor& part : parameter.parts)
      tensors.push_back({part.name, part.shape, part.adapter, {}, parameter.is_fp32, part.with_adapter});
  }
  // Fusion reorders tensors, and what is saved or exported should not depend on it.
  std::ranges::sort(tensors, {}, &SavedTensor::name);
  return tensors;
}

std::string format_manifest(const Manifest& manifest) {
  const std::vector<std::pair<std::string, std::string>> members{{"format", on_one_line(format_name)},
                                                                 {"version", on_one_line(checkpoint_version)},
                                                                 {"state", on_one_line(json_of(manifest.state))},
                                                                 {"run", on_one_line(json_of(manifest.run))},
                                                                 {"shards", list_of(manifest.shards)},
                                                                 {"tensors", list_of(manifest.tensors)}};
  std::string rest;
  for (const auto& [key, value] : members)
    rest += fmt::format(" {}: {}{}\n", on_one_line(key), value, &key == &members.back().first ? "\n}" : ",");
  if (std::ssize(rest) >= manifest_limit_bytes) {
    throw RunError("the checkpoint's manifest would be above the limit of {} bytes; raise zero.reduce_bucket_size",
                   manifest_limit_bytes);
  }
  return checksum_line(checksum_of(std::as_bytes(std::span(rest)))) + rest;
}

Manifest parse_manifest(std::string_view text, std::string_view where) {
  const Reader read{where};
  Manifest manifest = parse_fields(read, text);
  check_consistency(read, manifest);
  return manifest;
}

Manifest join_manifests(Manifest whole, std::span<const std::string> parts) {
  const Reader read{"the checkpoint being saved"};
  std::map<std::string_view, SavedTensor*> by_name;
  for (SavedTensor& tensor : whole.tensors) by_name[tensor.name] = &tensor;
  for (const std::string& text : parts) {
    const Manifest part = parse_fields(read, text);
    const std::int64_t first_shard = std::ssize(whole.shards);
    whole.shards.insert(whole.shards.end(), part.shards.begin(), part.shards.end());
    for (const SavedTensor& tensor : part.tensors) {
      const auto found = by_name.find(tensor.name);
      expect(found != by_name.end(), "every saved piece belongs to a listed tensor");
      for (const auto& [kind, pieces] : tensor.pieces) {
        for (const StoredPiece& piece : pieces) found->second->pieces[kind].emplace_back(piece).shard += first_shard;
      }
    }
  }
  for (SavedTensor& tensor : whole.tensors) {
    for (auto& [kind, pieces] : tensor.pieces) {
      std::ranges::sort(pieces, {}, [](const StoredPiece& piece) {
        return std::pair(piece.window.index_at(0), piece.elements.begin);
      });
    }
  }
  check_consistency(read, whole);
  return whole;
}

}  // namespace zt
