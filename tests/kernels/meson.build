emulated_pairs = static_library(
  'emulated-pairs',
  simd_sources,
  cpp_args: [instruction_sets['portable'], simd_arguments, '-DZT_SIMD=emulated_pairs', '-DZT_BF16_UNITS'],
  dependencies: cpu_kernels_uses,
  override_options: ['optimization=1'],
  build_by_default: false,
)

unit_tests += {
  'kernels': {
    'sources': files('contract_test.cpp', 'machines.cpp', 'pairs_test.cpp', 'products_test.cpp', 'rounding_test.cpp', 'rows_test.cpp'),
    'dependencies': [cpu_kernels_dep, torch_dep, declare_dependency(link_with: emulated_pairs)],
  },
}
