// A save happens in checkpoints/.step-N.ATTEMPT.partial/, a name that no other job can have used:
//   1. Each rank writes and syncs new/rank-R.safetensors, and then puts a receipt beside new/.
//   2. With all receipts, and once the state is confirmed, rank 0 writes new/manifest.json and renames new/ to
//   checkpoints/step-N.
//   3. Rank 0 moves the checkpoints that it retires into the hidden folder, and removes it. That ends every rank's
//   wait.

#include "checkpoint/saver.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <numeric>
#include <utility>

#include "checkpoint/background.hpp"
#include "checkpoint/checkpoint.hpp"
#include "checkpoint/finite.hpp"
#include "checkpoint/safetensors.hpp"
#include "support/clock.hpp"
#include "support/folders.hpp"
#include "support/log.hpp"
#include "support/text.hpp"

namespace zt {
namespace {

/// Memory straight from the system: not zeroed by us, and outside the allocators that a step's figures count.
class Pages {
 public:
  explicit Pages(std::int64_t bytes) {
    void* start = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) {
      throw RunError("cannot get {} of host memory to save a checkpoint: {}; use more nodes, or save only at the end",
                     format_bytes(bytes), describe_errno(errno));
    }
    ::madvise(start, bytes, MADV_HUGEPAGE);
    bytes_ = {static_cast<std::byte*>(start), static_cast<std::size_t>(bytes)};
  }
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;
  ~Pages() { ::munmap(bytes_.data(), bytes_.size()); }

  [[nodiscard]] std::span<std::byte> bytes() const { return bytes_; }

 private:
  std::span<std::byte> bytes_;
};

/// Where a rank's pieces lie in its file, of which the snapshot is an image.
struct ShardLayout {
  struct Place {
    std::size_t piece = 0;
    Range bytes;
  };

  std::string header;
  std::vector<Place> places;  ///< In the file's order.
  std::int64_t bytes = 0;
};

ShardLayout lay_out_shard(const std::vector<Piece>& pieces) {
  std::vector<std::size_t> order(pieces.size());
  std::iota(order.begin(), order.end(), std::size_t{0});
  std::erase_if(order, [&](std::size_t i) { return pieces[i].elements.empty(); });
  // Wider elements come first, so that every piece is aligned without padding, which safetensors forbids.
  std::ranges::sort(order, {}, [&](std::size_t i) { return std::pair(-size_of(pieces[i].dtype), i); });
  std::vector<StoredTensor> stored;
  for (const std::size_t i : order) {
    const Piece& piece = pieces[i];
    stored.push_back({fmt::format("{}/{}/{}:{}", piece.kind, piece.name, piece.elements.begin, piece.elements.end),
                      stored_name_of(piece.dtype),
                      {piece.elements.size()}});
  }
  ShardLayout layout{lay_out_safetensors(stored)};
  for (std::size_t i = 0; i < order.size(); ++i) layout.places.push_back({order[i], stored[i].bytes});
  layout.bytes = stored.empty() ? std::ssize(layout.header) : stored.back().bytes.end;
  return layout;
}

fs::path receipt_path(const fs::path& staging, int rank) { return staging / fmt::format("receipt-{}", rank); }

}  // namespace

class Saver::Work {
 public:
  explicit Work(SaverOptions options) : options_(std::move(options)), layout_(lay_out_shard(options_.pieces)) {}

  void prepare() {
    if (snapshot_) return;
    snapshot_ = std::make_unique<Pages>(layout_.bytes);
    page_toucher_.start([this] {
      constexpr std::size_t page_bytes = 4096;
      for (std::size_t offset = 0; offset < snapshot_->bytes().size(); offset += page_bytes) {
        page_toucher_.throw_if_cancelled();
        snapshot_->bytes()[offset] = std::byte{};
      }
    });
  }

  void save(const RunState& state, const FillPiece& fill) {
    if (!begin(state)) return;
    confirmed_ = false;
    page_toucher_.cancel();
    if (!snapshot_) snapshot_ = std::make_unique<Pages>(layout_.bytes);
    fill_image({0, layout_.bytes}, snapshot_->bytes(), fill);
    pause_seconds_ = seconds_since(started_);
    in_background([this] {
      for (std::int64_t start = 0; start < layout_.bytes; start += checksum_block_bytes) {
        write_block(start, snapshot_->bytes().subspan(start, block_at(start).size()));
      }
      finish();
    });
  }

