#include <arrow/array.h>
#include <arrow/extension_type.h>
#include <arrow/io/file.h>
#include <arrow/ipc/reader.h>
#include <arrow/record_batch.h>
#include <arrow/scalar.h>
#include <arrow/visit_array_inline.h>
#include <parquet/arrow/reader.h>
#include <parquet/file_reader.h>

#include <cmath>
#include <functional>

#include "data/tables/tables.hpp"
#include "data/tokenizer/unicode.hpp"
#include "support/error.hpp"
#include "support/json.hpp"
#include "support/text.hpp"

namespace zt::data {
namespace {

constexpr std::int64_t batch_rows = 64;
constexpr std::int64_t buffer_bytes = 256 << 10;

void append_value(const arrow::Array& array, std::int64_t row, std::string& json);

/// A table has every field in every row, with null where the row lacks it. Those are left out.
template <class ColumnAt>
void append_object(const arrow::FieldVector& fields, const ColumnAt& column_at, std::int64_t row, std::string& json) {
  json += '{';
  for (int i = 0; i < std::ssize(fields); ++i) {
    const std::shared_ptr<arrow::Array> column = column_at(i);
    if (column->IsNull(row)) continue;
    json.append(json.ends_with('{') ? "" : ",").append(json_string(fields[i]->name())).append(":");
    append_value(*column, row, json);
  }
  json += '}';
}

/// Writes one cell.
struct CellWriter {
  std::int64_t row;
  std::string& json;

  template <class Array>
  arrow::Status Visit(const Array& array) {  // NOLINT(readability-identifier-naming): Arrow calls it by this name.
    using Type = Array::TypeClass;
    if constexpr (arrow::is_boolean_type<Type>::value || arrow::is_integer_type<Type>::value) {
      json += fmt::format("{}", array.Value(row));
    } else if constexpr (std::is_same_v<Type, arrow::FloatType> || std::is_same_v<Type, arrow::DoubleType>) {
      const std::string number = std::isfinite(array.Value(row)) ? fmt::format("{}", array.Value(row)) : "NaN";
      json += number.find_first_not_of("-0123456789") == std::string::npos ? number + ".0" : number;
    } else if constexpr (arrow::is_base_binary_type<Type>::value || arrow::is_binary_view_like_type<Type>::value) {
      const std::string_view bytes = array.GetView(row);
      json += valid_utf8_length(bytes) == bytes.size() ? json_string(bytes)
                                                       : fmt::format(R"({{"bytes":{}}})", bytes.size());
    } else if constexpr (std::is_same_v<Type, arrow::MapType>) {
      append_items(array, "{}", [&](std::int64_t at) {
        append_value(*array.keys(), at, json);
        json += ':';
        append_value(*array.items(), at, json);
      });
    } else if constexpr (arrow::is_list_like_type<Type>::value || arrow::is_list_view_type<Type>::value) {
      append_items(array, "[]", [&](std::int64_t at) { append_value(*array.values(), at, json); });
    } else if constexpr (std::is_same_v<Type, arrow::StructType>) {
      append_object(array.type()->fields(), [&](int i) { return array.field(i); }, row, json);
    } else if constexpr (std::is_same_v<Type, arrow::DictionaryType>) {
      append_value(*array.dictionary(), array.GetValueIndex(row), json);
    } else if constexpr (std::is_same_v<Type, arrow::ExtensionType>) {
      append_value(*array.storage(), row, json);
    } else {
      append_as_text(array);
    }
    return arrow::Status::OK();
  }

  template <class List, class Append>
  void append_items(const List& list, std::string_view brackets, const Append& append) {
    json += brackets.front();
    for (std::int64_t i = 0; i < list.value_length(row); ++i) {
      if (i > 0) json += ',';
      append(list.value_offset(row) + i);
    }
    json += brackets.back();
  }

  /// Dates, decimals and the like.
  void append_as_text(const arrow::Array& array) const {
    const auto scalar = array.GetScalar(row);
    json += scalar.ok() ? json_string((*scalar)->ToString()) : "null";
  }
};

void append_value(const arrow::Array& array, std::int64_t row, std::string& json) {
  // The reader refuses a row that has come this far.
  if (std::ssize(json) > record_limit_bytes) return;
  CellWriter writer{row, json};
  if (array.IsNull(row) || !arrow::VisitArrayInline(array, &writer).ok()) json += "null";
}

class ColumnarReader final : public RecordReader {
 public:
  explicit ColumnarReader(const InputFile& file) : file_(file) {
    input_ = checked(arrow::io::ReadableFile::Open(file.path.string(), pool_));
    if (file.container == Container::parquet) {
      open_parquet();
    } else {
      open_arrow();
    }
  }

