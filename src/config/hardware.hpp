#pragma once

// A kind of machine, as a hardware file describes it. The figures of a CPU are those of one core.

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace zt {

struct Link {
  double gigabytes_per_second = 0;  ///< Out of one rank.
  double latency_microseconds = 0;  ///< Of one hop.
};

struct Hardware {
  enum class Source : std::uint8_t { data_sheet, measured, nominal };

  std::string name;  ///< As --hardware takes it.
  Source source = Source::nominal;
  bool cuda = false;

  struct Processor {
    double compute_capability = 0;  ///< 90 for 9.0.
    double units = 1;               ///< A GPU's multiprocessors, or a node's cores.
    double launch_microseconds = 0;
    double thread_efficiency = 1;
  } processor;
  /// Of dense products. 0 for a format that it lacks.
  struct Teraflops {
    double fp32 = 0, tf32 = 0, bf16 = 0, fp16 = 0, fp8 = 0;
  } teraflops;
  struct Memory {
    double gibibytes = 0;  ///< A GPU's, or a node's.
    double gigabytes_per_second = 0;
  } memory;
  /// The shares of those figures, and of the links', that work reaches.
  struct Efficiency {
    double products = 1, fp8_products = 1, experts = 1, attention = 1, fp32_attention = 1;
    double streams = 1, kernels = 1, operands = 1;
    double links = 1, overlap = 0;
  } efficiency;
  Link node, network;
  /// For each rank. A CPU is its own host, and has only the disk.
  struct Host {
    double gibibytes = 0, link_gigabytes_per_second = 0, memory_gigabytes_per_second = 0;
    double disk_gigabytes_per_second = 0;
  } host;

  std::set<std::string> inherited;  ///< The tables of which its file left everything to its base.

  /// What each of a node's ranks may take of its device.
  [[nodiscard]] std::int64_t device_bytes(int ranks_per_node) const;
  /// What they may take of the host together.
  [[nodiscard]] std::int64_t node_bytes(int ranks_per_node) const;
};

/// Of the descriptions that are built in.
std::vector<std::string> hardware_names();

/// One of those, or a file. Anything wrong is an InputError.
Hardware load_hardware(const std::string& name_or_file);

/// The built-in description of a GPU that its driver calls so, if there is one.
std::optional<std::string> hardware_name_of(std::string_view gpu_name, std::int64_t memory_bytes);

/// A file that has what differs from the built-in `base`.
std::string hardware_toml(const Hardware& hardware, const std::string& base, std::string_view comment);

/// As a file spells it.
std::string_view name_of(Hardware::Source source);

/// "an estimate from its data sheet".
std::string describe_source(const Hardware& hardware);

}  // namespace zt
