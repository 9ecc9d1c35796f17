# The conda package, for rattler-build. docs/install.md has the commands.
context:
  version: 0.1.0
  libtorch_build: ${{ "cuda" ~ (cuda | replace(".", "")) if device == "cuda" else "cpu" }}_mkl*

package:
  name: zerotrain
  version: ${{ version }}

source:
  path: ../..

build:
  number: 0
  string: ${{ device }}_h${{ hash }}_0
  skip: not linux
  script:
    # The project sets the optimisation of each of its libraries; conda's flags would override that.
    - export CPPFLAGS="-isystem ${PREFIX}/include" CXXFLAGS=
    - >-
      meson setup build-conda --prefix="${PREFIX}" -Dlibtorch="${PREFIX}" -Dtests=disabled
      -Dcuda=${{ "enabled" if device == "cuda" else "disabled" }}
    - meson compile -C build-conda --jobs "${CPU_COUNT}"
    - meson install -C build-conda --no-rebuild

requirements:
  build:
    - ${{ compiler('cxx') }}
    - ${{ stdlib('c') }}
    - meson
    - ninja
    - pkg-config
    - if: device == "cuda"
      then:
        - cuda-nvcc ${{ cuda }}.*
  host:
    - if: device == "cuda"
      then:
        - libtorch 2.10.* ${{ libtorch_build }}
        - cuda-version ${{ cuda }}.*
        - cuda-cudart-dev
        - nccl
        # LibTorch's CUDA headers include these libraries' headers.
        - libcublas-dev
        - libcusolver-dev
        - libcusparse-dev
      else:
        - libtorch 2.14.* cpu_mkl*
    - cli11
    - fmt
    - libcurl
    - libhwy
    - libparquet
    - libarrow
    - libutf8proc
    - llvm-openmp  # LibTorch's OpenMP runtime, which the kernels share.
    - nlohmann_json
    - openssl
    - pcre2
    - spdlog
    - tomlplusplus
    - xxhash
    - zlib
    - zstd
  run:
    - libtorch * ${{ libtorch_build }}

tests:
  - package_contents:
      bin:
        - zerotrain
      files:
        - share/bash-completion/completions/zerotrain
        - share/zsh/site-functions/_zerotrain
        - share/fish/vendor_completions.d/zerotrain.fish
  - script:
      - test "$(zerotrain --version)" = "zerotrain ${{ version }}"
      - zerotrain --config "${PREFIX}/share/zerotrain/configs/quickstart.toml" --set run.output_dir=run --set run.steps=20
      - test -s run/final/model.safetensors

about:
  summary: Trains a language model from a TOML file, with ZeRO and pipeline parallelism