  std::optional<std::int64_t> next(std::string& json) override {
    while (batch_ == nullptr || in_batch_ == batch_->num_rows()) {
      batch_.reset();
      in_batch_ = 0;
      batch_ = read_batch_();
      if (batch_ == nullptr) return std::nullopt;
      if (file_.container != Container::parquet) check(batch_->ValidateFull());
    }
    ++rows_;
    std::string row;
    append_object(batch_->schema()->fields(), [&](int i) { return batch_->column(i); }, in_batch_++, row);
    if (std::ssize(row) > record_limit_bytes) {
      throw InputError("{}:{}: the row is longer than the limit of {}; split it", file_.path.string(), rows_,
                       format_bytes(record_limit_bytes));
    }
    json += row;
    return rows_;
  }

  [[nodiscard]] std::int64_t position() const override {
    if (batch_ == nullptr) return file_.size_bytes;
    return std::llround(static_cast<double>(file_.size_bytes) * share_read_());
  }

 private:
  void check(const arrow::Status& status) const {
    if (status.ok()) return;
    throw InputError("{}: it cannot be read as {} ({}); copy or download it again", file_.path.string(),
                     file_.container == Container::parquet ? "Parquet" : "Arrow", status.message());
  }

  template <class T>
  [[nodiscard]] T checked(arrow::Result<T> result) const {
    check(result.status());
    return std::move(result).ValueUnsafe();
  }

  static double share(std::int64_t part, std::int64_t all) {
    return static_cast<double>(part) / static_cast<double>(std::max(part, all));
  }

  /// Page by page, since one row group may be all of the file.
  void open_parquet() {
    parquet::ReaderProperties pages(pool_);
    pages.enable_buffered_stream();
    pages.set_buffer_size(buffer_bytes);
    pages.set_page_checksum_verification(true);
    parquet::ArrowReaderProperties batches(false);
    batches.set_pre_buffer(false);
    batches.set_batch_size(batch_rows);
    parquet::arrow::FileReaderBuilder builder;
    check(builder.Open(input_, pages));
    parquet_ = checked(builder.memory_pool(pool_)->properties(batches)->Build());
    const std::shared_ptr<arrow::RecordBatchReader> reader = checked(parquet_->GetRecordBatchReader());
    read_batch_ = [this, reader] { return checked(reader->Next()); };
    share_read_ = [this, all = parquet_->parquet_reader()->metadata()->num_rows()] { return share(rows_, all); };
  }

  void open_arrow() {
    arrow::ipc::IpcReadOptions options = arrow::ipc::IpcReadOptions::Defaults();
    options.memory_pool = pool_;
    options.use_threads = false;
    if (checked(input_->ReadAt(0, 6))->ToString() == "ARROW1") {
      const auto reader = checked(arrow::ipc::RecordBatchFileReader::Open(input_, options));
      read_batch_ = [this, reader, next = 0]() mutable {
        return next < reader->num_record_batches() ? checked(reader->ReadRecordBatch(next++)) : nullptr;
      };
      share_read_ = [this, all = checked(reader->CountRows())] { return share(rows_, all); };
      return;
    }
    check(input_->Seek(0));
    const auto reader = checked(arrow::ipc::RecordBatchStreamReader::Open(input_, options));
    read_batch_ = [this, reader] { return checked(reader->Next()); };
    share_read_ = [this] {
      return share(checked(input_->Tell()), file_.size_bytes) * share(rows_, rows_ + batch_->num_rows() - in_batch_);
    };
  }

  InputFile file_;
  arrow::MemoryPool* pool_ = arrow::system_memory_pool();
  std::shared_ptr<arrow::io::ReadableFile> input_;
  std::unique_ptr<parquet::arrow::FileReader> parquet_;
  std::function<std::shared_ptr<arrow::RecordBatch>()> read_batch_;
  std::function<double()> share_read_;
  std::shared_ptr<arrow::RecordBatch> batch_;
  std::int64_t in_batch_ = 0;
  std::int64_t rows_ = 0;
};

}  // namespace

std::unique_ptr<RecordReader> open_columnar(const InputFile& file) { return std::make_unique<ColumnarReader>(file); }

extern "C" RecordReader* zt_open_table(const InputFile& file) {
  const bool delimited = file.container == Container::csv || file.container == Container::tsv;
  return (delimited ? open_delimited(file) : open_columnar(file)).release();
}

}  // namespace zt::data
