# Copy this to .github/workflows/ulpgate.yml. As it stands, it gates a checkout of ulpgate itself. In
# another repository, set the checkout step's `repository` to where you keep ulpgate, and pass your
# checkpoint and its --digests to the gate.
name: ulpgate

on: [push, pull_request]

permissions:
  contents: read

jobs:
  gate:
    runs-on: ubuntu-24.04
    container: gcc:16
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2]
    steps:
      - uses: actions/checkout@v7
      - name: Install CMake
        run: |
          apt-get update && apt-get install -y --no-install-recommends pipx
          PIPX_BIN_DIR=/usr/local/bin pipx install 'cmake>=4.4'
      - name: Gate
        run: >
          ./dev gate --shard ${{ matrix.shard }}/2
          --junit gate.xml --json gate.json --markdown gate.md
      - name: Prove that the gate can fail
        run: ./dev gate --self-test --shard ${{ matrix.shard }}/2
      - name: Summarize
        if: always()
        run: cat gate.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: gate-${{ matrix.shard }}
          path: gate.*
