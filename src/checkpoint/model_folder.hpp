#pragma once

// Hugging Face model folders, as input.

#include <map>
#include <string>
#include <vector>

#include "checkpoint/folder_tensors.hpp"
#include "checkpoint/tensor_source.hpp"
#include "config/config.hpp"
#include "graph/file_names.hpp"
#include "graph/parameter.hpp"
#include "support/error.hpp"

namespace zt {

/// The file that Transformers opens for a folder's weights, or an index of such files: the one that config.json names
/// as transformers_weights, or else the usual one. It need not exist.
std::string weights_entry(const fs::path& folder);

/// Whether a folder has no weights in any format, or is a snapshot of the cache that still lacks some.
bool awaits_weights(const fs::path& folder);

/// Whether a head is only a copy of the embedding.
bool head_repeats(const TensorSource& source, const std::string& head, const std::string& embedding);

/// The weights in a folder's one or many safetensors files.
class ModelFolder final : public TensorSource {
 public:
  /// Reads the headers only. Absent, pickled or broken weights are an InputError.
  explicit ModelFolder(const fs::path& folder, FileNames names = {});

  /// Reports missing, mis-shaped and unexpected tensors by name, and returns notices. Adapters are not expected.
  std::vector<std::string> check(const Parameters& parameters, const ModelConfig& model, Problems& problems) const;

  /// Those of FileNames::other_prefixes that these files have.
  [[nodiscard]] const Prefixes& prefixes() const { return names_.other_prefixes; }
  [[nodiscard]] const Slices& slices() const { return names_.slices; }
  /// The tensors that FileNames::carried names.
  [[nodiscard]] std::vector<StoredTensor> carried() const;
  /// Writes those, as they are but for widening, to one file. False if there are none.
  [[nodiscard]] bool write_carried(const fs::path& path) const;

  /// From a few bytes of each tensor.
  [[nodiscard]] std::string fingerprint() const;

  [[nodiscard]] bool holds(const std::string& name, StateKind kind) const override;
  [[nodiscard]] Shape shape_of(const std::string& name) const override;
  void read(const std::string& name, StateKind kind, Range elements, Elements into) const override;

 private:
  using Entry = FolderTensor;

  [[nodiscard]] const Entry* find(const std::string& name) const;
  [[nodiscard]] bool is_carried(const std::string& name) const;

  fs::path folder_;
  FileNames names_;
  FolderTensors entries_;
  mutable FolderTensorReader reader_;
};

}  // namespace zt
