#!/usr/bin/env bash
# Sets up a private environment from pinned versions, then runs something in it.
#
#   ./launch.sh                    the quickstart study
#   ./launch.sh NAME [flags]       the study experiments/NAME.flags
#   ./launch.sh run ...            the jaxdrop command itself; also report and predict
#   ./launch.sh test [options]     the tests
#   ./launch.sh benchmark [flags]  the benchmarks; this installs what their parts need too
#   ./launch.sh equality [flags]   checks that the code computes what the last release did
#   ./launch.sh setup              nothing more
#   ./launch.sh cuda               only says which CUDA it would install
#
# PYTHON chooses the interpreter, JAXDROP_VENV the environment's folder, JAXDROP_PINS the file of
# versions, and JAXDROP_CUDA (cuda12, cuda13 or none) overrides the choice of CUDA.
set -euo pipefail
root=$(cd "$(dirname "$0")" && pwd)
venv=${JAXDROP_VENV:-$root/.venv}
pins=${JAXDROP_PINS:-constraints.txt}  # Relative to the root.

fail() {
  echo "error: $*" >&2
  exit 1
}

find_python() {
  for candidate in ${PYTHON:-python3.13 python3.12 python3 python3.14 python3.11}; do
    if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
  fail "jaxdrop needs Python 3.11 or later. Install it, or name it in PYTHON."
}

# CUDA 13 needs driver 580 and a card of capability 7.5. Blackwell, from 10.0 on, needs CUDA 13.
choose_cuda() {
  local cards
  cards=$(nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null) ||
    cards=
  awk -F', *' '
    /^[0-9]/ { found = 1; if ($1 + 0 < 580 || $2 + 0 < 7.5) old = 1; if ($2 + 0 >= 10) new = 1 }
    END { print !found ? "none" : !old ? "cuda13" : new ? "unsafe" : "cuda12" }' <<<"$cards"
}

cuda=${JAXDROP_CUDA:-$(choose_cuda)}
case $cuda in
  none) extras=dev ;;
  cuda12 | cuda13) extras=dev,$cuda ;;
  unsafe) fail "CUDA 12 may silently corrupt results on this card, and CUDA 13 cannot run here." \
    "Upgrade the driver to 580 or later, or set JAXDROP_CUDA=none for the CPU." ;;
  *) fail "JAXDROP_CUDA is '$cuda'. Give cuda12, cuda13 or none." ;;
esac
if [ "${1:-}" = cuda ]; then
  echo "$cuda"
  exit
fi

# From the root, since uv cuts a constraint file's path at a space.
uv_pip() {
  (cd "$root" && "$python" -m uv pip "$1" --quiet --python "$python" "${@:2}")
}

wanted="$root $extras $(cd "$root" && cat pyproject.toml "$pins" | cksum)"
if ! "$venv/bin/python" -c 'import pip' 2>/dev/null; then
  python=$(find_python)
  "$python" -m venv "$venv" ||
    fail "Python cannot make an environment. On Debian or Ubuntu, install python3-venv."
fi
venv=$(cd "$venv" && pwd)
python=$venv/bin/python
if [ "$(cat "$venv/installed" 2>/dev/null)" != "$wanted" ]; then
  echo "Installing jaxdrop[$extras] in $venv" >&2
  "$python" -m pip install --quiet --disable-pip-version-check uv==0.13.15
  if [ "$cuda" != none ]; then
    # Two CUDAs write the same files, so whatever an earlier choice installed goes first.
    "$python" -m pip freeze | sed -nE 's/^(jax-cuda[^=]*|nvidia-[^=]*|torch)==.*/\1/p' |
      while read -r package; do uv_pip uninstall "$package"; done
  fi
  uv_pip install --compile-bytecode --constraint "$pins" --editable ".[$extras]"
  echo "$wanted" >"$venv/installed"
fi

# Whether the benchmark's flags ask for one of these parts, as they do if they name none.
asks_for() {
  [[ "${*:2}" != *--parts* || "${*:2}" =~ $1 ]]
}

case ${1:-} in
  setup) ;;
  test) cd "$root" && exec "$python" -m pytest -n auto --maxprocesses 4 --dist worksteal "${@:2}" ;;
  equality) cd "$root" && exec "$python" -m experiments.equality "${@:2}" ;;
  benchmark)
    # PyTorch's CUDA libraries would overwrite JAX's, so it has an environment of its own.
    if asks_for 'big|grids|to_error' "$@" && [ -z "${JAXDROP_TORCH_PYTHON:-}" ]; then
      if "$python" -m venv "$venv/torch" &&
        "$venv/torch/bin/pip" install --quiet --disable-pip-version-check torch==2.13.0 numpy; then
        export JAXDROP_TORCH_PYTHON=$venv/torch/bin/python
      else
        echo "warning: PyTorch could not be installed, so its rows are left out." >&2
      fi
    fi
    if asks_for h100 "$@" && [ "$cuda" = none ]; then
      export JAXDROP_CUDA_PATH=$venv/cuda-compiler
      uv_pip install --target "$JAXDROP_CUDA_PATH" --no-deps --constraint "$pins" \
        jax-cuda12-pjrt jax-cuda12-plugin nvidia-cuda-nvcc-cu12
    fi
    exec "$python" -m experiments.benchmarks "${@:2}"
    ;;
  run | report | predict) exec "$venv/bin/jaxdrop" "$@" ;;
  "" | -*) exec "$venv/bin/jaxdrop" run --experiment=quickstart "$@" ;;
  *) exec "$venv/bin/jaxdrop" run --experiment="$1" "${@:2}" ;;
esac
