# Builds the CUDA binary for drivers that cannot run CUDA 13. It differs from cuda.yml in CUDA and in the compiler.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - gxx=14.3.0 # The newest that this nvcc accepts.
  - meson=1.12.0
  - python=3.13 # For Meson.
  - ninja=1.13.2
  - pkg-config=0.29.2
  - ccache=4.14
  - mold=2.40.4
  - libtorch=2.10.0=cuda129_mkl*
  - cli11=2.7.2
  - tomlplusplus=3.3.0
  - spdlog=1.17.0
  - nlohmann_json=3.12.0
  - libhwy=1.4.0
  - pcre2=10.47
  - libutf8proc=2.11.3
  - xxhash=0.8.3
  - zlib=1.3.2
  - zstd=1.5.7
  - libparquet=24.0.0=*cpu
  - libcurl=8.23.0
  - cuda-version=12.9
  - cuda-nvcc=12.9.86
  - cuda-cudart-dev=12.9.79
  - nccl=2.29.3.1
  # LibTorch's CUDA headers include these libraries' headers.
  - libcublas-dev=12.9.1.4
  - libcusolver-dev=11.7.5.82
  - libcusparse-dev=12.5.10.65
