#include <arrow/csv/options.h>
#include <arrow/csv/parser.h>

#include <algorithm>
#include <set>
#include <vector>

#include "data/files/byte_reader.hpp"
#include "data/tables/tables.hpp"
#include "data/tokenizer/unicode.hpp"
#include "support/error.hpp"
#include "support/json.hpp"
#include "support/text.hpp"

namespace zt::data {
namespace {

constexpr std::string_view separators = ",;\t|";

bool is_blank(std::string_view text) { return text.find_first_not_of(" \t\r\n") == std::string_view::npos; }

/// The separator that the header has most of outside quotes, and of those that it has equally, the `likeliest`.
char separator_of(std::string_view header, char likeliest) {
  std::string bare;
  bool quoted = false;
  for (const char letter : header) {
    quoted ^= letter == '"';
    if (!quoted) bare += letter;
  }
  return std::ranges::max(separators, {},
                          [&](char one) { return std::pair(std::ranges::count(bare, one), one == likeliest); });
}

class DelimitedReader final : public RecordReader {
 public:
  explicit DelimitedReader(const InputFile& file) : path_(file.path.string()), window_(file.path) {
    const std::string_view start = window_.text();
    options_.newlines_in_values = true;
    options_.ignore_empty_lines = false;
    if (start.starts_with("sep=") && start.size() > 5 && (start[5] == '\r' || start[5] == '\n')) {
      options_.delimiter = start[4];
      window_.drop(start.substr(5).starts_with("\r\n") ? 7 : 6);
    } else {
      const std::string_view header = start.substr(std::min(start.find_first_not_of(" \r\n,;\t|"), start.size()));
      options_.delimiter =
          separator_of(header.substr(0, header.find_first_of("\r\n")), file.container == Container::tsv ? '\t' : ',');
    }
    const std::size_t line_end = start.find('\n');
    ends_lines_with_cr_ = line_end != std::string_view::npos && line_end > 0 && start[line_end - 1] == '\r';
    if (!next_filled_row()) return;
    std::set<std::string> seen;
    for (const std::string& cell : cells_) {
      const std::size_t first = std::min(cell.find_first_not_of(' '), cell.size());
      const std::string name = cell.substr(first, cell.find_last_not_of(' ') + 1 - first);
      if (!name.empty() && !seen.insert(name).second)
        fail(fmt::format("two columns are named {}; rename one", excerpt(name)));
      names_.push_back(json_string(name));
    }
  }

  std::optional<std::int64_t> next(std::string& json) override {
    if (!next_filled_row()) return std::nullopt;
    while (cells_.size() > names_.size() && cells_.back().empty()) cells_.pop_back();
    if (cells_.size() != names_.size()) {
      fail(
          fmt::format("the row has {} cells, and the first row names {}; put the columns' names in the first row, and "
                      "quotes around a cell that holds {:?} or a line break",
                      cells_.size(), names_.size(), options_.delimiter));
    }
    for (std::size_t i = 0; i < cells_.size(); ++i) {
      json += fmt::format("{}{}:{}", i == 0 ? '{' : ',', names_[i],
                          json_string(ends_lines_with_cr_ ? replace_all(cells_[i], "\r\n", "\n") : cells_[i]));
    }
    json += '}';
    return row_;
  }

  [[nodiscard]] std::int64_t position() const override { return window_.position(); }

 private:
  [[noreturn]] void fail(std::string_view cause) const { throw InputError("{}:{}: {}", path_, row_, cause); }

  bool next_filled_row() {
    while (next_row()) {
      if (!std::ranges::all_of(cells_, is_blank)) return true;
    }
    return false;
  }

  /// One row at a time, so that each is known by its number, and may have any number of cells.
  bool next_row() {
    if (window_.text().empty() && !window_.grow()) return false;
    ++row_;
    for (bool at_end = false;;) {
      arrow::csv::BlockParser parser(options_, -1, -1, 1);
      // The parser takes memory for all that it is shown.
      const std::string_view shown = window_.text().substr(0, shown_bytes_);
      std::uint32_t used = 0;
      const arrow::Status status = at_end ? parser.Parse(std::string(shown) + '\n', &used) : parser.Parse(shown, &used);
      // It fails if it is not shown a whole row. One that ends with the text may end between a CR and its LF.
      if (status.ok() && (used < shown.size() || at_end)) {
        take_cells(parser, shown.substr(0, used));
        window_.drop(std::min<std::size_t>(used, shown.size()));
        shown_bytes_ = (2 * std::size_t{used}) + least_shown_bytes;
        return true;
      }
      if (at_end) fail("a quote is opened and never closed; close it, and double each quote within a quoted cell");
      if (std::ssize(shown) > record_limit_bytes) {
        fail(fmt::format("the row is longer than the limit of {}; see that its quotes are closed",
                         format_bytes(record_limit_bytes)));
      }
      shown_bytes_ *= 2;
      while (window_.text().size() <= shown_bytes_ && window_.grow()) {
      }
      at_end = window_.text().size() <= shown_bytes_;
    }
  }

  void take_cells(const arrow::csv::BlockParser& parser, std::string_view row) {
    cells_.clear();
    std::ignore = parser.VisitLastRow([&](const std::uint8_t* bytes, std::uint32_t size, bool quoted) {
      const std::string& cell = cells_.emplace_back(reinterpret_cast<const char*>(bytes), size);
      // The parser lets a cell go on after its closing quote, and drops the quotes.
      const std::string written = quoted ? '"' + replace_all(cell, "\"", "\"\"") + '"' : cell;
      if (!row.starts_with(written)) {
        fail(
            "a cell starts with a quote and goes on after the next one; put quotes around the whole cell and double "
            "each quote within it, as spreadsheets do, or save the data as JSON Lines");
      }
      row.remove_prefix(std::min(row.size(), written.size() + 1));
      return arrow::Status::OK();
    });
    if (std::ranges::any_of(cells_, [](const std::string& cell) { return valid_utf8_length(cell) < cell.size(); })) {
      fail(
          "it is not valid UTF-8; save it as \"CSV UTF-8\", or convert it with something like: iconv -f WINDOWS-1252 "
          "-t UTF-8 " +
          shell_word(path_));
    }
  }

  static constexpr std::size_t least_shown_bytes = 1024;

  std::string path_;
  ByteWindow window_;
  arrow::csv::ParseOptions options_ = arrow::csv::ParseOptions::Defaults();
  bool ends_lines_with_cr_ = false;
  std::size_t shown_bytes_ = least_shown_bytes;
  std::int64_t row_ = 0;
  std::vector<std::string> names_;  ///< As JSON.
  std::vector<std::string> cells_;
};

}  // namespace

std::unique_ptr<RecordReader> open_delimited(const InputFile& file) { return std::make_unique<DelimitedReader>(file); }

}  // namespace zt::data
