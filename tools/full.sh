# The parts of `./dev full`, which sources this file.

# configure_variant NAME CMAKE_OPTIONS...: configures build-NAME.
configure_variant() {
  need_compiler
  cmake -S . -B "build-$1" -G Ninja -DULPGATE_WERROR=ON "${@:2}" >/dev/null
}

configure_clang_variant() {
  need_clang
  CXX="clang++-$llvm $(get_gcc_flag)" configure_variant "$@"
}

run_marked_tests() {
  build_everything
  "$venv/bin/pytest" -m "$1"
}

full_lint() { lint all; }

full_browser() {
  need_packages chromium
  need_python playwright
  run_marked_tests browser
}

full_libraries() {
  need_torch
  need_python jax onnx onnxruntime 'mlx[cpu]'
  run_marked_tests libraries
}

full_loaders() {
  need_torch
  need_python accelerate bitsandbytes compressed-tensors 'mlx[cpu]'
  need_llama
  run_marked_tests loaders
}

full_engines() {
  need_torch
  need_python onnx onnxruntime onnxscript jax
  need_llama
  local root=$PWD/build/llama
  # Only ggml's and llama.cpp's own headers and libraries may come from that release.
  mkdir -p "$root"/{include,usr/bin}
  cp "$root"/usr/include/{ggml,gguf,llama}*.h "$root/include"
  c++ -std=c++23 -Wall -Wextra -Werror -isystem "$root/include" examples/llama_cpp_dump.cpp -o "$root/usr/bin/llama-dump" \
    -static-libstdc++ -Wl,--allow-shlib-undefined "$root"/usr/lib/x86_64-linux-gnu/lib{llama,ggml,ggml-base}.so
  need_linters
  "clang-tidy-$llvm" --quiet examples/llama_cpp_dump.cpp -- -std=c++23 -isystem "$root/include" "$(get_gcc_flag)"
  run_marked_tests engines
}

# Needs 32 GB of free disk.
full_real-size() {
  need_torch
  run_marked_tests real_size
  ctest --test-dir build --output-on-failure --no-tests=error -R "$real_size_tests"
}

full_long() {
  build_program
  build/ulpgate gate --long --filter proof/softcap
}

full_emulator() {
  build_everything
  LD_LIBRARY_PATH=build/cuda_emulator build/ulpgate gate --path cuda
  LD_LIBRARY_PATH=build/cuda_emulator build/ulpgate gate --path cuda --self-test
}

