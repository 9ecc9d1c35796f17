#include "data/corpus.hpp"

#include <algorithm>
#include <condition_variable>
#include <cstdio>
#include <exception>
#include <map>
#include <mutex>
#include <thread>

#include "data/files/chunker.hpp"
#include "data/files/records.hpp"
#include "support/clock.hpp"
#include "support/error.hpp"
#include "support/log.hpp"
#include "support/machine.hpp"
#include "support/printable.hpp"
#include "support/text.hpp"

namespace zt::data {
namespace {

/// The prompt that Stanford's Alpaca was trained with.
Completion with_alpaca_prompt(const Instruction& record) {
  const bool has_input = !record.input.empty();
  return {fmt::format("Below is an instruction that describes a task{}. Write a response that appropriately completes "
                      "the request.\n\n### Instruction:\n{}\n\n{}### Response:\n",
                      has_input ? ", paired with an input that provides further context" : "", record.instruction,
                      has_input ? "### Input:\n" + record.input + "\n\n" : ""),
          record.output};
}

Conversation as_conversation(const Instruction& record) {
  Conversation conversation{record.earlier};
  conversation.messages.push_back({"user", record.instruction + (record.input.empty() ? "" : "\n\n" + record.input)});
  conversation.messages.push_back({"assistant", record.output});
  return conversation;
}

/// Tokenizes chunks for one thread.
class ChunkEncoder {
 public:
  explicit ChunkEncoder(const Tokenization& tokenization)
      : tokenization_(&tokenization), encoder_(tokenization.tokenizer.spec()) {
    if (const TokenizerSpec* spec = tokenization.tokenizer.spec()) prefix_ = spec->prefix;
  }

  TokenizedChunk encode(const Chunk& chunk, const InputFile& file) {
    result_ = {.file = chunk.file};
    if (file.kind == FileKind::text) {
      add_text(chunk.text, chunk.starts_file, chunk.ends_file);
      return std::move(result_);
    }
    std::string_view rest = chunk.text;
    for (std::int64_t number = chunk.first_line; !rest.empty(); ++number) {
      const std::string_view line = rest.substr(0, rest.find('\n'));
      rest.remove_prefix(std::min(line.size() + 1, rest.size()));
      if (line.find_first_not_of(" \t\r") == std::string_view::npos) continue;
      const std::string where = fmt::format("{}:{}", file.path.native(), number);
      const Record record = parse_record(line, where);
      try {
        add_record(record, file.kind);
      } catch (const InputError& error) {
        throw InputError("{}: {}", where, error.what());
      }
    }
    return std::move(result_);
  }

 private:
  void add_record(const Record& record, FileKind kind) {
    if (kind_of(record) != kind) {
      throw InputError(
          "the file mixes \"text\" documents with prompts and answers; put each kind in a file of its own");
    }
    if (const auto* document = std::get_if<Document>(&record)) {
      add_text(document->text, true, true);
    } else if (const auto* completion = std::get_if<Completion>(&record)) {
      result_.traits.bypassed_chat_format |= tokenization_->chat.is_given();
      add_completion(*completion, false);
    } else if (const auto* conversation = std::get_if<Conversation>(&record)) {
      add_conversation(*conversation);
    } else if (const auto& instruction = std::get<Instruction>(record);
               tokenization_->chat.is_given() || !instruction.earlier.empty()) {
      add_conversation(as_conversation(instruction));
    } else {
      result_.traits.used_alpaca_prompt = true;
      add_completion(with_alpaca_prompt(instruction), true);
    }
  }

  void add_text(std::string_view text, bool starts, bool ends) {
    tokens_.clear();
    if (starts) tokens_ = prefix_;
    encoder_.append(text, starts ? Place::start : Place::continued, tokens_);
    if (ends && tokenization_->eos) tokens_.push_back(*tokenization_->eos);
    const std::size_t first = result_.tokens.size();
    result_.tokens.insert(result_.tokens.end(), tokens_.begin(), tokens_.end());
    if (starts && !tokens_.empty()) result_.tokens[first] |= begins_flag;
  }

