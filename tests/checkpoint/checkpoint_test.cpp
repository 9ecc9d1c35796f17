#include <barrier>
#include <future>
#include <thread>

#include "checkpoint/run_folder.hpp"
#include "tests/checkpoint/saved_runs.hpp"

using namespace zt;
using namespace zt::test;

namespace {

Config config_for(const fs::path& folder) {
  Config config;
  config.run.output_dir = folder;
  return config;
}

fs::path shard_of(const fs::path& run_dir, std::int64_t step, int rank) {
  return checkpoint_folder(run_dir, step) / shard_file_name(rank);
}

std::int64_t newest_step(const fs::path& run_dir) { return newest_whole_checkpoint(run_dir, "").value().state().step; }

/// Runs `task` as each of several ranks, and gives what each returned or threw.
Names on_ranks(int ranks, const std::function<std::string(const Peers&)>& task) {
  Names texts(ranks);
  Names results(ranks);
  std::barrier meeting(ranks);
  const auto run = [&](int rank) {
    const auto all_gather = [&](const std::string& own) {
      texts[rank] = own;
      meeting.arrive_and_wait();
      Names all = texts;
      meeting.arrive_and_wait();
      return all;
    };
    try {
      results[rank] = task({rank, ranks, all_gather});
    } catch (const InputError& error) {
      results[rank] = error.what();
    }
  };
  std::vector<std::thread> threads;
  threads.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) threads.emplace_back(run, rank);
  for (std::thread& thread : threads) thread.join();
  return results;
}

}  // namespace

TEST_CASE("any range reads back, whatever number of ranks saved it") {
  for (const int ranks : {1, 3, 4}) {
    const Scratch scratch;
    const Checkpoint saved = SavingJob{scratch.path(), ranks}.save(5);
    saved.verify(0, 1);
    for (const Range range : {Range{0, 77}, Range{18, 20}, Range{24, 60}, Range{76, 77}, Range{30, 30}}) {
      for (const StateKind kind : {"weights", "first_moment", "second_moment"}) {
        CHECK(read_floats(saved, "matrix.weight", range, kind) == made_up("matrix.weight", kind, range, 5));
      }
    }
    CHECK(read_floats(saved, "frozen.weight", {2, 15}) == made_up("frozen.weight", weights_kind, {2, 15}, 5));
    CHECK_FALSE(saved.holds("frozen.weight", "first_moment"));
    CHECK_FALSE(read_safetensors_header(shard_of(scratch.path(), 5, ranks - 1)).empty());
    CHECK(names_in(scratch / "checkpoints") == Names{"step-5"});
  }
}

TEST_CASE("the run's state and description survive exactly") {
  Scratch scratch;
  SavingJob job{scratch.path()};
  job.run.config_toml = "path = \"a\\\\b \\\"é\\\"\"\r\n";
  job.run.schedule_steps = 1234;
  job.run.dtype = DType::f16;
  job.run.data_fingerprint = "abc";
  job.saver(0).save_and_wait({9, 7, 0.1 + 0.2, 3, std::int64_t{1} << 40U}, job.filler(0, 9));
  const Checkpoint saved(checkpoint_folder(scratch.path(), 9));
  CHECK(saved.state().updates == 7);
  CHECK(saved.state().loss_scale == 0.1 + 0.2);
  CHECK(saved.state().steps_since_scale_change == 3);
  CHECK(saved.state().samples_consumed == std::int64_t{1} << 40U);
  CHECK(saved.run().config_toml == job.run.config_toml);
  CHECK(saved.run().schedule_steps == 1234);
  CHECK(saved.run().dtype == DType::f16);
  CHECK(saved.run().data_fingerprint == "abc");
}

TEST_CASE("a shard of several blocks is the same with and without a snapshot, and one share checks each block") {
  Scratch scratch;
  const Parameters large{parameter("frozen.weight", {3, 5}, false), parameter("matrix.weight", {701, 1001})};
  SavingJob snapshotted{.run_dir = scratch / "a", .parameters = large};
  snapshotted.saver(0).prepare();
  const Checkpoint saved = snapshotted.save(1);
  SavingJob streamed{.run_dir = scratch / "b", .parameters = large};
  streamed.saver(0).save_and_wait({.step = 1}, streamed.filler(0, 1));
  CHECK(Checkpoint(checkpoint_folder(scratch / "b", 1)).manifest().checksum == saved.manifest().checksum);
  REQUIRE(saved.manifest().shards[0].checksums.size() == 3);

  flip_byte(shard_of(scratch / "a", 1, 0), checksum_block_bytes + 5);
  CHECK_NOTHROW(saved.verify(0, 3));
  CHECK_THROWS_WITH(saved.verify(1, 3), ContainsSubstring("checksum"));
  CHECK_NOTHROW(saved.verify(2, 3));
}

