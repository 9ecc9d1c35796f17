#include "data/corpus.hpp"

#include <algorithm>
#include <condition_variable>
#include <exception>
#include <map>
#include <mutex>
#include <thread>

#include "data/examples.hpp"
#include "support/error.hpp"
#include "support/machine.hpp"
#include "support/progress_line.hpp"

namespace zt::data {
namespace {

std::optional<Token> eos_of(const Tokenizer& tokenizer, std::span<const Token> model_eos_ids) {
  std::optional<Token> eos = tokenizer.eos();
  for (const Token id : model_eos_ids) {
    if (!eos && !tokenizer.is_bytes() && tokenizer.spec()->added_tokens.contains(id)) eos = id;
  }
  return eos;
}

std::vector<Token> stops_of(std::optional<Token> eos, std::span<const Token> model_eos_ids) {
  std::vector<Token> stops(model_eos_ids.begin(), model_eos_ids.end());
  if (eos) stops.push_back(*eos);
  return stops;
}

std::int64_t bytes_in(std::span<const InputFile> files) {
  std::int64_t bytes = 0;
  for (const InputFile& file : files) bytes += file.size_bytes;
  return bytes;
}

std::string name_of(std::span<const InputFile> files) {
  return files.size() > 1 ? fmt::format("{} files", files.size()) : files.front().path.filename().string();
}

/// Threads take chunks in turn, and whoever finishes the oldest hands on all that are ready.
class Pipeline {
 public:
  Pipeline(std::span<const InputFile> files, const Tokenization& tokenization, std::int64_t look_bytes,
           const std::function<void(const TokenizedChunk&)>& take)
      : files_(files),
        tokenization_(&tokenization),
        take_(&take),
        chunker_(files, tokenization.tokenizer.spec(), look_bytes),
        progress_("tokenizing", name_of(files), bytes_in(files)),
        reads_all_(look_bytes == whole_files),
        threads_(std::min<std::int64_t>(usable_cores(), 1 + (std::min(bytes_in(files), look_bytes) / chunk_bytes))) {}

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
  ProgressLine progress_;
  bool reads_all_;

  std::int64_t threads_;
};

}  // namespace

Tokenization::Tokenization(const Tokenizer& given, const DataConfig& config, std::span<const Token> model_eos_ids)
    : tokenizer(given),
      data(config),
      eos(eos_of(given, model_eos_ids)),
      chat(given, config, stops_of(eos, model_eos_ids)) {}

std::int64_t tokenize_files(std::span<const InputFile> files, const Tokenization& tokenization, std::int64_t look_bytes,
                            const std::function<void(const TokenizedChunk&)>& take) {
  return files.empty() ? 0 : Pipeline(files, tokenization, look_bytes, take).run();
}

}  // namespace zt::data
