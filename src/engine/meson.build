engine_core_sources = files(
  'batches.cpp',
  'disk_space.cpp',
  'divisibility.cpp',
  'evaluation.cpp',
  'executor.cpp',
  'fitting.cpp',
  'job.cpp',
  'optimizer.cpp',
  'orthogonaliser.cpp',
  'rank_devices.cpp',
  'rank_state.cpp',
  'references.cpp',
  'run_start.cpp',
  'segments.cpp',
  'speed_notices.cpp',
  'spill_file.cpp',
  'starting_model.cpp',
  'step_trace.cpp',
  'trainer.cpp',
  'training.cpp',
  'untrained_tokens.cpp',
  'verdict.cpp',
)
engine_uses = [comm_dep, cpu_kernels_dep, checkpoint_dep, data_dep, report_dep, models_dep]
# These see LibTorch's headers.
engine_sources = files('aten.cpp', 'cpu_device.cpp', 'ops/calls.cpp', 'ops/expert_passes.cpp')
engine_libtorch_uses = [torch_dep, openmp_dep]
subdir('runners')
subdir('generation')
subdir('cuda')
subdir('doctor')
engine_dep = declare_dependency(
  link_with: [
    static_library('engine', engine_core_sources, dependencies: engine_uses, override_options: cold_code),
    static_library('engine_libtorch', engine_sources, dependencies: engine_uses + engine_libtorch_uses, override_options: cold_code),
  ],
  dependencies: engine_uses,
)