  /// A prompt that the user formatted may spell out special tokens. In `plain` text they stay text.
  void add_completion(const Completion& completion, bool plain) {
    ExampleText example{.text = completion.prompt + completion.answer, .takes_prefix = true};
    example.answers.push_back({completion.prompt.size(), example.text.size()});
    if (plain) example.plain.push_back({0, example.text.size()});
    add_example(example, tokenization_->eos);
  }

  void add_conversation(const Conversation& conversation) {
    result_.traits.used_chat_format = true;
    add_example(tokenization_->chat.render(conversation.messages), std::nullopt);
  }

  void add_example(const ExampleText& example, std::optional<Token> last) {
    tokens_.clear();
    const std::vector<Stretch> answers = encoder_.append_example(example.text, example.plain, example.answers, tokens_);
    std::vector<FlaggedToken>& into = result_.tokens;
    const std::size_t first = into.size();
    // Text that spells out its own BOS or EOS must not get a second one.
    const bool has_prefix = std::ranges::mismatch(prefix_, tokens_).in1 == prefix_.end();
    if (example.takes_prefix && !has_prefix) into.insert(into.end(), prefix_.begin(), prefix_.end());
    const std::size_t text_start = into.size();
    into.insert(into.end(), tokens_.begin(), tokens_.end());
    for (const Stretch answer : answers) {
      for (std::size_t at = answer.begin; at < answer.end; ++at) into[text_start + at] |= trained_flag;
    }
    if (last) {
      const FlaggedToken end = static_cast<FlaggedToken>(*last) | trained_flag;
      if (into.size() == first || into.back() != end) into.push_back(end);
    }
    if (into.size() > first) into[first] |= begins_flag;
  }

  const Tokenization* tokenization_;
  Encoder encoder_;
  std::vector<Token> prefix_;
  std::vector<Token> tokens_;
  TokenizedChunk result_;
};

/// Says how far a long tokenization has got: in place on a terminal, and otherwise in a line now and then.
class Progress {
 public:
  explicit Progress(std::span<const InputFile> files) : name_(printable(files.front().path.filename().string())) {
    if (files.size() > 1) name_ = fmt::format("{} files", files.size());
    for (const InputFile& file : files) total_bytes_ += file.size_bytes;
  }
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() {
    if (drawn_) std::fputs("\r\x1b[K", stderr);
  }

  [[nodiscard]] std::int64_t total_bytes() const { return total_bytes_; }

  void update(std::int64_t done_bytes) {
    const double seconds = seconds_since(start_);
    if (seconds < next_seconds_ || done_bytes == 0) return;
    next_seconds_ = seconds + (terminal_ ? 0.2 : 10);
    const double share = static_cast<double>(done_bytes) / static_cast<double>(total_bytes_);
    const std::string line = fmt::format("tokenizing {:.30}: {:.0f}% of {}, {} left", name_, 100 * share,
                                         format_bytes(total_bytes_), format_duration((seconds / share) - seconds));
    drawn_ = terminal_;
    if (terminal_) {
      std::fprintf(stderr, "\r%s\x1b[K", line.c_str());
    } else {
      log_info(line);
    }
  }

 private:
  std::string name_;
  std::int64_t total_bytes_ = 0;
  Clock::time_point start_ = Clock::now();
  double next_seconds_ = 1;
  bool terminal_ = stderr_is_terminal();
  bool drawn_ = false;
};

/// Threads take chunks in turn, and whoever finishes the oldest hands on all that are ready.
class Pipeline {
 public:
  Pipeline(std::span<const InputFile> files, const Tokenization& tokenization, std::int64_t look_bytes,
           const std::function<void(const TokenizedChunk&)>& take)
      : files_(files),
        tokenization_(&tokenization),
        take_(&take),
        chunker_(files, tokenization.tokenizer.spec(), look_bytes),
        progress_(files),
        reads_all_(look_bytes == whole_files),
        threads_(std::min<std::int64_t>(usable_cores(),
                                        1 + (std::min(progress_.total_bytes(), look_bytes) / chunk_bytes))) {}

