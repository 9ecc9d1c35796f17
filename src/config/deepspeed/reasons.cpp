#include <algorithm>
#include <array>
#include <span>

#include "config/datum.hpp"
#include "config/deepspeed/import.hpp"

namespace zt {
namespace {

struct Reason {
  std::string_view names;  ///< Of keys or tables at any depth, with spaces between. "stage3_" is left out.
  std::string_view text;
};

constexpr auto of_the_result = std::to_array<Reason>({
    {"zenflow reflow", "every step updates every weight before the next one begins"},
    {"zero_quantized_weights zero_quantized_nontrainable_weights zero_quantized_gradients",
     "nothing is quantized on the wire; see precision.reduce_dtype"},
    {"hysteresis consecutive_hysteresis min_loss_scale", "the loss scale halves at every overflow"},
    {"amp torch_autocast", "there is no autocast; set precision.dtype"},
    {"fp16_master_weights_and_grads bf16_master_weights_and_grads bf16_optimizer_states fp32_optimizer_states",
     "master weights always are fp32; for the moments, see optimizer.state_dtype"},
    {"prescale_gradients gradient_predivide_factor gradient_allreduce_op",
     "the loss is the mean over all of the step's tokens, on all ranks"},
    {"amsgrad bias_correction", "AdamW has bias correction, and no AMSGrad"},
    {"nesterov dampening", "SGD has plain momentum only"},
    {"last_batch_iteration", "a run resumes its schedule from its checkpoint"},
    {"dataloader_drop_last", "a step that passes the end of the data runs on into the next epoch"},
});

constexpr auto harmless = std::to_array<Reason>({
    {"offload_optimizer offload_param cpu_offload_use_pin_memory aio sub_group_size zero_force_ds_cpu_optimizer",
     "it tunes DeepSpeed's offloading; ours pins the host's memory and sizes its own buffers, and [offload] has its "
     "keys"},
    {"activation_checkpointing",
     "it only tunes checkpoints that the model's code asks for; set activation_checkpointing.mode"},
    {"prefetch_bucket_size max_live_parameters max_reuse_distance module_granularity_threshold leaf_module",
     "ZeRO-3 gathers a whole block at a time, zero.prefetch_units ahead"},
    {"param_persistence_threshold model_persistence_threshold", "ZeRO-3 shards small tensors too"},
    {"gather_16bit_weights_on_model_save gather_fp16_weights_on_model_save", "final/ always holds the whole model"},
    {"allgather_bucket_size allgather_size", "gathers use the buckets of the reductions"},
    {"allgather_partitions disable_allgather reduce_scatter use_multi_rank_bucket_allreduce "
     "use_all_reduce_for_fetch_params allgather_sequential legacy_stage1",
     "the ZeRO stage decides the kind of collective"},
    {"mics_hierarchical_params_gather", "NCCL chooses how a gather crosses nodes"},
    {"auto_cast", "the inputs are token ids, which need no cast"},
    {"steps_per_print dump_state memory_breakdown log_level csv_monitor", "metrics.jsonl gets a line for every step"},
    {"tensorboard wandb comet", "every run writes TensorBoard's event files, and talks to no service"},
    {"wall_clock_breakdown flops_profiler comms_logger timers", "--trace FILE shows where a step's time goes"},
    {"checkpoint elastic_checkpoint load_from_fp32_weights elasticity nebula",
     "a checkpoint loads under any layout; see [checkpoint]"},
    {"compile", "it configures torch.compile; see compile.mode, which is on by default"},
    {"autotuning", "--dry-run predicts the cost of a setting without running it"},
    {"zero_allow_untested_optimizer ignore_unused_parameters memory_efficient_linear legacy_fusion foreach fused "
     "set_grad_none immediate_grad_update",
     "it tunes DeepSpeed's own workings, and is not needed"},
    {"tensor_parallel", "parallel.tensor is the only setting of tensor parallelism"},
});

std::string_view find_reason(std::span<const Reason> reasons, std::string_view name) {
  constexpr std::string_view old_prefix = "stage3_";
  for (std::string& part : split_trimmed(name, '.')) {
    if (part.starts_with(old_prefix)) part.erase(0, old_prefix.size());
    for (const Reason& reason : reasons) {
      const std::vector<std::string> names = split_trimmed(reason.names, ' ');
      if (std::ranges::find(names, part) != names.end()) return reason.text;
    }
  }
  return {};
}

}  // namespace

std::string_view why_not_carried(std::string_view name) {
  return is_harmless(name) ? find_reason(harmless, name) : find_reason(of_the_result, name);
}

bool is_harmless(std::string_view name) { return !find_reason(harmless, name).empty(); }

}  // namespace zt
