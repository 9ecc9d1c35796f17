#include "config/hardware.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "config/commented_toml.hpp"
#include "config/datum.hpp"
#include "config/hardware_texts.hpp"
#include "support/error.hpp"
#include "support/files.hpp"
#include "support/folders.hpp"
#include "support/text.hpp"
#include "support/wording.hpp"

namespace zt {
namespace {

constexpr std::int64_t format_version = 1;
constexpr std::int64_t largest_file_bytes = 1 << 16;
constexpr std::array<std::string_view, 3> source_names{"data sheet", "measured", "nominal"};

struct Figure {
  std::string table;
  std::string name;
  double* value;
  double least = 1e-6;
  double most = 1e6;

  [[nodiscard]] std::string key() const { return table + '.' + name; }
};

std::vector<Figure> figures_of(Hardware& of) {
  Hardware::Efficiency& efficiency = of.efficiency;
  return {{"processor", "compute_capability", &of.processor.compute_capability, 80, 1000},
          {"processor", "units", &of.processor.units, 1},
          {"processor", "launch_microseconds", &of.processor.launch_microseconds, 0},
          {"processor", "thread_efficiency", &of.processor.thread_efficiency, 0.1, 1},
          {"teraflops", "fp32", &of.teraflops.fp32},
          {"teraflops", "tf32", &of.teraflops.tf32},
          {"teraflops", "bf16", &of.teraflops.bf16},
          {"teraflops", "fp16", &of.teraflops.fp16},
          {"teraflops", "fp8", &of.teraflops.fp8},
          {"memory", "gibibytes", &of.memory.gibibytes},
          {"memory", "gigabytes_per_second", &of.memory.gigabytes_per_second},
          {"efficiency", "products", &efficiency.products, 1e-3, 4},
          {"efficiency", "fp8_products", &efficiency.fp8_products, 1e-3, 4},
          {"efficiency", "experts", &efficiency.experts, 1e-3, 4},
          {"efficiency", "attention", &efficiency.attention, 1e-3, 4},
          {"efficiency", "fp32_attention", &efficiency.fp32_attention, 1e-3, 4},
          {"efficiency", "streams", &efficiency.streams, 1e-3, 4},
          {"efficiency", "kernels", &efficiency.kernels, 1e-3, 20},
          {"efficiency", "operands", &efficiency.operands},
          {"efficiency", "links", &efficiency.links, 1e-3, 4},
          {"efficiency", "overlap", &efficiency.overlap, 0, 1},
          {"node", "gigabytes_per_second", &of.node.gigabytes_per_second},
          {"node", "latency_microseconds", &of.node.latency_microseconds, 0},
          {"network", "gigabytes_per_second", &of.network.gigabytes_per_second},
          {"network", "latency_microseconds", &of.network.latency_microseconds, 0},
          {"host", "gibibytes", &of.host.gibibytes},
          {"host", "link_gigabytes_per_second", &of.host.link_gigabytes_per_second},
          {"host", "memory_gigabytes_per_second", &of.host.memory_gigabytes_per_second},
          {"host", "disk_gigabytes_per_second", &of.host.disk_gigabytes_per_second}};
}

std::optional<std::string_view> built_in(std::string_view name) {
  const auto* found = std::ranges::find(hardware_texts, name, [](const auto& entry) { return entry.first; });
  return found == hardware_texts.end() ? std::nullopt : std::optional(found->second);
}

std::string names_text() { return fmt::format("{}", fmt::join(hardware_names(), ", ")); }

/// Reads one file on top of its base.
class Reader {
 public:
  Reader(std::string_view text, std::string name) : name_(std::move(name)), document_(parse_toml(text, name_)) {}

  Hardware read() {
    const Datum* version = document_.find("version");
    if (version == nullptr || !same(*version, Datum::of_integer(format_version))) {
      throw InputError("{}: {}; `zerotrain doctor --measure FILE` writes a hardware file", name_,
                       version == nullptr ? "it has no line version = 1, so it is no hardware file"
                                          : fmt::format("it has version {}, and this zerotrain reads {}",
                                                        abridged(toml_text(*version), 40), format_version));
    }
    read_base();
    hardware_.name = name_;
    for (const Datum& item : document_.items) {
      if (item.is(Datum::Kind::table)) {
        for (const Datum& value : item.items) read_figure(item.name, value);
      } else if (item.name == "source") {
        read_source(item);
      } else if (item.name != "version" && item.name != "base") {
        read_figure("", item);
      }
    }
    problems_.raise_if_any();
    hardware_.cuda = hardware_.processor.compute_capability > 0;
    check_is_whole();
    return hardware_;
  }

 private:
  void refuse(const Datum& value, const std::string& text) {
    problems_.add(fmt::format("{}:{}", name_, value.line), text);
  }

  /// Only a GPU has a host apart from itself, and not every one has each format.
  void check_is_whole() {
    for (const Figure& figure : figures_of(hardware_)) {
      const bool is_of_a_gpu =
          figure.name == "compute_capability" || (figure.table == "host" && !figure.name.starts_with("disk"));
      if (*figure.value >= figure.least || figure.name == "tf32" || figure.name == "fp8" ||
          (is_of_a_gpu && !hardware_.cuda))
        continue;
      throw InputError(
          R"({}: {} is missing; give it, or take what is left out from other hardware, as with base = "h100")", name_,
          figure.key());
    }
  }

