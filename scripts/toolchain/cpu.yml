# Builds and tests the CPU binary. A change here makes scripts/env create a new environment.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - cxx-compiler=2.0.0
  - gxx=15.3.0
  - meson=1.12.0
  - ninja=1.13.2
  - pkg-config=0.29.2
  - ccache=4.14
  - mold=2.40.4
  - libtorch=2.14.1=cpu_mkl*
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
  - libparquet=25.0.0=*cpu
  - libcurl=8.23.0
  # Only the tests and the benchmark use the rest.
  - catch2=3.16.0
  - python=3.13
  - pytorch=2.14.1
  - transformers=5.9.0
  - peft=0.18.1
  - pyarrow-core=25.0.0
  - pytest=9.1.1
  - pytest-xdist=3.8.0
  - onednn=3.13.4=omp*
  - openmpi=5.0.11
