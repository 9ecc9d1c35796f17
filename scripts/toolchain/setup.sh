# shellcheck shell=bash
# Shared by the scripts one folder up: creates the conda environments described beside this file,
# enters them, and builds. All messages go to stderr, so that stdout stays the caller's.

repo=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
cache=${ZEROTRAIN_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/zerotrain}

say() { printf 'zerotrain: %s\n' "$*" >&2; }
die() {
  say "$*"
  exit 1
}

# Runs a command while holding a lock file, so that clones and ranks can start at the same time.
locked() {
  local lock=$1
  shift
  mkdir -p "$(dirname "$lock")"
  (
    flock 9
    "$@" 9>&-
  ) 9>"$lock"
}

fetch_micromamba() {
  local target=$1 platform url
  case "$(uname -s)-$(uname -m)" in
    Linux-x86_64) platform=linux-64 ;;
    *) die "the pinned toolchain is for Linux on x86-64; build with Meson as docs/install.md shows" ;;
  esac
  url=${ZEROTRAIN_MICROMAMBA_URL:-https://github.com/mamba-org/micromamba-releases/releases/latest/download/micromamba-$platform}
  say "found none of micromamba, mamba and conda; fetching micromamba from $url"
  mkdir -p "$(dirname "$target")"
  if command -v curl >/dev/null; then
    curl --fail --silent --show-error --location --output "$target.part" "$url"
  else
    wget --quiet --output-document "$target.part" "$url"
  fi || die "could not fetch micromamba; install it, mamba or conda, or set ZEROTRAIN_MICROMAMBA_URL to a copy"
  chmod +x "$target.part"
  mv "$target.part" "$target"
}

# Prints the path of a program that creates conda environments.
find_installer() {
  command -v micromamba || command -v mamba || command -v conda || {
    [ -x "$cache/bin/micromamba" ] || fetch_micromamba "$cache/bin/micromamba"
    echo "$cache/bin/micromamba"
  }
}

create_environment() {
  local file=$1 prefix=$2 installer
  [ ! -e "$prefix/.complete" ] || return 0
  installer=$(find_installer) || exit 1
  say "creating the $(basename "$file" .yml) toolchain in $prefix (once; it takes a few minutes)"
  rm -rf "$prefix"
  # The override lets the CUDA toolchain install on a machine without a driver.
  export CONDA_OVERRIDE_CUDA=${CONDA_OVERRIDE_CUDA:-13.0}
  case "$(basename "$installer")" in
    micromamba) "$installer" create --quiet --yes --root-prefix "$cache/mamba" --prefix "$prefix" --file "$file" ;;
    *) CONDA_ALWAYS_YES=true "$installer" env create --quiet --prefix "$prefix" --file "$file" ;;
  esac >&2 || die "could not create the toolchain from $file; check the network and the free space in $cache, then run the command again"
  touch "$prefix/.complete"
}

# Prints the prefix of the environment NAME.yml, and creates it if it is not there. The prefix is
# named after the file's content, so clones at different commits do not disturb each other.
environment_prefix() {
  local file=$repo/scripts/toolchain/$1.yml prefix
  prefix=$cache/envs/$1-$(grep -v '^ *#' "$file" | sha256sum | cut -c1-12)
  [ -e "$prefix/.complete" ] || locked "$prefix.lock" create_environment "$file" "$prefix" || exit 1
  echo "$prefix"
}

# Puts an environment's programs first on PATH, and hides compiler settings meant for another one.
enter_environment() {
  CONDA_PREFIX=$(environment_prefix "$1") || exit 1
  export CONDA_PREFIX PATH=$CONDA_PREFIX/bin:$PATH PYTHONNOUSERSITE=1
  export PKG_CONFIG_PATH=$CONDA_PREFIX/lib/pkgconfig:$CONDA_PREFIX/share/pkgconfig
  unset CC CXX CFLAGS CXXFLAGS CPPFLAGS LDFLAGS PYTHONPATH PYTHONHOME
  export CCACHE_DIR=${CCACHE_DIR:-$cache/ccache} CCACHE_BASEDIR=$repo CCACHE_NOHASHDIR=1
  export CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime
}

# Prints the major version of this machine's NVIDIA driver, or nothing without one.
driver_version() {
  { cat /proc/driver/nvidia/version || PATH=$PATH:/usr/lib/wsl/lib nvidia-smi --query-gpu=driver_version --format=csv,noheader; } \
    2>/dev/null | grep -oE '\b[0-9]{3}\.[0-9]+' | head -n 1 | cut -d. -f1 || true
}

# Prints the toolchain that this machine calls for. CUDA 13 needs driver 580 or later.
wanted_toolchain() {
  local device=${ZEROTRAIN_DEVICE:-auto} driver
  driver=$(driver_version)
  case "$device" in
    cpu | cuda12) echo "$device" ;;
    cuda13) echo cuda ;;
    auto | cuda)
      if [ "$device" = auto ] && [ -z "$driver" ]; then echo cpu; elif [ "${driver:-580}" -lt 580 ]; then echo cuda12; else echo cuda; fi
      ;;
    *) die "ZEROTRAIN_DEVICE=$ZEROTRAIN_DEVICE is not known; use cpu, cuda, cuda12, cuda13 or auto" ;;
  esac
}

build_folder() { if [ "$1" = cpu ]; then echo "$repo/build"; else echo "$repo/build-$1"; fi; }

configure_and_compile() {
  local toolchain=$1 folder cuda=disabled
  folder=$(build_folder "$toolchain")
  shift
  [ "$toolchain" = cpu ] || cuda=enabled
  if [ "$(cat "$folder/.toolchain" 2>/dev/null)" != "$CONDA_PREFIX $repo" ]; then
    say "configuring $folder"
    find "$folder" -mindepth 1 ! -name .lock -delete
    CXX="ccache g++" CXX_LD=mold meson setup "$folder" "$repo" "-Dcuda=$cuda" --werror >"$folder/setup.log" 2>&1 || {
      cat "$folder/setup.log" >&2
      die "Meson could not configure the build"
    }
    echo "$CONDA_PREFIX $repo" >"$folder/.toolchain"
  fi
  if [ "$(ninja -C "$folder" -n "$@" 2>&1 | tail -n 1)" != "ninja: no work to do." ]; then
    say "building $*"
    ninja -C "$folder" -k 0 -j "${ZEROTRAIN_JOBS:-$(nproc)}" "$@" >&2 || die "the build failed"
  fi
}

# build TOOLCHAIN TARGET...: brings Ninja targets up to date. The caller's environment is left alone.
build() {
  (
    enter_environment "$1"
    locked "$(build_folder "$1")/.lock" configure_and_compile "$@"
  ) </dev/null || exit 1
}
