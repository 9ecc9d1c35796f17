#include <catch2/catch_test_macros.hpp>

#include "tests/plan/inspect.hpp"

using namespace zt;
using namespace zt::synthetic;

namespace {

StagePlan only_stage(const Config& made, int ranks = 3, const Shape& shape = {}) {
  return verified_plan(made, model(shape), ranks).stages.front();
}

std::int64_t count(const StagePlan& stage, Sort sort) { return std::ssize(positions(stage.train, sort)); }

/// Whether some replica's part of a bucket begins inside a tensor.
bool cuts_a_tensor(const Layout& layout) {
  return std::ranges::any_of(layout.buckets, [&](const Bucket& bucket) {
    return std::ranges::any_of(layout.groups[bucket.group].placements, [&](const Placement& place) {
      return std::ranges::any_of(bucket.bounds, [&](std::int64_t bound) {
        return bound > place.elements.begin && bound < place.elements.end;
      });
    });
  });
}

}  // namespace

TEST_CASE("gradients are reduced once a step below ZeRO-2, and in every micro-batch from there on") {
  for (int stage = 0; stage <= 3; ++stage) {
    const StagePlan plan = only_stage(config(stage, 1, 5));
    const std::int64_t buckets = std::ssize(plan.layout.buckets);
    CHECK(count(plan, is_reduction) == buckets * (stage < 2 ? 1 : 5));
    if (stage < 3) CHECK(count(plan, is_gather) == (stage == 0 ? 0 : buckets));
  }
}

TEST_CASE("under hybrid sharding a gradient crosses between the groups once a step, and a weight never") {
  for (int stage = 1; stage <= 3; ++stage) {
    Config made = config(stage, 1, 5);
    made.zero.shard_size = 3;
    const StagePlan plan = only_stage(made, 6);
    const std::int64_t buckets = std::ssize(plan.layout.buckets);
    CHECK(count(plan, is_sum_along<Axis::replica>) == buckets);
    CHECK(count(plan, is_sum_along<Axis::shard>) == buckets * (stage < 2 ? 1 : 5));
    for (const Collective& gather : collectives(plan.train, is_gather)) CHECK(gather.axes == Axes{Axis::shard});
  }
}

TEST_CASE("round-robin deals whole tensors, where the default cuts equal aligned slices") {
  Config made = config(2, 1, 2);
  const Layout sliced = only_stage(made).layout;
  CHECK(cuts_a_tensor(sliced));
  for (const Bucket& bucket : sliced.buckets) {
    CHECK(bucket.part(0).size() == bucket.part(2).size());
    CHECK(bucket.part(1).begin * 4 % 128 == 0);
  }
  made.zero.round_robin_gradients = true;
  CHECK_FALSE(cuts_a_tensor(only_stage(made).layout));
}

TEST_CASE("no collective is larger than reduce_bucket_size") {
  for (const bool round_robin : {false, true}) {
    Config made = config(1, 1, 2);
    made.zero.reduce_bucket_size = 500;
    made.zero.round_robin_gradients = round_robin;
    for (const Bucket& bucket : only_stage(made).layout.buckets) CHECK(bucket.whole().size() <= 500);
  }
}

TEST_CASE("compute runs beside a transfer only with overlap_comm") {
  for (int stage = 0; stage <= 3; ++stage) {
    Config made = config(stage, 1, 2);
    made.zero.reduce_bucket_size = 3000;
    CHECK(overlapped(only_stage(made).train, is_reduction) > 0);
    made.zero.overlap_comm = false;
    const Program awaited = only_stage(made).train;
    CHECK(overlapped(awaited, is_reduction) + overlapped(awaited, is_gather) == 0);
  }
}

TEST_CASE("without contiguous_gradients each tensor has a collective of its own") {
  Config made = config(2, 1, 1);
  CHECK(count(only_stage(made), is_reduction) == std::ssize(model().units));
  made.zero.contiguous_gradients = false;
  CHECK(count(only_stage(made), is_reduction) == std::ssize(model().parameters));
}

TEST_CASE("ZeRO-3 holds the weights of one unit more than it prefetches, and two units' gradients") {
  const auto of = [](Purpose purpose) {
    return [=](const Buffer& buffer) { return buffer.purpose == purpose ? 1 : 0; };
  };
  for (const int prefetch : {0, 1, 3}) {
    Config made = config(3, 1, 3);
    made.zero.prefetch_units = prefetch;
    const StagePlan stage = only_stage(made, 3, {.blocks = 16});
    CHECK(most_alive(stage, stage.train, of(Purpose::parameters)) == prefetch + 1);
    CHECK(most_alive(stage, stage.train, of(Purpose::gradients)) == 2);
  }
}

TEST_CASE("a tied embedding is gathered and reduced once in a micro-batch") {
  const StagePlan stage = only_stage(config(3, 1, 4), 2, {.blocks = 8, .tied = true});
  const BucketId table = stage.layout.groups.front().buckets.front();
  CHECK(std::ranges::count(collectives(stage.train, is_gather), table, &Collective::bucket) == 4);
  CHECK(std::ranges::count(collectives(stage.train, is_reduction), table, &Collective::bucket) == 4);
}

TEST_CASE("frozen tensors cost no gradient and no optimizer state") {
  const Shape shape{.blocks = 8, .frozen_prefix = 9};
  const Config made = config(1, 1, 1, shape);
  const BytesByPurpose bytes =
      predict(verified_plan(made, model(shape), 1), made, model(shape), false).ranks.front().peak_by_purpose;
  CHECK(bytes[Purpose::gradients] < bytes[Purpose::parameters] / 10);
  CHECK(bytes[Purpose::optimizer] == 2 * bytes[Purpose::gradients]);
}
