#include "data/files/byte_reader.hpp"

#define ZLIB_CONST
#include <zlib.h>
#include <zstd.h>

#include <algorithm>
#include <cmath>
#include <new>
#include <span>
#include <utility>

#include "support/error.hpp"
#include "support/text.hpp"

namespace zt::data {

class Decompressor {
 public:
  Decompressor() = default;
  Decompressor(const Decompressor&) = delete;
  Decompressor& operator=(const Decompressor&) = delete;
  virtual ~Decompressor() = default;

  /// Moves both arguments on past what it used. Returns what is wrong with the input, or null.
  virtual const char* run(std::string_view& input, std::span<char>& output) = 0;
  /// Whether the input may end here.
  [[nodiscard]] virtual bool between_frames() const = 0;
};

namespace {

constexpr std::int64_t input_block_bytes = 65536;

class Gunzip final : public Decompressor {
 public:
  Gunzip() {
    constexpr int with_gzip_header = 16;
    if (inflateInit2(&stream_, MAX_WBITS + with_gzip_header) != Z_OK) throw std::bad_alloc();
  }
  ~Gunzip() override { inflateEnd(&stream_); }

  const char* run(std::string_view& input, std::span<char>& output) override {
    if (ended_) {
      // Several members may follow one another, with zeros as padding.
      input.remove_prefix(std::min(input.find_first_not_of('\0'), input.size()));
      if (input.empty()) return nullptr;
      inflateReset(&stream_);
    }
    stream_.next_in = reinterpret_cast<const Bytef*>(input.data());
    stream_.avail_in = static_cast<uInt>(input.size());
    stream_.next_out = reinterpret_cast<Bytef*>(output.data());
    stream_.avail_out = static_cast<uInt>(output.size());
    const int status = inflate(&stream_, Z_NO_FLUSH);
    input.remove_prefix(input.size() - stream_.avail_in);
    output = output.last(stream_.avail_out);
    ended_ = status == Z_STREAM_END;
    if (ended_ || status == Z_OK || status == Z_BUF_ERROR) return nullptr;
    return stream_.msg != nullptr ? stream_.msg : zError(status);
  }
  [[nodiscard]] bool between_frames() const override { return ended_; }

 private:
  z_stream stream_{};
  bool ended_ = false;
};

class Unzstd final : public Decompressor {
 public:
  Unzstd() : context_(ZSTD_createDCtx()) {
    if (context_ == nullptr) throw std::bad_alloc();
    // Public corpora are often compressed with --long=31.
    ZSTD_DCtx_setParameter(context_, ZSTD_d_windowLogMax, ZSTD_dParam_getBounds(ZSTD_d_windowLogMax).upperBound);
  }
  ~Unzstd() override { ZSTD_freeDCtx(context_); }

  const char* run(std::string_view& input, std::span<char>& output) override {
    if (ended_ && input.empty()) return nullptr;
    ZSTD_inBuffer from{input.data(), input.size(), 0};
    ZSTD_outBuffer into{output.data(), output.size(), 0};
    const std::size_t status = ZSTD_decompressStream(context_, &into, &from);
    input.remove_prefix(from.pos);
    output = output.subspan(into.pos);
    ended_ = status == 0;
    return ZSTD_isError(status) != 0 ? ZSTD_getErrorName(status) : nullptr;
  }
  [[nodiscard]] bool between_frames() const override { return ended_; }

 private:
  ZSTD_DCtx* context_;
  bool ended_ = false;
};

std::unique_ptr<Decompressor> decompressor_for(std::string_view start) {
  if (start.starts_with("\x1f\x8b")) return std::make_unique<Gunzip>();
  // The second is a skippable frame, with which pzstd starts its files.
  if (start == "\x28\xb5\x2f\xfd" || start == "\x50\x2a\x4d\x18") return std::make_unique<Unzstd>();
  return nullptr;
}

std::span<std::byte> writable(std::span<char> text) { return std::as_writable_bytes(text); }

}  // namespace

ByteReader::ByteReader(const fs::path& path) : file_(path, File::Mode::read), size_(file_.size()) {
  std::string start(std::min<std::int64_t>(size_, 4), '\0');
  file_.read_at(0, writable(start));
  decompressor_ = decompressor_for(start);
}

ByteReader::~ByteReader() = default;

bool ByteReader::append(std::size_t count, std::string& into) {
  const std::size_t before = into.size();
  if (decompressor_ == nullptr) {
    into.resize(before + std::min<std::size_t>(count, size_ - offset_));
    const std::span<char> output = std::span(into).subspan(before);
    file_.read_at(offset_, writable(output));
    offset_ += std::ssize(output);
    return output.size() == count;
  }
  into.resize(before + count);
  std::span<char> output = std::span(into).subspan(before);
  while (!output.empty()) {
    if (unread_.empty()) {
      input_.resize(std::min(input_block_bytes, size_ - offset_));
      file_.read_at(offset_, writable(input_));
      offset_ += std::ssize(input_);
      unread_ = input_;
    }
    const bool starved = unread_.empty();
    const std::size_t room = output.size();
    const char* fault = decompressor_->run(unread_, output);
    const bool stuck = starved && output.size() == room;
    if (fault == nullptr && stuck && !decompressor_->between_frames()) fault = "it is cut short";
    if (fault != nullptr) {
      throw InputError("{}: cannot decompress it ({}); copy or download it again", file_.path().string(), fault);
    }
    if (stuck) break;
  }
  into.resize(into.size() - output.size());
  return output.empty();
}

ByteWindow::ByteWindow(const fs::path& path) : reader_(path) {
  grow();
  if (text().starts_with(utf8_bom)) drop(utf8_bom.size());
}

bool ByteWindow::grow() {
  bytes_.erase(0, std::exchange(dropped_, 0));
  const std::int64_t before = std::ssize(bytes_);
  reader_.append(input_block_bytes, bytes_);
  read_bytes_ += std::ssize(bytes_) - before;
  return std::ssize(bytes_) > before;
}

std::int64_t ByteWindow::position() const {
  const double unused = text().empty() ? 0 : static_cast<double>(text().size()) / static_cast<double>(read_bytes_);
  return std::llround(static_cast<double>(reader_.position()) * (1 - unused));
}

}  // namespace zt::data