  std::int64_t run() {
    {
      std::vector<std::jthread> helpers;
      for (std::int64_t i = 1; i < threads_; ++i) helpers.emplace_back([this] { work(); });
      work();
    }
    if (error_) std::rethrow_exception(error_);
    return chunker_.position();
  }

 private:
  struct Outcome {
    TokenizedChunk chunk;
    std::exception_ptr error;
    std::int64_t position = 0;
  };

  void work() {
    std::optional<ChunkEncoder> encoder;
    for (;;) {
      std::unique_lock reading(read_mutex_);
      if (unreadable_ || !wait_for_room()) return;
      const std::int64_t number = next_to_read_++;
      Outcome outcome;
      try {
        const std::optional<Chunk> chunk = chunker_.next();
        unreadable_ = !chunk;
        if (!chunk) return;
        outcome.position = chunker_.position();
        reading.unlock();
        if (!encoder) encoder.emplace(*tokenization_);
        outcome.chunk = encoder->encode(*chunk, files_[chunk->file]);
      } catch (...) {
        outcome.error = std::current_exception();
        if (reading.owns_lock()) unreadable_ = true;
      }
      deliver(number, std::move(outcome));
    }
  }

  /// Bounds the chunks in memory while one slow chunk holds the rest up. Returns false after an error.
  bool wait_for_room() {
    std::unique_lock lock(take_mutex_);
    taken_.wait(lock, [&] { return error_ || next_to_read_ - next_to_take_ < 4 * threads_; });
    return !error_;
  }

  void deliver(std::int64_t number, Outcome outcome) {
    const std::scoped_lock lock(take_mutex_);
    ready_.emplace(number, std::move(outcome));
    while (!error_ && ready_.contains(next_to_take_)) {
      const Outcome oldest = std::move(ready_.extract(next_to_take_++).mapped());
      try {
        if (oldest.error) std::rethrow_exception(oldest.error);
        (*take_)(oldest.chunk);
        if (reads_all_) progress_.update(oldest.position);
      } catch (...) {
        error_ = std::current_exception();
      }
    }
    taken_.notify_all();
  }

  std::span<const InputFile> files_;
  const Tokenization* tokenization_;
  const std::function<void(const TokenizedChunk&)>* take_;

  std::mutex read_mutex_;
  Chunker chunker_;
  std::int64_t next_to_read_ = 0;
  bool unreadable_ = false;

  std::mutex take_mutex_;
  std::condition_variable taken_;
  std::map<std::int64_t, Outcome> ready_;
  std::int64_t next_to_take_ = 0;
  std::exception_ptr error_;
  Progress progress_;
  bool reads_all_;

  std::int64_t threads_;
};

}  // namespace

Tokenization make_tokenization(Tokenizer tokenizer, const DataConfig& data, std::span<const Token> model_eos_ids) {
  std::optional<Token> eos = tokenizer.eos();
  for (const Token id : model_eos_ids) {
    if (!eos && !tokenizer.is_bytes() && tokenizer.spec()->added_tokens.contains(id)) eos = id;
  }
  ChatFormat chat(tokenizer, data.chat);
  return {std::move(tokenizer), eos, std::move(chat)};
}

std::int64_t tokenize_files(std::span<const InputFile> files, const Tokenization& tokenization, std::int64_t look_bytes,
                            const std::function<void(const TokenizedChunk&)>& take) {
  return files.empty() ? 0 : Pipeline(files, tokenization, look_bytes, take).run();
}

}  // namespace zt::data
