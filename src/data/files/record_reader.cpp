#include "data/files/record_reader.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <utility>

#include "data/files/byte_reader.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace zt::data {
namespace {

constexpr std::string_view blanks = " \t\r\n";
constexpr std::size_t nowhere = std::string_view::npos;

/// An object on each line; or the objects of one array, or objects one after another, on any number of lines.
class JsonReader final : public RecordReader {
 public:
  explicit JsonReader(const fs::path& path) : path_(path.string()), window_(path) {
    skip(blanks);
    in_array_ = window_.text().starts_with('[');
    if (in_array_) window_.drop(1);
    const std::string_view first = in_array_ ? "" : window_.text().substr(0, line_end());
    const std::size_t last = first.find_last_not_of(blanks);
    by_lines_ = !in_array_ && (last == nowhere || std::string_view("{[,").find(first[last]) == nowhere);
  }

  std::optional<std::int64_t> next(std::string& json) override {
    skip(by_lines_ ? blanks : " \t\r\n,");
    if (in_array_ && window_.text().starts_with(']')) {
      drop(1);
      skip(blanks);
      in_array_ = false;
      if (!window_.text().empty())
        fail("there is more after the end of the JSON array; give one array, or an object on each line");
    }
    if (window_.text().empty()) {
      if (in_array_) fail("the JSON array does not end; copy or download the file again");
      return std::nullopt;
    }
    const std::int64_t line = line_;
    const std::size_t end = by_lines_ ? line_end() : value_end();
    json += window_.text().substr(0, end);
    drop(end);
    return line;
  }

  [[nodiscard]] std::int64_t position() const override { return window_.position(); }

 private:
  [[noreturn]] void fail(std::string_view cause) const { throw InputError("{}:{}: {}", path_, line_, cause); }

  void drop(std::size_t count) {
    line_ += std::ranges::count(window_.text().substr(0, count), '\n');
    window_.drop(count);
  }

  void skip(std::string_view letters) {
    do {
      drop(std::min(window_.text().find_first_not_of(letters), window_.text().size()));
    } while (window_.text().empty() && window_.grow());
  }

  /// Whether the record that starts the window can go on at `at`.
  bool reaches(std::size_t at) {
    if (std::cmp_greater(at, record_limit_bytes)) {
      fail(fmt::format("the {} is longer than the limit of {}; split it, or save its text as a .txt file",
                       by_lines_ ? "line" : "record", format_bytes(record_limit_bytes)));
    }
    return at < window_.text().size() || window_.grow();
  }

  std::size_t line_end() {
    for (std::size_t at = 0; reaches(at); at = window_.text().size()) {
      if (const std::size_t end = window_.text().find('\n', at); end != nowhere && reaches(end)) return end;
    }
    return window_.text().size();
  }

  /// Only brackets are followed; what is wrong between them is the parser's to say.
  std::size_t value_end() {
    int depth = 0;
    bool in_string = false;
    bool escaped = false;
    for (std::size_t at = 0; reaches(at);) {
      for (const std::string_view text = window_.text(); at < text.size(); ++at) {
        const char letter = text[at];
        if (in_string) {
          if (letter == '\n') return at;
          in_string = escaped || letter != '"';
          escaped = !escaped && letter == '\\';
        } else if (depth == 0 && at > 0 && (letter == ',' || letter == ']' || letter == '\n')) {
          return at;
        } else if (letter == '{' || letter == '[') {
          ++depth;
        } else if ((letter == '}' || letter == ']') && --depth <= 0) {
          return at + 1;
        } else {
          in_string = letter == '"';
        }
      }
    }
    return window_.text().size();
  }

  std::string path_;
  ByteWindow window_;
  std::int64_t line_ = 1;
  bool in_array_ = false;
  bool by_lines_ = true;
};

}  // namespace

std::unique_ptr<RecordReader> open_records(const InputFile& file) {
  if (file.container == Container::plain) return std::make_unique<JsonReader>(file.path);
  void* const module = ::dlopen("libzerotrain_tables.so", RTLD_LAZY | RTLD_LOCAL);
  void* const entry = module == nullptr ? nullptr : ::dlsym(module, "zt_open_table");
  if (entry == nullptr) {
    throw InputError(
        "{}: tables need the module that is built with Apache Arrow ({}); install zerotrain with it, or convert the "
        "file to JSONL",
        file.path.string(), ::dlerror());
  }
  return std::unique_ptr<RecordReader>(reinterpret_cast<decltype(&zt_open_table)>(entry)(file));
}

}  // namespace zt::data