  void read_base() {
    const Datum* base = document_.find("base");
    if (base == nullptr) return;
    if (!built_in(lower_case(base->text))) {
      throw InputError(R"({}: base must name the hardware whose figures it changes, as in base = "h100"; there are {})",
                       name_, names_text());
    }
    hardware_ = load_hardware(base->text);
    for (const Figure& figure : figures_of(hardware_)) hardware_.inherited.insert(figure.table);
  }

  void read_source(const Datum& value) {
    const auto* found = std::ranges::find(source_names, value.text);
    if (found == source_names.end())
      return refuse(value, fmt::format("source must be one of \"{}\"", fmt::join(source_names, "\", \"")));
    hardware_.source = static_cast<Hardware::Source>(found - source_names.begin());
  }

  void read_figure(const std::string& table, const Datum& value) {
    const std::string key = table.empty() ? value.name : table + '.' + value.name;
    std::vector<std::string> keys{"base", "source"};
    for (const Figure& figure : figures_of(hardware_)) {
      if (keys.emplace_back(figure.key()) != key) continue;
      hardware_.inherited.erase(table);
      *figure.value = value.number;
      if (value.is_numeric() && value.number >= figure.least && value.number <= figure.most) return;
      return refuse(value, fmt::format("{} = {} is not valid; it must be a number from {:g} to {:g}{}", key,
                                       abridged(toml_text(value), 40), figure.least, figure.most,
                                       figure.name == "compute_capability" ? ", such as 90 for 9.0" : ""));
    }
    const std::optional<std::string> near = closest(key, keys);
    refuse(value, fmt::format("unknown key {}; {}", abridged(key, 60),
                              near ? "did you mean " + *near + "?" : "docs/planning.md lists the keys"));
  }

  std::string name_;
  Datum document_;
  Hardware hardware_;
  Problems problems_;
};

std::int64_t bytes_in(double gibibytes) { return std::llround(gibibytes * 0x1p30); }

}  // namespace

std::int64_t Hardware::device_bytes(int ranks_per_node) const {
  return bytes_in(memory.gibibytes / (cuda ? 1 : ranks_per_node));
}

std::int64_t Hardware::node_bytes(int ranks_per_node) const {
  return bytes_in(cuda ? std::min(host.gibibytes * ranks_per_node, 0x1p30) : memory.gibibytes);
}

std::vector<std::string> hardware_names() {
  std::vector<std::string> names;
  names.reserve(hardware_texts.size());
  for (const auto& [name, text] : hardware_texts) names.emplace_back(name);
  return names;
}

Hardware load_hardware(const std::string& name_or_file) {
  const std::string name = lower_case(name_or_file);
  if (const auto text = built_in(name)) return Reader(*text, name).read();
  if (is_present(name_or_file)) return Reader(read_text(name_or_file, largest_file_bytes), name_or_file).read();
  throw InputError("--hardware: {} is neither a file nor one of {}; `zerotrain doctor --measure FILE` writes a file",
                   shell_word(name_or_file), names_text());
}

std::optional<std::string> hardware_name_of(std::string_view gpu_name, std::int64_t memory_bytes) {
  const std::string spelt = replace_all(lower_case(gpu_name), " ", "");
  // These bear a whole card's name, and have a part of its speed.
  for (const std::string_view other : {"mig", "laptop", "pcie", "nvl"}) {
    if (spelt.find(other) != std::string::npos) return std::nullopt;
  }
  for (const std::string& name : hardware_names()) {
    const auto ratio = static_cast<double>(memory_bytes) / static_cast<double>(load_hardware(name).device_bytes(1));
    if (spelt.find(name.substr(0, name.find('-'))) != std::string::npos && std::abs(ratio - 1) < 0.1) return name;
  }
  return std::nullopt;
}

std::string hardware_toml(const Hardware& hardware, const std::string& base, std::string_view comment) {
  std::string text = fmt::format("{}version = {}\nbase = \"{}\"\nsource = \"{}\"\n", toml_comment(comment),
                                 format_version, base, name_of(hardware.source));
  Hardware ours = hardware;
  Hardware theirs = load_hardware(base);
  const std::vector<Figure> figures = figures_of(ours);
  const std::vector<Figure> inherited = figures_of(theirs);
  std::string table;
  for (std::size_t i = 0; i < figures.size(); ++i) {
    const Figure& figure = figures[i];
    if (*figure.value == *inherited[i].value) continue;
    if (std::exchange(table, figure.table) != figure.table) text += fmt::format("\n[{}]\n", table);
    text += fmt::format("{} = {:.4g}\n", figure.name, std::clamp(*figure.value, figure.least, figure.most));
  }
  return text;
}

std::string_view name_of(Hardware::Source source) { return source_names.at(static_cast<std::size_t>(source)); }

std::string describe_source(const Hardware& hardware) {
  constexpr std::array texts{"an estimate from its data sheet", "measured", "nominal speeds, and not measured"};
  return texts.at(static_cast<std::size_t>(hardware.source));
}

}  // namespace zt
