#include "checkpoint/hub/hub.hpp"
#include "data/corpus.hpp"
#include "data/files/shard_writer.hpp"
#include "data/records/record.hpp"
#include "launcher/command.hpp"
#include "support/error.hpp"
#include "support/log.hpp"
#include "support/wording.hpp"

namespace zt {
namespace {

data::InputFile identify(const fs::path& path, const DataConfig& config) {
  try {
    return data::identify_file(path, config);
  } catch (const data::ShapeError& error) {
    const std::string_view text = error.what();
    throw InputError("{}; name the one that holds the text with --column",
                     text.substr(0, text.rfind("; ", text.find('\n'))));
  }
}

std::vector<data::InputFile> find_texts(const std::vector<std::string>& patterns, const DataConfig& config) {
  std::vector<data::InputFile> files;
  for (const std::string& pattern : patterns) {
    for (const fs::path& path : data::expand_glob(pattern, "tokenize")) {
      const data::InputFile& file = files.emplace_back(identify(path, config));
      if (!file.holds_text()) {
        throw InputError("{}: it holds token ids already; list it in data.train as it is", path.string());
      }
      if (file.holds_examples()) {
        throw InputError(
            "{}: it holds prompts and answers, and a shard cannot say which tokens are trained; list it in data.train "
            "as it is",
            path.string());
      }
    }
  }
  return files;
}

Tokenizer find_tokenizer(const std::string& name) {
  if (name == "bytes") return Tokenizer::bytes();
  std::error_code ignored;
  const bool is_path = fs::exists(name, ignored) || name.ends_with(".json");
  return Tokenizer::load(is_path ? fs::path(name) : locate_model(name, Fetch::small_files));
}

fs::path shard_at(fs::path prefix) {
  if (!prefix.has_filename() || prefix.filename() == "." || prefix.filename() == "..") {
    throw InputError("--to: {} is a folder; add the files' name, as in {}", prefix.string(),
                     (prefix / "corpus").string());
  }
  if (prefix.extension() == ".bin" || prefix.extension() == ".idx") prefix.replace_extension();
  return prefix += ".bin";
}

int run_tokenize(const Arguments& arguments) {
  DataConfig config;
  if (const auto column = arguments.text("--column")) config.columns["text"] = *column;
  const std::vector<data::InputFile> files = find_texts(arguments.all("files"), config);
  const fs::path shard = shard_at(*arguments.text("--to"));
  const data::Tokenization tokenization(find_tokenizer(*arguments.text("--tokenizer")), config, {});
  if (tokenization.lacks_eos()) log_notice(data::no_eos_notice);

  data::ShardWriter writer(shard, tokenization.tokenizer.vocab_size());
  data::tokenize_files(files, tokenization, data::whole_files,
                       [&](const data::TokenizedChunk& chunk) { writer.add(chunk.tokens); });
  if (writer.tokens() == 0) {
    throw InputError("{}: there is no text to tokenize; give files that have some", files.front().path.string());
  }
  writer.publish();
  log_info(fmt::format("wrote {} tokens in {} to {} and {}", writer.tokens(), counted(writer.documents(), "document"),
                       shard.string(), data::megatron_index_of(shard).string()));
  return exit_finished;
}

}  // namespace

Command tokenize_command() {
  using Kind = Flag::Kind;
  return {.name = "tokenize",
          .summary = "Tokenize text into a Megatron shard",
          .examples =
              "zerotrain tokenize corpus/*.txt --tokenizer ./smollm2 --to shards/corpus\n"
              "zerotrain tokenize 'web/**/*.jsonl.zst' --tokenizer openai-community/gpt2 --to shards/web",
          .flags = {{"files", Kind::path, "FILE", "Text files, or records with \"text\"; globs are sorted", true, true},
                    {"--column", Kind::text, "NAME", "The field that holds the text, if it is not \"text\""},
                    {"--tokenizer", Kind::path, "NAME", "A tokenizer.json, its folder, a hub id, or bytes", true},
                    {"--to", Kind::path, "PREFIX", "Write PREFIX.bin and PREFIX.idx, which must be new", true}},
          .run = run_tokenize};
}

}  // namespace zt