  void save_and_wait(const RunState& state, const FillPiece& fill) {
    if (!begin(state)) return;
    if (!block_) block_ = std::make_unique<Pages>(block_at(0).size());
    for (std::int64_t start = 0; start < layout_.bytes; start += checksum_block_bytes) {
      const std::span<std::byte> bytes = block_->bytes().first(block_at(start).size());
      fill_image(block_at(start), bytes, fill);
      in_background([this, start, bytes] { write_block(start, bytes); });
      writer_.wait(options_.while_waiting);
    }
    in_background([this] { finish(); });
    wait();
  }

  bool poll() {
    if (writer_.poll()) return true;
    report();
    return false;
  }

  void confirm() { confirmed_ = true; }

  void wait() {
    confirm();
    writer_.wait(options_.while_waiting);
    report();
  }

 private:
  [[nodiscard]] Range block_at(std::int64_t start) const {
    return {start, std::min(start + checksum_block_bytes, layout_.bytes)};
  }
  [[nodiscard]] fs::path shard_path() const { return staging_ / "new" / shard_file_name(options_.rank); }

  /// False if this step is saved already.
  bool begin(const RunState& state) {
    wait();
    if (saved_step_ == state.step) return false;
    state_ = state;
    staging_ =
        options_.run_dir / "checkpoints" / fmt::format(".step-{}.{}{}", state.step, options_.attempt, partial_suffix);
    file_.reset();
    shard_ = {layout_.bytes};
    pause_seconds_ = 0;
    started_ = Clock::now();
    return true;
  }

  /// Calls `visit` as a FillPiece for what lies in `image`, which holds a range of the file's bytes.
  void for_each_piece(Range range, std::span<std::byte> image, const FillPiece& visit) const {
    auto place = std::ranges::partition_point(
        layout_.places, [&](const ShardLayout::Place& earlier) { return earlier.bytes.end <= range.begin; });
    for (; place != layout_.places.end() && place->bytes.begin < range.end; ++place) {
      const Range part = overlap(range, place->bytes);
      const DType dtype = options_.pieces[place->piece].dtype;
      const Range within{(part.begin - place->bytes.begin) / size_of(dtype),
                         (part.end - place->bytes.begin) / size_of(dtype)};
      visit(place->piece, within, {image.data() + (part.begin - range.begin), dtype, within.size()});
    }
  }

  void require_finite(const Piece& piece, Elements values) const {
    const DType dtype = piece.kind == weights_kind ? options_.run.dtype : piece.dtype;
    if (all_finite(values.data, values.dtype, values.count, dtype)) return;
    throw RunError("in {}, the {} of {} are not finite, so the run has diverged; {}", name_of(dtype),
                   piece.kind == weights_kind ? "weights" : "moments", piece.name, advice_on_divergence);
  }

  /// Fills `into` with a range of the file's bytes.
  void fill_image(Range range, std::span<std::byte> into, const FillPiece& fill) const {
    if (const Range part = overlap(range, {0, std::ssize(layout_.header)}); !part.empty()) {
      std::memcpy(into.data(), layout_.header.data() + part.begin, part.size());
    }
    for_each_piece(range, into, fill);
  }

  void in_background(std::function<void()> task) {
    writer_.start([this, task = std::move(task)] {
      try {
        task();
      } catch (const std::exception& error) {
        // Gives the space back, unless a receipt has promised the shard to rank 0. The hidden folder stays, because
        // its removal is what tells the other ranks that all went well.
        file_.reset();
        if (!is_present(receipt_path(staging_, options_.rank))) remove_tree(shard_path());
        throw RunError("cannot save the checkpoint of step {}, and earlier ones are untouched: {}", state_.step,
                       error.what());
      }
    });
  }

  void write_block(std::int64_t start, std::span<std::byte> bytes) {
    writer_.throw_if_cancelled();
    for_each_piece(block_at(start), bytes, [this](std::size_t piece, Range, Elements values) {
      require_finite(options_.pieces[piece], values);
    });
    if (!file_) {
      make_folders(staging_ / "new");
      file_ = std::make_unique<File>(shard_path(), File::Mode::create);
    }
    shard_.checksums.push_back(checksum_of(bytes));
    file_->write(bytes);
  }

  void finish() {
    file_->sync();
    file_.reset();
    if (options_.rank == 0) {
      commit();
      retire_older();
    } else {
      const fs::path unfinished = receipt_path(staging_, options_.rank).string() + std::string(partial_suffix);
      write_durably(unfinished, receipt());
      move_path(unfinished, receipt_path(staging_, options_.rank));
      wait_for_rank_0();
    }
    write_seconds_ = seconds_since(started_) - pause_seconds_;
    unreported_ = true;
  }