# Needs an NVIDIA GPU, and compute-sanitizer from the CUDA toolkit.
full_cuda() {
  build_everything
  need_torch
  local libraries=("$venv"/lib/*/site-packages/nvidia/cu13/lib)
  PATH=$venv/bin:$PATH LD_LIBRARY_PATH=${libraries[0]}${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} tools/cuda_checks.sh
}

sanitizers=-fsanitize=address,undefined\ -fno-sanitize-recover=all\ -gline-tables-only\ -D_GLIBCXX_ASSERTIONS

full_sanitizers() {
  configure_clang_variant sanitizers -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS="-O1 $sanitizers"
  cmake --build build-sanitizers
  ctest --test-dir build-sanitizers --output-on-failure -j "$jobs"
  # A report aborts, so that it cannot pass for a verdict. ASan's own memory would fail the tests of limits.
  need_python numpy ml_dtypes gguf pytest
  ASAN_OPTIONS=abort_on_error=1 UBSAN_OPTIONS=abort_on_error=1 ULPGATE_PROGRAM=$PWD/build-sanitizers/ulpgate \
    "$venv/bin/pytest" tools/cli -k 'not memory'
}

# ThreadSanitizer must see oneTBB's own synchronization, so that is built with it too.
full_threads() {
  need_clang
  need_packages dpkg-dev
  local tbb=$PWD/build-threads/tbb
  if [[ ! -d $tbb/prefix ]]; then
    own_apt "$tbb" "$(dpkg --print-architecture)" "deb-src $debian bookworm main" source onetbb
    cmake -S "$tbb"/onetbb-*/ -B "$tbb/build" -G Ninja -DCMAKE_C_COMPILER="clang-$llvm" -DCMAKE_CXX_COMPILER="clang++-$llvm" \
      -DCMAKE_POLICY_VERSION_MINIMUM=3.5 -DTBB_SANITIZE=thread -DTBB_{TEST,STRICT}=OFF -DTBBMALLOC_BUILD=OFF -DCMAKE_INSTALL_PREFIX="$tbb/prefix" >/dev/null
    cmake --build "$tbb/build" --target install >/dev/null
  fi
  configure_clang_variant threads -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS='-O1 -fsanitize=thread -gline-tables-only' -DTBB_ROOT="$tbb/prefix"
  cmake --build build-threads --target ulpgate_tests ulpgate_cli
  local run=(env TSAN_OPTIONS=halt_on_error=1 setarch -R)
  "${run[@]}" build-threads/ulpgate_tests --gtest_brief=1 --gtest_filter='Kernels/*:PackedWeights.*-*/portable:*/avx512'
  "${run[@]}" build-threads/ulpgate gate --threads 3 --filter model/limite-wide --filter model/rwkv6-small --filter model/gemma2-small
}

# The gate holds each build to the same golden digests.
full_portability() {
  configure_clang_variant clang -DULPGATE_TESTS=OFF
  configure_variant debug -DULPGATE_TESTS=OFF -DCMAKE_BUILD_TYPE=Debug
  for name in clang debug; do
    cmake --build "build-$name"
    "build-$name/ulpgate" gate
  done

  # Debian's stable release has no cross compiler of GCC 16, so Clang takes that libstdc++ from a later one.
  need_packages "lld-$llvm" qemu-user
  local root=$PWD/build-arm/root
  unpack_packages "$root" arm64 "deb $debian forky main" libstdc++-16-dev "${libraries[@]}"
  ln -sfn usr/lib "$root/lib"
  PKG_CONFIG_SYSROOT_DIR=$root PKG_CONFIG_LIBDIR=$root/usr/lib/aarch64-linux-gnu/pkgconfig configure_variant arm -DULPGATE_TESTS=OFF \
    -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_SYSROOT="$root" -DCMAKE_LINKER_TYPE=LLD \
    -DCMAKE_CXX_COMPILER="clang++-$llvm" -DCMAKE_CXX_COMPILER_TARGET=aarch64-linux-gnu \
    -DCMAKE_FIND_ROOT_PATH_MODE_PROGRAM=NEVER
  cmake --build build-arm
  qemu-aarch64 -L "$root" build-arm/ulpgate gate
}

full_fuzz() {
  local seconds=${ULPGATE_FUZZ_SECONDS:-600}
  configure_clang_variant fuzz -DULPGATE_TESTS=OFF -DULPGATE_FUZZ=ON -DCMAKE_BUILD_TYPE=None \
    -DCMAKE_CXX_FLAGS="-O1 $sanitizers -fsanitize=fuzzer-no-link"
  local targets=(validate npy)
  cmake --build build-fuzz --target "${targets[@]/%/_fuzz}"
  need_python numpy ml_dtypes gguf
  "$venv/bin/python" tools/cli/fuzz_seeds.py build-fuzz/corpus
  printf '%s\n' "${targets[@]}" | xargs -P "${#targets[@]}" -I{} env ULPGATE_FUZZ_SOURCE=build-fuzz/corpus/source.safetensors \
    build-fuzz/{}_fuzz build-fuzz/corpus/{} \
    -max_total_time="$seconds" -timeout=5 -rss_limit_mb=2048 -artifact_prefix=build-fuzz/ -verbosity=0 -print_funcs=0 -print_final_stats=1
}

# Each way of installing, from a clone that is gone by the time that the result is tried.
full_packaging() {
  need_compiler
  need_packages git libgtest-dev python3-dev python3-venv
  local temporary
  temporary=$(mktemp -d)
  git clone --quiet . "$temporary/clone"
  (
    cd "$temporary"
    export CMAKE_GENERATOR=Ninja
    cmake -S clone -B built -DULPGATE_TESTS=OFF >/dev/null
    cmake --build built
    cmake --install built --prefix prefix >/dev/null

    cp -r clone/examples found
    mkdir fetched
    cat >fetched/CMakeLists.txt <<END
cmake_minimum_required(VERSION 4.4)
project(user LANGUAGES CXX)
include(FetchContent)
FetchContent_Declare(ulpgate GIT_REPOSITORY $temporary/clone GIT_TAG $(git -C clone rev-parse HEAD))
FetchContent_MakeAvailable(ulpgate)
add_subdirectory(../found examples)
END
    cmake -S fetched -B fetched/build -DCMAKE_BUILD_TYPE=Release >/dev/null
    cmake --build fetched/build

    python3 -m venv git
    git/bin/pip install --quiet "git+file://$temporary/clone"
    rm -rf clone built

    cmake -S found -B found/build -DCMAKE_PREFIX_PATH="$temporary/prefix" >/dev/null
    cmake --build found/build
    found/build/kernel_test --gtest_brief=1
    fetched/build/examples/kernel_test --gtest_brief=1
    git/bin/python found/one_kernel.py >/dev/null
    for directory in prefix/bin fetched/build/_deps/ulpgate-build git/bin; do "$directory/ulpgate" gate | tail -n 1; done
  )
  rm -rf "$temporary"
}

# In a fresh Debian root with Python: no compiler, no checkout and none of our libraries.
full_wheel() {
  source tools/wheel.sh
  rm -f dist/ulpgate-*.whl
  build_wheel
  need_packages mmdebstrap
  local wheels=$PWD/build-wheel/wheels
  rm -rf "$wheels"
  "$venv/bin/pip" download --quiet --disable-pip-version-check --dest "$wheels" dist/ulpgate-*.whl
  mmdebstrap --quiet --variant=minbase --include=python3-venv \
    --customize-hook="copy-in $wheels examples/one_kernel.py /" \
    --customize-hook='env -i "$(command -v chroot)" "$1" /bin/sh -ec "
      /usr/bin/python3 -m venv /venv
      /venv/bin/pip install --quiet --no-index --find-links /wheels ulpgate
      /venv/bin/python /one_kernel.py >/dev/null
      /venv/bin/ulpgate gate"' \
    "$(source /etc/os-release && echo "$VERSION_CODENAME")" /dev/null
}

full_workflows() {
  command -v actionlint >/dev/null || {
    echo "Install actionlint, for example from conda-forge." >&2
    return 1
  }
  actionlint examples/*.yml
}

full() {
  (($#)) || set -- lint libraries loaders engines browser sanitizers threads portability fuzz packaging wheel workflows real-size long emulator
  local part
  for part in "$@"; do
    if [[ $(type -t "full_$part") != function ]]; then
      usage >&2
      exit 2
    fi
    echo "== $part"
    "full_$part"
  done
}