TEST_CASE("nothing is committed or retired, and no rank stops waiting, until the slowest rank has written") {
  Scratch scratch;
  int beats = 0;
  SavingJob job{.run_dir = scratch.path(), .ranks = 3, .keep = 1};
  bool late_rank_is_awaited = false;
  job.while_waiting = [&] {
    if (!late_rank_is_awaited || ++beats != 5) return;
    CHECK(checkpoint_steps(scratch.path()) == Steps{1});
    job.start(2, 2);
  };
  job.save(1);
  job.start(0, 2);
  job.start(1, 2);
  late_rank_is_awaited = true;
  job.saver(1).wait();
  CHECK(beats >= 5);
  CHECK(checkpoint_steps(scratch.path()) == Steps{2});
}

TEST_CASE("a killed attempt's files are not taken for this one's, and the next start clears them") {
  Scratch scratch;
  RunFolder(config_for(scratch.path()), false, {}).begin({});
  {
    SavingJob killed{scratch.path(), 4, "killed"};
    killed.start(1, 2);
    while (!is_present(scratch / "checkpoints/.step-2.killed.partial/receipt-1")) std::this_thread::yield();
  }
  CHECK_FALSE(newest_whole_checkpoint(scratch.path(), ""));
  const Checkpoint saved = SavingJob{scratch.path(), 2, "second"}.save(2);
  CHECK(read_floats(saved, "matrix.weight", {0, 77}) == made_up("matrix.weight", weights_kind, {0, 77}, 2));
  RunFolder(config_for(scratch.path()), false, {}).begin({});
  CHECK(names_in(scratch / "checkpoints") == Names{"step-2"});
}

TEST_CASE("a rank that cannot write throws, and the only older checkpoint stays") {
  Scratch scratch;
  SavingJob job{.run_dir = scratch.path(), .ranks = 2, .keep = 1};
  job.save(1);
  scratch.write("checkpoints/.step-2.first.partial/new/rank-00001.safetensors/in-the-way", "");
  job.start(0, 2);
  job.start(1, 2);
  CHECK_THROWS_WITH(job.saver(1).wait(), ContainsSubstring("step 2") && ContainsSubstring("rank-00001"));
  CHECK(job.saver(0).poll());
  CHECK(newest_step(scratch.path()) == 1);
}

TEST_CASE("pieces that leave a gap are never committed") {
  Scratch scratch;
  const SavingJob job{scratch.path(), 2};
  Saver half({scratch.path(), "a", 0, 1, 0, job.run, list_tensors(job.parameters), job.pieces(0)});
  CHECK_THROWS_WITH(half.save_and_wait({.step = 1}, job.filler(0, 1)), ContainsSubstring("exactly once"));
  CHECK(checkpoint_steps(scratch.path()).empty());
}

TEST_CASE("retention keeps the newest by number, and a step is saved once") {
  Scratch scratch;
  SavingJob job{.run_dir = scratch.path(), .keep = 2};
  scratch.write("checkpoints/step-1-mine/notes", "");
  for (const int step : {8, 9, 10, 11}) job.save(step);
  job.saver(0).save_and_wait({.step = 11}, {});
  CHECK(names_in(scratch / "checkpoints") == Names{"step-1-mine", "step-10", "step-11"});
}

TEST_CASE("every rank passes over a damaged checkpoint, which is set aside so that its step can be saved again") {
  Scratch scratch;
  SavingJob first{scratch.path(), 2};
  for (const int step : {1, 2, 3}) first.save(step);
  const fs::path manifest = checkpoint_folder(scratch.path(), 3) / "manifest.json";
  SECTION("truncated") { fs::resize_file(shard_of(scratch.path(), 3, 1), 700); }
  SECTION("flipped") { flip_byte(shard_of(scratch.path(), 3, 1), 1000); }
  SECTION("missing") { fs::remove(shard_of(scratch.path(), 3, 0)); }
  SECTION("no manifest") { fs::remove(manifest); }
  SECTION("another count of samples") { flip_byte(manifest, content_of(manifest).find("samples_consumed") + 19); }
  const Names steps = on_ranks(3, [&](const Peers& peers) {
    RunFolder folder(config_for(scratch.path()), false, peers);
    folder.begin(first.run);
    return std::to_string(folder.start().value().state().step);
  });
  CHECK(steps == Names{"2", "2", "2"});
  CHECK(is_present(scratch / "damaged/step-3"));
  SavingJob{scratch.path(), 1, "second", 2}.save(3).verify(0, 1);
  CHECK(checkpoint_steps(scratch.path()) == Steps{2, 3});
}

TEST_CASE("a folder whose checkpoints are all damaged is refused, with the ways out") {
  Scratch scratch;
  SavingJob{scratch.path()}.save(1);
  flip_byte(shard_of(scratch.path(), 1, 0), 20);
  CHECK_THROWS_WITH(RunFolder(config_for(scratch.path()), false, {}),
                    ContainsSubstring("damaged") && ContainsSubstring("--fresh") && ContainsSubstring("output_dir"));
}

