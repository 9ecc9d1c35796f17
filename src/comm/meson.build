comm_sources = files(
  'cpu/communicator.cpp',
  'cpu/connect.cpp',
  'cpu/shared_memory.cpp',
  'rendezvous/agreement.cpp',
  'rendezvous/channel.cpp',
  'rendezvous/coordinator.cpp',
  'rendezvous/lifeline.cpp',
  'rendezvous/network.cpp',
  'rendezvous/session.cpp',
)
comm_uses = [support_dep, torch_link_dep]
comm_libtorch_sources = files('cpu/gloo.cpp', 'rendezvous/store.cpp')
comm_libtorch_uses = [support_dep, torch_dep]
subdir('cuda')

# Every reduced element passes through these loops. Without traps, the 16-bit conversions vectorise too.
comm_sums = static_library(
  'comm_sums',
  'cpu/sum.cpp',
  dependencies: support_dep,
  cpp_args: ['-fopenmp-simd', '-fno-trapping-math'],
  override_options: ['optimization=3'],
)
comm_libtorch = static_library(
  'comm_libtorch',
  comm_libtorch_sources,
  # Not as a system folder: it must come before a LibTorch that CPPFLAGS name, as an activated conda environment's do.
  include_directories: include_directories('cpu/gloo_declarations'),
  dependencies: comm_libtorch_uses,
  override_options: cold_code,
)
comm_dep = declare_dependency(
  link_with: static_library(
    'comm',
    comm_sources,
    link_with: [comm_sums, comm_libtorch],
    dependencies: comm_uses,
    override_options: cold_code,
  ),
  dependencies: comm_uses,
)
