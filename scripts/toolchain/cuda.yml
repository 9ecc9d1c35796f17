# Builds the CUDA binary. A change here makes scripts/env create a new environment, of about 5 GB.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - gxx=15.3.0
  - meson=1.12.0
  - python=3.13 # For Meson.
  - ninja=1.13.2
  - pkg-config=0.29.2
  - ccache=4.14
  - mold=2.40.4
  - libtorch=2.10.0=cuda130_mkl*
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
  - cuda-version=13.0
  - cuda-nvcc=13.0.88
  - cuda-cudart-dev=13.0.96
  - nccl=2.29.3.1
  # LibTorch's CUDA headers include these libraries' headers.
  - libcublas-dev=13.1.0.3
  - libcusolver-dev=12.0.4.66
  - libcusparse-dev=12.6.3.3