TEST_CASE("a newer format is refused by its version, and not passed over") {
  Scratch scratch;
  SavingJob job{scratch.path()};
  job.save(1);
  scratch.write("checkpoints/step-2/manifest.json", R"({"format": "zerotrain checkpoint", "version": 7})");
  CHECK_THROWS_WITH(newest_step(scratch.path()), ContainsSubstring("version 7") && !ContainsSubstring("damaged"));
}

TEST_CASE("a checkpoint names the tensors that do not fit a model") {
  Scratch scratch;
  Problems problems;
  SavingJob{scratch.path()}.save(1).check(
      {parameter("matrix.weight", {11, 7}), parameter("new", {1}), parameter("tiny.bias", {2})}, problems);
  REQUIRE(problems.lines().size() == 3);
  CHECK_THROWS_WITH(problems.raise_if_any(), ContainsSubstring("matrix.weight has shape [7, 11]") &&
                                                 ContainsSubstring("new is missing") &&
                                                 ContainsSubstring("frozen.weight"));
}

TEST_CASE("checkpoint.from counts only while the folder has no checkpoint of its own") {
  Scratch scratch;
  SavingJob old{scratch / "old"};
  old.save(4);
  old.save(6);
  Config config = config_for(scratch / "new");
  config.checkpoint.from = checkpoint_folder(scratch / "old", 4);
  CHECK(RunFolder(config, false, {}).start().value().state().step == 4);
  config.checkpoint.from = scratch / "old";
  CHECK(RunFolder(config, false, {}).start().value().state().step == 6);
  CHECK_FALSE(RunFolder(config, false, {}).resumes());
  config.checkpoint.from = checkpoint_folder(scratch / "old", 5);
  CHECK_THROWS_WITH(RunFolder(config, false, {}), ContainsSubstring("steps 4, 6"));
  SavingJob{scratch / "new"}.save(9);
  CHECK(RunFolder(config, false, {}).start().value().state().step == 9);
}

TEST_CASE("two live jobs cannot share a folder, and ranks must see the same one") {
  Scratch scratch;
  // Both wait a few seconds before they give up, so they run side by side.
  auto apart = std::async(std::launch::async, on_ranks, 2, [&](const Peers& peers) {
    return RunFolder(config_for(scratch / std::to_string(peers.rank)), false, peers).attempt();
  });
  {
    const RunFolder first(config_for(scratch / "out"), false, {});
    CHECK_THROWS_WITH(RunFolder(config_for(scratch / "out"), true, {}), ContainsSubstring("in use by another job"));
  }
  CHECK_NOTHROW(RunFolder(config_for(scratch / "out"), false, {}));
  for (const std::string& error : apart.get())
    CHECK_THAT(error, ContainsSubstring("rank 1") && ContainsSubstring("share"));
}

TEST_CASE("someone else's files are refused, and --fresh moves them aside") {
  for (const char* name : {"config.toml", "metrics.jsonl", "final/model.bin", "checkpoints/last.ckpt"}) {
    Scratch scratch;
    scratch.write(name, "theirs");
    scratch.write("notes.txt", "");
    CHECK_THROWS_WITH(RunFolder(config_for(scratch.path()), false, {}), ContainsSubstring("--fresh"));
    CHECK(names_in(scratch.path()).size() == 2);
    RunFolder(config_for(scratch.path()), true, {}).begin({.config_toml = "ours"});
    CHECK(content_of(scratch / "earlier-1" / name) == "theirs");
    CHECK(content_of(scratch / "config.toml") == "ours");
    CHECK(is_present(scratch / "notes.txt"));
  }
}

TEST_CASE("a run killed before its first checkpoint starts again, and its metrics outlive another config") {
  Scratch scratch;
  const Config config = config_for(scratch.path());
  RunFolder(config, false, {}).begin({.config_toml = "one"});
  scratch.write("metrics.jsonl", "{}\n");
  RunFolder(config, false, {}).begin({.config_toml = "one"});
  CHECK_FALSE(is_present(scratch / "earlier-1"));
  RunFolder(config, false, {}).begin({.config_toml = "two"});
  CHECK(content_of(scratch / "earlier-1/metrics.jsonl") == "{}\n");
  scratch.write("final/model.safetensors", "all that is left of a run");
  CHECK_THROWS_WITH(check_output_dir(config, false), ContainsSubstring("final"));
}

TEST_CASE("--fresh refuses to move the job's own input") {
  Scratch scratch;
  Config config = config_for(scratch.path());
  config.data.train = {{(scratch / "corpus.txt").string()}};
  CHECK_NOTHROW(check_output_dir(config, true));
  config.model.from = (scratch / "final").string();
  CHECK_THROWS_WITH(check_output_dir(config, true), ContainsSubstring("model.from"));
}
