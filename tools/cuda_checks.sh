#!/usr/bin/env bash
# What only a real GPU can show. `./dev full cuda` builds, and then runs this with its Python first in PATH.
set -euo pipefail
cd "$(dirname "$0")/.."

build/ulpgate gate --path cuda
build/ulpgate gate --path cuda --self-test
build/ulpgate_tests --gtest_brief=1 --gtest_filter='OnCuda.*'
python -m pytest -m gpu tools/python/gpu_test.py
# The test of errors makes calls that fail, which the sanitizer would report.
for tool in memcheck racecheck initcheck synccheck; do
  compute-sanitizer --tool "$tool" --error-exitcode 1 \
    build/ulpgate_tests --gtest_brief=1 --gtest_filter='OnCuda.*-*.Reports*:*.Compiles*'
done
compute-sanitizer --error-exitcode 1 build/ulpgate gate --path cuda --filter 'golden/*-small'
PYTHONPATH=build/python:examples:tools/cli python tools/bench/peers.py --only cuda
