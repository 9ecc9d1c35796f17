cuda_kernel_sources = []
foreach name : kernel_names
  if name != 'product'
    cuda_kernel_sources += files(name + '.cu')
  endif
endforeach
if not with_cuda
  subdir_done()
endif

# Machine code for Ampere, Ada and Hopper, and PTX that the driver compiles for later GPUs.
architectures = ['--generate-code=arch=compute_80,code=sm_80', '--generate-code=arch=compute_90,code=[sm_90,compute_90]']
if run_command(nvcc, '--version', check: true).stdout().contains('release 12.9')
  # This build is for old drivers, which cannot read its PTX.
  architectures += ['--generate-code=arch=compute_100,code=sm_100', '--generate-code=arch=compute_120,code=sm_120']
endif

# Meson's own CUDA support would make nvcc the linker of everything that depends on these.
compile_cuda = generator(
  nvcc,
  output: '@BASENAME@.o',
  depfile: '@BASENAME@.d',
  arguments: [
    '-ccbin=' + cxx.cmd_array()[-1],
    '-std=c++20',
    '-O2',
    '--expt-relaxed-constexpr',
    '-Xcompiler=-fPIC',
    architectures,
    # A kernel that does not fit its registers fails the build.
    '-Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error',
    '-I' + meson.project_source_root() / 'src',
    '-isystem=' + cuda_folders[2].split(':')[0],
    '-MD', '-MF', '@DEPFILE@',
    '-c', '@INPUT@', '-o', '@OUTPUT@',
  ],
)
cuda_kernels_dep = declare_dependency(
  link_with: static_library(
    'cuda-kernels',
    'status.cpp',
    compile_cuda.process(cuda_kernel_sources),
    dependencies: [support_dep, cudart_dep],
  ),
  dependencies: [support_dep, cudart_dep],
)
