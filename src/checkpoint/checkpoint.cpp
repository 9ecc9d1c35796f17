#include "checkpoint/checkpoint.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <set>

#include "checkpoint/safetensors.hpp"
#include "checkpoint/tensor_problems.hpp"
#include "support/folders.hpp"
#include "support/log.hpp"

namespace zt {
namespace {

/// The first letter of what `agree` exchanges.
enum class Outcome : char { result = 'r', refused = 'e', newer_format = 'n' };

std::string tagged(Outcome outcome, std::string_view text) { return static_cast<char>(outcome) + std::string(text); }

std::optional<std::int64_t> step_of(std::string_view name) {
  constexpr std::string_view prefix = "step-";
  std::int64_t step = -1;
  if (!name.starts_with(prefix)) return std::nullopt;
  std::from_chars(name.data() + prefix.size(), name.data() + name.size(), step);
  if (step < 0 || name != fmt::format("{}{}", prefix, step)) return std::nullopt;
  return step;
}

void verify_blocks(const fs::path& path, const ShardFile& shard, Range blocks) {
  const File file(path, File::Mode::read);
  if (file.size() != shard.bytes) {
    throw InputError("{}: it has {} bytes, and {} were written", path.string(), file.size(), shard.bytes);
  }
  std::vector<std::byte> buffer(std::min(shard.bytes, checksum_block_bytes));
  for (std::int64_t block = blocks.begin; block < blocks.end; ++block) {
    const std::int64_t start = block * checksum_block_bytes;
    const auto bytes = std::span(buffer).first(std::min(checksum_block_bytes, shard.bytes - start));
    file.read_at(start, bytes);
    if (checksum_of(bytes) != shard.checksums[block]) {
      throw InputError("{}: bytes {} to {} do not match their checksum", path.string(), start,
                       start + std::ssize(bytes));
    }
  }
}

void read_piece(const File& file, const StoredPiece& piece, Range places, Elements into) {
  const Range own = places.shifted(-piece.elements.begin);
  const int block = piece.nf4_block;
  if (block == 0) return read_elements(file, piece.offset + (own.begin * size_of(piece.dtype)), piece.dtype, into);
  const Range whole{own.begin / block * block, round_up(own.end, block)};
  std::vector<std::byte> blocks(nf4_bytes(whole.size(), block));
  file.read_at(piece.offset + nf4_bytes(whole.begin, block), blocks);
  std::vector<float> values(whole.size());
  decode_nf4(blocks.data(), block, values);
  convert_on_host(&values[own.begin - whole.begin], DType::f32, into);
}

Checkpoint open_whole(const fs::path& folder, std::optional<std::int64_t> step, const Peers& peers) {
  std::vector<Checkpoint> opened;
  agree(peers, [&] {
    const Checkpoint& checkpoint = opened.emplace_back(folder);
    if (step && checkpoint.state().step != *step) {
      throw InputError("{}: its manifest is of step {}", folder.string(), checkpoint.state().step);
    }
    checkpoint.verify(peers.rank, peers.world_size);
    return std::string();
  });
  return std::move(opened.front());
}

Checkpoint open_or_refuse(const fs::path& folder, std::optional<std::int64_t> step, const Peers& peers) {
  try {
    return open_whole(folder, step, peers);
  } catch (const NewerFormatError&) {
    throw;
  } catch (const InputError& damage) {
    throw InputError("{}: the checkpoint is damaged ({}); use another one, or restore it from a copy", folder.string(),
                     damage.what());
  }
}

}  // namespace

std::string agree(const Peers& peers, const std::function<std::string()>& task) {
  std::string own;
  try {
    own = tagged(Outcome::result, task());
  } catch (const NewerFormatError& error) {
    own = tagged(Outcome::newer_format, error.what());
  } catch (const InputError& error) {
    own = tagged(Outcome::refused, error.what());
  }
  const std::vector<std::string> all = peers.all_gather(own);
  for (const std::string& text : all) {
    const auto outcome = static_cast<Outcome>(text.at(0));
    if (outcome == Outcome::newer_format) throw NewerFormatError("{}", text.substr(1));
    if (outcome == Outcome::refused) throw InputError("{}", text.substr(1));
  }
  return all.front().substr(1);
}

Checkpoint::Checkpoint(const fs::path& folder) : folder_(folder) {
  const fs::path path = folder / "manifest.json";
  manifest_ = parse_manifest(read_bytes(path, manifest_limit_bytes), path.string());
  for (std::size_t i = 0; i < manifest_.tensors.size(); ++i) tensor_indices_[manifest_.tensors[i].name] = i;
}

const SavedTensor* Checkpoint::find(const std::string& name) const {
  const auto found = tensor_indices_.find(name);
  return found == tensor_indices_.end() ? nullptr : &manifest_.tensors[found->second];
}

const ShardFile* Checkpoint::shard(std::string_view file) const {
  const auto found = std::ranges::find(manifest_.shards, file, &ShardFile::file);
  return found == manifest_.shards.end() ? nullptr : &*found;
}

void Checkpoint::verify(int share, int shares) const {
  std::int64_t total = 0;
  for (const ShardFile& shard : manifest_.shards) total += std::ssize(shard.checksums);
  // Consecutive blocks, so that under an unchanged layout a rank checks much of what it then loads.
  const Range own{total * share / shares, total * (share + 1) / shares};
  std::int64_t first = 0;
  for (const ShardFile& shard : manifest_.shards) {
    const Range blocks = overlap(own.shifted(-first), {0, std::ssize(shard.checksums)});
    if (!blocks.empty()) verify_blocks(folder_ / shard.file, shard, blocks);
    first += std::ssize(shard.checksums);
  }
}

void Checkpoint::check(const Parameters& parameters, Problems& problems) const {
  std::vector<std::string> findings;
  std::set<std::string> wanted_names;
  for (const SavedTensor& wanted : list_tensors(parameters)) {
    wanted_names.insert(wanted.name);
    const SavedTensor* saved = find(wanted.name);
    if (saved == nullptr) {
      findings.push_back(fmt::format("tensor {} is missing from the checkpoint", wanted.name));
    } else if (saved->shape != wanted.shape) {
      findings.push_back(
          fmt::format("tensor {} has shape {}, and the model needs {}", wanted.name, saved->shape, wanted.shape));
    }
  }
  for (const SavedTensor& saved : manifest_.tensors) {
    if (!wanted_names.contains(saved.name))
      findings.push_back(fmt::format("tensor {} has no place in the model", saved.name));
  }
  add_tensor_problems(problems, folder_.string(), findings,
                      "give [model] and [lora] as that run had them, or start a new run from its export");
}

bool Checkpoint::holds(const std::string& name, StateKind kind) const {
  const SavedTensor* tensor = find(name);
  return tensor != nullptr && !tensor->of(kind).empty();
}

Shape Checkpoint::shape_of(const std::string& name) const {
  return find(name) == nullptr ? Shape{} : find(name)->shape;
}

void Checkpoint::read(const std::string& name, StateKind kind, Range elements, Elements into) const {
  expect(holds(name, kind), "only what a checkpoint holds is read from it");
  const SavedTensor& tensor = *find(name);
  expect(elements.begin >= 0 && elements.end <= count_elements(tensor.shape) && into.count == elements.size(),
         "a range of a tensor is read into room of its size");
  std::vector<std::byte> together;
  for (const StoredPiece& piece : tensor.of(kind)) {
    const Window& window = piece.window;
    const Range places =
        overlap(piece.elements, {window.count_before(elements.begin), window.count_before(elements.end)});
    if (places.empty()) continue;
    const File file(folder_ / manifest_.shards[piece.shard].file, File::Mode::read);
    if (window.is_whole()) {
      read_piece(file, piece, places, into.slice(places.shifted(-elements.begin)));
      continue;
    }
    together.resize(places.size() * size_of(into.dtype));
    const Elements read{together.data(), into.dtype, places.size()};
    read_piece(file, piece, places, read);
    window.for_each_run(places, [&](Range indices, Range run) {
      convert_on_host(read.slice(run.shifted(-places.begin)).data, read.dtype,
                      into.slice(indices.shifted(-elements.begin)));
    });
  }
}

fs::path checkpoint_folder(const fs::path& run_dir, std::int64_t step) {
  return run_dir / "checkpoints" / fmt::format("step-{}", step);
}

std::vector<std::int64_t> checkpoint_steps(const fs::path& run_dir) {
  std::vector<std::int64_t> steps;
  for (const std::string& name : names_in(run_dir / "checkpoints")) {
    if (const auto step = step_of(name)) steps.push_back(*step);
  }
  std::ranges::sort(steps);
  return steps;
}

Checkpoint whole_checkpoint(const fs::path& run_dir, std::int64_t step, const Peers& peers) {
  return open_or_refuse(checkpoint_folder(run_dir, step), step, peers);
}

std::optional<Checkpoint> newest_whole_checkpoint(const fs::path& run_dir, std::string_view way_out,
                                                  const Peers& peers) {
  // Rank 0 names each candidate, because another machine's listing of the folder may be stale.
  std::optional<std::vector<std::int64_t>> untried;
  const auto next_candidate = [&] {
    if (peers.rank != 0) return std::string();
    if (!untried) untried = checkpoint_steps(run_dir);
    if (untried->empty()) return std::string();
    const std::int64_t step = untried->back();
    untried->pop_back();
    return std::to_string(step);
  };
  bool found_damage = false;
  for (std::string name = agree(peers, next_candidate); !name.empty(); name = agree(peers, next_candidate)) {
    const std::int64_t step = std::stoll(name);
    try {
      return open_whole(checkpoint_folder(run_dir, step), step, peers);
    } catch (const NewerFormatError&) {
      throw;
    } catch (const InputError& damage) {
      found_damage = true;
      if (peers.rank == 0)
        log_warning(fmt::format("passing over the damaged checkpoint step-{}: {}", step, damage.what()));
    }
  }
  if (found_damage) throw InputError("{}: all of its checkpoints are damaged; {}", run_dir.string(), way_out);
  return std::nullopt;
}

Checkpoint open_checkpoint(const fs::path& named, const Peers& peers) {
  if (is_present(named / "manifest.json") && !is_present(named / "checkpoints")) {
    return open_or_refuse(named, std::nullopt, peers);
  }
  auto newest = newest_whole_checkpoint(named, "restore one from a copy", peers);
  if (newest) return *std::move(newest);
  std::string way_out = "name a run's output_dir, or one of its checkpoints/step-N folders";
  if (is_present(named / "config.json")) way_out = "a Hugging Face folder goes in model.from";
  if (const auto others = checkpoint_steps(named.parent_path().parent_path()); !others.empty()) {
    way_out = fmt::format("that run has checkpoints of steps {}", fmt::join(others, ", "));
  }
  throw InputError("{}: {}; {}", named.string(),
                   is_present(named) ? "it holds no checkpoint" : "there is no such folder", way_out);
}

}  // namespace zt
