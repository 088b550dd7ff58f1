#!/usr/bin/env bash
# Sets up a private environment from pinned versions, then runs something in it.
#
#   ./launch.sh                    the quickstart study
#   ./launch.sh NAME [flags]       the study experiments/NAME.flags
#   ./launch.sh run|report ...     the jaxdrop command itself
#   ./launch.sh test [options]     the tests
#   ./launch.sh benchmark [flags]  the benchmarks; this installs PyTorch too
#   ./launch.sh setup              nothing more
#
# PYTHON chooses the interpreter, and JAXDROP_VENV the environment's folder.
set -euo pipefail
root=$(cd "$(dirname "$0")" && pwd)
venv=${JAXDROP_VENV:-$root/.venv}
pins=$root/constraints.txt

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

extras=dev
if nvidia-smi -L 2>/dev/null | grep '^GPU' >/dev/null; then
  extras=dev,cuda12
fi
wanted="$root $extras $(cat "$root/pyproject.toml" "$pins" | cksum)"
if [ "$(cat "$venv/installed" 2>/dev/null)" != "$wanted" ]; then
  echo "Installing jaxdrop[$extras] in $venv" >&2
  if ! "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
    python=$(find_python)
    "$python" -m venv "$venv" ||
      fail "Python cannot make an environment. On Debian or Ubuntu, install python3-venv."
  fi
  "$venv/bin/python" -m pip install --quiet --disable-pip-version-check uv==0.13.15
  # From the root, since uv cuts a constraint file's path at a space.
  (python=$(cd "$venv" && pwd)/bin/python && cd "$root" &&
    "$python" -m uv pip install --quiet --python "$python" --compile-bytecode \
      --constraint constraints.txt --editable ".[$extras]")
  echo "$wanted" >"$venv/installed"
fi

case ${1:-} in
  setup) ;;
  test)
    python=$(cd "$venv" && pwd)/bin/python
    cd "$root" && exec "$python" -m pytest "${@:2}"
    ;;
  benchmark)
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check torch==2.13.0 ||
      echo "warning: PyTorch could not be installed, so its rows are left out." >&2
    exec "$venv/bin/python" -m experiments.benchmarks "${@:2}"
    ;;
  run | report) exec "$venv/bin/jaxdrop" "$@" ;;
  "" | -*) exec "$venv/bin/jaxdrop" run --experiment=quickstart "$@" ;;
  *) exec "$venv/bin/jaxdrop" run --experiment="$1" "${@:2}" ;;
esac
