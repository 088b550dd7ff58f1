#!/usr/bin/env bash
# The tests, then the races, on whatever device JAX finds. Flags go to the benchmark.
#
# If $PYTHON (python3) has its own JAX, the checkout runs on that as it is, with no network and no
# TFDS. MNIST's four files must then be in $JAXDROP_DATA_DIR. Otherwise launch.sh installs all.
set -euo pipefail
cd "$(dirname "$0")/../.."
# The tests' child processes, and PyTorch, must find GPU memory free.
export XLA_PYTHON_CLIENT_PREALLOCATE=false
python=${PYTHON:-python3}
tests=(./launch.sh test) races=(./launch.sh benchmark)
if "$python" -c 'import jax' 2>/dev/null; then
  export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}
  tests=("$python" -m pytest) races=("$python" -m experiments.benchmarks)
  if "$python" -c 'import torch' 2>/dev/null; then
    export JAXDROP_TORCH_PYTHON=${JAXDROP_TORCH_PYTHON:-$python}
  fi
fi
"${tests[@]}" -q
"${races[@]}" --parts=big,grids,variants "$@"
