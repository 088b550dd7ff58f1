#!/usr/bin/env bash
# The tests, then the race, on whatever device JAX finds. Flags go to the benchmark.
set -euo pipefail
cd "$(dirname "$0")/../.."
# The tests' child processes, and PyTorch, must find GPU memory free.
export XLA_PYTHON_CLIENT_PREALLOCATE=false
./launch.sh test -q
./launch.sh benchmark --parts=big,grids,variants "$@"
