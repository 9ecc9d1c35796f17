cpu_kernels_uses = [support_dep, highway_dep]

# simd/ is compiled once for each of these, and cpu_kernels.cpp picks one when the program runs.
instruction_sets = {'portable': ['-DHWY_DISABLED_TARGETS=HWY_ALL_SVE']}
if host_machine.cpu_family() == 'x86_64'
  instruction_sets += {
    'avx2': ['-DHWY_BASELINE_TARGETS=HWY_AVX2'],
    'avx512': ['-DHWY_BASELINE_TARGETS=HWY_AVX3'],
    'avx512_bf16': ['-DHWY_BASELINE_TARGETS=HWY_AVX3_ZEN4', '-DZT_BF16_UNITS'],
  }
endif
simd_arguments = [
  '-DHWY_COMPILE_ONLY_STATIC',
  # Left to fuse as it likes, the compiler could round a row's tail differently, and so a shard's last elements.
  '-ffp-contract=off',
  '-fno-math-errno',
  '-fno-trapping-math',
  '-fopenmp-simd',
  # Or else each of a tile's loops keeps the sums in other registers, and moves them in every round.
  cxx.get_supported_arguments('-fira-region=one'),
]
simd_sources = files('simd/panels.cpp', 'simd/simd.cpp')
foreach name : kernel_names
  simd_sources += files('simd' / name + '.cpp')
endforeach
simd_libraries = []
foreach name, arguments : instruction_sets
  simd_libraries += static_library(
    'cpu_kernels_' + name,
    simd_sources,
    cpp_args: [arguments, simd_arguments, '-DZT_SIMD=' + name],
    dependencies: cpu_kernels_uses,
  )
endforeach

cpu_kernels_dep = declare_dependency(
  link_with: static_library(
    'cpu_kernels',
    files('cpu_kernels.cpp', 'workers.cpp'),
    link_with: simd_libraries,
    dependencies: cpu_kernels_uses,
  ),
  dependencies: cpu_kernels_uses,
)
