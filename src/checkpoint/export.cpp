#include "checkpoint/export.hpp"

#include <fcntl.h>
#include <fmt/ranges.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>

#include "checkpoint/adapter.hpp"
#include "checkpoint/adapter_layout.hpp"
#include "checkpoint/export_record.hpp"
#include "checkpoint/finite.hpp"
#include "checkpoint/low_rank.hpp"
#include "checkpoint/model_files.hpp"
#include "checkpoint/safetensors.hpp"
#include "support/folders.hpp"
#include "support/log.hpp"
#include "support/unfinished.hpp"

namespace zt {
namespace {

constexpr std::int64_t chunk_elements = std::int64_t{1} << 18U;

/// A tensor of an export: one that was saved in pieces, or else one that is copied from the carried ones.
struct Item {
  StoredTensor stored;
  const SavedTensor* saved = nullptr;
  DType dtype = DType::f32;
  Range elements;                 ///< Of the saved one.
  bool is_second_factor = false;  ///< Of experts, whose elements PEFT has in another order.
  bool merges = true;             ///< Whether its factors, if it has any, are added to it.
};

Item item_of(const SavedTensor& tensor, std::string name, DType dtype, const std::vector<std::int64_t>& shape,
             std::int64_t first = 0) {
  const Range elements{0, count_elements(shape).value_or(0)};
  return {{std::move(name), stored_name_of(dtype), shape, {0, elements.end * size_of(dtype)}},
          &tensor,
          dtype,
          elements.shifted(first)};
}

/// Writes the files of exports from one checkpoint.
struct Exporter {
  const Checkpoint& checkpoint;
  const ExportOptions& options;

  void append_tensor(File& file, const Item& item) const {
    const SavedTensor& tensor = *item.saved;
    if (item.is_second_factor) {
      const std::vector<float> values = as_second_factor(checkpoint, tensor);
      return file.write(std::as_bytes(std::span(values)));
    }
    const std::optional<LoraConfig>& lora = checkpoint.run().lora;
    const Factors factors(tensor.name, tensor.shape, lora ? lora->rank : 0, options.transposed,
                          options.experts_transposed);
    if (!lora || !item.merges || !factors.any_in(checkpoint)) return append_range(file, item, item.elements, 0, {});
    if (!factors.fit(checkpoint)) {
      throw InputError("{}: the LoRA factors of {} do not fit it; use another checkpoint", checkpoint.folder().string(),
                       tensor.name);
    }
    const std::int64_t size = tensor.shape[tensor.shape.size() - 2] * tensor.shape.back();
    for (std::int64_t expert = item.elements.begin / size; expert * size < item.elements.end; ++expert) {
      append_range(file, item, overlap(item.elements, Range{0, size}.shifted(expert * size)), expert * size,
                   factors.read(checkpoint, expert, *lora));
    }
  }

  /// The update's matrix starts at the element `origin`.
  void append_range(File& file, const Item& item, Range elements, std::int64_t origin,
                    const std::optional<LowRank>& update) const {
    const SavedTensor& tensor = *item.saved;
    const DType dtype = item.dtype;
    const std::int64_t stride = std::min(elements.size(), round_up(chunk_elements, update ? update->columns : 1));
    // Training saw NF4's values in its own dtype.
    const DType seen = tensor.of(weights_kind).front().nf4_block > 0 ? checkpoint.run().dtype : DType::f32;
    const bool widens = update || seen != DType::f32;
    std::vector<float> widened(widens ? stride : 0);
    std::vector<std::byte> stored(stride * std::max(size_of(dtype), size_of(seen)));
    for (std::int64_t done = elements.begin; done < elements.end; done += stride) {
      const Range range{done, std::min(done + stride, elements.end)};
      const Elements into{stored.data(), dtype, range.size()};
      if (widens) {
        checkpoint.read(tensor.name, weights_kind, range, {stored.data(), seen, range.size()});
        convert_on_host(stored.data(), seen, {widened.data(), DType::f32, range.size()});
        if (update) update->add_to((done - origin) / update->columns, std::span(widened).first(range.size()));
        convert_on_host(widened.data(), DType::f32, into);
      } else {
        checkpoint.read(tensor.name, weights_kind, range, into);
      }
      if (!all_finite(into)) {
        throw InputError("{}: in {}, {} is not finite; export an earlier step{}", checkpoint.folder().string(),
                         name_of(dtype), tensor.name, dtype == DType::f16 ? ", or with --dtype bf16" : "");
      }
      file.write(std::span<const std::byte>(stored).first(into.bytes()));
    }
  }

