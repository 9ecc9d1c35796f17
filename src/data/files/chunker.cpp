#include "data/files/chunker.hpp"

#include <algorithm>
#include <vector>

#include "support/error.hpp"
#include "support/text.hpp"

namespace zt::data {
namespace {

/// So much text on each side of a cut is tokenized to check it.
constexpr std::size_t context_bytes = 512;
constexpr int cuts_to_try = 32;
constexpr std::size_t longest_character_bytes = 4;

/// Drops each CR that comes before an LF, from `from` on.
void drop_carriage_returns(std::string& text, std::size_t from) {
  std::size_t kept = text.find("\r\n", from);
  if (kept == std::string::npos) return;
  for (std::size_t at = kept; at < text.size(); ++at) {
    if (text[at] != '\r' || text[at + 1] != '\n') text[kept++] = text[at];
  }
  text.resize(kept);
}

CharacterClass class_before(std::string_view text, std::size_t at) {
  return class_of(last_character(text.substr(0, at)).code);
}

CharacterClass class_after(std::string_view text, std::size_t at) {
  return class_of(first_character(text.substr(at)).code);
}

bool is_before_a_lone_space(std::string_view text, std::size_t at) {
  return text[at] == ' ' && class_before(text, at) != CharacterClass::space &&
         class_after(text, at + 1) != CharacterClass::space;
}

/// Never within a run of one class, whose tokens may depend on where the run started, however far back that is.
bool is_between_classes(std::string_view text, std::size_t at) {
  return !is_continuation_byte(text[at]) && class_before(text, at) != class_after(text, at);
}

}  // namespace

Chunker::Chunker(std::span<const InputFile> files, const TokenizerSpec* spec, std::int64_t look_bytes)
    : files_(files), spec_(spec), look_bytes_(look_bytes) {}

std::int64_t Chunker::line_at(std::size_t byte) const {
  return line_ + std::count(pending_.data(), pending_.data() + byte, '\n');
}

void Chunker::check_utf8(bool more) {
  valid_bytes_ += valid_utf8_length(std::string_view(pending_).substr(valid_bytes_));
  const std::size_t rest = pending_.size() - valid_bytes_;
  if (rest == 0 || (more && rest < longest_character_bytes)) return;
  const std::string path = files_[file_].path.string();
  throw InputError(
      "{}:{}: it is not valid UTF-8; convert the file, with something like: iconv -f WINDOWS-1252 -t UTF-8 {}", path,
      line_at(valid_bytes_), shell_word(path));
}

bool Chunker::read_more() {
  if (!reader_) reader_.emplace(files_[file_].path);
  const std::size_t before = pending_.size();
  const std::int64_t count = std::min(chunk_bytes, look_bytes_);
  const bool more = reader_->append(count, pending_);
  if (read_bytes_ == 0 && pending_.starts_with(utf8_bom)) pending_.erase(0, utf8_bom.size());
  read_bytes_ += count;
  // The last read may have ended between a CR and its LF.
  drop_carriage_returns(pending_, before == 0 ? 0 : before - 1);
  if (spec_ != nullptr) check_utf8(more);
  return more;
}

bool Chunker::keeps_tokens(std::size_t cut) {
  if (!encoder_) encoder_.emplace(spec_);
  std::size_t begin = cut - context_bytes;
  std::size_t end = cut + context_bytes;
  while (is_continuation_byte(pending_[begin])) ++begin;
  while (is_continuation_byte(pending_[end])) --end;
  const std::string_view text = pending_;
  std::vector<Token> whole;
  std::vector<Token> halves;
  encoder_->append(text.substr(begin, end - begin), Place::inner, whole);
  encoder_->append(text.substr(begin, cut - begin), Place::inner, halves);
  encoder_->append(text.substr(cut, end - cut), Place::continued, halves);
  return whole == halves;
}

/// A place after `from` at which to end a chunk, or 0.
std::size_t Chunker::find_cut(std::size_t from) {
  // The last byte stays, in case it is the CR of a CRLF.
  if (spec_ == nullptr) return pending_.size() - 1;
  if (valid_bytes_ <= 2 * context_bytes) return 0;
  for (const auto is_candidate : {is_before_a_lone_space, is_between_classes}) {
    int tries = 0;
    for (std::size_t at = valid_bytes_ - context_bytes - 1; at > std::max(from, context_bytes) && tries < cuts_to_try;
         --at) {
      if (!is_candidate(pending_, at)) continue;
      if (keeps_tokens(at)) return at;
      ++tries;
    }
  }
  if (std::ssize(pending_) > record_limit_bytes) {
    throw InputError("{}:{}: it runs on for more than the limit of {} without a break between words; split the file",
                     files_[file_].path.string(), line_, format_bytes(record_limit_bytes));
  }
  return 0;
}

std::int64_t Chunker::position() const {
  if (records_) return earlier_bytes_ + records_->position();
  return earlier_bytes_ + (reader_ ? reader_->position() : 0);
}

void Chunker::read_records(Chunk& chunk) {
  if (!records_) records_ = open_records(files_[file_]);
  while (!chunk.ends_file && std::ssize(chunk.text) < std::min(chunk_bytes, look_bytes_)) {
    const std::size_t begin = chunk.text.size();
    const std::optional<std::int64_t> line = records_->next(chunk.text);
    if (line) chunk.records.push_back({{begin, chunk.text.size()}, *line});
    chunk.ends_file = !line;
  }
  read_bytes_ += std::ssize(chunk.text);
}

void Chunker::read_text(Chunk& chunk) {
  std::size_t cut = 0;
  while (cut == 0 && !chunk.ends_file) {
    const std::size_t searched = pending_.size();
    chunk.ends_file = !read_more();
    cut = chunk.ends_file ? pending_.size() : find_cut(searched);
  }
  chunk.text = pending_.substr(0, cut);
  line_ = line_at(cut);
  pending_.erase(0, cut);
  valid_bytes_ -= std::min(valid_bytes_, cut);
}

std::optional<Chunk> Chunker::next() {
  if (file_ == files_.size()) return std::nullopt;
  Chunk chunk{.file = file_, .starts_file = !started_};
  if (files_[file_].kind == FileKind::text) {
    read_text(chunk);
  } else {
    read_records(chunk);
  }
  started_ = true;
  if (chunk.ends_file || read_bytes_ >= look_bytes_) {
    earlier_bytes_ = position();
    ++file_;
    records_.reset();
    reader_.reset();
    read_bytes_ = 0;
    line_ = 1;
    started_ = false;
    pending_.clear();
    valid_bytes_ = 0;
  }
  return chunk;
}

}  // namespace zt::data
