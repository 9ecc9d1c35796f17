#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <set>

#include "comm/cpu/connect.hpp"
#include "support/random.hpp"
#include "tests/comm/hostile.hpp"
#include "tests/comm/ranks.hpp"

namespace zt {
namespace {

using Catch::Matchers::ContainsSubstring;
using Bounds = std::vector<std::int64_t>;

struct Buffer {
  DType dtype = DType::f32;
  std::vector<std::byte> bytes;

  Buffer(std::vector<float> values, DType type) : dtype(type), bytes(values.size() * size_of(type)) {
    convert_on_host(values.data(), DType::f32, all());
  }
  Elements all() { return {bytes.data(), dtype, std::ssize(bytes) / size_of(dtype)}; }
  std::vector<float> values() {
    std::vector<float> wide(all().count);
    convert_on_host(bytes.data(), dtype, {wide.data(), DType::f32, all().count});
    return wide;
  }
};

bool same_bits(Elements a, Elements b) { return a.count == 0 || std::memcmp(a.data, b.data, a.bytes()) == 0; }

/// Catch's own assertions are not for other threads.
void require(bool holds, const std::string& promise) {
  if (!holds) throw std::runtime_error("broken: " + promise);
}

/// Each rank's values, and their sum by a plain loop: in rank order, in fp32, rounded once.
struct Case {
  Bounds bounds;
  std::vector<Buffer> inputs;
  Buffer sum{{}, DType::f32};

