#!/usr/bin/env bash
# Sets up a private environment from pinned versions, then runs something in it.
#
#   ./launch.sh                    the quickstart study
#   ./launch.sh NAME [flags]       the study NAME.flags, from experiments/studies/
#   ./launch.sh run ...            the jaxdrop command itself; also report and predict
#   ./launch.sh test [options]     the tests
#   ./launch.sh benchmark [flags]  the benchmarks; this installs what their parts need too
#   ./launch.sh setup              nothing more; it alone changes an environment's CUDA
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

cards=$(nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null) ||
  cards=

# CUDA 13 needs driver 580 and a card of capability 7.5. Blackwell, from 10.0 on, needs CUDA 13.
choose_cuda() {
  awk -F', *' '
    /^[0-9]/ { found = 1; if ($1 + 0 < 580 || $2 + 0 < 7.5) old = 1; if ($2 + 0 >= 10) new = 1 }
    END { print !found ? "none" : !old ? "cuda13" : new ? "unsafe" : "cuda12" }' <<<"$cards"
}

# cuDNN 9.11 dropped the cards below capability 7.5, such as Pascal and the V100.
old_cudnn=nvidia-cudnn-cu12==9.10.2.21

# Whether a card's capability meets a condition, such as "< 7.5".
has_card() {
  awk -F', *' "/^[0-9]/ && \$2 + 0 $1 { found = 1 } END { exit !found }" <<<"$cards"
}

refuse_unsafe() {
  fail "CUDA 12 may silently corrupt results on this card, and CUDA 13 cannot run here." \
    "Upgrade the driver to 580 or later, or set JAXDROP_CUDA=none for the CPU."
}

# Sets cuda and cudnn, and the stamp that is wanted: "ROOT EXTRAS CHECKSUM SIZE [CUDNN]".
# Hosts with other cards, or none, may share an environment, so its choice stands until a setup.
decide() {
  stamp=$(cat "$venv/installed" 2>/dev/null) || stamp=
  installed=
  cudnn=
  if [[ $stamp =~ \ dev(,(cuda1[23]))?\ [0-9]+\ [0-9]+(\ nvidia-cudnn[^ ]*)?$ ]]; then
    installed=${BASH_REMATCH[2]:-none}
  fi
  if [ -n "$installed" ] && [ "$command" != setup ]; then
    cuda=$installed
    if [[ $stamp == *" nvidia-cudnn"* ]]; then cudnn=$old_cudnn; fi
  else
    cuda=$asked
    if [ "$cuda" = unsafe ]; then refuse_unsafe; fi
    if [ "$cuda" = cuda12 ] && has_card '< 7.5'; then cudnn=$old_cudnn; fi
  fi
  if [ "$cuda" = none ]; then extras=dev; else extras=dev,$cuda; fi
  wanted="$root $extras $(cd "$root" && cat pyproject.toml "$pins" | cksum)${cudnn:+ $cudnn}"
}

# Says so if the environment's CUDA does not suit this host, or is not the one that was asked for.
check_fit() {
  local remedy="Run ./launch.sh setup here, or give this host its own JAXDROP_VENV."
  if [ "${JAXDROP_CUDA:-}" = none ]; then
    if [ "$cuda" != none ]; then export JAX_PLATFORMS=cpu; fi
  elif [ -n "${JAXDROP_CUDA:-}" ] && [ "$asked" != "$cuda" ]; then
    echo "warning: JAXDROP_CUDA is $asked, but $venv keeps its choice, $cuda. $remedy" >&2
  elif [ -z "${JAXDROP_CUDA:-}" ] && [ "$cuda" = cuda12 ] && has_card '>= 10'; then
    if [ "$asked" = unsafe ]; then refuse_unsafe; fi
    fail "$venv has CUDA 12, which may silently corrupt results on this card. $remedy"
  elif [ "$asked" != none ] && [ "$asked" != "$cuda" ] && [ "$cuda" != cuda12 ]; then
    echo "warning: $venv was set up for CUDA '$cuda', which cannot use this GPU. $remedy" >&2
  elif [ "$cuda" = cuda12 ] && [ -z "$cudnn" ] && has_card '< 7.5'; then
    echo "warning: $venv has a cuDNN that is too new for this GPU. $remedy" >&2
  fi
}

