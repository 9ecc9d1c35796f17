#pragma once

// What tokenizing learns about records: what is lost of them, and where a server would not see what training sees.

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "data/token.hpp"

namespace zt::data {

/// Each has a subject, such as a field's name. Their numbers are cached, so add new ones at the end.
enum class Finding : std::uint8_t {
  used_column,  ///< No notice; it tells which of data.columns are of use.
  unused_field,
  bad_answer,
  needs_media,
  renamed_reasoning,
  dropped_text,
  dropped_from_answer,
  wrote_null,
  spelled_token,
  prompt_differs,
  end_differs,
  split_at_prefix,
  no_end_token,
  end_not_generated,
  doubled_bos,
  doubled_end,
  broken_instruction,
  odd_thoughts,
  moved_words,
  broken_arguments,
  empty_answer,
  same_answers,
};

class Findings {
 public:
  /// What follows is about the record at this line of the file with this index.
  void begin_record(std::size_t file, std::int64_t line);
  /// It counts once for a record.
  void note(Finding finding, std::string_view subject = "");
  void add(const Findings& later);
  /// Gives the files' indices their names, before findings about other files are added.
  void name_files(const std::vector<std::string>& names);

  [[nodiscard]] bool has(Finding finding, const std::string& subject) const {
    return tallies_.contains({finding, subject});
  }
  /// In how many records, at least.
  [[nodiscard]] std::int64_t count(Finding finding) const;
  /// One for each kind of finding. `sampled` says that not all records were read.
  [[nodiscard]] std::vector<std::string> notices(bool sampled) const;

  [[nodiscard]] std::string to_json() const;
  static Findings from_json(std::string_view text);

  std::int64_t records = 0;
  std::int64_t longest_example = 0;  ///< In tokens.
  std::set<Token> end_tokens;        ///< Those that end trained answers, and that a server must stop on.
  std::set<Token> added_tokens;      ///< The tokenizer's added tokens that the records come to.
  /// Whether marks or fields were heeded that earlier versions passed over, and so gave other tokens for.
  bool corrected = false;

 private:
  struct Tally {
    std::int64_t records = 0;
    std::size_t file = 0;  ///< With `line`, the first place.
    std::int64_t line = 0;
    std::string file_name;
    std::int64_t last_record = -1;
  };

  Tally* tally_for(Finding finding, const std::string& subject);

  std::map<std::pair<Finding, std::string>, Tally> tallies_;
  std::size_t file_ = 0;
  std::int64_t line_ = 0;
};

}  // namespace zt::data
