# These tests replace the CUDA runtime with an emulator, so they belong to the CPU build.
if with_cuda
  subdir_done()
endif

emulator_dep = declare_dependency(include_directories: 'emulator', compile_args: '-Wno-unknown-pragmas')
# The CUDA kernels, compiled for the host against the emulator's headers.
all_cuda_kernels = configure_file(
  command: ['printf', '#include "%s"  // NOLINT(bugprone-suspicious-include)\n', cuda_kernel_sources],
  capture: true,
  output: 'kernels.cpp',
)
emulated_kernels = static_library(
  'emulated-kernels',
  'emulator/emulator.cpp',
  all_cuda_kernels,
  dependencies: [support_dep, emulator_dep],
  cpp_args: ['-fno-strict-aliasing'],
  override_options: ['optimization=1'],
  build_by_default: false,
)

unit_tests += {
  'cuda': {
    'sources': files(
      '../../src/comm/cuda/nccl_calls.cpp',
      '../../src/engine/cuda/attention_routes.cpp',
      '../../src/engine/cuda/destinations.cpp',
      '../../src/engine/cuda/gpu_kernels.cpp',
      '../../src/engine/cuda/host_link.cpp',
      '../../src/engine/cuda/staging.cpp',
      '../../src/kernels/cuda/status.cpp',
      'emulator/libtorch_ops.cpp',
      'host_logic_test.cpp',
      'kernels_test.cpp',
      'training_test.cpp',
    ),
    'dependencies': [hostile_dep, engine_dep, torch_dep, emulator_dep, declare_dependency(link_with: emulated_kernels)],
  },
}