# From the root, since uv cuts a constraint file's path at a space.
uv_pip() {
  (cd "$root" && "$python" -m uv pip "$1" --quiet --python "$python" "${@:2}")
}

# Waits for the lock on descriptor 9. macOS has no flock command.
lock() {
  if command -v flock >/dev/null; then
    flock 9
  else
    "$(find_python)" -c 'import fcntl; fcntl.flock(9, fcntl.LOCK_EX)'
  fi || fail "$venv cannot be locked. Set JAXDROP_VENV to a folder on a file system with locks."
}

has_pip() {
  "$python" -c 'import pip' 2>/dev/null
}

install() {
  local -x UV_COMPILE_BYTECODE=${UV_COMPILE_BYTECODE:-1}
  echo "Installing jaxdrop[$extras] in $venv" >&2
  # If this is cut short, the next launch finds the choice, and a checksum that matches nothing.
  echo "$root $extras 0 0${cudnn:+ $cudnn}" >"$venv/installed"
  "$python" -m pip install --quiet --disable-pip-version-check uv==0.13.15
  if [ "$cuda" != none ] || [ "${installed:-none}" != none ]; then
    # Two CUDAs write the same files, so whatever an earlier choice installed goes first.
    "$python" -m pip freeze | sed -nE 's/^(jax-cuda[^=]*|nvidia-[^=]*|torch)==.*/\1/p' |
      while read -r package; do uv_pip uninstall "$package"; done
  fi
  if [ -n "$cudnn" ]; then
    (cd "$root" && sed '/^nvidia-cudnn-cu12==/d' "$pins") |
      uv_pip install --constraint - --editable ".[$extras]" "$cudnn"
  else
    uv_pip install --constraint "$pins" --editable ".[$extras]"
  fi
  echo "$wanted" >"$venv/installed"
}

command=${1:-}
asked=${JAXDROP_CUDA:-$(choose_cuda)}
case $asked in
  none | cuda12 | cuda13 | unsafe) ;;
  *) fail "JAXDROP_CUDA is '$asked'. Give cuda12, cuda13 or none." ;;
esac
if [ "$command" = cuda ]; then
  if [ "$asked" = unsafe ]; then refuse_unsafe; fi
  echo "$asked"
  exit
fi

mkdir -p "$venv"
venv=$(cd "$venv" && pwd)
python=$venv/bin/python
decide
if [ "$stamp" != "$wanted" ] || ! has_pip; then
  exec 9>>"$venv/install.lock"
  lock
  decide # Another launch may have installed it meanwhile.
  if ! has_pip; then
    base_python=$(find_python)
    "$base_python" -m venv "$venv" ||
      fail "Python cannot make an environment. On Debian or Ubuntu, install python3-venv."
    stamp=
  fi
  if [ "$stamp" != "$wanted" ]; then install; fi
  exec 9>&-
fi
check_fit

# Whether the benchmark's flags ask for one of these parts, as they do if they name none.
asks_for() {
  [[ "${*:2}" != *--parts* || "${*:2}" =~ $1 ]]
}

case ${1:-} in
  setup) ;;
  test) cd "$root" && exec "$python" -m pytest -n auto --maxprocesses 4 --dist worksteal "${@:2}" ;;
  benchmark)
    # PyTorch's CUDA libraries would overwrite JAX's, so it has an environment of its own.
    if asks_for 'search|suite|images|big|grids' "$@" && [ -z "${JAXDROP_TORCH_PYTHON:-}" ]; then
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
