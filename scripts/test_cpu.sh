#!/usr/bin/env bash
# Runs tests/cpu in other builds: test_cpu.sh [address] [thread] [arm]. By default, all three.
# On Debian it needs libgtest-dev, and for Arm g++-aarch64-linux-gnu and qemu-user.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

builds=("$@")
[ $# -gt 0 ] || builds=(address thread arm)
for build in "${builds[@]}"; do
  case $build in
    address) options=("-DCMAKE_CXX_FLAGS=-fsanitize=address,undefined -fno-sanitize-recover=all") ;;
    thread) options=(-DCMAKE_CXX_FLAGS=-fsanitize=thread) ;;
    arm) options=(--toolchain "$PWD/cmake/aarch64.cmake") ;;
    *) echo "$build is not address, thread or arm" >&2 && exit 2 ;;
  esac
  cmake -S . -B "build/$build" -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=None -DTILEWRIGHT_TESTS=ON \
    -DTILEWRIGHT_CUDA=OFF -DTILEWRIGHT_HIP=OFF "${options[@]}"
  cmake --build "build/$build" --target test_cpu --parallel "$(getconf _NPROCESSORS_ONLN)"
  tests=(ctest --test-dir "build/$build" --tests-regex '^cpu$' --no-tests=error --output-on-failure)
  "${tests[@]}"
  # qemu's default processor has every dot product, and this one has none.
  [ "$build" != arm ] || QEMU_CPU=cortex-a53 "${tests[@]}"
done