  [[nodiscard]] std::vector<StoredTensor> write_tensors(const fs::path& path, std::vector<Item> items) const {
    // Wider elements come first, so that every tensor is aligned.
    std::ranges::stable_sort(items, std::greater(), [](const Item& item) {
      return item.stored.bytes.size() / std::max<std::int64_t>(count_elements(item.stored.shape).value_or(1), 1);
    });
    std::vector<StoredTensor> stored(items.size());
    std::ranges::transform(items, stored.begin(), &Item::stored);
    File file(path, File::Mode::create);
    file.write(lay_out_safetensors(stored));
    for (const Item& item : items) {
      if (item.saved != nullptr) {
        append_tensor(file, item);
      } else {
        append_bytes(File(checkpoint.folder() / carried_file_name, File::Mode::read), item.stored.bytes, file);
      }
    }
    file.sync();
    return stored;
  }

  void add_items(const SavedTensor& tensor, std::vector<Item>& items) const {
    const RunDescription& run = checkpoint.run();
    const std::string name = name_in_files(tensor.name, run.file_prefixes);
    const DType dtype = tensor.is_fp32 ? DType::f32 : options.dtype;
    const auto sliced = run.file_slices.find(name.substr(name.rfind('.') + 1));
    const std::int64_t parts = sliced == run.file_slices.end() ? 0 : std::ssize(sliced->second);
    if (parts == 0 || tensor.shape.size() != 3 || tensor.shape[1] % parts != 0)
      return items.push_back(item_of(tensor, name, dtype, tensor.shape));
    const std::vector shape{tensor.shape[1] / parts, tensor.shape[2]};
    for (std::int64_t slice = 0; slice < tensor.shape[0] * parts; ++slice) {
      items.push_back(item_of(tensor, name_of_slice(name, slice / parts, sliced->second[slice % parts]), dtype, shape,
                              slice * shape[0] * shape[1]));
    }
  }

  [[nodiscard]] std::vector<Item> model_items() const {
    std::vector<Item> items;
    for (const SavedTensor& tensor : checkpoint.manifest().tensors) {
      if (!tensor.adapter) add_items(tensor, items);
    }
    if (checkpoint.shard(carried_file_name) == nullptr) return items;
    for (StoredTensor& tensor : read_safetensors_header(checkpoint.folder() / carried_file_name))
      items.push_back({std::move(tensor)});
    return items;
  }

  void write_model(const fs::path& folder) const {
    write_files(folder, model_files(checkpoint.run_dir(), checkpoint.run(), options.dtype));
    std::vector<std::vector<Item>> groups(1);
    std::int64_t group_bytes = 0;
    for (const Item& item : model_items()) {
      const std::int64_t bytes = item.stored.bytes.size();
      if (group_bytes > 0 && group_bytes + bytes > options.file_limit_bytes) {
        groups.emplace_back();
        group_bytes = 0;
      }
      groups.back().push_back(item);
      group_bytes += bytes;
    }
    std::map<std::string, std::vector<StoredTensor>> files;
    for (std::size_t i = 0; i < groups.size(); ++i) {
      const std::string name = groups.size() == 1
                                   ? "model.safetensors"
                                   : fmt::format("model-{:05}-of-{:05}.safetensors", i + 1, groups.size());
      files[name] = write_tensors(folder / name, groups[i]);
    }
    if (groups.size() > 1) write_durably(folder / "model.safetensors.index.json", safetensors_index(files));
  }