  Case(Bounds parts, DType dtype) : bounds(std::move(parts)) {
    std::vector<float> total(bounds.back() - bounds.front());
    for (std::size_t rank = 0; rank + 1 < bounds.size(); ++rank) {
      std::vector<float> values(total.size());
      fill_uniform(rank, 0, 3.0F, values);
      values = inputs.emplace_back(values, dtype).values();
      for (std::size_t i = 0; i < total.size(); ++i) total[i] = rank == 0 ? values[i] : total[i] + values[i];
    }
    sum = Buffer(total, dtype);
  }
  [[nodiscard]] Range part(int rank) const { return Range{bounds[rank], bounds[rank + 1]}.shifted(-bounds[0]); }
};

/// Parts that are uneven, empty, and longer than a piece and a ring.
std::vector<Case> cases_for(int size, bool large) {
  const Bounds sizes = large ? Bounds{300'001, 0, 270'007, 5} : Bounds{7, 0, 4099, 1};
  std::vector<Case> cases;
  for (const DType dtype : {DType::f32, DType::bf16, DType::f16}) {
    Bounds bounds{40};
    for (int rank = 0; rank < size; ++rank) bounds.push_back(bounds.back() + sizes[(rank + cases.size()) % 4]);
    cases.emplace_back(bounds, dtype);
  }
  cases.emplace_back(Bounds(size + 1, 9), DType::f32);
  return cases;
}

Teams teams_of(int rank, int size) {
  std::vector<int> world(size);
  std::iota(world.begin(), world.end(), 0);
  std::vector<int> same_parity;
  std::ranges::copy_if(world, std::back_inserter(same_parity), [&](int other) { return other % 2 == rank % 2; });
  return {world, same_parity, {rank}, {}};
}

void check_collectives(int rank, Communicator& communicator, Case test) {
  Buffer reduced = test.inputs[rank];
  Buffer scattered = test.inputs[rank];
  Buffer in_place = test.inputs[rank];
  Buffer gathered = test.sum;
  const Range own = test.part(rank);
  for (const Ticket ticket : {
           communicator.all_reduce(Team::world, reduced.all()),
           communicator.reduce_scatter(Team::world, scattered.all(), scattered.all().slice(own), test.bounds),
           communicator.all_gather(Team::world, in_place.all().slice(own), in_place.all(), test.bounds),
           communicator.all_gather(Team::world, test.inputs[rank].all().slice(own), gathered.all(), test.bounds),
       }) {
    communicator.wait(ticket);
  }
  require(reduced.bytes == test.sum.bytes, "all_reduce");
  require(same_bits(scattered.all().slice(own), test.sum.all().slice(own)), "reduce_scatter");
  require(in_place.bytes == gathered.bytes, "all_gather in place");
  for (int other = 0; other < std::ssize(test.inputs); ++other) {
    const Range part = test.part(other);
    require(same_bits(gathered.all().slice(part), test.inputs[other].all().slice(part)), "all_gather");
  }
}

/// Odd ranks send and receive in two calls, the others in one.
void check_exchange(int rank, Communicator& communicator, Case test) {
  const auto size = static_cast<int>(test.inputs.size());
  const int previous = (rank + size - 1) % size;
  Buffer received = test.sum;
  const std::vector<Parcel> sends{{test.inputs[rank].all(), (rank + 1) % size}};
  const std::vector<Parcel> receives{{received.all(), previous}};
  if (rank % 2 == 1) {
    communicator.wait(communicator.exchange(Team::world, {}, receives));
    communicator.wait(communicator.exchange(Team::world, sends, {}));
  } else {
    communicator.wait(communicator.exchange(Team::world, sends, receives));
  }
  require(received.bytes == test.inputs[previous].bytes, "exchange");
}

void check_everything(int rank, Communicator& communicator, const std::vector<Case>& cases) {
  for (const Case& test : cases) {
    check_collectives(rank, communicator, test);
    check_exchange(rank, communicator, test);
  }
  const Teams teams = teams_of(rank, static_cast<int>(cases.front().inputs.size()));
  for (const Team team : {Team{1}, Team{2}}) {
    const std::vector<int>& members = teams[static_cast<int>(team)];
    double sum = rank + 0x1p-40;
    communicator.wait(communicator.all_reduce(team, {&sum, DType::f64, 1}));
    require(sum == std::accumulate(members.begin(), members.end(), 0x1p-40 * std::ssize(members)), "a team's own sum");
  }
}

std::vector<Teams> all_teams(int size) {
  std::vector<Teams> teams(size);
  for (int rank = 0; rank < size; ++rank) teams[rank] = teams_of(rank, size);
  return teams;
}

Elements one(float& value) { return {&value, DType::f32, 1}; }

TEST_CASE("collectives over uneven and empty parts have the bits of a sum in rank order, on each transport") {
  const auto* const transport = GENERATE("auto", "gloo");
  const int size = GENERATE(1, 2, 3, 4);
  CAPTURE(transport, size);
  setenv("ZEROTRAIN_TRANSPORT", transport, 1);
  const std::vector<Case> cases = cases_for(size, true);
  const auto errors = LocalJob{size}.run([&](Session& session) {
    check_everything(session.rank(), *session.connect(teams_of(session.rank(), size)), cases);
    session.finish();
  });
  unsetenv("ZEROTRAIN_TRANSPORT");
  CHECK(errors == std::vector<std::string>(size));
}

TEST_CASE("collectives are the same where some peers are reached through memory and the rest through Gloo") {
  const std::vector<Case> cases = cases_for(4, true);
  const LocalJob job{4};
  const auto errors = job.run([&](Session& session) {
    const int rank = session.rank();
    const Routes near = find_routes(session, job.store, "near");
    if (rank == 0) setenv("ZEROTRAIN_TRANSPORT", "gloo", 1);
    session.barrier();
    Patience patience(60, {});
    Routes routes = find_routes(session, Store::connect("127.0.0.1", job.store.port(), patience), "far");
    require(routes[rank ^ 1]->advances_in_background() && !near[rank ^ 1]->advances_in_background(), "two transports");
    routes[rank ^ 1] = near[rank ^ 1];
    Pulse pulse;
    check_everything(rank, *make_cpu_communicator(rank, teams_of(rank, 4), routes, pulse), cases);
    session.finish();
  });
  unsetenv("ZEROTRAIN_TRANSPORT");
  CHECK(errors == std::vector<std::string>(4));
}

TEST_CASE("a communicator can be destroyed while a transfer waits for a peer") {
  setenv("ZEROTRAIN_TRANSPORT", GENERATE("auto", "gloo"), 1);
  const auto errors = LocalJob{2}.run([](Session& session) {
    float value = 1;
    auto communicator = session.connect(teams_of(session.rank(), 2));
    if (session.rank() == 0) communicator->all_reduce(Team::world, one(value));
    session.barrier();
    communicator.reset();
    session.finish();
  });
  unsetenv("ZEROTRAIN_TRANSPORT");
  CHECK(errors == std::vector<std::string>(2));
}

TEST_CASE("the hostile communicator gives the same bits, whatever the seed") {
  for (int size = 1; size <= 4; ++size) {
    const std::vector<Case> cases = cases_for(size, false);
    for (std::uint64_t seed = 0; seed < 8; ++seed) {
      CHECK_NOTHROW(run_hostile(all_teams(size), seed, [&](int rank, Communicator& communicator) {
        check_everything(rank, communicator, cases);
      }));
    }
  }
}

TEST_CASE("the hostile communicator exposes a read or a write before the wait, and a seed replays it") {
  const auto race = [](std::uint64_t seed) {
    std::string seen;
    run_hostile(all_teams(2), seed, [&](int rank, Communicator& communicator) {
      float value = 1;
      const Ticket ticket = communicator.all_reduce(Team::world, one(value));
      const float early = rank == 0 ? std::exchange(value, 10) : 0;
      communicator.wait(ticket);
      if (rank == 0) seen = fmt::format("{} then {}", std::abs(early), value);
    });
    return seen;
  };
  std::set<std::string> outcomes;
  for (std::uint64_t seed = 0; seed < 60; ++seed) {
    outcomes.insert(race(seed));
    CHECK(race(seed) == race(seed));
  }
  CHECK(outcomes == std::set<std::string>{"1 then 11", "nan then 2", "2 then 10"});
}

TEST_CASE("the hostile communicator leaves NaN in the parts that a reduce-scatter gives up") {
  std::vector<std::vector<float>> values(2, {1, 2});
  const Bounds bounds{0, 1, 2};
  run_hostile(all_teams(2), 0, [&](int rank, Communicator& communicator) {
    const Elements whole{values[rank].data(), DType::f32, 2};
    communicator.wait(
        communicator.reduce_scatter(Team::world, whole, whole.slice({bounds[rank], bounds[rank + 1]}), bounds));
  });
  CHECK((values[0][0] == 2 && std::isnan(values[0][1]) && std::isnan(values[1][0]) && values[1][1] == 4));
}

TEST_CASE("the hostile communicator turns hangs into errors") {
  const std::uint64_t seed = GENERATE(0, 1, 2, 3);
  const auto run = [&](const std::function<void(int, Communicator&, float&)>& body) {
    run_hostile(all_teams(2), seed, [&](int rank, Communicator& communicator) {
      float value = 1;
      body(rank, communicator, value);
    });
  };
  const auto both_send_first = [](int rank, Communicator& communicator, float& value) {
    float received = 0;
    communicator.exchange(Team::world, std::vector<Parcel>{{one(value), 1 - rank}}, {});
    communicator.wait(communicator.exchange(Team::world, {}, std::vector<Parcel>{{one(received), 1 - rank}}));
  };
  const auto one_leaves = [](int rank, Communicator& communicator, float& value) {
    if (rank == 0) communicator.wait(communicator.all_reduce(Team::world, one(value)));
  };
  const auto sizes_differ = [](int rank, Communicator& communicator, float& value) {
    communicator.wait(communicator.all_reduce(Team::world, {&value, DType::f32, rank}));
  };
  const auto one_throws = [](int rank, Communicator& communicator, float& value) {
    if (rank == 1) throw RunError("the disk is full");
    communicator.wait(communicator.all_reduce(Team::world, one(value)));
  };
  const auto never_waits = [](int, Communicator& communicator, float& value) {
    communicator.all_reduce(Team::pipeline, one(value));
  };
  CHECK_THROWS_WITH(run(both_send_first), ContainsSubstring(fmt::format("seed {}: deadlock", seed)));
  CHECK_THROWS_WITH(run(one_leaves), ContainsSubstring("deadlock; rank 0 awaits all-reduce"));
  CHECK_THROWS_WITH(run(sizes_differ), ContainsSubstring("mismatch"));
  CHECK_THROWS_WITH(run(one_throws), "the disk is full");
  CHECK_THROWS_WITH(run(never_waits), ContainsSubstring("never awaited"));
}

}  // namespace
}  // namespace zt
