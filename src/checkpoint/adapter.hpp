#pragma once

// PEFT's LoRA adapters, as input.

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/safetensors.hpp"
#include "checkpoint/tensor_source.hpp"
#include "config/config.hpp"
#include "support/file_stamp.hpp"

namespace zt {

inline constexpr const char* adapter_config_name = "adapter_config.json";
inline constexpr const char* adapter_weights_name = "adapter_model.safetensors";
/// PEFT puts it before the name of every tensor.
inline constexpr std::string_view peft_prefix = "base_model.model.";

/// Its factors, under our names and in our layouts, and the tensors that it holds whole.
class Adapter final : public TensorSource {
 public:
  /// Reads the config and the header. Whatever is broken, or is more than plain LoRA, is an InputError.
  /// `experts_transposed` is that of its base's FileNames.
  explicit Adapter(const fs::path& folder, bool experts_transposed = false);

  [[nodiscard]] const fs::path& file() const { return file_.path; }
  /// A path or a hub id; empty if it names none.
  [[nodiscard]] const std::string& base() const { return base_; }
  /// Only its rank, its alpha and its dropout.
  [[nodiscard]] const LoraConfig& lora() const { return lora_; }
  /// Whether a tensor is one of modules_to_save.
  [[nodiscard]] bool trains(std::string_view name) const;
  /// The rows of its embedding or its head; 0 if it has neither.
  [[nodiscard]] std::int64_t vocab_size() const;
  /// Whether it gives the head and the embedding different values, even if its base ties them.
  [[nodiscard]] bool unties() const;
  /// As its file spells them: the tensors that none of `names` stands for.
  [[nodiscard]] std::vector<std::string> others_than(const std::vector<std::string>& names) const;
  [[nodiscard]] std::string fingerprint() const;

  [[nodiscard]] bool holds(const std::string& name, StateKind kind) const override;
  [[nodiscard]] Shape shape_of(const std::string& name) const override;
  void read(const std::string& name, StateKind kind, Range elements, Elements into) const override;

 private:
  struct Entry {
    StoredTensor stored;
    Shape shape;
    bool is_second_factor = false;  ///< Of experts, and stored as [width, rank x experts].
  };

  void read_stored(const Entry& entry, std::int64_t first, Elements into) const;

  FileStamp file_;
  std::string base_;
  LoraConfig lora_;
  std::vector<std::string> modules_to_save_;
  bool keeps_tying_ = false;
  std::map<std::string, Entry> entries_;
  mutable std::pair<const Entry*, std::vector<float>> last_second_factor_;
};

}  // namespace zt