  /// Its tensors stay fp32, as PEFT keeps them. Where PEFT 0.18 needs another layout, that gets a folder of its own.
  void write_adapter(const fs::path& folder, const LoraConfig& lora, bool for_old_peft = false) const {
    const AdapterLayout layout = lay_out_adapter(checkpoint, lora, options.transposed, for_old_peft);
    std::vector<Item> items;
    for (const AdapterTensor& tensor : layout.tensors) {
      Item& item = items.emplace_back(item_of(*tensor.saved, tensor.name, DType::f32, tensor.shape));
      item.is_second_factor = tensor.is_second_factor;
      item.merges = false;
    }
    make_folders(folder);
    std::ignore = write_tensors(folder / adapter_weights_name, items);
    write_durably(folder / adapter_config_name, layout.config);
    write_files(folder, adapter_files(checkpoint.run_dir(), checkpoint.run()));
    if (!for_old_peft && layout.has_experts && !options.experts_transposed)
      write_adapter(folder / "peft-0.18", lora, true);
    sync_folder(folder);
  }

  void write_model_with_adapter(const fs::path& folder) const {
    write_model(folder);
    if (const auto& lora = checkpoint.run().lora) write_adapter(folder / "adapter", *lora);
  }

  /// Fills a hidden folder and hands it to `publish`. Whatever has that hidden name afterwards is removed.
  void stage(const fs::path& partial, const std::function<void()>& fill, const std::function<void()>& publish) const {
    remove_tree(partial);
    const Unfinished unfinished(partial);
    make_folders(partial);
    fill();
    write_export_record(partial, {checkpoint.state().step, std::string(name_of(options.dtype)),
                                  checkpoint.manifest().checksum, names_in(partial), checksums_in(partial)});
    sync_folder(partial);
    publish();
    sync_folder(partial.parent_path());
  }
};

/// For an export whose record has no checksums. Its config.json has no transformers_version either.
bool differ_only_in_version(const fs::path& earlier, const fs::path& newer) {
  std::string text = read_bytes(newer, manifest_limit_bytes);
  if (const std::size_t line = text.find("  \"transformers_version\""); line != std::string::npos) {
    text.erase(line, text.find('\n', line) + 1 - line);
  }
  return text == read_bytes(earlier, manifest_limit_bytes);
}

/// Copies a user's edits from the earlier export into the new one, where the new one has nothing new to say in that
/// file. Returns what else the user has put there.
std::vector<std::string> carry_edits(const fs::path& earlier, const fs::path& partial) {
  const std::optional<ExportRecord> was = read_export_record(earlier);
  if (!was || fs::is_symlink(earlier)) return {"files"};
  const Checksums written = read_export_record(partial).value_or(ExportRecord{}).checksums;
  const auto of = [](const Checksums& all, const std::string& name) {
    return all.contains(name) ? all.at(name) : "none";
  };
  std::vector<std::string> others;
  for (const auto& [name, checksum] : checksums_in(earlier)) {
    if (checksum == of(was->checksums, name) || checksum == of(written, name)) continue;
    const bool weights = name.ends_with(".safetensors");
    if (was->checksums.empty() && std::ranges::count(was->names, name) > 0) {
      if (weights || (name == "config.json" && differ_only_in_version(earlier / name, partial / name))) continue;
    }
    if (!weights && !checksum.empty() && written.contains(name) && of(was->checksums, name) == written.at(name)) {
      write_durably(partial / name, read_bytes(earlier / name, manifest_limit_bytes));
      log_notice(fmt::format("{} has been edited, and stays as it is", (earlier / name).string()));
    } else {
      others.push_back(name);
    }
  }
  return others;
}

/// Puts `partial` in the place of `target`. An earlier export may be left under the name of `partial`.
void replace_export(const fs::path& partial, const fs::path& target) {
  constexpr std::size_t most_named = 5;
  if (auto others = is_present(target) ? carry_edits(target, partial) : std::vector<std::string>{}; !others.empty()) {
    const fs::path aside = unused_path(target.string() + "-earlier");
    move_path(target, aside);
    others.resize(std::min(others.size(), most_named));
    log_notice(fmt::format("{} held {} that no export wrote, so it is now {}", target.string(), fmt::join(others, ", "),
                           aside.string()));
  }
  if (!is_present(target)) {
    move_path(partial, target);
  } else if (::renameat2(AT_FDCWD, partial.c_str(), AT_FDCWD, target.c_str(), RENAME_EXCHANGE) != 0) {
    // Network file systems cannot swap two names, so there the folder is absent for a moment.
    const fs::path old = unused_path(partial.string() + std::string(partial_suffix));
    move_path(target, old);
    move_path(partial, target);
    remove_tree(old);
  }
}

bool is_export_of(const fs::path& folder, const Checkpoint& checkpoint, DType dtype) {
  const auto record = read_export_record(folder);
  return record && record->checkpoint == checkpoint.manifest().checksum && record->dtype == name_of(dtype) &&
         std::ranges::all_of(record->names, [&](const std::string& name) { return is_present(folder / name); });
}

}  // namespace

fs::path check_export_target(const fs::path& to) {
  std::error_code error;
  fs::path target = fs::weakly_canonical(fs::absolute(to), error);
  if (error) throw InputError("{}: cannot export there: {}; name another folder", to.string(), error.message());
  if (!target.has_filename()) target = target.parent_path();
  if (is_present(target) && (!is_folder(target) || !names_in(target).empty())) {
    throw InputError("{}: it exists and is not an empty folder; name a new folder, or move that one away", to.string());
  }
  fs::path parent = target.parent_path();
  while (!is_present(parent)) parent = parent.parent_path();
  if (!is_folder(parent) || ::access(parent.c_str(), W_OK) != 0) {
    throw InputError("{}: {} is not a folder that you may write in; name another place", to.string(), parent.string());
  }
  return target;
}

void export_model(const Checkpoint& checkpoint, const fs::path& to, const ExportOptions& options) {
  const fs::path target = check_export_target(to);
  // The names are fixed, so that the next export clears away a killed one. The lock tells that from a live one.
  const fs::path hidden = target.parent_path() / ("." + target.filename().string());
  make_folders(hidden.parent_path());
  const File lock(hidden.string() + ".lock" + std::string(partial_suffix), File::Mode::append);
  if (::flock(lock.descriptor(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    throw InputError("{}: another process is exporting to it; wait for that, or name another folder", to.string());
  }
  const Unfinished unlocks(lock.path());
  const fs::path partial = hidden.string() + ".model" + std::string(partial_suffix);
  const Exporter exporter{checkpoint, options};
  exporter.stage(partial, [&] { exporter.write_model_with_adapter(partial); }, [&] { move_path(partial, target); });
}

void export_final(const fs::path& run_dir, std::int64_t step, const ExportOptions& options) {
  const fs::path partial = run_dir / fmt::format(".export{}", partial_suffix);
  const Checkpoint checkpoint(checkpoint_folder(run_dir, step));
  const Exporter exporter{checkpoint, options};
  if (const auto& lora = checkpoint.run().lora) {
    exporter.stage(
        partial, [&] { exporter.write_adapter(partial, *lora); },
        [&] { replace_export(partial, run_dir / "adapter"); });
  }
  exporter.stage(partial, [&] { exporter.write_model(partial); }, [&] { replace_export(partial, run_dir / "final"); });
}

void export_best(const fs::path& run_dir, std::int64_t step, const ExportOptions& options) {
  const fs::path partial = run_dir / fmt::format(".export{}", partial_suffix);
  const Checkpoint checkpoint(checkpoint_folder(run_dir, step));
  const Exporter exporter{checkpoint, options};
  exporter.stage(
      partial, [&] { exporter.write_model_with_adapter(partial); }, [&] { replace_export(partial, run_dir / "best"); });
}

std::optional<std::int64_t> step_of_best(const fs::path& run_dir) {
  const std::optional<ExportRecord> record = read_export_record(run_dir / "best");
  return record ? std::optional(record->step) : std::nullopt;
}

bool final_is_current(const fs::path& run_dir, std::int64_t step, DType dtype) {
  if (!is_present(checkpoint_folder(run_dir, step))) return false;
  const Checkpoint checkpoint(checkpoint_folder(run_dir, step));
  return is_export_of(run_dir / "final", checkpoint, dtype) &&
         (!checkpoint.run().lora || is_export_of(run_dir / "adapter", checkpoint, dtype));
}

}  // namespace zt