  void wait_for_rank_0() const {
    writer_.sleep_until([&] {
      std::error_code error;
      return !fs::exists(staging_, error) && !error;
    });
  }

  [[nodiscard]] std::string receipt() const {
    Manifest part{.state = state_, .shards = {shard_}};
    for (const ShardLayout::Place& place : layout_.places) {
      const Piece& piece = options_.pieces[place.piece];
      if (part.tensors.empty() || part.tensors.back().name != piece.name) part.tensors.push_back({piece.name});
      part.tensors.back().pieces[piece.kind].push_back({piece.elements, piece.dtype, options_.rank, place.bytes.begin});
    }
    return format_manifest(part);
  }

  void commit() {
    std::vector<std::string> receipts{receipt()};
    for (int rank = 1; rank < options_.world_size; ++rank) {
      writer_.sleep_until([&] {
        if (!is_present(staging_)) throw RunError("{}: it was removed while it was being written", staging_.string());
        return is_present(receipt_path(staging_, rank));
      });
      receipts.push_back(read_bytes(receipt_path(staging_, rank), manifest_limit_bytes));
    }
    const Manifest manifest =
        join_manifests({.state = state_, .run = options_.run, .tensors = options_.tensors}, receipts);
    total_bytes_ = 0;
    for (const ShardFile& shard : manifest.shards) total_bytes_ += shard.bytes;
    write_durably(staging_ / "new" / "manifest.json", format_manifest(manifest));
    sync_folder(staging_ / "new");
    writer_.sleep_until([this] { return confirmed_.load(); });
    move_path(staging_ / "new", checkpoint_folder(options_.run_dir, state_.step));
    sync_folder(staging_.parent_path());
    sync_folder(options_.run_dir);
  }

  void retire_older() const {
    std::vector<std::int64_t> steps = checkpoint_steps(options_.run_dir);
    std::erase_if(steps, [&](std::int64_t step) { return step > state_.step; });
    for (std::int64_t i = 0; options_.keep > 0 && i < std::ssize(steps) - options_.keep; ++i) {
      const fs::path old = checkpoint_folder(options_.run_dir, steps[i]);
      std::error_code error;
      fs::rename(old, staging_ / old.filename(), error);
      if (error) log_warning(fmt::format("{}: cannot remove this older checkpoint: {}", old.string(), error.message()));
    }
    if (remove_tree(staging_)) return;
    const fs::path stubborn = staging_.string() + std::string(partial_suffix);
    move_path(staging_, stubborn);
    log_warning(fmt::format("{}: cannot remove all of it; the next start tries again", stubborn.string()));
  }

  void report() {
    if (!std::exchange(unreported_, false)) return;
    saved_step_ = state_.step;
    if (options_.rank != 0) return;
    const std::string pause = pause_seconds_ > 0 ? fmt::format(", training paused for {:.3f}s", pause_seconds_) : "";
    log_info(fmt::format("saved checkpoints/step-{}: {} in {:.3f}s{}", state_.step, format_bytes(total_bytes_),
                         write_seconds_, pause));
  }

  SaverOptions options_;
  ShardLayout layout_;
  std::unique_ptr<Pages> snapshot_;
  std::unique_ptr<Pages> block_;
  std::optional<std::int64_t> saved_step_;
  std::atomic<bool> confirmed_ = true;

  // The save that is under way. While writer_ runs, only its task touches these.
  RunState state_;
  fs::path staging_;
  std::unique_ptr<File> file_;
  ShardFile shard_;
  Clock::time_point started_;
  double pause_seconds_ = 0;
  double write_seconds_ = 0;
  std::int64_t total_bytes_ = 0;
  bool unreported_ = false;

  Background page_toucher_;
  Background writer_;
};

Saver::Saver(SaverOptions options) : work_(std::make_unique<Work>(std::move(options))) {}
Saver::~Saver() = default;
void Saver::prepare() { work_->prepare(); }
void Saver::save(const RunState& state, const FillPiece& fill) { work_->save(state, fill); }
void Saver::save_and_wait(const RunState& state, const FillPiece& fill) { work_->save_and_wait(state, fill); }
void Saver::confirm() { work_->confirm(); }
bool Saver::poll() { return work_->poll(); }
void Saver::wait() { work_->wait(); }

}  // namespace zt
