# Gates your own engine and kernels. Copy this to .github/workflows/, and replace small_engine.cpp and
# fused_kernel_test.py with yours. Keep the wheel that `./dev wheel` writes in wheels/, or on your own index.
name: numerics

on: [push, pull_request]

permissions:
  contents: read

jobs:
  numerics:
    runs-on: ubuntu-24.04
    container: gcc:16
    steps:
      - uses: actions/checkout@v7
      - name: Install
        run: |
          apt-get update && apt-get install -y --no-install-recommends nlohmann-json3-dev python3-venv
          python3 -m venv /opt/venv
          /opt/venv/bin/pip install wheels/ulpgate-*.whl pytest torch
          echo /opt/venv/bin >> "$GITHUB_PATH"
      - name: Run the engine
        run: |
          g++ -std=c++23 -O2 -static-libstdc++ examples/small_engine.cpp -o small_engine
          ulpgate synth smollm2-135m --layers 2 -o model
          seq 100 131 | xargs ./small_engine model dump
      - name: Check each of its stages
        run: ulpgate check dump --model model --match --junit engine.xml --markdown engine.md
      - name: Check the kernels
        if: ${{ !cancelled() }}
        run: pytest examples/fused_kernel_test.py --junitxml kernels.xml
      - name: Summarize
        if: ${{ !cancelled() }}
        run: cat engine.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: numerics
          path: "*.xml"
