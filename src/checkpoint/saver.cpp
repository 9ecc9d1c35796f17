// A save happens in checkpoints/.step-N.ATTEMPT.partial/, a name that no other job can have used:
//   1. Each rank writes and syncs its files in new/, or links those that never change from the last save, and then puts
//   a receipt beside new/.
//   2. With all receipts, and once the state is confirmed, rank 0 writes new/manifest.json and renames new/ to
//   checkpoints/step-N.
//   3. Rank 0 moves the checkpoints that it retires into the hidden folder, and removes it. That ends every rank's
//   wait.

#include "checkpoint/saver.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "checkpoint/background.hpp"
#include "checkpoint/checkpoint.hpp"
#include "checkpoint/finite.hpp"
#include "support/clock.hpp"
#include "support/file_stamp.hpp"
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

struct Shard {
  ShardImage image;
  ShardFile entry;
};

fs::path receipt_path(const fs::path& staging, int rank) { return staging / fmt::format("receipt-{}", rank); }

}  // namespace

class Saver::Work {
 public:
  explicit Work(SaverOptions options)
      : options_(std::move(options)),
        trained_{{options_.pieces, false}, {.file = shard_file_name(options_.rank)}},
        frozen_{{options_.pieces, true}, {.file = shard_file_name(options_.rank, true)}} {
    if (options_.resumed != nullptr) adopt_frozen(*options_.resumed);
  }

  void prepare() {
    if (snapshot_ || options_.streams) return;
    snapshot_ = std::make_unique<Pages>(trained_.image.bytes);
    page_toucher_.start([this] {
      constexpr std::size_t page_bytes = 4096;
      for (std::size_t offset = 0; offset < snapshot_->bytes().size(); offset += page_bytes) {
        page_toucher_.throw_if_cancelled();
        snapshot_->bytes()[offset] = std::byte{};
      }
    });
  }

  void save(const RunState& state, const FillPiece& fill) {
    if (!begin(state, fill)) return;
    confirmed_ = false;
    if (options_.streams) {
      stream(trained_, fill);
      pause_seconds_ = seconds_since(started_);
      return in_background([this] { finish(); });
    }
    page_toucher_.cancel();
    if (!snapshot_) snapshot_ = std::make_unique<Pages>(trained_.image.bytes);
    trained_.image.fill({0, trained_.image.bytes}, snapshot_->bytes(), fill);
    pause_seconds_ = seconds_since(started_);
    in_background([this] {
      for (std::int64_t start = 0; start < trained_.image.bytes; start += checksum_block_bytes) {
        write_block(trained_, start, snapshot_->bytes().subspan(start, trained_.image.block_at(start).size()));
      }
      finish();
    });
  }

