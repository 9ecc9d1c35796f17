# Finds the libraries that zerotrain stands on.

threads_dep = dependency('threads')
openmp_dep = dependency('openmp')
pack = get_option('pack')
if pack == ''
  fmt_dep = dependency('fmt', include_type: 'system')
  spdlog_dep = dependency('spdlog', include_type: 'system')
  json_dep = dependency('nlohmann_json', include_type: 'system')
  cli11_dep = dependency('CLI11', include_type: 'system')
  highway_dep = dependency('libhwy', include_type: 'system')
  pcre2_dep = dependency('libpcre2-8', include_type: 'system')
  utf8proc_dep = dependency('libutf8proc', include_type: 'system')
  xxhash_dep = dependency('libxxhash', include_type: 'system')
  zlib_dep = dependency('zlib', include_type: 'system')
  zstd_dep = dependency('libzstd', include_type: 'system')
else
  # No pkg-config is needed. spdlog is used as headers only, because its library wants a recent libstdc++.
  packed_headers = declare_dependency(compile_args: '-isystem' + pack / 'include')
  packed = {}
  foreach name : ['fmt', 'hwy', 'pcre2-8', 'utf8proc', 'xxhash', 'z', 'zstd']
    packed += {name: declare_dependency(dependencies: [packed_headers, cxx.find_library(name, dirs: pack / 'lib')])}
  endforeach
  fmt_dep = packed['fmt']
  spdlog_dep = declare_dependency(compile_args: '-DSPDLOG_FMT_EXTERNAL', dependencies: fmt_dep)
  json_dep = packed_headers
  cli11_dep = packed_headers
  highway_dep = packed['hwy']
  pcre2_dep = packed['pcre2-8']
  utf8proc_dep = packed['utf8proc']
  xxhash_dep = packed['xxhash']
  zlib_dep = packed['z']
  zstd_dep = packed['zstd']
endif
# A packed folder has neither of these, and the machine's own may not suit its other libraries.
parquet_dep = dependency('parquet', version: '>=21', include_type: 'system', required: get_option('tables').disable_auto_if(pack != ''))
download_deps = []
foreach name : ['libcurl', 'libcrypto']
  download_deps += dependency(name, include_type: 'system', required: get_option('downloads').disable_auto_if(pack != ''))
endforeach
catch2_dep = dependency('catch2-with-main', include_type: 'system', required: get_option('tests'))
# toml++ is used as headers only, and some packages of it have no pkg-config file.
cxx.has_header('toml++/toml.h', dependencies: fmt_dep, required: true)

find_libtorch = run_command('find-libtorch', get_option('libtorch'), check: false)
if find_libtorch.returncode() != 0
  error(find_libtorch.stderr().strip())
endif
libtorch_root = find_libtorch.stdout().strip()
libtorch_libraries = libtorch_root / 'lib'
message('LibTorch: ' + libtorch_root)
torch_dep = declare_dependency(
  # Searched last, so that the copies of other libraries' headers inside a torch package do not hide ours.
  compile_args: ['-idirafter', libtorch_root / 'include'],
  dependencies: [cxx.find_library('torch_cpu', dirs: libtorch_libraries), cxx.find_library('c10', dirs: libtorch_libraries)],
)

cuda_option = get_option('cuda').require(
  fs.exists(libtorch_libraries / 'libtorch_cuda.so'),
  error_message: 'the LibTorch in @0@ was built without CUDA; pass -Dlibtorch=FOLDER or -Dcuda=disabled'.format(libtorch_root),
)
nvcc = find_program('nvcc', '/usr/local/cuda/bin/nvcc', required: cuda_option)
with_cuda = nvcc.found()
if with_cuda
  find_cuda = run_command('find-cuda', nvcc.full_path(), libtorch_root, check: false)
  if find_cuda.returncode() != 0
    error(find_cuda.stderr().strip() + ', or pass -Dcuda=disabled')
  endif
  cuda_folders = find_cuda.stdout().strip().split('\n')
  cuda_headers = []
  foreach folder : cuda_folders[2].split(':')
    cuda_headers += '-idirafter' + folder
  endforeach
  cudart_dep = declare_dependency(
    compile_args: cuda_headers,
    link_args: [cuda_folders[0], '-Wl,-rpath,' + fs.parent(cuda_folders[0])],
  )
  torch_cuda_dep = declare_dependency(
    compile_args: ['-DUSE_C10D_NCCL', '-isystem' + cuda_folders[1]],
    dependencies: [
      torch_dep,
      cxx.find_library('torch_cuda', dirs: libtorch_libraries),
      cxx.find_library('c10_cuda', dirs: libtorch_libraries),
      cudart_dep,
    ],
  )
endif

# Only the files that include LibTorch get its compiler flags. All others have the same command in the CPU and the CUDA
# build, so ccache compiles them once for both.
torch_link_dep = (with_cuda ? torch_cuda_dep : torch_dep).partial_dependency(link_args: true, links: true)
