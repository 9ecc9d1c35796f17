#pragma once

// TensorBoard event files: protocol buffers in TFRecord framing, of which we need only a few fields.

#include <cstdint>
#include <span>
#include <string_view>

#include "report/progress/record_file.hpp"

namespace zt {

struct Scalar {
  std::string_view tag;
  double value = 0;
};

/// One job's file in a run's tensorboard/ folder.
class EventFile {
 public:
  /// Starts with the event that makes TensorBoard drop what earlier files hold for steps after `resumed_step`.
  EventFile(const fs::path& folder, std::int64_t resumed_step);

  /// Values that are not finite are left out.
  void add(std::int64_t step, std::span<const Scalar> scalars);

 private:
  RecordFile file_;
};

/// The Castagnoli CRC that frames each record.
std::uint32_t crc32c(std::string_view bytes);

}  // namespace zt
