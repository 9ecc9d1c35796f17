#pragma once

// A model folder's tensors as a model wants them: widened if they are quantised, and stacked if they are in slices.

#include <array>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "checkpoint/safetensors.hpp"
#include "graph/file_names.hpp"
#include "support/file_stamp.hpp"

namespace zt {

struct FolderTensor {
  enum class Form : std::uint8_t {
    plain,
    fp8,      ///< Its parts are e4m3 values, and a scale for each block of them.
    mxfp4,    ///< Its parts are e2m1 values and a power of two for each 32, with the last two dimensions swapped.
    stacked,  ///< Its parts lie one after another.
  };

  StoredTensor
      tensor;      ///< What is quantised counts as BF16. Unless it is plain, only the size of `bytes` has a meaning.
  FileStamp file;  ///< Its own, or its first part's.
  Form form = Form::plain;
  std::vector<FolderTensor> parts;
  std::array<std::int64_t, 2> block{};  ///< Of fp8.

  [[nodiscard]] bool is_quantised() const {
    return form == Form::stacked ? parts.front().is_quantised() : form != Form::plain;
  }
};
using FolderTensors = std::map<std::string, FolderTensor>;

/// Joins quantised tensors with their scales. What does not fit together stays as it is.
void join_scales(FolderTensors& tensors, std::array<std::int64_t, 2> fp8_block);

/// Stacks slices, but for the tensors that `is_apart`. Returns whether there were any.
bool stack_slices(FolderTensors& tensors, const Slices& slices,
                  const std::function<bool(const std::string&)>& is_apart);

class FolderTensorReader {
 public:
  /// The range must lie within a floating-point tensor.
  void read(const FolderTensor& tensor, Range elements, Elements into);

 private:
  void widen_mxfp4(const FolderTensor& tensor, Range elements, std::span<float> into);

  // Each of a matrix's rows needs some of all of its bytes, so the last matrix is kept.
  std::pair<const FolderTensor*, std::int64_t> held_{};
  std::vector<std::uint8_t> held_values_, held_scales_;
};

}  // namespace zt
