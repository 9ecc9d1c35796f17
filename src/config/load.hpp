#pragma once

// From run.toml and the command line to a checked Config, and back to text.

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "config/config.hpp"
#include "support/error.hpp"

namespace zt {

inline constexpr std::int64_t most_micro_batches = 65'536;
inline constexpr int most_pipeline_stages = 1024;

struct ConfigRequest {
  std::filesystem::path file;
  std::vector<std::string> sets;    ///< "table.key=value", applied in order, after `unsets`.
  std::vector<std::string> unsets;  ///< Keys or tables.
  int nodes = 1;                    ///< How many machines share the ranks.
  /// A layout is yet to be chosen. If the file's does not suit the ranks and it gives a global size, that is no
  /// problem, and the other two sizes become 0.
  bool layout_is_open = false;
};

/// Reads and checks a config for `world_size` ranks; 0 stands for request.nodes x launch.nproc_per_node.
///
/// It throws only if the file cannot be read or is not TOML. Everything else goes to `problems`, and the result then
/// still holds valid values: Config::is_usable says which tables are worth checking further. The three batch sizes
/// are filled in, and launch.nproc_per_node becomes the number of ranks on each node. It opens no other file, and
/// leaves the inline [model] keys (origins "model.KEY") to the model.
Config load_config(const ConfigRequest& request, int world_size, Problems& problems);

/// The same with `text` standing for the content of request.file, which need not exist.
Config load_config_text(std::string_view text, const ConfigRequest& request, int world_size, Problems& problems);

/// Reads what to_toml wrote, whatever the number of ranks was. Any problem is an InputError that starts with `where`.
Config load_saved_config(std::string_view text, std::string_view where);

/// The number of ranks that a config was loaded for.
int world_size_of(const Config& config);

/// Keys that were set and have no effect, and choices that run as another.
std::vector<std::string> config_notices(const Config& config, int world_size);

/// "ZeRO-3 in groups of 8".
std::string describe_zero(const Config& config);

/// " x 2 context x 8 tensor", or nothing.
std::string describe_parallel(const Config& config);

/// ", optimizer on disk, weights on the host", or nothing.
std::string describe_offload(const Config& config);

/// "bf16 with fp8 products".
std::string describe_formats(const Config& config);

/// The resolved config, with absolute paths. It runs as it is, with no notice that the original did not have.
std::string to_toml(const Config& config);

/// A key's value as --set takes it.
std::string value_text(const Config& config, const std::string& key);

/// A key with different values in two configs, each as TOML text or "not set".
struct Change {
  std::string key;
  std::string saved;
  std::string now;
};

/// The differences that would make a resumed run another run, less the keys and tables named in `allowed`.
/// An unset lr_schedule.total_steps is none: it takes the saved one.
std::vector<Change> resume_conflicts(const Config& saved, const Config& now,
                                     const std::vector<std::string>& allowed = {});

/// Records each name given to --allow-change that is neither a key nor a table.
void check_allowed_changes(const std::vector<std::string>& names, Problems& problems);

}  // namespace zt