  void save_and_wait(const RunState& state, const FillPiece& fill) {
    if (!begin(state, fill)) return;
    stream(trained_, fill);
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
  [[nodiscard]] fs::path path_of(const Shard& shard) const { return staging_ / "new" / shard.entry.file; }

  /// A file that has this rank's frozen pieces, where it would put them, holds what was just loaded from it.
  void adopt_frozen(const Checkpoint& resumed) {
    const ShardFile* const entry = resumed.shard(frozen_.entry.file);
    if (entry == nullptr || entry->bytes != frozen_.image.bytes) return;
    const fs::path path = resumed.folder() / entry->file;
    std::string header = frozen_.image.header;
    File(path, File::Mode::read).read_at(0, std::as_writable_bytes(std::span(header)));
    if (header != frozen_.image.header) return;
    frozen_.entry = *entry;
    last_frozen_.emplace(path);
  }

  /// Writes the frozen pieces only if their last file is gone or changed, or the file system has no hard links.
  void link_or_write_frozen(const FillPiece& fill) {
    frozen_is_linked_ = false;
    if (frozen_.image.places.empty()) return;
    if (last_frozen_ && last_frozen_->change() == FileStamp::Change::none) {
      in_background([this] {
        make_folders(staging_ / "new");
        std::error_code error;
        fs::create_hard_link(last_frozen_->path, path_of(frozen_), error);
        frozen_is_linked_ = !error;
      });
      writer_.wait(options_.while_waiting);
    }
    if (!frozen_is_linked_) stream(frozen_, fill);
    last_frozen_.emplace(path_of(frozen_)).path = checkpoint_folder(options_.run_dir, state_.step) / frozen_.entry.file;
  }

  void stream(Shard& shard, const FillPiece& fill) {
    if (!block_) block_ = std::make_unique<Pages>(checksum_block_bytes);
    for (std::int64_t start = 0; start < shard.image.bytes; start += checksum_block_bytes) {
      const std::span<std::byte> bytes = block_->bytes().first(shard.image.block_at(start).size());
      shard.image.fill(shard.image.block_at(start), bytes, fill);
      in_background([this, &shard, start, bytes] { write_block(shard, start, bytes); });
      writer_.wait(options_.while_waiting);
    }
  }

  /// False if this step is saved already.
  bool begin(const RunState& state, const FillPiece& fill) {
    wait();
    if (saved_step_ == state.step) return false;
    state_ = state;
    staging_ =
        options_.run_dir / "checkpoints" / fmt::format(".step-{}.{}{}", state.step, options_.attempt, partial_suffix);
    file_.reset();
    pause_seconds_ = 0;
    started_ = Clock::now();
    link_or_write_frozen(fill);
    return true;
  }

  void require_finite(const Piece& piece, Elements values) const {
    const DType dtype = piece.kind == weights_kind ? options_.run.dtype : piece.dtype;
    if (piece.nf4_block > 0 || all_finite(values.data, values.dtype, values.count, dtype)) return;
    throw RunError("in {}, the {} of {} are not finite, so the run has diverged; {}", name_of(dtype),
                   piece.kind == weights_kind ? "weights" : "moments", piece.name, advice_on_divergence);
  }

  void in_background(std::function<void()> task) {
    writer_.start([this, task = std::move(task)] {
      try {
        task();
      } catch (const std::exception& error) {
        // Gives the space back, unless a receipt has promised the shard to rank 0. The hidden folder stays, because
        // its removal is what tells the other ranks that all went well.
        file_.reset();
        if (!is_present(receipt_path(staging_, options_.rank))) {
          for (const Shard* shard : {&trained_, &frozen_}) remove_tree(path_of(*shard));
        }
        throw RunError("cannot save the checkpoint of step {}, and earlier ones are untouched: {}", state_.step,
                       error.what());
      }
    });
  }

  void write_block(Shard& shard, std::int64_t start, std::span<std::byte> bytes) {
    writer_.throw_if_cancelled();
    shard.image.for_each_piece(shard.image.block_at(start), bytes, [this](std::size_t piece, Range, Elements values) {
      require_finite(options_.pieces[piece], values);
    });
    if (start == 0) {
      make_folders(staging_ / "new");
      file_ = std::make_unique<File>(path_of(shard), File::Mode::create);
      shard.entry = {shard.image.bytes, {}, shard.entry.file};
    }
    shard.entry.checksums.push_back(checksum_of(bytes));
    file_->write(bytes);
    if (start + std::ssize(bytes) == shard.image.bytes) std::exchange(file_, nullptr)->sync();
  }

  void finish() {
    for (const auto& file : options_.carried) file->put_into(staging_ / "new");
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
    Manifest part{.state = state_};
    for (const Shard* shard : {&trained_, &frozen_}) {
      if (shard == &frozen_ && shard->image.places.empty()) continue;
      for (const ShardImage::Place& place : shard->image.places) {
        const Piece& piece = options_.pieces[place.piece];
        if (part.tensors.empty() || part.tensors.back().name != piece.name) part.tensors.push_back({piece.name});
        part.tensors.back().pieces[piece.kind].push_back(
            {piece.elements, piece.dtype, std::ssize(part.shards), place.bytes.begin, piece.window, piece.nf4_block});
      }
      part.shards.push_back(shard->entry);
    }
    for (const auto& file : options_.carried) part.shards.push_back(file->entry());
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
    for (const ShardFile& shard : manifest.shards) {
      std::error_code error;
      if (fs::hard_link_count(staging_ / "new" / shard.file, error) == 1 || error) total_bytes_ += shard.bytes;
    }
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
  Shard trained_;
  Shard frozen_;
  std::optional<FileStamp> last_frozen_;
  std::unique_ptr<Pages> snapshot_;
  std::unique_ptr<Pages> block_;
  std::optional<std::int64_t> saved_step_;
  std::atomic<bool> confirmed_ = true;

  // The save that is under way. While writer_ runs, only its task touches these.
  RunState state_;
  fs::path staging_;
  std::unique_ptr<File> file_;
  bool frozen_is_linked_ = false;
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
