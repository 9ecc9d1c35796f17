project(
  'zerotrain',
  'cpp',
  version: '0.1.0',
  meson_version: '>=1.1',
  default_options: ['cpp_std=c++20', 'optimization=2', 'debug=false', 'warning_level=2', 'default_library=static'],
)

fs = import('fs')
cxx = meson.get_compiler('cpp')
# Designated initializers leave optional operands out on purpose.
add_project_arguments('-Wno-missing-field-initializers', '-Wshadow=local', language: 'cpp')
add_project_arguments('-DZT_VERSION="@0@"'.format(meson.project_version()), language: 'cpp')
includes = include_directories('.', 'src')
# For code that runs once a job or once a step, where build time counts for more than speed.
cold_code = ['optimization=1']

subdir('scripts/meson')

# From the bottom layer up: each may use only those before it.
subdir('src/support')
subdir('src/config')
subdir('src/graph')
subdir('models')
subdir('src/plan')
subdir('src/report')
subdir('src/data')
subdir('src/checkpoint')
subdir('src/kernels')
subdir('src/comm')
subdir('src/engine')
subdir('launcher')

zerotrain = executable(
  'zerotrain',
  launcher_sources,
  dependencies: launcher_process_dep,
  override_options: cold_code,
  link_depends: tables,
  build_rpath: '$ORIGIN/src/data',
  install: true,
  # The first folder has the module for tables, and the libraries that scripts/install bundles.
  install_rpath: '$ORIGIN/../lib/zerotrain:' + libtorch_libraries,
)
subdir('scripts/packaging')
subdir('scripts/benchmark')

if catch2_dep.found()
  subdir('tests')
endif
